"""Examples for a checkpoint that takes sound, made by its own feature extractor."""

import numpy as np
import torch
import transformers

from inlay.load.pytorch.child.to_onnx import TorchTensors
from inlay.load.pytorch.messages import OWN_FILES_ONLY, Request

# This is the dynamic dimension of the input.
_TIME = "time"
_SECONDS = (1.0, 1.5)


def example_sounds(request: Request, input_name: str) -> tuple[list[TorchTensors], dict[str, dict[int, str]]]:
    """Noise of two lengths, and the axis of the input that follows the length, if one does."""
    extractor = transformers.AutoFeatureExtractor.from_pretrained(request.path, **OWN_FILES_ONLY)
    random = np.random.default_rng(0)
    features = []
    for seconds in _SECONDS:
        noise = random.normal(0, 0.1, round(seconds * extractor.sampling_rate)).astype(np.float32)
        made = extractor(noise, sampling_rate=extractor.sampling_rate, return_tensors="pt")
        features.append(made[input_name].to(torch.float32))
    short, long = features
    axes = {axis: _TIME for axis in range(short.ndim) if short.shape[axis] != long.shape[axis]}
    return [{input_name: short}, {input_name: long}], {input_name: axes}
