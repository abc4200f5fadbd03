"""Import torchvision beside any build of PyTorch. `timm` and `transformers` both need that to work."""

import importlib
import importlib.util
import sys
import types


def import_torchvision() -> None:
    """Import torchvision, if it is installed, even where its compiled operators do not load.

    pip gives torchvision's CUDA build to a CPU build of PyTorch. Those operators, which no NPU has, then do not load,
    and only the module that gives their shapes fails for that.
    """
    if importlib.util.find_spec("torchvision") is None:
        return
    try:
        importlib.import_module("torchvision")
    except RuntimeError:
        name = "torchvision._meta_registrations"
        sys.modules[name] = types.ModuleType(name)
        importlib.import_module("torchvision")
