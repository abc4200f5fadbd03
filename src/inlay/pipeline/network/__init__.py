"""The steps for a plain ONNX model."""
