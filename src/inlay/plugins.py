"""Find the folders of a package that each add one thing to Inlay: a vendor, or a task."""

import importlib
import pkgutil
from types import ModuleType
from typing import Any


def discover(package: ModuleType, attribute: str) -> list[Any]:
    """The `attribute` of each of the package's folders that has one, in the order of their `rank`."""
    names = (f"{package.__name__}.{each.name}" for each in pkgutil.iter_modules(package.__path__) if each.ispkg)
    found = (getattr(importlib.import_module(name), attribute, None) for name in names)
    return sorted(filter(None, found), key=lambda each: each.rank)
