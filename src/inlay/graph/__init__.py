"""Helpers around `onnx_ir`, the one graph type that Inlay uses."""
