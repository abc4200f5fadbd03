"""A speech model through every command."""

import concurrent.futures
import json
import shutil
import subprocess

import numpy as np
import onnxruntime as ort
import pytest

import inlay
from inlay.backends.qnn import provider
from inlay.backends.registry import loader_for
from inlay.bundle.folder import Bundle
from inlay.load.models.pretrained import find_pretrained
from inlay.load.models.whisper import open_whisper
from inlay.models.whisper.features import features
from inlay.pipeline.export import export
from inlay.runtime.server.limits import MAX_UPLOAD_BYTES
from inlay.tasks.speech.calibration import speech_windows
from inlay.tasks.speech.float_model import float_model
from inlay.tasks.speech.runner import loaded_model
from tests.support import sound_files, tiny_whisper
from tests.support.commands import INLAY, cli, cli_json
from tests.support.logits import worst_sqnr
from tests.support.tiny_whisper import NO_LETTERS, RATE, START, TRANSCRIBE, babble, forced_logits, write_wav
from tests.support.vendors import needs_emulator

TARGET = "snapdragon-x-elite"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("speech")
    tiny_whisper.write_model(folder / "model", suppressed=NO_LETTERS)
    for seed, seconds in enumerate((1, 1.5, 3, 9, 2, 2.5)):
        write_wav(folder / f"calibration/{seed}.wav", babble(seconds, seed))
    write_wav(folder / "meeting.wav", babble(6, 7))
    return folder


@pytest.fixture(scope="module")
def bundles(folder):
    data = {"fp16": None, "w8a16": folder / "calibration"}
    return {
        name: inlay.build(folder / "model", target=TARGET, calibration=data[name], output=folder / name)
        for name in data
    }


@pytest.fixture(scope="module")
def ears(bundles):
    return bundles["fp16"].output


@pytest.fixture(scope="module")
def heard(folder, ears):
    with inlay.Session(ears) as session:
        result = session.predict(folder / "meeting.wav")
    assert len(result["segments"]) > 1
    return result


@pytest.mark.compiler
@pytest.mark.slow_after(2)
@pytest.mark.parametrize("on", ["cpu", pytest.param("emulator", marks=needs_emulator)])
@pytest.mark.parametrize(("precision", "least_db"), [("fp16", 40), ("w8a16", 25)])
def test_every_node_is_on_the_npu_and_the_logits_are_floats(folder, bundles, precision, least_db, on):
    result = bundles[precision]
    assert precision in result.precision
    assert (result.task.name, result.placement.cpu_nodes, result.placement.partitions) == ("speech-to-text", 0, 1)
    if provider.has_emulator():
        assert (result.sample.ran_on, result.sample.agrees) == ("emulator", True)
    else:
        assert (result.sample.ran_on, result.sample.agrees) == ("cpu", None)
    bundle = Bundle.open(result.output)
    whisper = open_whisper(find_pretrained(str(folder / "model"), None))
    models = loaded_model(bundle, loader_for(bundle).load(on)), float_model(whisper, whisper.weights())
    tokens = [START, tiny_whisper.GERMAN, TRANSCRIBE, *b"and twenty-nine more tokens.."]
    assert worst_sqnr(*(forced_logits(model, babble(3, 8), tokens) for model in models)) > least_db


@pytest.mark.slow
def test_the_verdict_is_by_words(folder, bundles, tmp_path):
    assert (bundles["fp16"].verdict, bundles["fp16"].task.value) == ("unchecked", None)
    assert "of float's" in bundles["w8a16"].verdict_reason
    ears = shutil.copytree(bundles["fp16"].output, tmp_path / "ears")
    (tmp_path / "truth.tsv").write_text("0.wav\t<b>one</b> two\n")
    # Another model is no float model of this one's.
    other = tiny_whisper.write_model(tmp_path / "other", suppressed=NO_LETTERS, decoder_ffn_dim=32)
    options = "--input", folder / "calibration", "--text", tmp_path / "truth.tsv", "--html", tmp_path / "page.html"
    report = cli_json("verify", ears, *options, "--reference", other, status=1)
    assert (report["verdict"], report["task"]["metric"], report["word_errors"]["true_words"]) == (
        "wrong",
        "word error rate",
        4,
    )
    assert report["word_errors"]["against_float"] == report["task"]["value"] > 0.5
    assert "Only 1 of the 6" in report["warnings"][0]
    assert "differ most" in (tmp_path / "page.html").read_text()
    assert inlay.verify(ears, input=folder / "calibration").task.value < report["task"]["value"] / 2
    with pytest.raises(inlay.InputError, match="verified on recordings"):
        inlay.verify(ears)


