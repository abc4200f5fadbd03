# Until 1.0, the second number is that of the bundle format that this release writes.
__version__ = "0.3.0"
