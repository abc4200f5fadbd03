"""The reference CPU: ONNX Runtime, which runs the portable graphs of any vendor."""