@pytest.mark.slow
def test_run_prints_the_text_and_writes_subtitles(folder, ears, heard, tmp_path):
    report = cli_json("run", ears, "--input", folder / "meeting.wav", "-o", tmp_path / "out.json")
    assert (
        report["results"] == [{"input": "meeting.wav", **heard}] == [json.loads((tmp_path / "out.json").read_bytes())]
    )
    done = cli(
        "run", ears, "--input", folder / "meeting.wav", "-o", tmp_path / "out.SRT", "--language", heard["language"]
    )
    assert (done.stdout.count("\n"), "6.0 s of sound" in done.stderr) == (len(heard["segments"]), True)
    assert (tmp_path / "out.SRT").read_text("utf-8").count(" --> ") == len(heard["segments"])
    names = [each["input"] for each in cli_json("run", ears, "--input", folder / "calibration")["results"]]
    assert names == [f"{index}.wav" for index in range(6)]


@pytest.mark.slow
def test_bad_input_gets_one_message_and_writes_nothing(folder, ears, network, tmp_path):
    good = folder / "meeting.wav"
    (tmp_path / "cut.wav").write_bytes(good.read_bytes()[:5000])
    cases = {
        "truncated": (ears, "--input", tmp_path / "cut.wav", "-o", tmp_path / "out.srt"),
        "no language 'xx'": (ears, "--input", good, "--language", "xx"),
        ".srt, .vtt": (ears, "--input", good, "-o", tmp_path / "out.npz"),
        "takes recordings": (ears, "--prompt", "Hello"),
        "--language is for": (network[0], "--input", good, "--language", "en"),
    }
    for words, arguments in cases.items():
        done = cli("run", *arguments)
        assert (done.returncode, done.stdout, done.stderr.count("\n")) == (2, "", 2)
        assert words in done.stderr
    assert [each.name for each in tmp_path.iterdir()] == ["cut.wav"]


@pytest.mark.slow
def test_a_damaged_recording_takes_no_others_result_with_it(folder, ears, heard, tmp_path):
    whole = shutil.copy(folder / "meeting.wav", tmp_path / "whole.wav")
    (tmp_path / "cut.wav").write_bytes(whole.read_bytes()[:5000])
    report = cli_json("run", ears, "--input", tmp_path, status=2)
    assert report["results"] == [{"input": "whole.wav", **heard}]
    (failure,) = report["failures"]
    assert (failure["input"], "truncated" in failure["error"]) == ("cut.wav", True)


@pytest.mark.slow
def test_each_sound_track_is_chosen_for_a_run_and_all_are_calibrated_and_verified(folder, ears, tmp_path):
    voices = [babble(2, seed, sound_files.RATE) for seed in (3, 4)]
    both = sound_files.write_tracks(tmp_path / "both.mp4", *([(0, voice)] for voice in voices))
    alone = [sound_files.write_tracks(tmp_path / f"{index}.mp4", [(0, voice)]) for index, voice in enumerate(voices)]
    with inlay.Session(ears) as session:
        expected = [session.predict(file) for file in alone]
        assert expected[0] != expected[1]
        assert [session.predict(both, track=1), session.transcribe(both, track=2).finish()] == expected
        with pytest.raises(inlay.InputError, match=r"2 sound tracks.*\n.*--track"):
            session.predict(both)
    assert cli_json("run", ears, "--input", both, "--track", 2)["results"] == [{"input": "both.mp4", **expected[1]}]

    for ours, theirs in zip(*(speech_windows(files, 4 * RATE, "") for files in ([both], alone)), strict=True):
        assert np.array_equal(ours, theirs)
    ears = shutil.copytree(ears, tmp_path / "ears")
    words = [inlay.verify(ears, input=file).word_errors.float_words for file in (both, *alone)]
    assert words[0] == words[1] + words[2] > max(words[1:])


