"""Decide which stages go into one context binary: only those that have weights in common.

The emulator cannot load a binary with shared weights, so every other stage gets a binary of its own. A component is
shared whole or not at all, as the provider hands a model parked graphs only if it has all that the model needs.
"""

import itertools
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import onnx_ir as ir

from inlay.backends.qnn.jobs import BINARY_SUFFIX
from inlay.backends.qnn.spec import Hexagon
from inlay.bundle.manifest import Manifest, StoredStage

_WORTH_SHARING = 0.05  # of the weights. Unrelated graphs can have a table of zeros in common.

_Weights = Mapping[tuple[str, int | None], int]  # bytes, by their place in a data file, which holds equal ones once


def with_binaries_assigned(manifest: Manifest, folder: Path, chip: Hexagon) -> Manifest:
    # A model whose graphs must share their weights has chosen its binaries itself.
    stages = {}
    for name in manifest.components_with_own_weights:
        stages[name] = [stage for stage in manifest.components[name].stages if stage.binary]
    weights = {name: [_weights_of(folder / stage.portable) for stage in each] for name, each in stages.items()}
    groups = _groups(weights) if chip.can_share_weights or manifest.backend == "gpu" else []
    together = {stage.portable: stages[group[0]][0] for group in groups for name in group for stage in stages[name]}
    first = next(itertools.chain.from_iterable(stages.values()), None)

    def assigned(stage: StoredStage) -> StoredStage:
        if not stage.binary:
            return stage
        leader = together.get(stage.portable, stage)
        own_name = str(leader.compiled).removesuffix(".onnx") + BINARY_SUFFIX
        return stage.changed(binary="npu" + BINARY_SUFFIX if leader == first else own_name)

    components = dict(manifest.components)
    for name in stages:
        components[name] = components[name].changed(stages=tuple(map(assigned, components[name].stages)))
    return manifest.changed(components=components)


def _weights_of(graph: Path) -> _Weights:
    tensors = (value.const_value for value in ir.load(graph).graph.initializers.values())
    return {(str(each.location), each.offset): each.nbytes for each in tensors if isinstance(each, ir.ExternalTensor)}


def _groups(weights: Mapping[str, Sequence[_Weights]]) -> list[list[str]]:
    """The components that share a binary, in their own order. One alone has weights in common between its stages."""
    whole = {name: _union(stages) for name, stages in weights.items()}
    groups: list[list[str]] = []
    for name in weights:
        related = [group for group in groups if any(_overlap(whole[name], whole[other]) for other in group)]
        members = {name, *(other for group in related for other in group)}
        groups = [*(group for group in groups if group not in related), [each for each in weights if each in members]]
    return [group for group in groups if len(group) > 1 or _repeats(weights[group[0]])]


def _union(stages: Iterable[_Weights]) -> _Weights:
    return {place: size for stage in stages for place, size in stage.items()}


def _overlap(one: _Weights, other: _Weights) -> bool:
    common = sum(one[place] for place in one.keys() & other.keys())
    return common > _WORTH_SHARING * min(sum(one.values()), sum(other.values()))


def _repeats(stages: Sequence[_Weights]) -> bool:
    sizes = _union(stages)
    uses = Counter(place for stage in stages for place in stage)
    return sum(sizes[place] * (count - 1) for place, count in uses.items()) > _WORTH_SHARING * sum(sizes.values())
