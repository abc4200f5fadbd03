"""An OpenAI-compatible server for a language model's bundle."""
