"""Which of Inlay's modules imports which, counting imports inside functions and under `TYPE_CHECKING`."""

import functools

import pytest


@functools.cache
def import_graph():
    grimp = pytest.importorskip("grimp")
    return grimp.build_graph("inlay", cache_dir=None)
