"""Whether several bundles fit the NPU together. One process has one limit on what it maps, however many it opens."""

from collections.abc import Mapping

from inlay.backends.loader import Loader
from inlay.errors import InputError
from inlay.results import DeviceMemory, On

_NEXT_STEP = "serve some from another process, or build them with a lower --precision or a shorter --context-length"


def check_fit(loaders: Mapping[str, Loader], on: On) -> list[str]:
    """Refuse bundles, given by their names, that are to run on an NPU which they do not fit.

    Returns a sentence for each chip on what its bundles need. Elsewhere than on the device that is all, as they run.
    """
    if len(loaders) == 1:  # Its build has said whether it fits, and the vendor's library may spread it.
        return []
    by_chip: dict[str, dict[str, DeviceMemory]] = {}
    for name, loader in loaders.items():
        memory = loader.memory_needed()
        if memory:
            by_chip.setdefault(loader.manifest.target.name, {})[name] = memory

    sentences = []
    for chip, needs in by_chip.items():
        total = sum(memory.total for memory in needs.values())
        limit = min(memory.limit for memory in needs.values())
        shares = ", ".join(f"{name} {_megabytes(memory.total)}" for name, memory in needs.items())
        facts = f"they need {_megabytes(total)} ({shares}), and one process can map about {_megabytes(limit)}"
        if total <= limit:
            sentences.append(f"the bundles fit the NPU of {chip}: {facts}")
        elif any(loaders[name].choose_place(on) == "device" for name in needs):
            raise InputError(f"the bundles do not fit the NPU of {chip} together: {facts}.", _NEXT_STEP)
        else:
            sentences.append(f"warning: the bundles will not fit the NPU of {chip}: {facts}. There, {_NEXT_STEP}")
    return sentences


def _megabytes(count: int) -> str:
    return f"{count / 1e6:,.0f} MB"
