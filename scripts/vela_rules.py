"""Hold the Ethos-U rules to Vela on drawn operators, and list where they differ.

python scripts/vela_rules.py [--first SEED] [--count N]
"""

import argparse
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

import inlay
from tests.support.differential import describe
from tests.support.instances import instance
from tests.support.micro_differential import both_verdicts, written
from tests.support.operator_instances import draws

TARGETS = ("ethos-u55-128", "ethos-u65-256", "ethos-u85-256")


def compare(target: inlay.Target, kind: str, seed: int) -> str | None:
    """Empty if they agree, and None if int8 TFLite cannot hold it."""
    model, samples = instance(kind, seed)
    with tempfile.TemporaryDirectory() as scratch:
        file = written(model, samples, target, Path(scratch), repaired=False)
        if file is None:
            return None
        try:
            rules, vela = both_verdicts(file, target)
        except inlay.VendorError as error:
            return f"{describe(model)}\n  {error.cause}"
    if set(rules) == set(vela):
        return ""
    return f"{describe(model)}\n  rules: {[*rules.values()]}\n  Vela: {[*vela.values()]}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--first", type=int, default=100)
    parser.add_argument("--count", type=int, default=4)
    arguments = parser.parse_args()
    for index, name in enumerate(TARGETS):
        target = inlay.Target.load(name)
        drawn = draws(arguments.first + index * arguments.count, arguments.count)
        with ThreadPoolExecutor(2) as pool:
            futures = [pool.submit(compare, target, kind, seed) for kind, seed in drawn]
        agreed = 0
        differed = 0
        for future in futures:
            difference = future.result()
            if difference:
                print(difference)
                differed += 1
            elif difference is not None:
                agreed += 1
        print(f"{target.name}: {agreed} of {agreed + differed} agree", flush=True)


if __name__ == "__main__":
    main()
