"""Time a build step by step, with the peak memory of its whole process tree, and measure what sharing saves.

python benchmarks/build.py [MODEL] [--target CHIP] [-o DIR]
"""

import argparse
import os
import tempfile
from pathlib import Path

from inlay.backends.qnn.compile import compile_apart
from inlay.bundle.folder import Bundle
from measure import inlay


def bytes_compiled_apart(bundle: Bundle, scratch: Path) -> int:
    for graph in bundle.manifest.llm.graphs:
        compile_apart(bundle.folder / graph.portable, scratch, bundle.manifest.target, lambda _amount: None)
    return sum(path.stat().st_size for path in scratch.glob("*.bin"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--target", default="snapdragon-x-elite")
    parser.add_argument("-o", "--output", type=Path, help="keep the bundle here")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        output = arguments.output or Path(scratch) / "bundle"
        report, wall, peak = inlay("build", arguments.model, "--target", arguments.target, "-o", output)
        apart = bytes_compiled_apart(Bundle.open(output), Path(scratch))

    steps, shared = report["seconds"], report["bytes"]["binaries"]
    working = wall - steps.get("download", 0)
    rows = {
        "start-up": f"{wall - steps.pop('total'):.1f} s",
        **{name: f"{seconds:.1f} s" for name, seconds in steps.items()},
        "all, download aside": f"{working:.1f} s",
        "before the compiler": f"{working - steps['compile'] - steps['write the bundle']:.1f} s",
        "peak memory": f"{peak / 2**30:.2f} GiB",
        "shared binaries": f"{shared / 1e6:.1f} MB",
        "compiled apart": f"{apart / 1e6:.1f} MB",
        "shared / apart": f"{shared / apart:.3f}",
        "device files": f"{report['bytes']['device'] / 1e6:.1f} MB",
    }
    print(f"{arguments.model} for {arguments.target}, on {os.cpu_count()} cores")
    for name, value in rows.items():
        print(f"{name:<24}{value:>10}")


if __name__ == "__main__":
    main()
