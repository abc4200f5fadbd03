"""What an export adds for an application that has ONNX Runtime and no Inlay."""
