"""Let a graph take a camera's bytes, and make its own input of them. The NPU then does what the host would."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from inlay.errors import InputError
from inlay.graph.arrays import Floats
from inlay.graph.encodings import Encoding
from inlay.graph.operators import RESHAPES
from inlay.graph.tensors import FrameFormat, TensorSpec
from inlay.graph.values import HELD_AS_DECLARED, KEPT, attribute, attributes, dims, known_sizes, name_of, operand
from inlay.load.media.frames import BLACK_IN_YUV, LUMA, YUV_TO_RGB
from inlay.load.media.preprocessing import Preprocessing, has_channels_last, image_sizes
from inlay.rewrite.editor import Editor, apply

_TO_FIRST = [0, 3, 1, 2]
_TO_LAST = [0, 2, 3, 1]
_BYTES = Encoding.of_numbers(1, 0, 8)


@dataclass(frozen=True)
class _Colours:
    """A pixel of the model's input is matrix @ (the frame's three bytes) + offset."""

    matrix: Floats
    offset: Floats

    def as_encoding(self) -> Encoding | None:
        """The encoding in which the bytes are the model's input already, if there is one."""
        scale = self.matrix[0, 0]
        if self.matrix.shape != (3, 3) or scale <= 0 or not np.allclose(self.matrix, scale * np.eye(3), atol=0):
            return None
        zero_point = round(-self.offset[0] / scale)
        if 0 <= zero_point <= 255 and np.allclose(-self.offset / scale, zero_point, atol=1e-3):
            return Encoding.of_numbers(scale, zero_point, 8)
        return None


def take_frames(
    graph: ir.Graph, photo: TensorSpec, frame: TensorSpec, preprocessing: Preprocessing, given: Mapping[str, Encoding]
) -> dict[str, Encoding]:
    """Replace the graph's one input, the `photo`, by the `frame`. Returns the encodings of the tensors of bytes.

    The photo's real numbers keep their name, and so any encoding that they have among the `given`.
    """
    assert frame.frame is not None
    colours = _colours(photo, preprocessing, frame.frame)
    (real,) = graph.inputs
    if photo.dtype == "uint8":
        real = _dequantized(real, given)
        scale, zero_point, _ = given[name_of(real)].numbers
        colours = _Colours(scale * colours.matrix, scale * (colours.offset - zero_point))
    is_quantized = real.name in given

    bytes_given = ir.val(frame.name, ir.DataType.UINT8, frame.shape)
    bytes_given.meta[HELD_AS_DECLARED] = True
    computed = ir.Value(name=real.name, type=real.type, shape=real.shape)
    computed.meta.update(real.meta)
    computed.meta[KEPT] = is_quantized
    placeholder = ir.node("Identity", [bytes_given], outputs=[computed], name=frame.name)
    real.replace_all_uses_with(computed, replace_graph_outputs=True)
    if dequantizer := real.producer():
        graph.remove(dequantizer, safe=True)
    graph.inputs[0] = bytes_given
    graph.insert_before(graph[0], placeholder)

    edit = Editor(placeholder)
    steps = _Steps(edit, frame.frame)
    pixels = steps.to_model_input(bytes_given, colours)
    if has_channels_last(photo):
        pixels = edit.op("Transpose", pixels, perm=_TO_LAST)
    if is_quantized:
        pixels = edit.op("Identity", pixels)  # It stands for the change to the photo's own encoding.
    edit.finish(pixels)
    return {name_of(value): encoding for value, encoding in steps.encodings.items()}


def _dequantized(photo: ir.Value, given: Mapping[str, Encoding]) -> ir.Value:
    readers = photo.consumers()
    if len(readers) != 1 or readers[0].op_type != "DequantizeLinear" or readers[0].outputs[0].name not in given:
        raise InputError(f'the model computes on the bytes of "{photo.name}" themselves.', "leave out --pixels")
    return readers[0].outputs[0]


def _colours(photo: TensorSpec, preprocessing: Preprocessing, frame_format: FrameFormat) -> _Colours:
    """From the frame's bytes, or for NV12 from the RGB bytes that are made of it."""
    matrix = np.eye(3)
    if image_sizes(photo).colours == 1:
        matrix = LUMA[np.newaxis]
    elif preprocessing.channels == "bgr":
        matrix = matrix[::-1]
    if frame_format == "bgr8":
        matrix = matrix[:, ::-1]
    gains, offsets = preprocessing.per_channel(photo)
    return _Colours(gains[:, None] * matrix, offsets)


