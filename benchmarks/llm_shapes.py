"""The compiler's estimate for a few layers, and for the head, of models that people ship, beside their limit.

    python benchmarks/llm_shapes.py [NAME...] [--tokens N...] [--context N] [--bits 4|8] [--heads] [--timeline]

The weights are random, as the estimate does not depend on their values. They go through the build's own calibration
and graphs. The limit is the cost of reading the weights and the states once, and of writing a recurrent state. If
that is more, it is the matrix unit's time for all the products, at the rate that it has on one large product. With
--timeline, each estimate is followed by how busy each unit is, and by the kernels and the nodes that take the most.
"""

import argparse
import dataclasses
import functools
import tempfile
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx_ir as ir

from inlay.backends.qnn.decoder_form import HtpDecoderBuilder
from inlay.backends.qnn.decoder_npu import HtpQuantizer
from inlay.backends.qnn.decoder_policy import DEFAULT_BITS_PER_WEIGHT
from inlay.backends.qnn.estimate import estimate_graph
from inlay.backends.qnn.spec import stand_in_for
from inlay.backends.qnn.speeds import HtpSpeeds
from inlay.backends.qnn.timeline import trace
from inlay.backends.registry import Target
from inlay.backends.speeds import DecoderWork
from inlay.graph.builder import GraphBuilder
from inlay.graph.encodings import Encoding
from inlay.graph.store import WeightStore
from inlay.models import interface
from inlay.models.config import DecoderConfig
from inlay.models.config_json import parse_config
from inlay.models.decoder import Part
from inlay.models.folding import FoldedWeights
from inlay.models.states import cached_rows, total_bytes
from inlay.models.weights import CheckpointWeights, expected_shapes
from inlay.quantize.decoder.layer_encodings import NPU_STATES
from inlay.quantize.decoder.quantized_layer import QuantizedLayer
from inlay.quantize.decoder.table import DecoderTable
from inlay.results import Ranged
from job import Cells, Job
from timeline import print_timeline

CHIP = stand_in_for(Target.load("snapdragon-x-elite"))
CONTEXT = 4096
# This is the slope between the estimates of two products of one row with a large matrix, which do little but read it.
CYCLES_A_BYTE = 0.0328
LAYERS = 2
SIZES = ("model_type", "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads", "head_dim")
SHAPES = {
    "qwen3-1.7b": (("qwen3", 2048, 6144, 16, 8, 128), 151936),
    "llama-3.2-1b": (("llama", 2048, 8192, 32, 8, 64), 128256),
    "llama-3.2-3b": (("llama", 3072, 8192, 24, 8, 128), 128256),
    "phi-3.5-mini": (("phi3", 3072, 8192, 32, 32, 96), 32064),
    "smollm2-1.7b": (("llama", 2048, 8192, 32, 32, 64), 49152),
    "smollm2-135m": (("llama", 576, 1536, 9, 3, 64), 49152),
}
# A slice of a model with several kinds of layer has each kind, in about the model's own proportions.
HYBRIDS = {
    "lfm2-1.2b": (
        (("lfm2", 2048, 12288, 32, 8, 64), 65536),
        {"layer_types": ["conv", "conv", "full_attention"]},
    ),
    "qwen3.5-2b": (
        (("qwen3_5_text", 2048, 6144, 8, 2, 256), 248320),
        {"layer_types": [*["linear_attention"] * 3, "full_attention"], "linear_num_value_heads": 16},
    ),
    "gemma-4-e2b": (
        (("gemma4_text", 1536, 6144, 8, 1, 256), 262144),
        {
            "layer_types": ["sliding_attention", "full_attention", *["sliding_attention"] * 2, "full_attention"],
            "num_kv_shared_layers": 3,
            "use_double_wide_mlp": True,
        },
    ),
}
# These make the whole models of them, each with the chip on which Qualcomm has timed it under llama.cpp.
WHOLE_MODELS = {
    "lfm2-1.2b": (
        "snapdragon-8-elite",
        {"layer_types": ["full_attention" if index in (2, 5, 8, 10, 12, 14) else "conv" for index in range(16)]},
    ),
    "qwen3.5-2b": ("snapdragon-x-elite", {"layer_types": [*["linear_attention"] * 3, "full_attention"] * 6}),
    "gemma-4-e2b": (
        "snapdragon-x-elite",
        {"layer_types": [*["sliding_attention"] * 4, "full_attention"] * 7, "num_kv_shared_layers": 20},
    ),
}
SHAPES |= {name: shape for name, (shape, _) in HYBRIDS.items()}
_CALIBRATION_TOKENS = 32
_PRODUCT_KERNEL = "q::ConvLayer_s1"


