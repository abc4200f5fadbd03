"""What a vendor's folder offers, as the `BACKEND` of its `__init__.py`."""

from __future__ import annotations

import functools
import tomllib
from abc import ABC, abstractmethod
from importlib import resources
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from inlay.errors import InputError
from inlay.targets.spec import Chip

if TYPE_CHECKING:
    from inlay.backends.loader import Loader
    from inlay.backends.toolchain import Toolchain
    from inlay.bundle.folder import Bundle

Spec = TypeVar("Spec", bound=Chip)


class Backend(ABC, Generic[Spec]):
    """Listing chips must not load a vendor's libraries, nor running a bundle the build steps. So a back end imports
    its `Toolchain` and its `Loader` inside the methods that return them."""

    family: str  # as a spec names it
    spec: type[Spec]
    rank = 100  # its place in lists
    brand = ""  # a word that may be left off the start of its chips' names
    packages: tuple[str, ...] = ()  # whose versions `inlay doctor` gives

    @functools.cached_property
    def table(self) -> dict[str, Any]:
        """The `chips.toml` of the vendor's folder."""
        return tomllib.loads(resources.files(type(self).__module__).joinpath("chips.toml").read_text(encoding="utf-8"))

    @functools.cached_property
    def chips(self) -> tuple[Spec, ...]:
        return tuple(map(self.spec.model_validate, self.table["chip"]))

    @abstractmethod
    def columns(self, chip: Spec) -> dict[str, str]:
        """What `inlay targets` shows of a chip, by heading."""

    @abstractmethod
    def toolchain(self, chip: Spec) -> Toolchain: ...

    @abstractmethod
    def loader(self, chip: Spec, bundle: Bundle) -> Loader: ...

    def unsupported(self) -> dict[str, InputError]:
        """The vendor's chips that Inlay cannot build for, each with the refusal that says why."""
        return {}

    def installed_spec(self, name: str, built_in: Chip | None) -> dict[str, Any] | None:
        """The spec of the chip of this name as the vendor's installed tools give it, where they do."""
        return None
