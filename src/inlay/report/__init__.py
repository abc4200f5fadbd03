"""Results become terminal text and JSON."""
