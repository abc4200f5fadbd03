"""Whatever stops a build, the earlier bundle stays whole and nothing is left beside it."""

import errno
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

import inlay
from inlay.backends.qnn import child, toolchain
from inlay.bundle import staging
from inlay.bundle.folder import Bundle
from inlay.bundle.layout import is_bundles_name
from inlay.bundle.replacing import refuse_to_lose
from inlay.graph.store import WeightStore
from tests.support import networks
from tests.support.commands import INLAY
from tests.support.folders import snapshot
from tests.support.language_models import build
from tests.support.places import ROOT
from tests.support.vendors import needs_emulator

pytestmark = pytest.mark.usefixtures("empty_cache")
posix_only = pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals")


def staged(folder):
    return staging.staged(folder, lambda destination: refuse_to_lose(destination, (), staging.OTHER_OUTPUT))


@pytest.fixture
def earlier(bundle):
    before = snapshot(bundle)
    yield bundle
    assert snapshot(bundle) == before
    assert list(bundle.parent.iterdir()) == [bundle]


def is_a_worker(child):
    try:
        return "-m" in child.cmdline()[:3]
    except psutil.NoSuchProcess:  # It was another child, which has just ended.
        return False


@pytest.fixture
def compiling(model, earlier):
    """A real `inlay build` over the earlier bundle, and its compiler process, once that has started."""
    command = [*INLAY, "build", str(model), "--target", "SM8650", "-o", str(earlier)]
    # A suite that was started in the background ignores SIGINT, and its children would inherit that.
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    parent = psutil.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
    signal.signal(signal.SIGINT, handler)
    with parent:
        assert any(line.startswith("compile") for line in parent.stderr)
        while not (workers := [child for child in parent.children() if is_a_worker(child)]):
            assert parent.poll() is None
        while not workers[0].cwd().endswith(".inlay-new"):  # It goes there once it has its job.
            assert parent.poll() is None
        yield parent, workers[0]


def only_message(process):
    lines = process.stderr.read().splitlines()
    assert [line.split()[0] for line in lines] == ["error:", "next:"]
    assert process.stdout.read() == ""
    return lines[0]


@pytest.mark.slow_after(1)
@posix_only
@pytest.mark.parametrize(("stop", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, 143)])
def test_an_interrupt(compiling, stop, status):
    parent, worker = compiling
    parent.send_signal(stop)
    assert "interrupted" in only_message(parent)
    assert parent.wait() == status
    assert not worker.is_running()


@pytest.mark.slow
@posix_only
@pytest.mark.parametrize(("cause", "message"), [("SIGSEGV", "crashed (Segmentation"), ("SIGKILL", "lack of memory")])
def test_a_crash_in_the_compiler(compiling, cause, message):
    parent, worker = compiling
    worker.send_signal(getattr(signal, cause))
    assert message in only_message(parent)
    assert parent.wait() == 3


@pytest.mark.slow
def test_a_compiler_that_ends_quietly_with_nothing(model, earlier, monkeypatch):
    monkeypatch.setattr(child, "WORKER_COMMAND", (sys.executable, "-c", "print('chatter')"))
    with pytest.raises(inlay.VendorError, match="without writing a binary"):
        build(model, earlier)


def test_a_disk_that_is_full_from_the_start(model, earlier, monkeypatch):
    usage = shutil.disk_usage(earlier)._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    with pytest.raises(inlay.InputError, match=r"too full: about [1-9].* are needed there, which is [1-9]"):
        build(model, earlier)


