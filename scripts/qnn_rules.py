"""Hold the rules to Qualcomm's compiler and emulator, on generated operators and pairs of them.

python scripts/qnn_rules.py [CHIP:PRECISION...] [--draws N] [--seed N] [--repaired] [--chains N]

With --repaired, each instance is first rewritten as `build` would, and must then compile and come out right.
With --chains, the instances are that many chains of three and four operators, at the sizes of real networks.
"""

import argparse
import sys
import tempfile
from collections import Counter
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from inlay import Target
from tests.support.chain_instances import chain
from tests.support.differential import ask_the_rules, ask_the_vendor, compare, describe, repaired
from tests.support.instances import instance
from tests.support.operator_instances import draws

DEFAULT = ("8cx-gen-3:w8a16", "x-elite:w8a16", "x-elite:w8a8", "8-elite-gen-5:fp16")


def hold(chip: Target, precision: str, drawn: list[tuple], *, repair: bool) -> Counter:
    tally = Counter()
    cases = []
    for model, samples in drawn:
        tried = model
        if repair:
            tried = repaired(model, precision, chip)
        if tried:
            cases.append((describe(model), tried, samples))
        else:
            tally["left on the CPU"] += 1
    with tempfile.TemporaryDirectory() as scratch:
        findings = ask_the_vendor([(model, samples, precision) for _, model, samples in cases], chip, Path(scratch))
        for (description, model, _), vendor in zip(cases, findings, strict=True):
            rules = "right" if repair else ask_the_rules(model, precision, chip).verdict
            tally[compare(rules, vendor.verdict)] += 1
            if compare(rules, vendor.verdict) == "differ":
                print(f"  {description}: the rules say {rules}; {vendor.verdict} ({vendor.detail[-60:]})", flush=True)
    return tally


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("settings", nargs="*", default=DEFAULT)
    parser.add_argument("--draws", type=int, default=4, help="of each operator; those with many attributes get more")
    parser.add_argument("--seed", type=int, default=1000)
    parser.add_argument("--repaired", action="store_true")
    parser.add_argument("--chains", type=int, default=0, metavar="N")
    arguments = parser.parse_args()
    for index, setting in enumerate(arguments.settings):
        name, _, precision = setting.partition(":")
        print(f"{name} at {precision}", flush=True)
        drawn = []
        if arguments.chains:
            first = arguments.seed + index * arguments.chains
            for seed in range(first, first + arguments.chains):
                sketch, output = chain(seed)
                drawn.append((sketch.model(output), sketch.samples))
        else:
            first = arguments.seed + index * arguments.draws
            for kind, seed in draws(first, arguments.draws):
                drawn.append(instance(kind, seed))
        tally = hold(Target.load(name), precision, drawn, repair=arguments.repaired)
        counts = ", ".join(f"{count:,} {outcome}" for outcome, count in tally.most_common())
        print(f"  {len(drawn):,} instances: {counts}; {1 - tally['differ'] / len(drawn):.1%} do not differ", flush=True)


if __name__ == "__main__":
    main()
