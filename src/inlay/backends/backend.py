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
    """One vendor's chips, and the way to its toolchain and its loader.

    Listing chips must not load a vendor's libraries, and running a bundle must not load the build steps. So a back
    end imports its `Toolchain` and its `Loader` inside the methods that return them.
    """

    # A chip's spec names its back end by this.
    family: str
    spec: type[Spec]
    # Back ends are listed in the order of their ranks.
    rank = 100
    # This word may be left off the start of the chips' names.
    brand = ""
    # `inlay doctor` gives the versions of these packages.
    packages: tuple[str, ...] = ()

    @functools.cached_property
    def table(self) -> dict[str, Any]:
        """The `chips.toml` of the vendor's folder."""
        folder = resources.files(type(self).__module__)
        return tomllib.loads(folder.joinpath("chips.toml").read_text(encoding="utf-8"))

    @functools.cached_property
    def chips(self) -> tuple[Spec, ...]:
        return tuple(self.spec.model_validate(entry) for entry in self.table["chip"])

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
