"""Decoder-only language models: their blocks and families, weights, tokenizer and float reference."""
