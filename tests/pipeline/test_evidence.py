"""A verdict is evidence: it remembers the samples that found a fault, and no command loses another's record."""

import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import numpy as np
import pytest

import inlay
from inlay import progress
from inlay.bundle.folder import Bundle
from inlay.bundle.manifest import StoredJudgement, StoredSamples
from inlay.bundle.turns import turn_to_write
from inlay.pipeline import compile as compiling
from inlay.pipeline.bench import bench_side_by_side
from inlay.pipeline.evidence import after_check
from inlay.pipeline.export import export
from inlay.verdicts import Judgement
from tests.support import tiny
from tests.support.commands import cli
from tests.support.folders import edit_json
from tests.support.networks import build, perceptron, saved
from tests.support.vendors import needs_emulator

SECONDS_TO_WAIT = 120  # after which a test that hangs fails


@pytest.fixture(scope="module")
def narrow(tmp_path_factory):
    """A model, its bundle of 8 bits, and samples far beyond its calibration."""
    model = saved(perceptron, tmp_path_factory.mktemp("narrow"))
    np.savez(loud := model.with_name("loud.npz"), x0=255 * np.load(model.with_suffix(".npz"))["x0"])
    return model, build(model, precision="w8a8").output, loud


@pytest.fixture
def copy(narrow, tmp_path):
    return shutil.copytree(narrow[1], tmp_path / "bundle")


def stored_verdict(folder):
    return Bundle.open(folder).manifest.judgement.verdict


@pytest.mark.compiler
def test_wrong_stands_until_the_bundle_is_built_again(narrow, copy, tmp_path):
    model, _, loud = narrow
    assert inlay.verify(copy, input=loud).verdict == "wrong"
    for samples in (None, model.with_suffix(".npz")):
        again = inlay.verify(copy, input=samples)
        assert (again.verdict, stored_verdict(copy)) == ("wrong", "wrong")
        assert "until all of loud.npz passes" in again.verdict_reason
    assert compiling.compile_bundle(copy).verdict == "wrong"
    assert inlay.verify(copy).verdict == "wrong"
    with pytest.raises(inlay.InputError, match="is wrong"):
        export(copy, tmp_path / "app", "device")
    assert build(model, output=copy, precision="w8a8").verdict == "good"
    assert inlay.verify(copy).verdict == "good"


@pytest.mark.slow
def test_whoever_runs_a_wrong_bundle_is_told(narrow, copy, tmp_path):
    model, _, loud = narrow
    inlay.verify(copy, input=loud)
    with pytest.warns(UserWarning, match="is wrong"):
        inlay.Session(copy).close()
    done = cli("run", copy, "--input", model.with_suffix(".npz"), "-o", tmp_path / "out.npz")
    assert f"warning: The verdict on {copy} is wrong." in done.stderr


@pytest.mark.compiler
def test_samples_are_known_by_their_content_and_not_by_their_name(narrow, copy, tmp_path):
    model, _, loud = narrow
    plain = model.with_suffix(".npz")
    samples = shutil.copy(loud, tmp_path / "samples.npz")
    inlay.verify(copy, input=samples)
    shutil.copy(plain, samples)
    assert inlay.verify(copy, input=samples).verdict == "wrong"

    other = shutil.copytree(narrow[1], tmp_path / "other")
    stranger = saved(perceptron, tmp_path, "stranger", seed=7)
    assert inlay.verify(other, input=plain, reference=stranger).verdict == "wrong"
    assert inlay.verify(other, input=samples).verdict == "good"
    assert Bundle.open(other).manifest.faults == ()


@pytest.mark.slow
def test_a_build_records_the_samples_of_its_own_fault(tmp_path):
    model = saved(lambda s: s.op("Sin", s.op("Mul", s.input([64], low=0, high=1), 3000.0)), tmp_path)
    built = build(model, precision="w8a8")
    assert built.verdict == "wrong"
    (fault,) = Bundle.open(built.output).manifest.faults
    assert (fault.samples.name, fault.samples.count) == ("model.npz", 8)


def test_fewer_tokens_clear_no_fault_of_a_language_model(bundle, tmp_path):
    other = tiny.write_model(tmp_path / "other", seed=5)
    assert inlay.verify(bundle, reference=other, tokens=128, on="cpu").verdict == "wrong"
    assert inlay.verify(bundle, tokens=64, on="cpu").verdict == "wrong"
    assert inlay.verify(bundle, tokens=128, on="cpu").verdict == "good"


