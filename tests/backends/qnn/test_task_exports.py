"""An export does its task with no Inlay: task.onnx and the programs give Inlay's answers, on the emulator."""

import json
import re
import runpy
import shutil
import subprocess
import sys
import types
from pathlib import Path

import numpy as np
import onnx
import pytest
import tokenizers

import inlay
from inlay.backends.cpu.onnx_session import open_on_cpu
from inlay.bundle.folder import Bundle
from inlay.load.media.audio import Recording
from inlay.load.media.frames import to_frame
from inlay.models.tokenizer import Tokenizer
from inlay.models.whisper.features import features
from inlay.pipeline.export import export
from inlay.tasks.speech.decoding import Hypothesis, SpeechModel
from inlay.tasks.speech.settings import settings_of
from inlay.tasks.speech.transcription import Transcription, _split_at_times
from tests.support import text_models, tiny_whisper, yolo_models
from tests.support.applications import (
    build_cpp,
    needs_cpp,
    printed,
    run_cpp,
    run_without_inlay,
    stock_answers,
    stock_python,
)
from tests.support.language_models import build as build_decoder
from tests.support.published_models import TARGET, labels
from tests.support.stored_bundles import STORED
from tests.support.stored_tasks import TASKS
from tests.support.task_graphs import assert_same_answer
from tests.support.tiny_whisper import FIRST_TIME, NO_LETTERS, RATE, babble, write_wav
from tests.support.vendors import needs_emulator

pytestmark = needs_emulator
TEXTS = [["the film is good"], ["paris, new york river"]]
PAIRS = [["query", "the film is bad"], ["paris", "river"]]


def built(model, folder, **options):
    """The bundle, and its export in a folder whose name is not ASCII."""
    bundle = inlay.build(model, target=TARGET, output=folder / "bundle", **options).output
    return bundle, Path(export(bundle, folder / "我的 app", "device", force=True).output)


def assert_same_as_inlay(bundle, app, items, scratch):
    with inlay.Session(bundle, on="emulator") as session:
        answers = [session.predict(item) for item in items]
    for outputs, answer in zip(stock_answers(app, items, scratch), answers, strict=True):
        assert_same_answer(outputs, answer, outputs["offsets"])
    return answers


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    folder = tmp_path_factory.mktemp("squares") / "photos"
    yolo_models.photos(folder)
    yolo_models.photo().resize((131, 97)).save(folder / "odd.png")
    return folder


@pytest.fixture(scope="module")
def detector(photos, tmp_path_factory, compiler):
    folder = tmp_path_factory.mktemp("detector")
    return built(yolo_models.detector(folder / "m.onnx", kind="segment"), folder, calibration=photos, precision="w8a8")


def test_a_photo_of_any_size_gives_its_boxes(detector, photos, tmp_path):
    answers = assert_same_as_inlay(*detector, [photos / "0.png", photos / "odd.png"], tmp_path)
    assert len(answers[0]["boxes"]) == 2
    nodes = onnx.load(detector[1] / "task.onnx").graph.node
    assert [node.op_type for node in nodes if node.domain] == ["EPContext"]
    readme = (detector[1] / "README.md").read_text(encoding="utf-8")
    assert "| input | `photo` | uint8 `[height, width, 3]` |" in readme
    assert "no operator traces an outline" in readme


def test_an_export_that_is_not_compiled_says_why_it_has_no_task(detector, tmp_path):
    export(detector[0], tmp_path / "cpu", "cpu")
    files = export(tmp_path / "cpu", tmp_path / "app", "device", force=True).files
    assert ("model.onnx" in files, "task.onnx" in files) == (True, False)
    assert "There is no task.onnx, as nothing is compiled" in (tmp_path / "app/README.md").read_text(encoding="utf-8")


@pytest.mark.slow
@pytest.mark.parametrize("make", [yolo_models.classifier, yolo_models.segmenter])
def test_other_tasks_of_photos(make, photos, tmp_path):
    bundle, app = built(make(tmp_path / "m.onnx"), tmp_path, calibration=photos, precision="w8a16")
    assert_same_as_inlay(bundle, app, [photos / "0.png", photos / "odd.png"], tmp_path)


@pytest.mark.slow
def test_nv12_frames_and_an_output_whose_name_the_network_has_taken(photos, tmp_path):
    model = onnx.load(yolo_models.detector(tmp_path / "m.onnx"))
    model.graph.node[-1].output[0] = model.graph.output[0].name = "boxes"
    onnx.save(model, tmp_path / "m.onnx")
    bundle, app = built(tmp_path / "m.onnx", tmp_path, calibration=photos, precision="w8a8", pixels="nv12")
    assert "| output | `task_boxes` |" in (app / "README.md").read_text(encoding="utf-8")
    for size in ((192, 96), (yolo_models.WIDTH, yolo_models.HEIGHT)):
        frame = to_frame(np.asarray(yolo_models.photo().resize(size)), "nv12")[..., 0]
        with inlay.Session(bundle, on="emulator") as session:
            expected = [box["box"] for box in session.predict(frame)["boxes"]]
        (boxes,) = stock_python(app, {"photo": frame}, tmp_path, after="np.savez('outputs.npz', outputs[-1])")
        assert expected
        np.testing.assert_allclose(boxes, expected, atol=1e-3)