class RandomCheckpoint:
    """Its tables have a row only for each token that calibration reads."""

    def __init__(self, config: DecoderConfig) -> None:
        self.shapes = expected_shapes(config)
        self._random = np.random.default_rng(0)

    def read(self, name: str) -> np.ndarray:
        shape = self.shapes[name]
        if len(shape) == 1:
            return np.ones(shape, np.float32)
        if name.startswith("embed_tokens"):
            shape = (_CALIBRATION_TOKENS, *shape[1:])
        tensor = self._random.random(shape, np.float32)
        tensor -= 0.5
        tensor *= 3 * shape[-1] ** -0.5
        return tensor

    def read_columns(self, name: str, columns: slice) -> np.ndarray:
        return self.read(name)[:, columns]


class Slice:
    """Some layers of a model, or its head alone, calibrated and stored in `folder`."""

    def __init__(self, name: str, context: int, bits: int, folder: Path, *, is_head: bool = False) -> None:
        self.config = config = _config(name, context)
        first_layer = config.layers if is_head else 0
        self.part = Part(range(first_layer, config.layers), has_head=is_head)
        self.context = context
        self.folder = folder
        weights = FoldedWeights(CheckpointWeights(config, RandomCheckpoint(config), name, str))
        quantizer = HtpQuantizer(weights, [range(_CALIBRATION_TOKENS)], context, None, CHIP)
        self.table = table = DecoderTable(config, WeightStore(folder / "weights"))
        quantizer.add_own_weights(table)
        table.encodings |= QuantizedLayer.from_arrays(quantizer.embedding()).encodings
        table.encodings[interface.stream(config.layers)] = table.encodings[interface.stream(0)]
        table.spend(bits + 1 if bits == 8 else bits, _NoLosses())
        if is_head:
            steps = [quantizer.head()]
        else:
            steps = (quantizer.layer(index) for index in range(config.layers))
        for arrays in steps:
            layer = QuantizedLayer.from_arrays(arrays)
            for matrix, wide in layer.wide.items():
                layer.narrow[matrix] = dataclasses.replace(wide, integers=wide.integers >> 4, scale=wide.scale * 16)
            table.add(layer)
        states = [] if is_head else config.states(NPU_STATES)
        written = [state for state in states if state.kind == "recurrent"]
        moved = (folder / "weights").stat().st_size + total_bytes([*states, *written], context)
        self._reading = CYCLES_A_BYTE * moved
        self._bits = bits

    def limit(self, tokens: int) -> float:
        """The units work side by side, so the busier of the two sets the limit. The cache has 8 bits."""
        if tokens == 1:
            return self._reading
        with_weights = tokens * self.part.weights(self.config)
        with_cache = 0
        for spec in self.config.specs[self.part.layers.start :]:
            if spec.mixer.attends:
                keys = cached_rows(spec.window, self.context) + tokens
                with_cache += tokens * 2 * spec.heads * spec.head_size * keys
        multiplying = with_weights / multiply_adds_a_cycle(self._bits) + with_cache / multiply_adds_a_cycle(8)
        return max(self._reading, multiplying)

    def graph(self, tokens: int) -> Path:
        logits = interface.LOGITS if tokens == 1 else interface.DRAFT_LOGITS
        writer = HtpDecoderBuilder(self.config, tokens, self.context, "slice", CHIP)
        model = writer.build(self.part, logits_name=logits)
        self.table.quantize_graph(model, keep_float=[interface.LOGITS])
        path = self.folder / f"slice_{tokens}.onnx"
        ir.save(model, path)
        return path