@pytest.mark.compiler
def test_a_fault_is_cleared_only_by_a_check_that_could_show_it(copy):
    first, second = (StoredSamples(name=name, identity=name, count=8) for name in ("first", "second"))

    def after(*checks):
        manifest = Bundle.open(copy).manifest
        for number, (verdict, place, samples) in enumerate(checks):
            manifest, _ = after_check(manifest, Judgement(verdict, f"check {number}", place), samples)
        return manifest.judgement.verdict

    fault = ("wrong", "emulator", first)
    assert after(fault, ("good", "cpu", first)) == "wrong"
    assert after(fault, ("unchecked", "device", first)) == "wrong"
    assert after(fault, ("good", "device", second)) == "wrong"
    assert after(fault, ("good", "device", first)) == "good"
    assert after(fault, ("doubtful", "cpu", second), ("good", "device", first)) == "doubtful"
    assert after(("wrong", "emulator", None), ("good", "emulator", second)) == "good"


@pytest.mark.compiler
def test_a_fault_with_no_record_of_its_samples_still_stands_on_a_further_place(copy):
    edit_json(copy / "inlay.json", lambda document: document["judgement"].update(verdict="wrong", ran_on="device"))
    assert [inlay.verify(copy).verdict for _ in range(2)] == ["wrong", "wrong"]


@pytest.mark.slow
def test_a_finding_bounds_every_verdict(copy):
    finding = StoredJudgement(verdict="unchecked", reason="The preprocessing is a guess.").model_dump()
    edit_json(copy / "inlay.json", lambda document: document.update(findings=[finding], judgement=finding))
    assert inlay.verify(copy).verdict_reason == finding["reason"]
    assert compiling.compile_bundle(copy, "SM8650").verdict_reason == finding["reason"]


@pytest.mark.compiler
def test_an_export_keeps_no_path_that_a_reason_quotes(narrow, copy, tmp_path):
    finding = StoredJudgement(verdict="good", reason=f"The library could not open {narrow[0]}.").model_dump()
    edit_json(copy / "inlay.json", lambda document: document.update(findings=[finding], judgement=finding))
    export(copy, tmp_path / "app", "cpu")
    assert str(narrow[0].parent) not in (tmp_path / "app/inlay.json").read_text()
    assert Bundle.open(tmp_path / "app").manifest.findings[0].reason == "The library could not open model.onnx."


def with_signal_on_waiting(waiting, work, *arguments, **options):
    def display(name, _total):
        if name.startswith("wait for another command"):
            waiting.set()
        return nullcontext(lambda _amount: None)

    with progress.shown_on(display):
        return work(*arguments, **options)


@pytest.mark.slow
def test_a_verify_that_starts_during_a_compile_is_recorded(narrow, copy, monkeypatch):
    waiting = threading.Event()
    seal = compiling.seal
    verifying = []

    def seal_once_verify_waits(*arguments, **options):
        verifying.append(pool.submit(with_signal_on_waiting, waiting, inlay.verify, copy, input=narrow[2]))
        assert waiting.wait(SECONDS_TO_WAIT)
        return seal(*arguments, **options)

    monkeypatch.setattr(compiling, "seal", seal_once_verify_waits)
    with ThreadPoolExecutor(1) as pool:
        compiling.compile_bundle(copy)
    assert (verifying[0].result().verdict, stored_verdict(copy)) == ("wrong", "wrong")
    assert [path.name for path in copy.parent.iterdir()] == ["bundle"]


@pytest.mark.compiler
def test_an_export_waits_for_the_verdict_that_is_being_made(copy, tmp_path):
    waiting = threading.Event()
    with ThreadPoolExecutor(1) as pool, turn_to_write(copy):
        exporting = pool.submit(with_signal_on_waiting, waiting, export, copy, tmp_path / "app", "device")
        assert waiting.wait(SECONDS_TO_WAIT)
        edit_json(copy / "inlay.json", lambda document: document["judgement"].update(verdict="wrong"))
    with pytest.raises(inlay.InputError, match="is wrong"):
        exporting.result()


def test_only_one_has_the_turn_however_many_wait(tmp_path):
    counter = tmp_path / "counter"
    counter.write_text("0")

    def count(_):
        with turn_to_write(tmp_path / "bundle"):
            counter.write_text(str(int(counter.read_text()) + 1))

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(count, range(200)))
    assert counter.read_text() == "200"


@pytest.mark.slow
@needs_emulator
def test_each_figure_side_by_side_says_where_it_was_measured(narrow, copy):
    inlay.verify(copy, on="emulator")
    built, verified = bench_side_by_side([narrow[1], copy]).bundles
    assert Bundle.open(narrow[1]).manifest.judgement.ran_on == "emulator"
    assert (built.judged_on, verified.judged_on) == ("cpu", "emulator")