class _Steps:
    def __init__(self, edit: Editor, frame_format: FrameFormat) -> None:
        self._edit = edit
        self._format = frame_format
        self.encodings: dict[ir.Value, Encoding] = {}

    def to_model_input(self, frame: ir.Value, colours: _Colours) -> ir.Value:
        """It has its channels first."""
        encoding = colours.as_encoding()
        if encoding is not None:
            return self._three_channels(frame, encoding)
        return self._mixed(self._three_channels(frame, _BYTES), colours.matrix, colours.offset)

    def _three_channels(self, frame: ir.Value, encoding: Encoding) -> ir.Value:
        """The real numbers that the pixels' bytes stand for in this encoding."""
        edit = self._edit
        if self._format != "nv12":
            return edit.op("Transpose", self._real(frame, encoding), perm=_TO_FIRST)

        _, rows, width, _ = dims(frame)
        height = rows * 2 // 3
        levels = self._real(frame, _BYTES)
        luma = edit.op("Transpose", edit.slice(levels, 1, 0, height), perm=_TO_FIRST)
        chroma = edit.reshape(edit.slice(levels, 1, height, rows), [1, height // 2, width // 2, 2])
        chroma = edit.op("Transpose", chroma, perm=_TO_FIRST)
        chroma = edit.op(
            "Resize",
            chroma,
            None,
            np.array([1, 1, 2, 2], np.float32),
            mode="nearest",
            nearest_mode="floor",
            coordinate_transformation_mode="asymmetric",
        )
        yuv = self._held(edit.op("Concat", luma, self._held(chroma, _BYTES), axis=1), _BYTES)
        matrix = float(encoding.scale) * YUV_TO_RGB
        black, white = encoding.span
        rgb = self._mixed(yuv, matrix, black - matrix @ BLACK_IN_YUV)
        return self._held(edit.op("Clip", rgb, black, white), encoding)

    def _real(self, frame: ir.Value, encoding: Encoding) -> ir.Value:
        return self._held(self._edit.op("DequantizeLinear", frame, *encoding.parameters), encoding)

    def _held(self, value: ir.Value, encoding: Encoding) -> ir.Value:
        value.meta[KEPT] = True
        self.encodings[value] = encoding
        return value

    def _mixed(self, pixels: ir.Value, matrix: Floats, offset: Floats) -> ir.Value:
        """With no offset, a fusion can leave the work to the model's first layer."""
        constants = [matrix[:, :, None, None]]
        if offset.any():
            constants.append(offset)
        return self._edit.op("Conv", pixels, *constants)


def dequantize_cast_photos(graph: ir.Graph) -> dict[str, Encoding]:
    """Where a graph takes a photo's bytes and casts them to float, let it dequantize them, as any NPU can.

    Returns the encodings of the tensors of bytes.
    """
    encodings = {}
    for photo in graph.inputs:
        shape = tuple(known_sizes(photo) or ())
        if photo.dtype != ir.DataType.UINT8 or not Preprocessing().fits(TensorSpec("", "uint8", shape)):
            continue
        path = _path_to_a_cast(photo)
        if path:
            encodings[_dequantize_first(photo, path)] = _BYTES
    return encodings


def _path_to_a_cast(photo: ir.Value) -> list[ir.Node]:
    """The nodes that only rearrange the photo, and then the Cast. There are none if anything else reads the bytes."""
    path: list[ir.Node] = []
    value = photo
    while len(value.uses()) == 1 and not value.is_graph_output():
        (node,) = value.consumers()
        path.append(node)
        if node.op_type == "Cast" and attribute(node, "to") == ir.DataType.FLOAT:
            return path
        if node.op_type not in (*RESHAPES, "Transpose") or operand(node) is not value:
            break
        value = node.outputs[0]
    return []


def _dequantize_first(photo: ir.Value, path: list[ir.Node]) -> str:
    real: list[ir.Value] = []

    def in_real_numbers(_cast: ir.Node, edit: Editor) -> ir.Value:
        value = edit.op("DequantizeLinear", photo, *_BYTES.parameters)
        real.append(value)
        for node in path[:-1]:
            value = edit.op(node.op_type, value, *node.inputs[1:], **attributes(node))
        return value

    apply(in_real_numbers, path[-1])
    real[0].meta[KEPT] = True
    return name_of(real[0])