@functools.cache
def multiply_adds_a_cycle(bits: int) -> float:
    """The matrix unit's rate while it multiplies many rows of 16 bits by a large matrix."""
    rows, inputs, outputs = 128, 2048, 8192
    graph = GraphBuilder("product")
    x = graph.input("x", [1, rows, inputs])
    graph.output(graph.op("MatMul", "y", x, graph.weight("matrix", [inputs, outputs])), [1, rows, outputs])
    with tempfile.TemporaryDirectory() as folder:
        store = WeightStore(Path(folder, "weights"))
        integers = np.random.default_rng(0).integers(-7, 8, (inputs, outputs), np.int8)
        store.add("matrix", integers.astype(ml_dtypes.int4 if bits == 4 else np.int8))
        store.add("matrix/scale", np.full(outputs, 0.01, np.float32))
        table = DecoderTable(_config("smollm2-135m", rows), store)
        table.encodings = {"x": Encoding.centred_uint16(1), "y": Encoding.centred_uint16(8)}
        model = graph.model()
        table.quantize_graph(model)
        ir.save(model, Path(folder, "product.onnx"))
        _, kernels = trace(Path(folder, "product.onnx"), CHIP, lambda _: None)
    busy = sum(kernel.cycles for kernel in kernels if kernel.name.startswith(_PRODUCT_KERNEL))
    return rows * inputs * outputs / busy


def whole_speed(name: str, context: int) -> Ranged:
    """What `inlay bench` works out from a bundle's sizes, here from those that the default 4-bit build would have."""
    chip, layers = WHOLE_MODELS[name]
    config = _config(name, context, layers)
    attending = [spec for spec in config.specs if spec.mixer.attends]
    work = DecoderWork(
        context_length=context,
        prefill_length=128,
        weight_bytes=int(config.weight_count * DEFAULT_BITS_PER_WEIGHT / 8),
        cache_bytes=total_bytes(config.states(NPU_STATES), context),
        layer_weights=config.weight_count - config.weights_in_the_head,
        scores=sum(spec.heads * cached_rows(spec.window, context) for spec in attending),
    )
    return HtpSpeeds(Target.load(chip)).of_decoder(work).tokens_per_second


def figures(job: Job) -> Cells:
    name = job.settings["shape"]
    with tempfile.TemporaryDirectory() as folder:
        piece = Slice(name, CONTEXT, 4, Path(folder))
        cycles = estimate_graph(piece.graph(1), CHIP, lambda _: None).cycles
    speed = whole_speed(name, CONTEXT)
    return {
        "Chip": f"`{WHOLE_MODELS[name][0]}`",
        "A slice, over its limit": f"{cycles / piece.limit(1):.2f}",
        "Tokens a second": f"{speed.value:.0f} ({speed.low:.0f} to {speed.high:.0f})",
    }


def _config(name: str, context: int, layers: dict | None = None) -> DecoderConfig:
    sizes, vocabulary = SHAPES[name]
    settings = dict(zip(SIZES, sizes, strict=True)) | {"num_hidden_layers": LAYERS, "vocab_size": vocabulary}
    if name in HYBRIDS:
        _, own = HYBRIDS[name]
        settings |= own | (layers or {})
        settings["num_hidden_layers"] = len(settings["layer_types"])
    return parse_config(settings | {"max_position_embeddings": context}, name)


class _NoLosses(dict):
    def __missing__(self, name: str) -> float:
        return 1.0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", help=", ".join(SHAPES))
    parser.add_argument("--tokens", type=int, nargs="+", default=[1], help="1 is decode; more are windows")
    parser.add_argument("--context", type=int, default=CONTEXT)
    parser.add_argument("--bits", type=int, choices=(4, 8), default=4)
    parser.add_argument("--heads", action="store_true", help="the output heads, in place of the layers")
    parser.add_argument("--timeline", action="store_true")
    arguments = parser.parse_args()
    for name in arguments.names or SHAPES:
        with tempfile.TemporaryDirectory() as folder:
            piece = Slice(name, arguments.context, arguments.bits, Path(folder), is_head=arguments.heads)
            for tokens in arguments.tokens:
                graph = piece.graph(tokens)
                cycles = estimate_graph(graph, CHIP, lambda _: None).cycles
                limit = piece.limit(tokens)
                figures = f"{cycles / 1e6:.2f} M cycles, {cycles / limit:.2f} times the limit"
                print(f"{name}, {tokens} tokens: {figures} of {limit / 1e6:.2f} M", flush=True)
                if arguments.timeline:
                    print_timeline(graph, CHIP)


if __name__ == "__main__":
    main()
