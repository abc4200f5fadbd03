"""What to try when a bundle's results are too far from the original's."""

from inlay.backends.registry import chip_of, toolchain_for
from inlay.bundle.folder import Bundle

_IN_HALF = "fp16 ends at 65,504, and --precision auto can quantize the layers that need more."


def remedy(bundle: Bundle) -> str:
    """A sentence, to follow one that points to the layers where the error enters."""
    chip = chip_of(bundle)
    used = set(bundle.manifest.precision.split("+"))
    if used == {"fp16"}:
        return _IN_HALF
    if toolchain_for(chip).policy.has_higher_precision(used):
        return "Try a higher --precision for them."
    return (
        f"{chip.name} has no higher precision, so calibrate on more samples like these, or train the model for "
        "quantization."
    )
