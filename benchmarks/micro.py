"""MLPerf Tiny's float models on three microcontroller NPUs, beside the published int8 files; then ResNet-18.

python benchmarks/micro.py MLPERF_TINY_FOLDER [--resnet FOLDER]

The first folder has MLCommons' .tflite files, each with an .npz of samples. ResNet-18 is exported into the second.
Calibration takes the even samples, and scoring the odd ones, on LiteRT's reference kernels.
"""

import argparse
import sys
import tempfile
from pathlib import Path

import numpy as np

import inlay
from inlay.backends.ethos_u import compile as vela
from inlay.backends.tflite_runtimes.litert_session import LiteRtSession
from inlay.graph.closeness import Closeness
from inlay.pipeline.bench import bench
from inlay.tflite.flatbuffer import load, to_bytes
from inlay.tflite.read import as_reference

# The float file, its samples, and the published int8 file.
MODELS = {
    "keyword spotting": ("kws_ref_model_float32", "kws_dequantized", "kws_ref_model"),
    "visual wake words": ("vww_96_float", "vww_96_float", "vww_96_int8"),
    "ResNet-8": ("pretrainedResnet", "pretrainedResnet", "pretrainedResnet_quant"),
    "anomaly detection": ("ad01_fp32", "ad01_fp32", "ad01_int8"),
}
TARGETS = ("imxrt700", "ethos-u55-128", "imx93")
MOST_CYCLES = 1.02


def outputs(content: bytes, samples: np.ndarray) -> np.ndarray:
    session = LiteRtSession("model", content)
    first_outputs = []
    for sample in samples:
        by_name = session.run(dict.fromkeys(session.input_shapes, sample))
        first_outputs.append(next(iter(by_name.values())))
    return np.stack(first_outputs)


def sqnr(ours: np.ndarray, expected: np.ndarray) -> float:
    score = Closeness()
    score.add(ours, expected)
    return score.sqnr_db


def int8_file(bundle: Path) -> bytes:
    return next(bundle.glob("portable/*.tflite")).read_bytes()


def compare(name: str, folder: Path, scratch: Path) -> bool:
    model_name, samples_name, published_name = MODELS[name]
    model = folder / f"{model_name}.tflite"
    published = folder / f"{published_name}.tflite"
    bundle = scratch / "bundle"
    ((key, samples),) = np.load(folder / f"{samples_name}.npz").items()
    np.savez(scratch / "even.npz", **{key: samples[::2]})
    expected = outputs(to_bytes(as_reference(load(model))), samples[1::2])
    theirs = sqnr(outputs(published.read_bytes(), samples[1::2]), expected)
    holds = True
    for target in TARGETS:
        built = inlay.build(model, target=target, calibration=scratch / "even.npz", output=bundle)
        ours = sqnr(outputs(int8_file(bundle), samples[1::2]), expected)
        cycles = bench(bundle).estimate.cycles
        line = f"{name:18} {target:14} {built.placement.cpu_nodes} on the CPU  {ours:5.1f} dB, published {theirs:5.1f}"
        holds &= ours >= theirs and not built.placement.cpu_nodes
        if cycles:
            baseline = vela.compile_file(published, scratch / "vela.tflite", inlay.Target.load(target))[0].cycles
            line += f"  {cycles:,} cycles, published {baseline:,} ({cycles / baseline:.3f})"
            holds &= cycles <= MOST_CYCLES * baseline
        print(line, flush=True)
    inlay.build(published, target="imx93", output=bundle)
    is_same = np.array_equal(outputs(int8_file(bundle), samples), outputs(published.read_bytes(), samples))
    print(f"{name:18} read and written again, the int8 file gives {'identical' if is_same else 'OTHER'} outputs")
    return holds and is_same


def resnet(folder: Path, scratch: Path) -> bool:
    from network_models import resnet18

    folder.mkdir(parents=True, exist_ok=True)
    model = folder / "resnet18.onnx"
    if not model.exists():
        resnet18(model)
    bundle = scratch / "bundle"
    built = inlay.build(model, target="imx93", calibration=model.with_suffix(".calibration.npz"), output=bundle)
    (score,) = inlay.verify(bundle, input=model.with_suffix(".test.npz")).outputs
    operators = load(bundle / "portable/resnet18.tflite").operators
    transposes = sum(operator.code == "TRANSPOSE" for operator in operators)
    print(
        f"ResNet-18 from ONNX, imx93: {built.placement.cpu_nodes} on the CPU, {transposes} transposes, "
        f"{score.sqnr_db:.1f} dB, cosine {score.cosine:.4f}, {built.estimate.cycles:,} cycles, "
        f"built in {built.seconds['total']:.0f} s"
    )
    return not built.placement.cpu_nodes


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--resnet", type=Path)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        held = [compare(name, arguments.folder, Path(scratch)) for name in MODELS]
        if arguments.resnet:
            held.append(resnet(arguments.resnet, Path(scratch)))
    return int(not all(held))


if __name__ == "__main__":
    sys.exit(main())
