"""A TFLite file's signatures: the functions that it offers, each with names for its inputs and its outputs."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Signature:
    name: str
    subgraph: int
    # These are by the index of the tensor in the subgraph.
    tensor_names: dict[int, str]


def stored_signatures(model: Any, most: int) -> list[Signature]:
    """Those of the schema's accessor for a model, in the order of their subgraphs, up to `most` entries in any list."""
    signatures = []
    for number in range(min(model.SignatureDefsLength(), most)):
        stored = model.SignatureDefs(number)
        inputs = [stored.Inputs(index) for index in range(min(stored.InputsLength(), most))]
        outputs = [stored.Outputs(index) for index in range(min(stored.OutputsLength(), most))]
        names = {entry.TensorIndex(): _text(entry.Name()) for entry in (*outputs, *inputs)}
        signatures.append(Signature(_text(stored.SignatureKey()), stored.SubgraphIndex(), names))
    return sorted(signatures, key=lambda signature: signature.subgraph)


def _text(name: bytes | None) -> str:
    return (name or b"").decode(errors="replace").replace("\0", "")
