"""Build and judge the encoder that gives a decoder photos."""
