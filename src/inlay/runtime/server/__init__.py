"""An OpenAI-compatible server for the bundles of language models, text embedders, rerankers and speech models."""
