"""From a graph to an equivalent graph. Each file of `fuse` and `lower` holds one rewrite, and is its name."""
