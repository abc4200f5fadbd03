"""The fixtures that tests of every folder use."""

import os
import shutil
import sys
import types

import pytest

from inlay.backends.micro.tflm_check import TflmCheck
from inlay.backends.micro.tflm_runs import steps_apart
from inlay.backends.qnn import rules
from tests.support import networks, tiny
from tests.support.language_models import build
from tests.support.vendors import MOST_STEPS

pytest_plugins = ["tests.support.markers"]

# What `import_torchvision` does where it must, but without importing PyTorch into every test's process.
sys.modules["torchvision._meta_registrations"] = types.ModuleType("torchvision._meta_registrations")


_IMPORTED_BY_COLLECTION = pytest.StashKey[set]()


def pytest_collection_finish(session):
    session.stash[_IMPORTED_BY_COLLECTION] = set(sys.modules)


@pytest.fixture
def imported_by_collection(request):
    return request.session.stash[_IMPORTED_BY_COLLECTION]


@pytest.fixture(scope="session", autouse=True)
def logs_and_cache_in_scratch_folders(tmp_path_factory):
    os.environ["INLAY_LOG_DIR"] = str(tmp_path_factory.mktemp("logs"))
    os.environ["INLAY_CACHE_DIR"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def every_int8_file_runs_on_tflm(monkeypatch):
    """A build is content if the CPU's operators run. The files that the tests build must run whole, and as on LiteRT,
    unless they hold a custom operator or uint8, for which there are no kernels."""
    judgement = TflmCheck.judgement

    def strictly(check, results):
        found = judgement(check, results)
        if check.whole and check.values and not (found and found.is_a_fault):
            assert results[-1].outputs, results[-1].complaint
            expected = [[run[tensor] for tensor in check.whole.outputs] for run in check.values]
            assert steps_apart(results[-1].outputs, expected, check.whole) <= MOST_STEPS
        return found

    monkeypatch.setattr(TflmCheck, "judgement", strictly)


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
def built(compiler, model, tmp_path_factory):
    return build(model, tmp_path_factory.mktemp("built") / "bundle")


@pytest.fixture(scope="session")
def network(compiler, tmp_path_factory):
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
