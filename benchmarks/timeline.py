"""Where a graph's estimated cycles go, from the trace that Qualcomm's compiler writes. Its form is not documented."""

import json
import re
import tempfile
from collections import Counter
from pathlib import Path

from inlay.backends.qnn.compile import compile_job, compiler_options, single_graph_job
from inlay.backends.qnn.spec import Hexagon

_SHOWN = 10


def trace(graph: Path, chip: Hexagon) -> list[dict]:
    """Each kernel's run: its `name`, `ts` and `dur` in cycles, its unit as `tid`, and its ONNX `node`."""
    options = compiler_options("npu", chip) | {"profiling_level": "optrace", "profiling_file_path": "trace.csv"}
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        compile_job(single_graph_job(graph, folder, options), chip, lambda _: None)
        log = (folder / "trace_qnn.log").read_bytes()
        schematic = next(folder.glob("*_schematic.bin")).read_text("latin-1")
    start = log.rindex(b"{", 0, log.index(b'"traceEvents"'))
    events = json.JSONDecoder().raw_decode(log[start:].decode("latin-1"))[0]["traceEvents"]
    nodes = {int(key, 16): name for key, name in re.findall(r"(0x[0-9a-fA-F]{16}): '(.*)',", schematic)}
    runs = [event for event in events if event["ph"] == "X"]
    return [run | {"node": nodes.get(int(str(run["args"].get("id", 0)), 0) & 0xFFFFFFFF, "?")} for run in runs]


def print_timeline(graph: Path, chip: Hexagon) -> None:
    runs = trace(graph, chip)
    total = max(run["ts"] + run["dur"] for run in runs)
    units, kernels, nodes = Counter(), Counter(), Counter()
    for run in runs:
        units[run["tid"]] += run["dur"]
        kernels[run["name"]] += run["dur"]
        nodes[re.sub(r"\d+", "N", run["node"])] += run["dur"]
    print(f"  {total / 1e6:.3f} M cycles; busy:", ", ".join(f"{unit} {n / total:.0%}" for unit, n in units.items()))
    for title, counts in (("kernels", kernels), ("nodes", nodes)):
        print(f"  {title}:", ", ".join(f"{name} {n / 1e3:,.0f} k" for name, n in counts.most_common(_SHOWN)))
