"""ONNX Runtime's own way to the HTP, as its documentation gives it: uint16 activations and uint8 weights.

python benchmarks/stock_quantization.py build|measure MODEL.onnx FOLDER TARGET
"""

import csv
import json
import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
from onnxruntime import quantization
from onnxruntime.quantization.execution_providers.qnn import get_qnn_qdq_config, qnn_preprocess_model
from onnxruntime.tools.onnx_model_utils import make_input_shape_fixed

from inlay.backends.qnn import provider
from inlay.backends.qnn.compile import compiler_options
from inlay.backends.qnn.spec import stand_in_for
from inlay.backends.registry import Target
from inlay.graph.closeness import Closeness


def samples(model: Path, split: str) -> list[dict[str, np.ndarray]]:
    with np.load(model.with_suffix(f".{split}.npz")) as stored:
        return [dict(zip(stored, arrays, strict=True)) for arrays in zip(*stored.values(), strict=True)]


class Reader(quantization.CalibrationDataReader):
    def __init__(self, listed: list[dict[str, np.ndarray]]) -> None:
        self.waiting = iter(listed)

    def get_next(self) -> dict[str, np.ndarray] | None:
        return next(self.waiting, None)


def session(path: Path, chip: Target, extra: dict[str, str], settings: dict[str, str]) -> ort.InferenceSession:
    """With the compiler options that Inlay uses, but free to fall back to the CPU."""
    settings = {
        **dict.fromkeys(provider.NO_CPU_FALLBACK, "0"),
        "session.record_ep_graph_assignment_info": "1",
        **settings,
    }
    return ort.InferenceSession(
        str(path), provider.qnn_session_options(compiler_options("npu", chip) | extra, settings)
    )


def build(model: Path, folder: Path, chip: Target) -> None:
    calibration = samples(model, "calibration")
    proto = onnx.load(model)
    for name, array in calibration[0].items():
        make_input_shape_fixed(proto.graph, name, list(array.shape))
    fixed = folder / "fixed.onnx"
    prepared = folder / "prepared.onnx"
    onnx.save(proto, fixed)
    del proto
    source = prepared if qnn_preprocess_model(fixed, prepared, fuse_layernorm=True) else fixed
    types = {"activation_type": quantization.QuantType.QUInt16, "weight_type": quantization.QuantType.QUInt8}
    quantization.quantize(source, folder / "qdq.onnx", get_qnn_qdq_config(source, Reader(calibration), **types))
    context = {
        "ep.context_enable": "1",
        "ep.context_embed_mode": "0",
        "ep.context_file_path": str(folder / "context.onnx"),
    }
    compiled = session(folder / "qdq.onnx", chip, {}, context)
    placement = {"cpu_nodes": 0, "partitions": 0}
    for part in compiled.get_provider_graph_assignment_info():
        if part.ep_name == provider.plugin().EP_NAME:
            placement["partitions"] += 1
            continue
        for node in part.get_nodes():
            if node.op_type not in ("QuantizeLinear", "DequantizeLinear"):
                placement["cpu_nodes"] += 1
    (folder / "placement.json").write_text(json.dumps(placement))


def measure(model: Path, folder: Path, chip: Target) -> None:
    original = ort.InferenceSession(str(model))
    emulated = session(folder / "qdq.onnx", chip, {}, {})
    score = Closeness()
    for sample in samples(model, "test"):
        score.add(emulated.run(None, sample)[0], original.run(None, sample)[0])
    del emulated
    profile = folder / "profile.csv"
    session(
        folder / "qdq.onnx", stand_in_for(chip), {"profiling_level": "basic", "profiling_file_path": str(profile)}, {}
    )
    with profile.open(newline="") as file:
        rows = [row for row in csv.DictReader(file) if row["Event Identifier"] == "Simulated (Accelerator exec cycles)"]
    figures = {"sqnr_db": score.sqnr_db, "cosine": score.cosine, "cycles": sum(int(row["Time"]) for row in rows)}
    (folder / "figures.json").write_text(json.dumps(figures))


if __name__ == "__main__":
    step, model, folder, target = sys.argv[1:]
    {"build": build, "measure": measure}[step](Path(model), Path(folder), Target.load(target))
