"""Hold `--precision auto` to each fixed precision, on the models of `network_models.py`.

    python benchmarks/auto_precision.py FOLDER [NAME...] [--on cpu|emulator] [--precision NAME]...

It exits with status 1 if a fixed precision is both faster and more accurate than auto.
"""

import argparse
import sys
import tempfile
from pathlib import Path

from inlay.report.terminal import table
from measure import inlay
from network_models import shape_options

HEADER = ("model", "asked", "chosen", "verdict", "SQNR", "cycles", "build", "peak memory")
PRECISIONS = ("w8a8", "w8a16", "fp16", "auto")


def figures(model: Path, precision: str, on: str) -> dict:
    options = "--target", "x-elite", "--precision", precision, "--calibration", model.with_suffix(".calibration.npz")
    with tempfile.TemporaryDirectory() as folder:
        built, seconds, peak = inlay("build", model, *options, *shape_options(model), "-o", folder)
        verified, *_ = inlay("verify", folder, "--input", model.with_suffix(".test.npz"), "--on", on)
        cycles = inlay("bench", folder)[0]["estimate"]["cycles"]
    sqnr = min(output["sqnr_db"] for output in verified["outputs"])
    shown = f"{sqnr:.1f} dB", f"{cycles / 1e6:.3f} M", f"{seconds:.0f} s", f"{peak / 2**30:.2f} GiB"
    row = model.stem, precision, built["precision"], verified["verdict"], *shown
    print(*row, built["seconds"], sep="  ", file=sys.stderr)
    return {"sqnr": sqnr, "cycles": cycles, "row": row}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", default=["minilm", "resnet50", "vit"])
    parser.add_argument("--on", choices=("cpu", "emulator"), default="cpu")
    parser.add_argument("--precision", choices=PRECISIONS, action="append")
    arguments = parser.parse_args()
    rows = [HEADER]
    beaten = []
    for name in arguments.names:
        model = arguments.folder / f"{name}.onnx"
        found = {}
        for precision in arguments.precision or PRECISIONS:
            found[precision] = figures(model, precision, arguments.on)
            rows.append(found[precision]["row"])
        if "auto" not in found:
            continue
        auto = found["auto"]
        for other in found.values():
            if other["cycles"] < auto["cycles"] and other["sqnr"] > auto["sqnr"]:
                beaten.append(name)
    print(table(rows))
    if beaten:
        sys.exit(f"A fixed precision is both faster and more accurate than auto on {', '.join(beaten)}.")


if __name__ == "__main__":
    main()
