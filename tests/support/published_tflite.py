"""Published TFLite files on three microcontroller NPUs, beside what Vela alone makes of them.

On an Ethos-U each must leave no more operators on the CPU than Vela alone, take at most 1.02 times its cycles, and give
its source's outputs within one step, over 50 random inputs in order.
"""

from pathlib import Path

import numpy as np

import inlay
from inlay.backends.ethos_u import compile as vela
from inlay.backends.tflite_runtimes.choice import open_tflite
from inlay.tflite.flatbuffer import load

TARGETS = ("ethos-u55-128", "imx93", "imxrt700")
MOST_CYCLES = 1.02
RUNS = 50


def on_the_cpu(compiled: Path) -> int:
    return sum(not operator.is_for_an_npu for operator in load(compiled).all_operators())


def steps_from_the_source(model: Path, bundle: Path) -> float:
    """The largest difference of any output, in the source's own steps."""
    file = load(model)
    random = np.random.default_rng(0)
    most = 0.0
    source = open_tflite(model.name, model.read_bytes())
    with inlay.Session(bundle) as session:
        for _ in range(RUNS):
            inputs = {}
            for tensor in file.inputs:
                limits = np.iinfo(tensor.dtype)
                inputs[tensor.name] = random.integers(limits.min, limits.max, tensor.shape, tensor.dtype, endpoint=True)
            expected = source.run_stored(list(inputs.values()))
            ours = session.run(inputs)
            for tensor, theirs in zip(file.outputs, expected, strict=True):
                scale, zero_point = tensor.encoding
                most = max(most, float(np.abs(ours[tensor.name] / scale + int(zero_point) - theirs).max()))
    return round(most, 1)


def compare(model: Path, name: str, scratch: Path) -> bool:
    target = inlay.Target.load(name)
    bundle = scratch / "bundle"
    built = inlay.build(model, target=target, output=bundle)
    estimate = built.estimate
    steps = steps_from_the_source(model, bundle)
    line = (
        f"{model.stem:28} {name:14} {steps:7,g} steps  arena {estimate.arena_bytes:8,}  flash {estimate.flash_bytes:8,}"
    )
    if estimate.cycles is None:
        print(f"{line}  {built.placement.cpu_nodes:2} on the CPU by the rules", flush=True)
        return True
    alone, _ = vela.compile_file(model, scratch / "alone.tflite", target)
    ours = on_the_cpu(next(bundle.glob("npu_*.tflite")))
    theirs = on_the_cpu(scratch / "alone.tflite")
    print(
        f"{line}  {ours:2} on the CPU, alone {theirs:2}  {estimate.cycles:,} cycles, alone {alone.cycles:,}", flush=True
    )
    return ours <= theirs and estimate.cycles <= MOST_CYCLES * alone.cycles and steps <= 1
