"""The tensors that pass between the stages of an LLM bundle. Stored bundles depend on these names."""

from collections.abc import Iterable
from dataclasses import dataclass

INPUT_IDS = "input_ids"
START = "start"
NEXT_START = "next_start"
SHIFTS = "shifts"  # how far each token's learned position lies from its place in the window, as in a tree of guesses
# Where the RoPE tables' rows start: at 0, or for LongRoPE's short factors at the context's length.
FIRST_ROPE_ROW = "first_rope_row"
COS = "cos"
SIN = "sin"
MASK = "mask"
ROWS = "rows"
LAST = "last"  # the place in the window of its last real token
LOGITS = "logits"
DRAFT_LOGITS = f"{LOGITS}#draft"  # of every token of a tree of guesses

PREFILL = "prefill"  # in the name of each graph that reads a prompt

# The weights of the graph that prepares a step's inputs.
EMBEDDING_TABLE = "embedding"
POSITION_TABLE = "position_table"
COS_TABLE = "cos_table"
SIN_TABLE = "sin_table"
MASK_DEPTH = "closed"  # what the mask adds to the score of a position that may not be seen

# Every real token id can occur in a prompt, a model's own padding id included.
PAD_TOKEN = -1


def numbered(name: str, number: int) -> str:
    """Layers may differ in their RoPE and their window. Each different one has its own tables, or its own mask."""
    return f"{name}{number or ''}"


def all_numbered(name: str, among: Iterable[str]) -> list[str]:
    return [each for each in among if each.rstrip("0123456789") == name]


def stream(layer: int) -> str:
    """The residual stream as it enters a layer, or the head after the last one."""
    return f"stream{layer}"


@dataclass(frozen=True)
class CacheTensor:
    kind: str  # "k" or "v"
    layer: int | str

    @property
    def past(self) -> str:
        return f"past_{self.kind}{self.layer}"

    @property
    def new(self) -> str:
        return f"new_{self.kind}{self.layer}"

    @property
    def present(self) -> str:
        return f"present_{self.kind}{self.layer}"


def cache_tensors(layers: range) -> list[CacheTensor]:
    return [CacheTensor(kind, layer) for layer in layers for kind in ("k", "v")]
