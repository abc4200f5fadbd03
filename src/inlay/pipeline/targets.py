"""`inlay targets`: the chips that Inlay knows."""

from collections.abc import Iterable

from inlay.backends.registry import Target, built_in_targets, columns_of, find_target


def find_targets(name: str | None) -> tuple[Target, ...]:
    if name is None:
        return built_in_targets()
    return (find_target(name),)


def target_rows(chips: Iterable[Target]) -> list[dict[str, str]]:
    return list(map(columns_of, chips))
