"""What to try when a bundle's results are too far from the original's."""

from inlay.backends.registry import chip_of, toolchain_for
from inlay.bundle.folder import Bundle
from inlay.task_results import LayerScore

_IN_HALF = "fp16 ends at 65,504, and --precision auto can quantize the layers that need more."
_CAME_QUANTIZED = "The model came quantized, with ranges and widths of its own, so build from its float model."


def remedy(bundle: Bundle, *, came_quantized: bool = False) -> str:
    """A sentence, to follow one that points to the layers where the error enters."""
    chip = chip_of(bundle)
    used = set(bundle.manifest.precision.split("+"))
    if came_quantized:
        return _CAME_QUANTIZED
    if used == {"fp16"}:
        return _IN_HALF
    if toolchain_for(chip).policy.has_higher_precision(used):
        return "Try a higher --precision for them."
    return (
        f"{chip.name} has no higher precision, so calibrate on more samples like these, or train the model for "
        "quantization."
    )


def remedy_for_clipping(layer: LayerScore, *, came_quantized: bool) -> str:
    if came_quantized:
        step = _CAME_QUANTIZED
    else:
        step = "Build again with such samples in --calibration."
    return f'The result of "{layer.name}" goes beyond its range and is clipped, so more bits would not help. {step}'
