"""The blocks that a decoder layer is a list of."""
