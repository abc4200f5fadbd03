"""Decode photos and recordings, and preprocess them as a model expects."""
