"""The encoders of vision-language models, and how their photos enter a prompt."""
