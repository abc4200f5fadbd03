"""The chips that Inlay knows. Where NXP's converter is installed, a Neutron's spec is read from it."""

from __future__ import annotations

from inlay.backends.neutron import compile as neutron
from inlay.targets import Chip, Neutron, Target, built_in_targets
from inlay.targets.spec import UnknownTargetError, parse_spec


def find_targets(name: str | None) -> tuple[Chip, ...]:
    return built_in_targets() if name is None else (find_target(name),)


def find_target(name: str) -> Chip:
    """A target file stands as it is written."""
    try:
        chip = Target.load(name)
    except UnknownTargetError:
        spec = neutron.read_spec([name]) if name.isascii() and name.isalnum() and neutron.version() else None
        if spec is None:
            raise
        chip = next(each for each in built_in_targets() if isinstance(each, Neutron))  # for the sizes of memory
    else:
        is_asked = isinstance(chip, Neutron) and not name.lower().endswith(".toml") and neutron.version()
        spec = neutron.read_spec([chip.name]) if is_asked else None
    return parse_spec(chip.model_dump() | spec, "the spec from NXP's converter") if spec else chip