@pytest.mark.slow
def test_a_window_of_two_seconds_builds_and_hears(tmp_path):
    model = tiny_whisper.write_model(tmp_path / "model", suppressed=NO_LETTERS, max_source_positions=100, d_model=32)
    with inlay.Session(inlay.build(model, target=TARGET, output=tmp_path / "ears").output) as session:
        result = session.predict(babble(5))
    assert (result["duration"], bool(result["text"])) == (5, True)


@pytest.mark.slow
def test_options_that_do_not_fit_are_refused(folder, tmp_path):
    silence = write_wav(tmp_path / "silence.wav", np.zeros(RATE))
    cases = {
        "folder of recordings": {"precision": "w8a16"},
        "no speech in": {"calibration": silence},
        "0 recordings": {"calibration": folder / "model"},
        "does not take --context-length": {"context_length": 64},
        "too small": {"target": "imxrt700"},
    }
    for words, options in cases.items():
        with pytest.raises(inlay.InlayError, match=words):
            inlay.build(folder / "model", output=tmp_path / "ears", **{"target": TARGET, **options})


@pytest.mark.compiler
def test_threads_share_a_session_and_a_transcription_holds_its_power_mode(folder, ears, heard):
    with inlay.Session(ears) as session, concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert list(pool.map(session.predict, [(folder / "meeting.wav").read_bytes()] * 4)) == [heard] * 4
        transcription = session.transcribe(folder / "meeting.wav", power="burst")
        assert (next(transcription), session.power.mode) == (heard["segments"][0], "burst")
        transcription.cancel()
        assert (list(transcription), session.power.mode) == ([], "balanced")


@pytest.mark.slow
def test_bench_gives_the_real_time_factor(bundles):
    report = cli_json("bench", bundles["w8a16"].output)
    window, token = report["graphs"].values()
    speech = report["speech"]
    assert (speech["window_cycles"], speech["token_cycles"]) == (window["cycles"], token["cycles"])
    window_ms = report["on_chip"]["milliseconds"]["value"]
    token_ms = report["on_chip"]["others"][0]["milliseconds"]["value"]
    seconds = (window_ms + token_ms * speech["tokens_a_second"] * speech["seconds_a_window"]) / 1000
    assert speech["real_time_factor"] == pytest.approx(seconds / speech["seconds_a_window"], rel=0.02)


@pytest.mark.compiler
def test_a_device_export_has_both_graphs_and_the_tokenizer(ears, tmp_path):
    cli_json("export", ears, "-o", tmp_path / "app", "--for", "device")
    exported = Bundle.open(tmp_path / "app")
    exported.check_files(*exported.manifest.device_roles)
    assert len(exported.manifest.binaries) == 2
    assert {*exported.manifest.binaries, "tokenizer.json"} <= {each.name for each in exported.folder.iterdir()}


