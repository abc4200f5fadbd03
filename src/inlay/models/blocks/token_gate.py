"""Per-layer embeddings, as in Gemma 4: the stream gates a row that the layer has for each token of the vocabulary."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import onnx_ir as ir
from pydantic import BaseModel, Field

from inlay.graph.arrays import Floats
from inlay.graph.encodings import Encoding
from inlay.graph.ranges import Range
from inlay.models.blocks.arithmetic import gelu
from inlay.models.blocks.block import Backward, Block, SideInputs, Traced, Unnormed
from inlay.models.blocks.builder import BlockBuilder
from inlay.models.layer import Layer
from inlay.models.layer_settings import LayerSettings

# Beyond this, GELU is ReLU to within a millionth.
_BEND_ENDS = 5.0
# GELU is never further below ReLU than 0.17.
_DEEPEST_BEND = 0.2


class _Settings(BaseModel):
    size: int | None = Field(ge=0, le=2**16, alias="hidden_size_per_layer_input")


@dataclass(frozen=True, kw_only=True)
class TokenGate(Block):
    """No norm comes before it, so its gate is as loud as the token. GELU is written as ReLU and a bounded bend, which
    lets a loud token stay scaled down all through the block."""

    name = "token_gate"
    readers = ("row_gate",)
    writer = "row_out"
    unnormed = Unnormed(("row_gate", "row_ramp", "row_gelu", "gated_row", "row_out"), bend="row_bend", sum="row_gelu")

    norm_module: None = None
    post_norm_module: str = "post_per_layer_input_norm"
    token_row_size: int = 256

    def configured(self, config_json: Mapping[str, Any]) -> Self | None:
        size = _Settings.model_validate(config_json).size
        if not size:
            return None
        return replace(self, token_row_size=size)

    def modules(self) -> dict[str, tuple[str, ...]]:
        return {"per_layer_input_gate": self.readers, "per_layer_projection": (self.writer,)}

    def projection_shapes(self, settings: LayerSettings) -> dict[str, tuple[int, int]]:
        hidden = settings.hidden_size
        return {"row_gate": (self.token_row_size, hidden), "row_out": (hidden, self.token_row_size)}

    def graph(self, builder: BlockBuilder, normed: ir.Value) -> ir.Value:
        gate = builder.project("row_gate", normed)
        mirrored = builder.op("Neg", "row_mirrored", builder.op("Abs", "row_sizes", gate))
        bend = builder.op("Gelu", "row_bend", mirrored, approximate="tanh")
        activated = builder.op("Add", "row_gelu", builder.op("Relu", "row_ramp", gate), bend)
        gated = builder.op("Mul", "gated_row", activated, builder.token_rows(self.token_row_size))
        return builder.project("row_out", gated)

    def forward(
        self, layer: Layer, settings: LayerSettings, normed: Floats, side: SideInputs
    ) -> tuple[Floats, Backward]:
        rows = side.token_rows
        assert rows is not None
        gate = layer.project("row_gate", normed)
        activated, slope = gelu(gate)
        gated = activated * rows

        def backward(gradient: Floats) -> dict[str, Traced]:
            return {
                "row_gate": Traced(gate, gradient * rows * slope),
                "row_gelu": Traced(activated, gradient * rows),
                "gated_row": Traced(gated, gradient),
            }

        return gated, backward

    def encodings(self, settings: LayerSettings, ranges: Mapping[str, Range], rope_gain: float) -> dict[str, Encoding]:
        return {
            settings.tensor("row_sizes"): Encoding.uint16(0.0, _BEND_ENDS),
            settings.tensor("row_mirrored"): Encoding.uint16(-_BEND_ENDS, 0.0),
            settings.tensor("row_bend"): Encoding.uint16(-_DEEPEST_BEND, 0.0),
        }
