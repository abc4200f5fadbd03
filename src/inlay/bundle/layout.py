"""The names that a new bundle gives its files. Readers take them from the manifest."""

import itertools
import re
from collections.abc import Collection

MANIFEST = "inlay.json"
RECIPE = "recipe.toml"
PORTABLE = "portable/"
PORTABLE_DATA = f"{PORTABLE}weights.data"
CPU_DATA = "cpu.data"  # the weights of stages that stay on the CPU
TABLES_DATA = "prepare.data"  # a decoder's embedding and RoPE tables
PREDICTIONS = "predictions.npz"  # the built-in text and a decoder's predictions on it, from which drafts start


def graph_name(wanted: str, taken: Collection[str]) -> str:
    """A name like `wanted` that any file system can hold, and that is not `taken` even where case is ignored."""
    stem = re.sub(r"[^A-Za-z0-9_-]+", "_", wanted)[:60] or "model"
    names = itertools.chain([stem], (f"{stem}-{number}" for number in itertools.count(2)))
    return next(name for name in names if name.lower() not in map(str.lower, taken))
