"""The encodings in a decoder's layer that do not simply follow a tensor's calibrated range."""

from inlay.graph.encodings import Encoding
from inlay.graph.ranges import Range
from inlay.graph.values import constant, name_of, operand, operands
from inlay.models.blocks.storage import StateStorage
from inlay.models.layer_spec import LayerSpec
from inlay.quantize.decoder.layerwise import MeasuredLayer
from inlay.quantize.decoder.names import whole_of
from inlay.quantize.decoder.quantized_layer import QuantizedLayer
from inlay.quantize.encodings import HEADROOM, MASK_MARGIN, with_headroom

# A cache has 8 bits. Any other state is small, and its errors may add up from step to step, so it has 16.
NPU_STATES = StateStorage(cache_dtype="uint8", dtype="uint16", zero_point=32768)


def settle_encodings(quantized: QuantizedLayer, spec: LayerSpec, measured: MeasuredLayer, rope_gain: float) -> None:
    """Put those encodings in `quantized`, with the depth of the mask."""
    encodings = quantized.encodings
    ranges = measured.ranges
    encodings.update(_of_constants(measured))
    for state in spec.states():
        if not state.is_cache:
            # A step's output is the next one's input, as it is.
            encodings[state.input] = _centred(ranges[state.output])
            encodings[state.output] = encodings[state.input]
    for block in spec.blocks:
        encodings.update(block.encodings(spec, ranges, rope_gain))
    # A back end's form of a norm may read the negative of its input too.
    for name in (*spec.stream_tensors(), *_inputs_of_post_norms(spec, measured)):
        encodings[name] = _centred(ranges[name])

    scores = spec.mixer.scores
    if scores:
        # A masked score saturates just below the lowest open one, so the mask spends none of the 16 bits. The mask
        # must carry the highest score that far: a fixed -100 would leak in a model whose scores span more.
        low, high = with_headroom(ranges[spec.tensor(scores.unmasked)]).union(Range(0.0, 0.0))
        encodings[spec.tensor(scores.masked)] = Encoding.uint16(low - MASK_MARGIN, high)
        # An open score is then rounded only once, and a back end may choose between the two with no conversion.
        encodings[spec.tensor(scores.unmasked)] = encodings[spec.tensor(scores.masked)]
        quantized.mask_depth = low - MASK_MARGIN - high


def _centred(seen: Range) -> Encoding:
    return Encoding.centred_uint16(HEADROOM * max(-seen.low, seen.high))


def _of_constants(measured: MeasuredLayer) -> dict[str, Encoding]:
    """A block's graph may hold float constants beside its weights."""
    ranges: dict[str, Range] = {}
    for node in measured.nodes:
        for value in operands(node):
            array = constant(value)
            if array is not None and array.dtype.kind == "f":
                whole = whole_of(name_of(value))
                seen = Range(float(array.min()), float(array.max()))
                ranges[whole] = seen.union(ranges.get(whole, seen))
    return {name: Encoding.uint16(*seen) for name, seen in ranges.items()}


def _inputs_of_post_norms(spec: LayerSpec, measured: MeasuredLayer) -> list[str]:
    normed = {spec.tensor(f"{block.post}.input") for block in spec.blocks}
    return [name_of(operand(node)) for node in measured.nodes if node.outputs[0].name in normed]