@pytest.mark.slow
@needs_emulator
def test_a_full_temporary_folder_is_not_the_outputs_disk(tmp_path, monkeypatch):
    def full(*arguments, **options):
        raise OSError(errno.ENOSPC, "No space left on device")

    model = networks.saved(networks.perceptron, tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr(toolchain, "trial_on", full)
        with pytest.raises(inlay.InputError, match=r"temporary folder.*\n.*set TMP"):
            networks.build(model)
    monkeypatch.setattr(toolchain, "compile_binaries", full)
    with pytest.raises(inlay.InputError, match=r"disk that holds .*bundle is full"):
        networks.build(model)


@pytest.mark.slow_after(1)
@pytest.mark.parametrize(
    "damage", [lambda text: b"", lambda text: text[:500], lambda text: text.replace(b"task", b"x")]
)
def test_a_damaged_manifest_does_not_block_a_rebuild(bundle, damage):
    manifest = bundle / "inlay.json"
    manifest.write_bytes(damage(manifest.read_bytes()))
    (bundle / "notes.txt").touch()
    with pytest.raises(inlay.InputError, match=r"notes\.txt, which is not part"), staged(bundle):
        pass
    (bundle / "notes.txt").unlink()
    with staged(bundle) as folder:
        (folder / "new").touch()
    assert [path.name for path in bundle.iterdir()] == ["new"]


def test_every_file_of_a_stored_bundle_is_known_by_its_name():
    folders = [path.parent for path in (ROOT / "tests/stored").rglob("inlay.json")]
    files = (Bundle.open(folder).manifest.files.items() for folder in folders)
    assert {
        name for each in files for name, file in each if file.role != "firmware" and not is_bundles_name(name)
    } == set()


@pytest.mark.slow
@pytest.mark.parametrize(("owner", "name"), [(WeightStore, "add"), (os, "fsync")])
def test_a_disk_that_fills(model, earlier, owner, name, monkeypatch):
    def full(*arguments):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(owner, name, full)
    with pytest.raises(inlay.InputError, match=r"disk that holds .* is full"):
        build(model, earlier)


def test_an_interrupt_in_the_middle_of_the_swap(earlier, monkeypatch):
    rename = Path.rename

    def interrupted(source, destination):
        if source.name.endswith("-new"):
            raise KeyboardInterrupt
        return rename(source, destination)

    monkeypatch.setattr(Path, "rename", interrupted)
    with pytest.raises(KeyboardInterrupt), staged(earlier) as folder:
        (folder / "new").touch()


@pytest.mark.slow
def test_the_next_build_recovers_from_one_that_was_killed_in_the_swap(model, earlier):
    earlier.rename(earlier.with_name(".bundle.inlay-old"))
    earlier.with_name(".bundle.inlay-new").mkdir()
    with pytest.raises(inlay.InputError, match="context length"):
        build(model, earlier, context_length=1)


def test_two_builds_cannot_write_one_folder(model, earlier):
    with pytest.raises(inlay.InputError, match="another build"), staged(earlier):
        build(model, earlier)


def test_the_current_folder_is_not_replaced(model, earlier, monkeypatch):
    monkeypatch.chdir(earlier)
    with pytest.raises(inlay.InputError, match="current folder"):
        build(model, ".")


@pytest.mark.parametrize("stranger", ["notes.txt", "portable/notes.txt"])
def test_a_bundle_with_a_file_of_the_users_is_not_replaced(model, bundle, stranger):
    (bundle / stranger).write_text("mine")
    before = snapshot(bundle)
    with pytest.raises(inlay.InputError, match=stranger):
        build(model, bundle)
    assert snapshot(bundle) == before


@pytest.mark.compiler
def test_an_output_that_is_something_else_is_refused(model):
    before = snapshot(model)
    with pytest.raises(inlay.InputError, match="not part of a bundle"):
        build(model, model)
    with pytest.raises(inlay.InputError, match="is a file"):
        build(model, model / "config.json")
    assert snapshot(model) == before


@pytest.mark.slow
def test_a_build_replaces_an_earlier_bundle_and_a_file_managers_litter(model, bundle):
    (bundle / ".DS_Store").touch()
    build(model, bundle, target="SM8650")
    assert '"soc_model": 57' in (bundle / "inlay.json").read_text()
    assert list(bundle.parent.iterdir()) == [bundle]
