"""One ONNX file at `w8a16`, by Inlay and by ONNX Runtime's stock quantization, on the emulator."""

import json
import sys
import tempfile
from pathlib import Path

from job import TARGET, Cells, Job
from measure import CommandError, measured, run_inlay
from network_models import exported, shape_options


def compare(job: Job) -> Cells:
    model = exported(job.settings["network"], job.work / "networks", job.data / "photos")
    found = []
    for build in (_with_inlay, _with_stock):
        with tempfile.TemporaryDirectory() as scratch:
            found.append(build(model, Path(scratch)))
    ours, theirs = found
    return {
        "SQNR, dB": f"{ours['sqnr_db']:.1f} / {theirs['sqnr_db']:.1f}",
        "Million cycles": f"{ours['cycles'] / 1e6:.2f} / {theirs['cycles'] / 1e6:.2f}",
        "On the CPU": f"{ours['cpu_nodes']} / {theirs['cpu_nodes']}",
        "Build, s": f"{ours['seconds']:.0f} / {theirs['seconds']:.0f}",
    }


def _with_inlay(model: Path, folder: Path) -> dict:
    options = "--target", TARGET, "--precision", "w8a16", "--calibration", model.with_suffix(".calibration.npz")
    built, seconds, _ = run_inlay("build", model, *options, *shape_options(model), "-o", folder)
    verified, _, _ = run_inlay("verify", folder, "--input", model.with_suffix(".test.npz"), "--on", "emulator")
    bench, _, _ = run_inlay("bench", folder)
    return {**built["placement"], **verified["outputs"][0], **bench["estimate"], "seconds": seconds}


def _with_stock(model: Path, folder: Path) -> dict:
    script = Path(__file__).with_name("stock_quantization.py")
    printed, seconds, _ = measured(sys.executable, script, "build", model, folder, TARGET, quiet=True)
    if (folder / "placement.json").exists():
        printed, _, _ = measured(sys.executable, script, "measure", model, folder, TARGET, quiet=True)
    if not (folder / "figures.json").exists():
        raise CommandError(printed.decode(errors="replace"))
    placement = json.loads((folder / "placement.json").read_text())
    figures = json.loads((folder / "figures.json").read_text())
    return {**placement, **figures, "seconds": seconds}
