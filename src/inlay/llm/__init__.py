"""Decoder-only language models: their families, graphs, tokenizer, cache and generation."""
