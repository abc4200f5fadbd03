"""What the back ends share whose compiler takes an int8 TFLite file, for a microcontroller. It is no vendor itself."""

from __future__ import annotations

from typing import TYPE_CHECKING

from inlay.backends.backend import Backend, Spec

if TYPE_CHECKING:
    from inlay.backends.loader import Loader
    from inlay.bundle.folder import Bundle


class MicroBackend(Backend[Spec]):
    def loader(self, chip: Spec, bundle: Bundle) -> Loader:
        from inlay.backends.micro.loader import MicroLoader

        return MicroLoader(bundle)
