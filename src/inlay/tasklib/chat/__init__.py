"""From messages and tools to a prompt, and from tokens back to an answer."""
