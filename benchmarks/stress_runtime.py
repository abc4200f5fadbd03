"""Run many sessions against many short-lived threads on Qualcomm's emulator, and watch memory and descriptors.

python benchmarks/stress_runtime.py [--sessions 32] [--threads 64] [--runs 20000]
"""

import argparse
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from tests.support.networks import all_samples, build, perceptron, saved
from tests.support.stress import stress

MOST_GROWTH = 0.05


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name, default in (("sessions", 32), ("threads", 64), ("runs", 20_000), ("seed", 0)):
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--on", default="emulator")
    started = time.perf_counter()
    rounds = []
    with tempfile.TemporaryDirectory() as scratch:
        model = saved(perceptron, Path(scratch))
        for state in stress(build(model).output, all_samples(model), **vars(parser.parse_args())):
            rounds.append(state)
            held = f"{state.resident_bytes / 2**20:,.0f} MiB  {state.descriptors} descriptors  {state.threads} threads"
            print(f"{state.runs:>7,} runs  {state.wrong} wrong  {held}", flush=True)
    warm = rounds[len(rounds) // 4]
    last = rounds[-1]
    wrong = sum(state.wrong for state in rounds)
    growth = last.resident_bytes / warm.resident_bytes - 1
    print(
        f"{last.runs:,} runs in {time.perf_counter() - started:.0f} s, {wrong} wrong. After the first quarter, "
        f"memory grew by {growth:.1%} and descriptors by {last.descriptors - warm.descriptors}."
    )
    return int(bool(wrong) or growth > MOST_GROWTH or last.descriptors > warm.descriptors)


if __name__ == "__main__":
    sys.exit(main())
