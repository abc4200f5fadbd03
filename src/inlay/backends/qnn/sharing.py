"""Decide which stages go into one context binary: only those that have weights in common.

The emulator cannot load a binary with shared weights, so every other stage gets a binary of its own. A component is
shared whole or not at all, as the provider hands a model parked graphs only if it has all that the model needs.
"""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import onnx_ir as ir

from inlay.backends.qnn.jobs import BINARY_SUFFIX
from inlay.backends.qnn.spec import Hexagon
from inlay.bundle.manifest import Manifest, StoredStage

# More than this fraction of the weights must be in common, as unrelated graphs can have the same table of zeros.
_WORTH_SHARING = 0.05

# These are the bytes of each weight, by its data file and its offset there. A file holds equal weights once.
_Weights = Mapping[tuple[str, int | None], int]


def with_binaries_assigned(manifest: Manifest, folder: Path, chip: Hexagon) -> Manifest:
    # A model whose graphs must share their weights has chosen its binaries itself.
    stages: dict[str, list[StoredStage]] = {}
    for name in manifest.components_with_own_weights:
        stages[name] = [stage for stage in manifest.components[name].stages if stage.binary]
    groups = []
    if chip.can_share_weights or manifest.backend == "gpu":
        groups = _groups(stages, folder)
    binaries = _binary_names(stages, groups)

    components = dict(manifest.components)
    for name in stages:
        assigned = []
        for stage in components[name].stages:
            if stage.binary:
                assigned.append(stage.changed(binary=binaries[stage.portable]))
            else:
                assigned.append(stage)
        components[name] = components[name].changed(stages=tuple(assigned))
    return manifest.changed(components=components)


def _binary_names(stages: Mapping[str, Sequence[StoredStage]], groups: Sequence[Sequence[str]]) -> dict[str, str]:
    """The binary of each stage, by its portable file. A binary is named after its first stage."""
    names: dict[str, str] = {}
    for component_stages in stages.values():
        for stage in component_stages:
            if not names:
                # The bundle's first binary, which is usually its only one, gets a short name.
                names[stage.portable] = "npu" + BINARY_SUFFIX
            elif stage.portable not in names:
                names[stage.portable] = str(stage.compiled).removesuffix(".onnx") + BINARY_SUFFIX
    for group in groups:
        first_stage = stages[group[0]][0]
        for component in group:
            for stage in stages[component]:
                names[stage.portable] = names[first_stage.portable]
    return names


def _weights_of(graph: Path) -> _Weights:
    weights = {}
    for value in ir.load(graph).graph.initializers.values():
        tensor = value.const_value
        if isinstance(tensor, ir.ExternalTensor):
            weights[str(tensor.location), tensor.offset] = tensor.nbytes
    return weights


def _groups(stages: Mapping[str, Sequence[StoredStage]], folder: Path) -> list[list[str]]:
    """The components that share a binary, in their own order. One alone has weights in common between its stages."""
    stage_weights = {}
    component_weights = {}
    for name, component_stages in stages.items():
        stage_weights[name] = [_weights_of(folder / stage.portable) for stage in component_stages]
        component_weights[name] = _union(stage_weights[name])

    # Each component joins, and so merges, every group with which it has weights in common.
    groups: list[list[str]] = []
    for name, weights in component_weights.items():
        members = {name}
        unrelated = []
        for group in groups:
            if any(_overlap(weights, component_weights[other]) for other in group):
                members.update(group)
            else:
                unrelated.append(group)
        merged = [component for component in stages if component in members]
        groups = [*unrelated, merged]
    return [group for group in groups if len(group) > 1 or _repeats(stage_weights[group[0]])]


def _union(stages: Iterable[_Weights]) -> _Weights:
    weights: dict[tuple[str, int | None], int] = {}
    for stage in stages:
        weights.update(stage)
    return weights


def _overlap(one: _Weights, other: _Weights) -> bool:
    common_bytes = sum(one[place] for place in one.keys() & other.keys())
    smaller_bytes = min(sum(one.values()), sum(other.values()))
    return common_bytes > _WORTH_SHARING * smaller_bytes


def _repeats(stages: Sequence[_Weights]) -> bool:
    """Whether the stages hold enough of the same weights for one binary to be worth it."""
    bytes_apart = 0
    for stage in stages:
        bytes_apart += sum(stage.values())
    bytes_together = sum(_union(stages).values())
    return bytes_apart - bytes_together > _WORTH_SHARING * bytes_together
