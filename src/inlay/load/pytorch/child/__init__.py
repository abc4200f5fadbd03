"""The code that imports PyTorch."""
