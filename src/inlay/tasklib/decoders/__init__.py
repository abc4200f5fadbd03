"""A decoder is rounded a layer at a time. This lays out its graphs, and judges and mends it."""
