"""Questions about photos, on tiny models that are held to `transformers` from the file to the logits."""

import base64
import contextlib
import io
import json
import subprocess

import numpy as np
import pytest
from PIL import Image
from safetensors.numpy import save_file

import inlay
from inlay.backends.registry import loader_for
from inlay.bundle.folder import Bundle
from inlay.load.models.llm import open_llm
from inlay.models.spliced import SplicedRows
from inlay.tasklib.chat import photo_prompts
from inlay.tasklib.chat.photo_prompts import MAX_PHOTOS, PhotoPrompts
from inlay.tasklib.chat.prompts import PromptEncoder
from inlay.tasklib.chat.runner import text_tools
from inlay.tasklib.generation.loading import static_model
from inlay.tasklib.generation.sequence import TokenSequence
from inlay.tasklib.generation.settings import settings_of
from inlay.tasklib.vision_language.program import vision_of
from inlay.tasklib.vision_language.scoring import as_tokens, float_encoder
from tests.support import vision_language
from tests.support.clients import client_of, post
from tests.support.commands import INLAY, cli, cli_json
from tests.support.folders import edit_json
from tests.support.language_models import build
from tests.support.logits import mean_kl, worst_sqnr
from tests.support.vendors import needs_emulator
from tests.support.vision_language import photo, write_gemma3, write_smolvlm

CONTEXT = 192
WRITERS = {
    "idefics3": write_smolvlm,
    "smolvlm untiled": lambda folder: write_smolvlm(
        folder, "smolvlm", do_image_splitting=False, image_std=[0.2, 0.3, 0.4]
    ),
    "gemma3": write_gemma3,
}


def asking(*parts, role="user"):
    content = [
        {"type": "text", "text": part} if isinstance(part, str) else {"type": "image", "image": part} for part in parts
    ]
    return {"role": role, "content": content}


CHAT = [asking(photo(0), "What?"), asking("That.", role="assistant"), asking("And", photo(1, (21, 70)), "this?")]


def library(folder, messages):
    """The tokens and the logits."""
    torch = pytest.importorskip("torch")
    transformers = pytest.importorskip("transformers")
    processor = transformers.AutoProcessor.from_pretrained(folder)
    processor.image_processor = transformers.AutoImageProcessor.from_pretrained(folder, backend="pil")
    inputs = processor.apply_chat_template(
        messages, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
    )
    model = transformers.AutoModelForImageTextToText.from_pretrained(folder, attn_implementation="eager")
    with torch.no_grad():
        return inputs["input_ids"][0].tolist(), model(**inputs).logits[0].numpy()


def bundle_logits(folder, messages, on="cpu"):
    bundle = Bundle.open(folder)
    loaded = loader_for(bundle).load(on)
    prompt = text_tools(bundle, loaded)[0].question(messages, {"max_tokens": 1}).prompt
    sequence = TokenSequence(static_model(settings_of(bundle), loaded))
    return np.concatenate(list(sequence.prefill(prompt, every_position=True)))


def finished(generation):
    "".join(generation)
    return generation


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("name", WRITERS)
def test_the_float_model_equals_transformers(name, tmp_path):
    folder = WRITERS[name](tmp_path)
    vision = vision_of(open_llm(folder), wanted=True)
    tokenizer, vocabulary = vision.source.tokenizer, vision_language.VOCABULARY
    encode = float_encoder(vision)
    prompts = PromptEncoder(tokenizer, vocabulary, 512, photos=PhotoPrompts(tokenizer, vision.layout, encode))
    question = prompts.question(CHAT, {})
    spliced = SplicedRows(vocabulary, attend_both_ways=vision.layout.attends_both_ways)
    ours = list(vision.source.reference().logits([as_tokens(question.prompt, encode, spliced)], spliced))
    tokens, expected = library(folder, CHAT)
    assert list(question.tokens) == tokens
    np.testing.assert_allclose(ours, expected, atol=5e-4)


