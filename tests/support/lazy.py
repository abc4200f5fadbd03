"""A module that is imported when a test first uses it, so that collecting the tests stays quick."""

import pytest


class LazyModule:
    """A test that uses it is skipped if it is not installed."""

    def __init__(self, name):
        self._name = name

    def __getattr__(self, attribute):
        # pytest looks for fixtures and tests by such attributes, on everything that a test file names.
        if attribute.startswith("_"):
            raise AttributeError(attribute)
        return getattr(pytest.importorskip(self._name), attribute)

    def __dir__(self):
        return dir(pytest.importorskip(self._name))
