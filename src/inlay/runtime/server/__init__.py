"""An OpenAI-compatible server for the bundle of a language model, a text embedder or a speech model."""