@pytest.mark.compiler
@pytest.mark.parametrize(("precision", "least_db"), [("fp16", 40), ("w8a16", 25)])
def test_plain_onnx_runtime_drives_an_export_by_what_it_declares(folder, bundles, precision, least_db, tmp_path):
    export(bundles[precision].output, tmp_path / "app", "cpu")
    manifest = json.loads((tmp_path / "app/inlay.json").read_text())
    declared = manifest["components"]["decoder"]
    encoder, decoder = (ort.InferenceSession(tmp_path / f"app/model_{name}.onnx") for name in ("encoder", "decoder"))

    def run(graph, inputs):
        return dict(zip((output.name for output in graph.get_outputs()), graph.run(None, inputs), strict=True))

    inputs = {tensor["name"]: np.zeros(tensor["shape"], tensor["dtype"]) for tensor in declared["inputs"]}
    inputs |= run(encoder, {"features": features(babble(3, 8), 80, 4 * RATE)})
    (logits,) = (tensor for tensor in declared["outputs"] if tensor["name"] == "logits")
    encoding = logits.get("integers") or {"scale": 1, "zero_point": 0}
    tokens = [START, tiny_whisper.GERMAN, TRANSCRIBE, *b"and some more tokens."]
    rows = []
    for position, token in enumerate(tokens):
        inputs["token"][:] = token
        inputs["position"][:] = position
        outputs = run(decoder, inputs)
        assert outputs["logits"].dtype == logits["dtype"]
        rows.append((outputs.pop("logits").ravel().astype(np.float32) - encoding["zero_point"]) * encoding["scale"])
        for name, new in outputs.items():
            past = inputs[name.replace("new", "past")]
            (axis,) = np.flatnonzero(np.not_equal(past.shape, new.shape))
            past.swapaxes(0, axis)[position] = new.swapaxes(0, axis)[0]
    whisper = open_whisper(find_pretrained(str(folder / "model"), None))
    expected = forced_logits(float_model(whisper, whisper.weights()), babble(3, 8), tokens)
    assert worst_sqnr(np.array(rows), expected) > least_db


@pytest.mark.compiler
def test_an_exports_readme_has_the_true_shapes_and_the_logits_encoding(bundles, tmp_path):
    export(bundles["w8a16"].output, tmp_path / "app", "device")
    readme = (tmp_path / "app/README.md").read_text()
    assert '"logits" uint16 [1, 1, 466], scale 0.00390625, zero point 32768' in readme
    assert "subtract 32768 and divide by 256" in readme
    assert readme.count("uint8 [1, 2, 32, 1]") == readme.count("uint8 [1, 2, 1, 32]") == 2


@pytest.mark.compiler
def test_openais_client_transcribes_through_the_server(folder, ears, heard):
    openai = pytest.importorskip("openai")
    file = folder / "meeting.wav"
    with subprocess.Popen([*INLAY, "serve", ears, "--port", "0"], stdout=subprocess.PIPE, text=True) as server:
        try:
            client = openai.OpenAI(base_url=server.stdout.readline().split()[-1], api_key="none", max_retries=0)

            def ask(**options):
                return client.audio.transcriptions.create(**{"model": "ears", "file": file, **options})

            assert ask().text == ask(response_format="text", temperature=0)[:-1] == heard["text"]
            assert ask(temperature="0.00").text == ask(extra_body={"track": 1}).text == heard["text"]
            verbose = ask(response_format="verbose_json", timestamp_granularities=["segment"])
            assert [(each.start, each.text) for each in verbose.segments] == [
                (s["start"], s["text"]) for s in heard["segments"]
            ]
            assert ask(response_format="vtt").startswith("WEBVTT\n\n00:00:0")
            *deltas, done = ask(stream=True)
            assert "".join(each.delta for each in deltas).strip() == done.text == heard["text"]
            refused = {
                "no language": {"language": "xx"},
                "not a recording": {"file": ("a.wav", b"hello" * 99)},
                "empty": {"file": ("a.wav", b"")},
                "not supported": {"timestamp_granularities": ["word"]},
                "other than 0": {"temperature": 0.2},
                "no sound track 2": {"extra_body": {"track": 2}},
                "response_format": {"response_format": "diarized_json"},
                "26,214,400": {"file": ("a.wav", bytes(MAX_UPLOAD_BYTES + 1))},
            }
            for words, options in refused.items():
                with pytest.raises(openai.APIStatusError, match=words) as error:
                    ask(**options)
                assert error.value.status_code == (413 if words[0] == "2" else 400)
            with pytest.raises(openai.BadRequestError, match="not a form"):
                client.post("/audio/transcriptions", body={}, cast_to=object)
        finally:
            server.terminate()
