"""Find the folders of a package that each add one thing to Inlay: a vendor, or a task."""

import importlib
import pkgutil
from typing import Any


def discover(package_name: str, attribute: str) -> list[Any]:
    """The `attribute` of each of the package's folders that has one, in the order of their `rank`."""
    package = importlib.import_module(package_name)
    plugins = []
    for module in pkgutil.iter_modules(package.__path__):
        if not module.ispkg:
            continue
        folder = importlib.import_module(f"{package_name}.{module.name}")
        if hasattr(folder, attribute):
            plugins.append(getattr(folder, attribute))
    return sorted(plugins, key=lambda plugin: plugin.rank)
