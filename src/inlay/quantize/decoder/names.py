"""The names of a decoder's steps, and of what quantizing adds to its graphs. Stored bundles depend on them."""

from inlay.models.decoder import HEAD_WEIGHT

_FIRST_HEAD_RANGE = 1024


def step_names(layers: int) -> list[str]:
    """The steps in which a decoder is quantized, and among which its loss is shared out."""
    of_layers = [f"layer{index}" for index in range(layers)]
    return ["embedding", *of_layers, "head"]


def whole_of(name: str) -> str:
    """A tensor named "a#b" is a piece of "a", and takes its encoding."""
    return name.partition("#")[0]


def residual_of(name: str) -> str:
    """The name of a second matrix that holds what rounding the named one left over, or that of its product."""
    return f"{name}.residual"


def output_factors(matrix: str) -> str:
    """The name of a vector by which this matrix's outputs were divided, and are multiplied again after the product."""
    return f"{matrix}.factors"


def equalized_product(product: str) -> str:
    """The name of a product before that multiplication."""
    return f"{product}.even"


def head_piece(number: int) -> str:
    return f"{HEAD_WEIGHT}#{number}"


def head_ranges(vocab_size: int) -> list[range]:
    """The ranges of the head's outputs that may differ in width. Tokenizers number their commonest tokens first, so
    the first outputs are worth far more than the last."""
    ranges = []
    start = 0
    end = _FIRST_HEAD_RANGE
    while 2 * end <= vocab_size:
        ranges.append(range(start, end))
        start = end
        end *= 2
    ranges.append(range(start, vocab_size))
    return ranges