@pytest.mark.slow
def test_tiles_are_the_librarys_at_any_size_and_any_longest_edge(tmp_path):
    transformers = pytest.importorskip("transformers")
    layout = vision_of(open_llm(write_smolvlm(tmp_path, size={"longest_edge": 110})), None).layout
    processor = transformers.AutoProcessor.from_pretrained(tmp_path, backend="pil").image_processor
    assert layout.edges() == [110, 96, 64, 32]
    for seed, size in enumerate(
        [(1, 1), (300, 4), (33, 32), *np.random.default_rng(0).integers(5, 200, (12, 2)).tolist()]
    ):
        for edge in layout.edges():
            image = photo(seed, size)
            expected = processor(image, size={"longest_edge": edge}, input_data_format="channels_last")["pixel_values"][
                0
            ]
            ours = np.concatenate([layout.pixels(tile) for tile in layout.tiles(image, edge)])
            np.testing.assert_allclose(ours, expected, atol=1e-6, err_msg=f"{size} at {edge}")


@pytest.fixture(scope="module")
def smolvlm(tmp_path_factory):
    folder = tmp_path_factory.mktemp("smolvlm")
    model = write_smolvlm(folder / "model")
    return model, build(model, folder / "bundle", context_length=CONTEXT, draft_length=4)


@pytest.fixture(scope="module")
def session(smolvlm):
    with inlay.Session(smolvlm[1].output, on="cpu") as session:
        yield session


@pytest.mark.compiler
def test_it_builds_with_no_data_wholly_on_the_npu(smolvlm):
    _, built = smolvlm
    assert (built.verdict, built.placement.cpu_nodes) == ("good", 0)
    assert list(json.loads((Bundle.open(built.output).folder / "inlay.json").read_text())["models"]) == [
        "photo_encoder",
        "decoder",
    ]


@pytest.mark.slow
@pytest.mark.parametrize("on", ["cpu", pytest.param("emulator", marks=needs_emulator)])
def test_the_bundle_follows_transformers(smolvlm, on):
    model, built = smolvlm
    _, expected = library(model, CHAT)
    ours = bundle_logits(built.output, CHAT, on)
    assert worst_sqnr(ours, expected) > 20
    assert mean_kl(ours, expected) < 0.01


@pytest.mark.slow
def test_a_photo_whose_rows_attend_both_ways_is_read_in_one_step_wherever_it_lies(tmp_path):
    model = write_gemma3(tmp_path / "model")
    with pytest.raises(inlay.InputError, match="4 tokens in one step"):
        build(model, tmp_path / "bundle", photos=True, prefill_length=3)
    assert "photo_encoder" not in Bundle.open(build(model, tmp_path / "text").output).manifest.components
    built = build(model, tmp_path / "bundle", photos=True, prefill_length=5, context_length=96)
    with inlay.Session(built.output, on="cpu") as session:
        for length in range(5):
            chat = [asking("x" * length, photo(0), photo(1), "Which?")]
            assert worst_sqnr(bundle_logits(built.output, chat), library(model, chat)[1]) > 20
            fresh, again = (finished(session.generate(chat, max_tokens=4, logprobs=True)) for _ in range(2))
            assert again.cached_tokens > 0
            assert again.logprobs == fresh.logprobs


@pytest.mark.compiler
def test_a_prefix_is_reused_only_for_the_same_photo(smolvlm):
    def ask(session, image):
        answer = finished(session.generate("What is it?", [image], max_tokens=4, logprobs=True))
        return answer.cached_tokens, answer.logprobs

    with inlay.Session(smolvlm[1].output, on="cpu") as session:
        _, alone = ask(session, photo(2))
    with inlay.Session(smolvlm[1].output, on="cpu") as session:
        _, first = ask(session, photo(1))
        cached, again = ask(session, photo(1))
        assert (cached > 40, again) == (True, first)
        assert ask(session, photo(2)) == (0, alone)
    assert alone != first


@pytest.mark.compiler
def test_a_conversation_keeps_its_photos_and_drafts_change_nothing(smolvlm, session, tmp_path):
    photo(3).save(tmp_path / "a.png")
    with inlay.Session(smolvlm[1].output, on="cpu", drafts=True) as drafting:
        conversation = drafting.conversation()
        first = finished(conversation.generate("What?", [tmp_path / "a.png"], max_tokens=5))
        (tmp_path / "a.png").unlink()
        second = finished(conversation.generate("And this?", [photo(4)], max_tokens=5))
    chat = [asking(photo(3), "What?"), {"role": "assistant", "content": first.text}, asking(photo(4), "And this?")]
    assert second.cached_tokens >= len(first.prompt_tokens)
    assert second.tokens == finished(session.generate(chat, max_tokens=5)).tokens


