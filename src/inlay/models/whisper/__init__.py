"""Whisper: an encoder of 30 seconds of sound, and a decoder that attends to its result."""
