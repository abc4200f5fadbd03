"""Turn PyTorch's models into ONNX. Only `child` imports PyTorch, and it runs in a process of its own if it can."""