@pytest.mark.compiler
def test_photos_get_the_tiles_that_fit_and_none_is_dropped(session):
    def tiles(count):
        return [tuple(each) for each in session.generate("So?", [photo(0)] * count, max_tokens=8).photo_tiles]

    assert tiles(1) == [(7, 7)]
    assert tiles(4) == [(5, 7)] * 4
    assert tiles(12) == [(1, 7)] * 12
    with pytest.raises(inlay.InputError, match="with each photo as one tile the prompt is"):
        tiles(30)
    with pytest.raises(inlay.InputError, match="33 photos"):
        tiles(MAX_PHOTOS + 1)


@pytest.mark.compiler
def test_the_photos_of_all_the_messages_count_towards_the_limit_of_pixels(session, monkeypatch):
    monkeypatch.setattr(photo_prompts, "MAX_PIXELS", 5000)
    assert session.generate(CHAT[:1]).photo_tiles
    with pytest.raises(inlay.InputError, match="over 5,000 pixels"):
        session.generate(CHAT)


@pytest.mark.parametrize("tower", ["vision_tower", "vision_tower.vision_model"])
def test_an_adapter_of_the_tower_is_merged_under_either_name(tower, tmp_path):
    model = write_gemma3(tmp_path / "model")
    module = "encoder.layers.0.mlp.fc2"
    down, up = np.ones((1, 64), np.float32), np.ones((vision_language.WIDTH, 1), np.float32)
    adapter = tmp_path / "adapter"
    adapter.mkdir()
    saved_as = f"base_model.model.model.{tower}.{module}"
    save_file(
        {f"{saved_as}.lora_A.weight": down, f"{saved_as}.lora_B.weight": up}, adapter / "adapter_model.safetensors"
    )
    (adapter / "adapter_config.json").write_text(
        json.dumps({"peft_type": "LORA", "r": 1, "lora_alpha": 2, "target_modules": ["fc2"]})
    )
    plain, tuned = (vision_of(open_llm(model, adapter=each), True).weights() for each in (None, str(adapter)))
    np.testing.assert_allclose(tuned[f"{module}.weight"], plain[f"{module}.weight"] + 2)


@pytest.mark.compiler
def test_a_users_text_never_marks_a_photo(session):
    tokens = session.generate("<image><global-img>", [photo(0, (8, 40))]).prompt_tokens
    assert tokens.count(vision_language.ROW_TOKEN) == 4 * vision_language.ROWS
    assert bytes(tokens[-23:-4]) == b"<image><global-img>"


def data_url(image):
    file = io.BytesIO()
    image.save(file, "PNG")
    return "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()


def by_url(url):
    return [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}]


@pytest.mark.compiler
@pytest.mark.parametrize(
    ("prompt", "images", "words"),
    [
        ("So?", "a.png", "give a list"),
        ("So?", ["missing.png"], "missing.png"),
        ("So?", [b"no photo"], "cannot be read as an image"),
        ([asking("So?")], [photo(0)], "images go with a text"),
        ([asking(photo(0), role="assistant")], [], "not the user's"),
        ([{"role": "user", "content": [{"type": "video"}]}], [], "neither a text nor a photo"),
        (by_url("file:///a.png"), [], "fetches no photo"),
        (by_url("data:image/png;base64,a"), [], "not valid base64"),
    ],
)
def test_bad_photos_are_refused(session, prompt, images, words):
    with pytest.raises(inlay.InputError) as refusal:
        session.generate(prompt, images)
    assert words in f"{refusal.value.cause} {refusal.value.next_step}"