TEXT_MODELS = {
    "embedding": ({}, TEXTS),
    "classification": ({"architecture": "BertForSequenceClassification", "output": "scores"}, TEXTS + PAIRS),
    "reranking": ({"architecture": "BertForSequenceClassification", "output": "scores"}, PAIRS),
    "entities": ({"architecture": "BertForTokenClassification", "output": "logits"}, TEXTS),
}
LABELS = {"classification": ["a", "b", "c"], "reranking": ["score"], "entities": ["O", "B-LOC", "I-LOC"]}


@pytest.mark.compiler
@pytest.mark.slow_after(1)
@pytest.mark.parametrize("task", TEXT_MODELS)
def test_tokens_give_each_answer_of_a_text(task, tmp_path):
    settings, items = TEXT_MODELS[task]
    if task in LABELS:
        table = np.random.default_rng(0).normal(size=(512, len(LABELS[task])))
        settings = settings | {"config": labels(*LABELS[task]), "table": table}
    bundle, app = built(text_models.write_model(tmp_path / "model", **settings), tmp_path, precision="fp16")
    answers = assert_same_as_inlay(bundle, app, items, tmp_path)
    assert answers[0] != answers[1]
    readme = (app / "README.md").read_text(encoding="utf-8")
    assert all(f"| {language} | `" in readme for language in ("Python", "C++", "C#", "Kotlin"))


@pytest.mark.parametrize("name", ["image-classification", "object-detection", "text-embedding"])
def test_a_released_bundles_export_for_the_cpu_does_the_task_too(name, tmp_path):
    bundle = shutil.copytree(STORED / "format-2/tasks" / name, tmp_path / "bundle")
    app = Path(export(bundle, tmp_path / "app", "cpu").output)
    item = TASKS[name][1]
    if isinstance(item, str):
        tokenizer = tokenizers.Tokenizer.from_file(str(app / "tokenizer.json"))
        inputs = {"token_ids": np.array([tokenizer.encode(item).ids])}
    else:
        inputs = {"photo": np.asarray(item)}
    # The reference CPU rounds to fp16 between operators as the NPU does, and stock ONNX Runtime does not.
    expected = json.loads((STORED / f"format-2/tasks/{name}.json").read_text())
    assert_same_answer(open_on_cpu(app / "task.onnx").run(inputs), expected, rounding=0.01)


@pytest.fixture(scope="module")
def speech(tmp_path_factory, compiler):
    folder = tmp_path_factory.mktemp("speech")
    return built(tiny_whisper.write_model(folder / "model", suppressed=NO_LETTERS), folder)


def transcribed_on_the_cpu(app, *arguments):
    command = [sys.executable, "-B", app / "transcribe.py", *arguments]
    return printed(subprocess.run(command, capture_output=True, text=True)).removesuffix("\n")


def transcribed(app, scratch, *arguments):
    return run_without_inlay(app, scratch, app / "transcribe.py", *arguments)


@pytest.mark.slow
def test_samples_give_whispers_features(speech, tmp_path):
    sound = babble(2.5)
    log_mel, *_ = stock_python(speech[1], {"samples": sound}, tmp_path)
    np.testing.assert_allclose(log_mel, features(sound, 80, 4 * RATE), atol=1e-6)
    with pytest.raises(AssertionError, match="a window holds at most 64,000 samples"):
        stock_python(speech[1], {"samples": babble(4.1)}, tmp_path)


@pytest.mark.slow
def test_the_program_transcribes_to_inlays_words(speech, tmp_path):
    bundle, app = speech
    recording = write_wav(tmp_path / "会议.wav", babble(1.5, 7))
    with inlay.Session(bundle, on="emulator") as session:
        expected = session.predict(recording)["text"]
    assert expected
    assert printed(transcribed(app, tmp_path, recording)) == expected + "\n"


