"""Build the models of `network_models.py` with Inlay and with stock ONNX Runtime, and compare them on the emulator.

python benchmarks/networks.py FOLDER [NAME...] [--only inlay|stock] [--precision w8a16] [--target CHIP]
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path

from inlay.report.terminal import table
from measure import inlay, measured
from network_models import MODELS, shape_options

HEADER = ("model", "built by", "CPU nodes", "partitions", "SQNR", "cosine", "cycles", "build", "peak memory")


def with_inlay(model: Path, folder: Path, target: str, precision: str) -> dict:
    options = "--target", target, "--precision", precision, "--calibration", model.with_suffix(".calibration.npz")
    built, seconds, peak = inlay("build", model, *options, *shape_options(model), "-o", folder)
    verified, *_ = inlay("verify", folder, "--input", model.with_suffix(".test.npz"), "--on", "emulator")
    estimate = inlay("bench", folder)[0]["estimate"]
    return {**built["placement"], **verified["outputs"][0], **estimate, "seconds": seconds, "peak": peak}


def with_stock(model: Path, folder: Path, target: str, _precision: str) -> dict:
    script = Path(__file__).with_name("stock_quantization.py")
    printed, seconds, peak = measured(sys.executable, script, "build", model, folder, target, quiet=True)
    if (folder / "placement.json").exists():
        printed, *_ = measured(sys.executable, script, "measure", model, folder, target, quiet=True)
    if not (folder / "figures.json").exists():
        return {"error": printed.decode(errors="replace").strip().splitlines()[-1][-200:]}
    placement = json.loads((folder / "placement.json").read_text())
    figures = json.loads((folder / "figures.json").read_text())
    return {**placement, **figures, "seconds": seconds, "peak": peak}


def cells(found: dict) -> tuple[str, ...]:
    if "error" in found:
        print(found["error"], file=sys.stderr)
        return "fails", *"------"
    return (
        str(found["cpu_nodes"]),
        str(found["partitions"]),
        f"{found['sqnr_db']:.1f} dB",
        f"{found['cosine']:.4f}",
        f"{found['cycles'] / 1e6:.3f} M",
        f"{found['seconds']:.0f} s",
        f"{found['peak'] / 2**30:.2f} GiB",
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", default=list(MODELS))
    parser.add_argument("--only", choices=("inlay", "stock"))
    parser.add_argument("--precision", default="w8a16", help="Inlay's; stock is always w8a16")
    parser.add_argument("--target", default="snapdragon-x-elite")
    arguments = parser.parse_args()
    rows = [HEADER]
    for name in arguments.names:
        model = arguments.folder / f"{name}.onnx"
        for tool, build in (("inlay", with_inlay), ("stock", with_stock)):
            if arguments.only not in (None, tool):
                continue
            with tempfile.TemporaryDirectory() as scratch:
                found = build(model, Path(scratch), arguments.target, arguments.precision)
            rows.append((name, tool, *cells(found)))
            print(*rows[-1], sep="  ", file=sys.stderr)
    print(table(rows))


if __name__ == "__main__":
    main()
