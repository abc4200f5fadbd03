"""`inlay targets`: the chips that Inlay knows."""

from __future__ import annotations

from inlay.targets import Target, built_in_targets


def find_targets(name: str | None) -> tuple[Target, ...]:
    return built_in_targets() if name is None else (Target.load(name),)
