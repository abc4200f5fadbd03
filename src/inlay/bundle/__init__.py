"""The output folder and its manifest. No other package knows the format."""
