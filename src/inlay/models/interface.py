"""The tensors that pass between the stages of an LLM bundle. Stored bundles depend on these names."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

INPUT_IDS = "input_ids"
START = "start"
NEXT_START = "next_start"
# This is how far each token's learned position lies from its place in the window, as in a tree of guesses.
SHIFTS = "shifts"
# These take the place of the embeddings wherever the flag is 1, as the rows of a photo do.
GIVEN_ROWS = "given_rows"
IS_GIVEN = "is_given"
# This is how many later positions each token attends to, as the rows of a photo may.
REACH = "reach"
# The RoPE tables' rows start at 0, or for LongRoPE's short factors at the context's length.
FIRST_ROPE_ROW = "first_rope_row"
COS = "cos"
SIN = "sin"
MASK = "mask"
ROWS = "rows"
# A window's real tokens come before its padding. These are the place of the last one, and a 1 for each of them.
LAST = "last"
REAL_TOKENS = "real_tokens"
LOGITS = "logits"
# These are the logits of every token of a tree of guesses.
DRAFT_LOGITS = f"{LOGITS}#draft"

# This is in the name of each graph that reads a prompt.
PREFILL = "prefill"

# These are the weights of the graph that prepares a step's inputs.
EMBEDDING_TABLE = "embedding"
TOKEN_TABLE = "token_table"
POSITION_TABLE = "position_table"
COS_TABLE = "cos_table"
SIN_TABLE = "sin_table"
# The mask adds this to the score of a position that may not be seen.
MASK_DEPTH = "closed"

# Every real token id can occur in a prompt, a model's own padding id included.
PAD_TOKEN = -1


def numbered(name: str, number: int) -> str:
    """Layers may differ in their RoPE and their window. Each different one has its own tables, or its own mask."""
    if number == 0:
        return name
    return f"{name}{number}"


def cache_rows(window: int | None) -> str:
    """The name of the places of a step's new rows, in the full caches or in those of this sliding window."""
    if window is None:
        return ROWS
    return f"{ROWS}_of_{window}"


def all_numbered(name: str, among: Iterable[str]) -> list[str]:
    return [candidate for candidate in among if candidate.rstrip("0123456789") == name]


def stream(layer: int) -> str:
    """The residual stream as it enters a layer, or the head after the last one."""
    return f"stream{layer}"


def token_table(layer: int) -> str:
    """The host's table of a layer that has embeddings of its own."""
    return f"{TOKEN_TABLE}{layer}"


def token_rows(layer: int) -> str:
    """A step's rows of that table."""
    return f"token_rows{layer}"


def forwarded(state: str) -> str:
    """A state of a fixed size, as onnxruntime-genai carries it over from the step before."""
    return f"forwarded_{state}"


def moved_on(window: str) -> str:
    """A window's state once a step's rows have entered it."""
    return f"moved_{window}"


@dataclass(frozen=True)
class CacheTensor:
    """The names of one state of a layer. Its kind is "k" for keys, "v" for values, or a block's own."""

    kind: str
    layer: int | str

    @classmethod
    def of_new(cls, name: str) -> Self:
        kind_and_layer = name.removeprefix("new_")
        kind = kind_and_layer.rstrip("0123456789")
        return cls(kind, int(kind_and_layer.removeprefix(kind)))

    @property
    def past(self) -> str:
        return f"past_{self.kind}{self.layer}"

    @property
    def recent(self) -> str:
        """The piece of `past` that a layer with a sliding window reads."""
        return f"{self.past}#recent"

    @property
    def new(self) -> str:
        return f"new_{self.kind}{self.layer}"

    @property
    def present(self) -> str:
        return f"present_{self.kind}{self.layer}"
