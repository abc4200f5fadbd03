"""Results become terminal text, JSON and HTML."""
