"""The back ends, and the chips that they know. This is the one place where a chip's family is looked at."""

from __future__ import annotations

import contextlib
import difflib
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pydantic import ValidationError

from inlay.backends.backend import Backend
from inlay.bundle.manifest import known_fields
from inlay.errors import InputError, describe_invalid
from inlay.files import read_toml
from inlay.plugins import discover
from inlay.targets.spec import Chip

if TYPE_CHECKING:
    from inlay.backends.loader import Loader
    from inlay.backends.toolchain import Toolchain
    from inlay.bundle.folder import Bundle

_FROM_A_PRINTED_SPEC = "start from the spec that `inlay targets NAME --toml` prints"


class UnknownTargetError(InputError):
    pass


class Target(Chip):
    """A chip that Inlay can build for. Each family adds its own fields."""

    @classmethod
    def load(cls, name_or_file: str | os.PathLike[str]) -> Target:
        """The built-in chip of this name or alias, or the spec in a `.toml` file."""
        name = os.fspath(name_or_file)
        if name.lower().endswith(".toml"):
            return parse_spec(read_toml(Path(name).expanduser(), _FROM_A_PRINTED_SPEC), name)
        return _built_in_target(name)


def _built_in_target(name: str) -> Target:
    brands = [backend.brand for backend in backends() if backend.brand]
    known = {}
    for chip in built_in_targets():
        for label in (chip.name, *chip.aliases):
            known[_lookup_key(label, brands)] = chip
    wanted = _lookup_key(name, brands)
    if wanted in known:
        return known[wanted]

    for backend in backends():
        for label, refusal in backend.unsupported().items():
            if _lookup_key(label, brands) == wanted:
                raise refusal

    # Several of the nearest keys may be aliases of one chip.
    nearest_keys = difflib.get_close_matches(wanted, known, n=5, cutoff=0.0)
    nearest_names = list(dict.fromkeys(known[key].name for key in nearest_keys))
    raise UnknownTargetError(
        f'there is no target "{name}". The nearest are {", ".join(nearest_names[:3])}.',
        "see `inlay targets` for them all, or give a .toml file that describes your chip",
    )


def _lookup_key(label: str, brands: list[str]) -> str:
    """A key that is the same for "Snapdragon 8+ Gen 1", "snapdragon-8-plus-gen-1" and "8+gen1"."""
    label = label.strip().lower().replace("+", "plus")
    without_brand = re.sub(f"^({'|'.join(brands)})", "", label)
    return re.sub("[^a-z0-9]", "", without_brand)


def backends() -> list[Backend[Any]]:
    return discover("inlay.backends", "BACKEND")


def built_in_targets() -> tuple[Target, ...]:
    chips: list[Target] = []
    for backend in backends():
        chips += backend.chips
    return tuple(chips)


def find_target(name: str) -> Target:
    """Like `Target.load`, but a vendor's installed tools have the last word on any chip that is not from a file."""
    if name.lower().endswith(".toml"):
        return Target.load(name)
    built_in = None
    with contextlib.suppress(UnknownTargetError):
        built_in = Target.load(name)
    for backend in backends():
        spec = backend.installed_spec(name, built_in)
        if spec:
            return parse_spec(spec, "the spec from the vendor's tools")
    if built_in is not None:
        return built_in
    # Nobody knows the name, so this raises the error that says so.
    return Target.load(name)


def parse_spec(spec: Mapping[str, Any], where: str) -> Target:
    try:
        chip: Target = _backend_of(spec.get("family"), where).spec.model_validate(spec)
    except ValidationError as error:
        raise InputError(f"in {where}, {describe_invalid(error)}.", _FROM_A_PRINTED_SPEC) from None
    return chip


def chip_of(bundle: Bundle) -> Target:
    """The bundle's target, without the fields that a later release added."""
    stored = bundle.manifest.target
    spec = _backend_of(stored.family, f"the target of {bundle.folder}", "upgrade Inlay").spec
    chip: Target = bundle.parse(spec, known_fields(spec, stored.model_dump()))
    return chip


def columns_of(chip: Chip) -> dict[str, str]:
    return {"name": chip.name, **_backend_of(chip.family).columns(chip)}


def toolchain_for(chip: Chip) -> Toolchain:
    return _backend_of(chip.family).toolchain(chip)


def loader_for(bundle: Bundle) -> Loader:
    chip = chip_of(bundle)
    return _backend_of(chip.family).loader(chip, bundle)


def _backend_of(family: object, where: str = "the target", next_step: str | None = None) -> Backend[Any]:
    by_family = {backend.family: backend for backend in backends()}
    if isinstance(family, str) and family in by_family:
        return by_family[family]
    if family is None:
        found = "missing"
    else:
        found = repr(family)[:40]
    raise InputError(f'in {where}, "family" is {found}.', next_step or f"set it to one of {', '.join(by_family)}")
