"""Qualcomm's QNN, through the `onnxruntime-qnn` plugin provider."""
