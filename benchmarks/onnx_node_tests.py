"""Put ONNX's own node tests through `build` and the emulator, and hold the results to the tests' expected outputs.

    python benchmarks/onnx_node_tests.py [PATTERN] [--precision fp16] [--jobs 2] [--results FILE]

It takes the tests that have a float input. Their other inputs, such as axes and sizes, become constants, as exporters
write them. The "_expanded" tests repeat others with a function spelled out, and are run too. Each test ends as:

    right      every output has 30 dB, or is equal, on the emulator
    random     the operator draws random numbers, and the verdict says so
    flagged    an output is further off, and the verdict is doubtful or wrong
    as-runtime the result is ONNX Runtime's for the test's own model, in float, and that misses the expected one too
    refused    an error names the cause
    WRONG      an output is further off, and nothing says so
    TRACEBACK  Inlay, or the process, crashed
"""

import argparse
import collections
import concurrent.futures
import json
import multiprocessing
import re
import sys
import tempfile
import traceback
import warnings
from pathlib import Path

import numpy as np
import onnx
import onnx_ir
from onnx.backend.test.case import node as node_tests

import inlay
from inlay.graph.closeness import sqnr_db
from inlay.graph.cpu import CpuModel
from inlay.graph.opsets import lower_opset
from job import Cells, Job

JOBS = 2
RIGHT_DB = 30
EQUAL_DB = 200.0
FLOATS = (np.float16, np.float32, np.float64)


def as_array(value):
    """None for a sequence or a missing optional."""
    if isinstance(value, onnx.TensorProto):
        return onnx.numpy_helper.to_array(value)
    if isinstance(value, np.ndarray | np.generic | float | int):
        return np.asarray(value)
    return None


def prepared(case):
    """The model with constants for all but its float inputs, those inputs, and the expected outputs."""
    model = onnx.ModelProto.FromString(case.model.SerializeToString())
    given, expected = case.data_sets[0]
    inputs = {}
    for declared, value in zip(list(model.graph.input), given, strict=False):
        array = as_array(value)
        if array is not None and array.dtype in FLOATS:
            inputs[declared.name] = array
        elif array is not None:
            model.graph.initializer.append(onnx.numpy_helper.from_array(array, declared.name))
            model.graph.input.remove(declared)
    outputs = {declared.name: as_array(value) for declared, value in zip(model.graph.output, expected, strict=True)}
    return model, inputs, outputs


def closeness(ours, expected):
    if ours.shape != expected.shape:
        return 0.0
    # Narrower integers are quantized values, which may be a step apart.
    must_be_equal = expected.dtype.kind == "b" or (expected.dtype.kind in "iu" and expected.itemsize >= 4)
    if must_be_equal:
        return EQUAL_DB if np.array_equal(ours, expected) else 0.0
    # An output that should be all zeros has no signal to measure against.
    if np.allclose(ours, 0, atol=1e-4) and not expected.any():
        return EQUAL_DB
    return sqnr_db(ours, expected.astype(np.float64))


def outcome(name, model, inputs, expected, precision):
    with tempfile.TemporaryDirectory() as scratch, warnings.catch_warnings(action="ignore"):
        folder = Path(scratch)
        onnx.save(model, folder / "model.onnx")
        np.savez(folder / "sample.npz", **inputs)
        shapes = {key: array.shape for key, array in inputs.items() if array.ndim and array.size}
        options = {"target": "x-elite", "precision": precision, "shape": shapes, "calibration": folder / "sample.npz"}
        try:
            built = inlay.build(folder / "model.onnx", output=folder / "bundle", **options)
            with inlay.Session(folder / "bundle", on="emulator") as session:
                outputs = session.run(inputs)
            worst = min(closeness(outputs[key], array) for key, array in expected.items())
        except inlay.InlayError as error:
            return name, "refused", error.cause.replace(scratch, "")
        except Exception:
            return name, "TRACEBACK", traceback.format_exc(limit=-2)
    detail = f"{worst:.0f} dB on {'+'.join(built.graphs[0].stages)}. {built.verdict_reason}"
    if worst >= RIGHT_DB:
        return name, "right", detail
    if "random numbers" in built.verdict_reason:
        return name, "random", detail
    if built.verdict in ("doubtful", "wrong"):
        return name, "flagged", detail
    original = onnx_ir.from_proto(model)
    lower_opset(original)
    by_runtime = CpuModel(original).run(inputs)
    follows = min(closeness(outputs[key], by_runtime[key]) for key in expected) >= RIGHT_DB
    misses = min(closeness(by_runtime[key], array) for key, array in expected.items()) < RIGHT_DB
    if follows and misses:
        return name, "as-runtime", detail
    return name, "WRONG", detail


def outcomes(pattern: str, precision: str, jobs: int) -> dict[str, tuple[str, str]]:
    with warnings.catch_warnings(action="ignore"):
        cases = [case for case in node_tests.collect_testcases() if re.search(pattern, case.name)]
    tests = []
    for case in cases:
        model, inputs, expected = prepared(case)
        if inputs:
            tests.append((case.name, model, inputs, expected))
    print(f"{len(tests):,} tests", flush=True)
    results = {}
    with concurrent.futures.ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn")) as pool:
        futures = [pool.submit(outcome, *test, precision) for test in tests]
        for future in futures:
            name, kind, detail = future.result()
            results[name] = kind, detail
            if kind != "right":
                print(kind, name, detail, sep="  ", flush=True)
    return results


def figures(_: Job) -> Cells:
    tally = collections.Counter(kind for kind, _ in outcomes("", "fp16", JOBS).values())
    counts = {
        "Tests": tally.total(),
        "Right": tally["right"],
        "Refused, with a cause": tally["refused"],
        "Flagged by the verdict": tally["flagged"],
        "Random, or as ONNX Runtime": tally["random"] + tally["as-runtime"],
        "Silently wrong": tally["WRONG"],
        "Crashed": tally["TRACEBACK"],
    }
    return {column: f"{count:,}" for column, count in counts.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("pattern", nargs="?", default="")
    parser.add_argument("--precision", default="fp16")
    parser.add_argument("--jobs", type=int, default=JOBS)
    parser.add_argument("--results", type=Path, help="a file for every test's outcome, as JSON")
    arguments = parser.parse_args()
    results = outcomes(arguments.pattern, arguments.precision, arguments.jobs)
    if arguments.results:
        arguments.results.write_text(json.dumps(results, indent=1))
    tally = collections.Counter(kind for kind, _ in results.values())
    print(", ".join(f"{count:,} {kind}" for kind, count in tally.most_common()))
    sys.exit(bool(tally["WRONG"] or tally["TRACEBACK"]))


if __name__ == "__main__":
    main()