@pytest.mark.slow
def test_the_openai_client_asks_about_a_photo_and_can_name_no_file(smolvlm, session, tmp_path):
    noise = Image.fromarray(np.random.default_rng(0).integers(0, 256, (700, 700, 3), np.uint8))
    noise.save(tmp_path / "a.png")
    command = [*INLAY, "serve", smolvlm[1].output, "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server, contextlib.ExitStack() as stack:
        stack.callback(server.terminate)
        port = int(server.stdout.readline().rpartition(":")[2].removesuffix("/v1\n"))
        # This is larger than a request for a text model may be.
        messages = by_url(data_url(noise))
        reply = client_of(port).chat.completions.create(model="any", messages=messages, max_tokens=5)
        assert reply.choices[0].message.content == "".join(session.generate([asking(noise)], max_tokens=5))
        parts = [{"type": "input_image", "image_url": data_url(noise)}]
        asked = {"model": "any", "input": [{"role": "user", "content": parts}], "max_output_tokens": 5}
        assert client_of(port).responses.create(**asked).output_text == reply.choices[0].message.content
        file = tmp_path / "a.png"
        as_in_python = [{"role": "user", "content": [{"type": "image", "image": str(file)}]}]
        for messages in (as_in_python, by_url(str(file)), by_url(file.as_uri())):
            assert post(port, {"messages": messages, "max_tokens": 1})[0] == 400


@pytest.mark.compiler
def test_a_model_that_takes_no_photos_says_so(built, model, tmp_path):
    photo(0).save(tmp_path / "a.png")
    done = cli("run", built.output, "--image", tmp_path / "a.png", "--prompt", "What?")
    assert (done.returncode, "this bundle takes no photos." in done.stderr) == (2, True)
    with pytest.raises(inlay.InputError, match="no photos"):
        build(model, tmp_path / "bundle", photos=True)


@pytest.mark.parametrize(
    ("file", "change", "words"),
    [
        ("config", lambda config: config.update(scale_factor=3), "equal squares"),
        ("config", lambda config: config["vision_config"].update(hidden_act="relu"), "hidden_act"),
        ("config", lambda config: config["text_config"].update(model_type="mistral"), "model_type"),
        ("config", lambda config: config.update(image_token_id=5), "no added token 5"),
        ("preprocessor_config", lambda images: images.update(max_image_size={"longest_edge": 64}), "tiles of 32"),
        ("preprocessor_config", lambda images: images.update(do_pan_and_scan=True), "do_pan_and_scan"),
    ],
)
def test_settings_that_inlay_does_not_follow_are_refused(file, change, words, tmp_path):
    edit_json(write_smolvlm(tmp_path) / f"{file}.json", change)
    with pytest.raises(inlay.InputError, match=words):
        vision_of(open_llm(tmp_path), None)


@pytest.mark.slow
def test_the_commands_take_photos(smolvlm, session, tmp_path):
    model, _ = smolvlm
    photos = tmp_path / "photos"
    photos.mkdir()
    for seed in range(9):
        photo(seed).save(photos / f"{seed}.png")
    bundle = tmp_path / "bundle"
    lengths = ("--context-length", CONTEXT, "--prefill-length", 8)
    built = cli_json("build", model, "--target", "qcs6490", *lengths, "--calibration", photos, "-o", bundle)
    assert built["verdict"] == "good"
    verified = cli_json("verify", bundle, "--input", photos)
    assert (verified["verdict"], verified["kl"] < 0.01) == ("good", True)
    assert cli_json("bench", bundle)

    question = ("--prompt", "What?", "--max-tokens", 5, *["--image", photos / "0.png"] * 4)
    ran = cli_json("run", smolvlm[1].output, *question)
    assert ran["text"] == "".join(session.generate("What?", [photo(0)] * 4, max_tokens=5))
    assert "room for 20 of 28 tiles" in ran["warnings"][0]
    chat = cli("run", smolvlm[1].output, "--max-tokens", 5, input=f"/image {photos / '1.png'}\nWhat?\n".encode())
    assert chat.stdout == "".join(session.generate("What?", [photo(1)], max_tokens=5)) + "\n"

    cli_json("export", smolvlm[1].output, "-o", tmp_path / "app", "--for", "cpu")
    assert cli_json("run", tmp_path / "app", *question)["text"] == ran["text"]
    assert cli_json("export", smolvlm[1].output, "-o", tmp_path / "device", "--for", "device")
    assert cli_json("build", model, "--target", "x-elite", *lengths, "--no-photos", "--backend", "gpu", "-o", bundle)
