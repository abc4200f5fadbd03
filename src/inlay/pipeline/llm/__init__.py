"""The steps for a language model."""
