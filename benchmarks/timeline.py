"""Print how busy each unit of the HTP is, and which kernels and nodes take the most cycles."""

import re
from collections import Counter
from pathlib import Path

from inlay.backends.qnn.spec import Hexagon
from inlay.backends.qnn.timeline import trace

_SHOWN = 10


def print_timeline(graph: Path, chip: Hexagon) -> None:
    _, runs = trace(graph, chip, lambda _: None)
    total = max(run.start + run.cycles for run in runs)
    units, kernels, nodes = Counter(), Counter(), Counter()
    for run in runs:
        units[run.unit] += run.cycles
        kernels[run.name] += run.cycles
        nodes[re.sub(r"\d+", "N", run.node)] += run.cycles
    print(f"  {total / 1e6:.3f} M cycles; busy:", ", ".join(f"{unit} {n / total:.0%}" for unit, n in units.items()))
    for title, counts in (("kernels", kernels), ("nodes", nodes)):
        print(f"  {title}:", ", ".join(f"{name} {n / 1e3:,.0f} k" for name, n in counts.most_common(_SHOWN)))
