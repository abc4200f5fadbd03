"""Read a decoder's rounded weights and its encodings back from a bundle."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from inlay.bundle import layout
from inlay.bundle.folder import Bundle
from inlay.files import read_json_object
from inlay.graph.arrays import Array, Floats
from inlay.graph.blocks import unpack
from inlay.graph.encodings import Encoding
from inlay.models import interface
from inlay.models.config import DecoderConfig
from inlay.models.decoder import HEAD_BASIS, HEAD_WEIGHT
from inlay.models.layer import matrix_name
from inlay.quantize.decoder.names import head_piece, output_factors, residual_of
from inlay.quantize.decoder.record import DecoderRecord
from inlay.task_results import Cause

# This is the zero point of a MatMulNBits node that names none.
_BLOCK_ZERO_POINT = 8


class StoredDecoder:
    def __init__(self, bundle: Bundle, components: Sequence[str]) -> None:
        """The graphs of the `components` must hold every weight between them."""
        self.record = bundle.parse(DecoderRecord, read_json_object(bundle.folder / layout.QUANTIZATION))
        self._tensors: dict[str, ir.TensorProtocol] = {}
        for component in components:
            (stage,) = bundle.manifest.components[component].stages
            for name, value in ir.load(bundle.folder / stage.portable).graph.initializers.items():
                assert value.const_value is not None
                self._tensors[name] = value.const_value

    def has_the_shapes_of(self, config: DecoderConfig) -> bool:
        """Whether the bundle has as many layers, and the last of them has the same matrices."""
        if any(name.startswith(f"layer{config.layers}.") for name in self._tensors):
            return False
        # Layers may differ in their blocks, and it is cheap to see that each has its own.
        for spec in config.specs:
            if matrix_name(spec.index, spec.mixer.writer) not in self._tensors:
                return False
        last = config.specs[-1]
        for block in last.blocks:
            for projection, (outputs, inputs) in block.projection_shapes(last).items():
                name = matrix_name(last.index, projection)
                if name not in self._tensors or self.matrix(name).shape != (inputs, outputs):
                    return False
        return True

    def factors(self, layer: int) -> Floats:
        return np.array(self.record.factors[layer], np.float32)

    def matrix(self, name: str) -> Floats:
        """The matrix in real numbers, as [inputs, outputs]."""
        stored = self._read(name)
        if stored.dtype == np.uint8:
            steps = unpack(stored, 4).astype(np.float32) - _BLOCK_ZERO_POINT
            blocks: Floats = steps * self._read(f"{name}/scale")[..., None]
            return blocks.reshape(len(blocks), -1).T
        real = stored.astype(np.float32)
        if f"{name}/scale" in self._tensors:
            real *= self._read(f"{name}/scale")
        if residual_of(name) in self._tensors:
            real += self.matrix(residual_of(name))
        factors = output_factors(name)
        if factors in self._tensors:
            real *= self._read(factors) * Encoding.of_numbers(*self.record.encodings[factors]).scale
        return real

    def head(self) -> Floats:
        """The head as one matrix, whatever it was cut into, and with any basis multiplied in."""
        if HEAD_WEIGHT in self._tensors:
            whole = self.matrix(HEAD_WEIGHT)
        else:
            pieces: list[Floats] = []
            while head_piece(len(pieces)) in self._tensors:
                pieces.append(self.matrix(head_piece(len(pieces))))
            whole = np.concatenate(pieces, axis=1)
            pieces.clear()
        if HEAD_BASIS in self._tensors:
            return self.matrix(HEAD_BASIS) @ whole
        return whole

    def embeddings(self, tokens: Sequence[int]) -> Floats | None:
        """These rows of a table that was rounded to 8 bits. Any other is fp16, or is an export's own."""
        name = interface.EMBEDDING_TABLE
        if self._tensors[name].dtype != ir.DataType.INT8:
            return None
        rows: Floats = self._read(name)[list(tokens)] * self._read(f"{name}/scale")[list(tokens)]
        return rows

    def errors(self, name: str, value: Floats) -> dict[Cause, Floats]:
        """What holding the activation in its encoding adds to it."""
        if name not in self.record.encodings:
            return {}
        encoding = Encoding.of_numbers(*self.record.encodings[name])
        clipped = np.clip(value, *encoding.span)
        rounded = np.rint(clipped / encoding.scale) * encoding.scale
        return {"rounding": rounded - clipped, "clipping": clipped - value}

    def _read(self, name: str) -> Array:
        tensor = self._tensors[name]
        array = np.array(tensor.numpy())
        if isinstance(tensor, ir.ExternalTensor):
            # On Windows, a file that is still mapped could not be replaced.
            tensor.release()
        return array
