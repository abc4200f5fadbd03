"""A small `nn.Module`. This imports PyTorch, so a test file names it through `LazyModule`."""

import pytest

torch = pytest.importorskip("torch")
pytest.importorskip("onnxscript")


class Net(torch.nn.Module):
    """With what a .pt2 file stores in a way of its own: tied, transposed and unsaved tensors, and a subgraph."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.stem = torch.nn.Sequential(torch.nn.Conv2d(3, 8, 3), torch.nn.BatchNorm2d(8), torch.nn.Dropout())
        self.stem.to(memory_format=torch.channels_last)
        self.first, self.second = torch.nn.Linear(8, 8), torch.nn.Linear(8, 8)
        self.second.weight = self.first.weight
        self.register_buffer("shift", torch.randn(8), persistent=False)

    def forward(self, image, extra, gain=2.0):
        pooled = self.stem(image).relu().reshape(image.shape[0], 8, -1).mean(-1)
        with torch.no_grad():
            shifted = (extra + self.shift).clamp(max=float("inf"))
        left, right = self.second(self.first(pooled) * gain + shifted).chunk(2, dim=1)
        return {"scores": torch.cat([right, left], 1), "pooled": pooled}
