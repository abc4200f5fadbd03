"""MLPerf Tiny's float models on three microcontroller NPUs, beside the published int8 files.

python benchmarks/micro.py FOLDER

The folder has MLCommons' .tflite files, each with an .npz of samples. As a command, it fails where Inlay does worse.
Calibration takes the even samples, and scoring the odd ones, on LiteRT's reference kernels.
"""

import argparse
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np

import inlay
from inlay.backends.ethos_u import compile as vela
from inlay.backends.tflite_runtimes.litert_session import LiteRtSession
from inlay.graph.closeness import Closeness
from inlay.pipeline.bench import bench
from inlay.results import GraphEstimate
from inlay.tflite.flatbuffer import load, to_bytes
from inlay.tflite.read import as_reference
from job import Cells, Job

# The float file, its samples, and the published int8 file.
MODELS = {
    "Keyword spotting": ("kws_ref_model_float32", "kws_dequantized", "kws_ref_model"),
    "Visual wake words": ("vww_96_float", "vww_96_float", "vww_96_int8"),
    "ResNet-8": ("pretrainedResnet", "pretrainedResnet", "pretrainedResnet_quant"),
    "Anomaly detection": ("ad01_fp32", "ad01_fp32", "ad01_int8"),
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


class Comparison(NamedTuple):
    target: str
    cpu_nodes: int
    sqnr_db: float
    published_sqnr_db: float
    estimate: GraphEstimate
    # Vela gives this, and Neutron has no estimate.
    published_cycles: int | None

    @property
    def holds(self) -> bool:
        if self.published_cycles and self.estimate.cycles > MOST_CYCLES * self.published_cycles:
            return False
        return self.sqnr_db >= self.published_sqnr_db and not self.cpu_nodes


def compare(name: str, folder: Path, target: str, scratch: Path) -> Comparison:
    model_name, samples_name, published_name = MODELS[name]
    model = folder / f"{model_name}.tflite"
    published = folder / f"{published_name}.tflite"
    bundle = scratch / "bundle"
    ((key, samples),) = np.load(folder / f"{samples_name}.npz").items()
    np.savez(scratch / "even.npz", **{key: samples[::2]})
    expected = outputs(to_bytes(as_reference(load(model))), samples[1::2])
    theirs = sqnr(outputs(published.read_bytes(), samples[1::2]), expected)
    built = inlay.build(model, target=target, calibration=scratch / "even.npz", output=bundle)
    ours = sqnr(outputs(int8_file(bundle), samples[1::2]), expected)
    estimate = bench(bundle).estimate
    published_cycles = None
    if estimate.cycles:
        published_cycles = vela.compile_file(published, scratch / "vela.tflite", inlay.Target.load(target))[0].cycles
    return Comparison(target, built.placement.cpu_nodes, ours, theirs, estimate, published_cycles)


def keeps_the_published_outputs(name: str, folder: Path, scratch: Path) -> bool:
    _, samples_name, published_name = MODELS[name]
    published = folder / f"{published_name}.tflite"
    (samples,) = np.load(folder / f"{samples_name}.npz").values()
    inlay.build(published, target="imx93", output=scratch / "bundle")
    return np.array_equal(outputs(int8_file(scratch / "bundle"), samples), outputs(published.read_bytes(), samples))


def figures(job: Job) -> list[Cells]:
    rows = []
    for name in MODELS:
        with tempfile.TemporaryDirectory() as scratch:
            found = compare(name, job.data / "mlperf-tiny", "ethos-u55-128", Path(scratch))
        rows.append(
            {
                "Model": name,
                "SQNR, dB": f"{found.sqnr_db:.1f} / {found.published_sqnr_db:.1f}",
                "Cycles": f"{found.estimate.cycles:,} / {found.published_cycles:,}",
                "Milliseconds": f"{found.estimate.ms:.2f}",
                "On the CPU": str(found.cpu_nodes),
                "Arena": f"{found.estimate.arena_bytes / 1024:.0f} KiB",
                "Flash": f"{found.estimate.flash_bytes / 1024:.0f} KiB",
            }
        )
    return rows


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    held = []
    with tempfile.TemporaryDirectory() as scratch:
        for name in MODELS:
            for target in TARGETS:
                found = compare(name, folder, target, Path(scratch))
                print(name, found, flush=True)
                held.append(found.holds)
            held.append(keeps_the_published_outputs(name, folder, Path(scratch)))
            print(f"{name}: the published file's bundle gives {'its' if held[-1] else 'OTHER'} outputs")
    return int(not all(held))


if __name__ == "__main__":
    sys.exit(main())
