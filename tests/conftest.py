import os
import shutil
import sys
import types

import pytest

import networks
import tiny
from helpers import build
from inlay.backends.qnn import rules

# What `import_torchvision` does where it must, but without importing PyTorch into every test's process.
sys.modules["torchvision._meta_registrations"] = types.ModuleType("torchvision._meta_registrations")


@pytest.fixture(scope="session", autouse=True)
def logs_and_cache_in_scratch_folders(tmp_path_factory):
    os.environ["INLAY_LOG_DIR"] = str(tmp_path_factory.mktemp("logs"))
    os.environ["INLAY_CACHE_DIR"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture
def empty_cache(tmp_path_factory, monkeypatch):
    """For a test that needs a build to do its work, and not to find it done."""
    folder = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("INLAY_CACHE_DIR", str(folder))
    return folder


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    """A tiny Llama that no test changes."""
    return tiny.write_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="session")
def built(model, tmp_path_factory):
    return build(model, tmp_path_factory.mktemp("built") / "bundle")


@pytest.fixture(scope="session")
def network(tmp_path_factory):
    """A tiny ONNX model's bundle that no test changes, and its samples."""
    model = networks.saved(networks.perceptron, tmp_path_factory.mktemp("network"))
    return networks.build(model).output, networks.all_samples(model)


@pytest.fixture
def bundle(built, tmp_path):
    """A copy, in another place, that the test may change."""
    return shutil.copytree(built.output, tmp_path / "bundle")


@pytest.fixture
def without_rules(monkeypatch):
    """The rules as if they knew no limit, so that only the compiler and the emulator can object."""
    monkeypatch.setattr(rules, "RULES", [])