@pytest.mark.slow
@pytest.mark.parametrize("language", [None, "de"])
def test_the_program_cuts_windows_and_leaves_loops_as_inlay_does(speech, language, tmp_path):
    """Both run the same files on the CPU. The recording has a gap, hiss, and sound for several windows."""
    app = Path(export(speech[0], tmp_path / "app", "cpu").output)
    rate = 22_050
    hiss = np.random.default_rng(0).normal(0, 0.003, 6 * rate)
    gap = np.zeros(5 * rate // 2)
    sound = np.concatenate([babble(0.8, 0, rate), gap, babble(2, 1, rate), hiss, babble(10, 2, rate)])
    recording = write_wav(tmp_path / "meeting.wav", sound, rate)
    graphs = [open_on_cpu(app / f"model_{name}.onnx").run for name in ("encoder", "decoder")]
    model = SpeechModel(settings_of(Bundle.open(app)), Tokenizer.from_bundle(app), *graphs)
    expected = Transcription(model, Recording(recording, RATE), language).finish()
    assert len(expected["segments"]) > 4
    options = ["--language", language] if language else []
    assert transcribed_on_the_cpu(app, recording, *options) == expected["text"]


@pytest.fixture(scope="module")
def released_speech(tmp_path_factory):
    folder = tmp_path_factory.mktemp("released")
    bundle = shutil.copytree(STORED / "format-2/tasks/speech", folder / "bundle")
    return Path(export(bundle, folder / "app", "cpu").output)


def test_the_program_reads_a_released_bundle_whose_keys_are_declared_as_rows(released_speech, tmp_path):
    expected = json.loads((STORED / "format-2/tasks/speech.json").read_text())["text"]
    assert expected
    assert transcribed_on_the_cpu(released_speech, write_wav(tmp_path / "sound.wav", TASKS["speech"][1])) == expected


def test_the_program_leaves_an_open_segment_to_the_next_window_as_inlay_does(released_speech, monkeypatch):
    """A random model seldom writes such tokens, so they are drawn: segments, cut off anywhere."""
    monkeypatch.setitem(sys.modules, "sessions", types.SimpleNamespace(open_session=str))
    transcriber = runpy.run_path(str(released_speech / "transcribe.py"))["Transcriber"]()
    random = np.random.default_rng(0)
    lengths = set()
    for _ in range(300):
        tokens = []
        for start, end in FIRST_TIME + np.sort(random.integers(0, 200, 6)).reshape(3, 2):
            tokens += [start, *random.choice(list(b"abc"), 2), end]
        tokens = tokens[: random.integers(1, 13)]
        is_finished = bool(random.integers(2))
        hypothesis = Hypothesis("en", 0, tokens=tokens, is_finished=is_finished)
        segments, taken = _split_at_times(hypothesis, FIRST_TIME, 3 * RATE)
        text = "".join(chr(token) for segment in segments for token in segment.tokens)
        assert transcriber.settled(tokens, is_finished, 3 * RATE) == (text, taken)
        lengths.add(taken)
    assert len(lengths) > 10


@pytest.mark.slow
def test_the_program_names_what_is_wrong_with_its_input(speech, tmp_path):
    app = speech[1]
    (tmp_path / "notes.wav").write_text("no sound")
    silence = write_wav(tmp_path / "silence.wav", np.zeros(RATE))
    assert printed(transcribed(app, tmp_path, silence)) == "\n"
    for arguments, cause in [(["notes.wav"], "cannot be transcribed"), ([silence, "--language", "xx"], "are en, de")]:
        done = transcribed(app, tmp_path, *arguments)
        assert (bool(done.returncode), cause in done.stderr, "Traceback" in done.stderr) == (True, True, False)


@pytest.mark.slow
def test_the_chat_program_applies_the_template(model, tmp_path):
    """At a prefill length of 1 the binary has one graph, so the emulator can load it. A random model never stops."""
    bundle = build_decoder(model, tmp_path / "bundle", prefill_length=1, context_length=32).output
    app = Path(export(bundle, tmp_path / "我的 app", "device").output)
    config = json.loads((app / "genai_config.json").read_text())
    config["search"]["do_sample"] = False
    (app / "genai_config.json").write_text(json.dumps(config))
    with inlay.Session(bundle, on="emulator") as session:
        expected = letters("".join(session.generate("Hi", temperature=0, max_tokens=10)))
        assert letters("".join(session.complete("Hi", temperature=0, max_tokens=10))) != expected
    done = run_without_inlay(app, tmp_path, app / "chat.py", input="Hi\n")
    assert len(expected) > 3
    assert letters(done.stdout).startswith(expected)
    assert (done.returncode, "has filled the context of 32 tokens" in done.stderr) == (1, True)
    refused = run_without_inlay(app, tmp_path, app / "chat.py", "a</s>")
    assert (refused.returncode, "cannot hold </s>" in refused.stderr) == (1, True)


def letters(text):
    """The two tokenizers differ in what they make of bytes that are not UTF-8."""
    return re.sub("[^A-Za-z0-9]", "", text)


@needs_cpp
@pytest.mark.slow
def test_the_self_test_covers_the_task_from_the_photo(detector, photos, tmp_path):
    bundle, _ = detector
    app = Path(export(bundle, tmp_path / "我的 app", "device", sample=photos / "odd.png").output)
    program = build_cpp(app / "selftest", tmp_path / "build")
    status, said = run_cpp(program, app)
    assert (status, "pass  task.onnx" in said, "pass  selftest/host_steps" in said) == (0, True, True), said

    def fails_with(file, old, new):
        changed = shutil.copytree(app, tmp_path / "changed", dirs_exist_ok=True)
        content = (app / file).read_bytes()
        assert old in content
        (changed / file).write_bytes(content.replace(old, new))
        status, said = run_cpp(program, changed)
        return status == 1 and f"FAIL  {file}" in said

    assert fails_with("task.onnx", b"green", b"brown")
    grey = np.float32(114).tobytes()
    assert fails_with("selftest/host_steps_of_task.onnx", grey, np.float32(0).tobytes())
