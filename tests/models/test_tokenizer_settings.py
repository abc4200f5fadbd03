"""Every stock tokenizer class and setting gives the ids of `transformers`, or is refused by name."""

import collections
import inspect
import json

import pytest
import tokenizers

from inlay import InputError
from inlay.models.families import FAMILIES
from inlay.models.tokenizer import Tokenizer
from inlay.models.tokenizer.encoder import EncoderTokenizer
from inlay.models.tokenizer.settled import class_choices, settle_tokenizer
from inlay.tasks.text_classification import TASK as CLASSIFIER
from tests.support import text_models
from tests.support.folders import edit_json
from tests.support.lazy import LazyModule
from tests.support.text_models import tokenizer_of, write_files

transformers = LazyModule("transformers")
tokenization_auto = LazyModule("transformers.models.auto.tokenization_auto")

KINDS = ("WordPiece", "byte-level BPE", "BPE", "Unigram")
FILES = {kind: json.loads(tokenizer_of(kind).to_str()) for kind in KINDS}
TEXTS = (
    "The Film is GOOD, the film's bad",
    "Café cafe\u0301 É ﬁlm ½ ``12'' 東京 😀",
    "  the  film\tis \n\n12 1234  ",
    "<s>the</s> film <mask> is [MASK] [SEP]good<|endoftext|> <pad>[PAD]<unk> <bos><eos><|padding|> <|startoftext|>",
    "Added added <new> the<Other>film <extra_id_1> <s>NOTUSED",
    "",
    "the film is good " * 12 + "bad",
)
ITEMS = [*((text,) for text in TEXTS), (TEXTS[0], TEXTS[1]), (TEXTS[6], TEXTS[0]), (TEXTS[2], TEXTS[6])]
NEW = {"content": "<new>", "lstrip": True, "normalized": False, "rstrip": True, "single_word": False}
# Each is tried on every class: the keys of tokenizer_config.json, and any other file.
SETTINGS = [
    {},
    {"truncation_side": "left", "padding_side": "left"},
    {"add_bos_token": True, "add_eos_token": True},
    {"model_input_names": ["input_ids", "token_type_ids", "attention_mask"]},
    {"model_input_names": ["input_ids", "attention_mask"]},
    {"additional_special_tokens": ["<new>", "<Other>"]},
    {"extra_special_tokens": {"image_token": "<new>"}, "audio_token": "<Other>"},
    {"mask_token": {"__type": "AddedToken", **NEW}, "pad_token": "<Other>"},
    {"bos_token": "[CLS]", "eos_token": "</s>", "unk_token": "[UNK]", "cls_token": "[CLS]", "sep_token": "[SEP]"},
    {"added_tokens_decoder": {"0": {"content": "<s>", "rstrip": True, "special": True}, "900": NEW}},
    {"special_tokens_map.json": {"mask_token": NEW, "additional_special_tokens": ["<Other>"]}, "mask_token": "<mask>"},
    {"special_tokens_map.json": {"mask_token": NEW}, "added_tokens_decoder": {}},
    {"special_tokens_map.json": {"additional_special_tokens": ["<Other>"]}, "additional_special_tokens": ["<new>"]},
    {"added_tokens.json": {"<new>": 901, "<Other>": 900}},
    {"do_basic_tokenize": False, "never_split": ["film's"], "max_length": 4, "stride": 2, "remove_space": False},
    {"split_special_tokens": True},
]
COMMON = {
    *("Albert", "Bart", "Bert", "Camembert", "CLIP", "Deberta", "DebertaV2", "DistilBert", "Gemma", "GPT2", "Llama"),
    *("MPNet", "Qwen2", "Roberta", "T5", "Whisper", "XLMRoberta"),
}


def write(folder, kind, settings, config=()):
    """Whisper's class needs the tokens of its prompt."""
    file = FILES[kind]
    if settings.get("tokenizer_class", "").startswith("Whisper") or dict(config).get("model_type") == "whisper":
        vocabulary = file["model"]["vocab"]
        if isinstance(vocabulary, dict):
            prompt = {"<|startoftranscript|>": len(vocabulary), "<|notimestamps|>": len(vocabulary) + 1}
            file = file | {"model": file["model"] | {"vocab": vocabulary | prompt}}
    others = {name: document for name, document in settings.items() if name.endswith(".json")}
    own = {key: value for key, value in settings.items() if key not in others}
    documents = {"tokenizer.json": file, "tokenizer_config.json": own, "config.json": dict(config), **others}
    return write_files(folder, documents)


def differences(folder):
    """The items whose tokens are not the library's. Raises if Inlay refuses the folder."""
    settled = settle_tokenizer(folder, json.loads((folder / "config.json").read_text()))
    ours = EncoderTokenizer(settled.definition, "it")
    library = transformers.AutoTokenizer.from_pretrained(folder)
    found = [text for text in TEXTS if ours.bare(text) != library.encode(text, add_special_tokens=False)]
    codec = tokenizers.Tokenizer.from_str(settled.definition)
    for text in TEXTS:
        ids = ours.bare(text)
        expected = tokenizers.Tokenizer.decode(library.backend_tokenizer, ids)
        if codec.decode(ids) != expected:
            found.append(("decoded", text))
    if isinstance(library, transformers.WhisperTokenizer):  # Speech has a prompt of its own.
        return found
    for item in ITEMS:
        for longest in (24, 999):
            expected = library(*item, truncation=True, max_length=longest)
            tokens = ours.encode(item, longest, from_the_left=settled.cuts_from_the_left)
            type_ids = tokens.type_ids if settled.gives_type_ids else None
            if (tokens.ids, type_ids) != (expected["input_ids"], expected.get("token_type_ids")):
                found.append((longest, item))
    return found


def own_settings(name):
    """Each switch of the class's constructor, both ways."""
    found = []
    for base in getattr(transformers, name, object).__mro__:
        for key, parameter in inspect.signature(base.__init__).parameters.items():
            if "bool" in str(parameter.annotation) or isinstance(parameter.default, bool) or key == "strip_accents":
                found += [{key: True}, {key: False}]
            elif type(parameter.default) is int:
                found.append({key: 2})
    return found


@pytest.mark.slow
def test_every_stock_class_and_setting_gives_the_librarys_ids_or_is_refused(tmp_path, capsys):
    names = {name for name in dir(transformers) if name.endswith(("Tokenizer", "TokenizerFast", "TokenizersBackend"))}
    names |= set(filter(None, tokenization_auto.TOKENIZER_MAPPING_NAMES.values()))
    names = {name.removesuffix("Fast") for name in names} - {"AutoTokenizer"}
    folders = (tmp_path / str(number) for number in range(10**6))
    matched = collections.Counter()
    refused_settings = []
    differing = []
    for name in sorted(names):
        for kind in KINDS:
            try:
                differences(write(next(folders), kind, {"tokenizer_class": f"{name}Fast"}))
            except InputError as error:
                assert name in error.cause  # noqa: PT017
                continue
            for settings in [*SETTINGS, *own_settings(name)]:
                try:
                    found = differences(write(next(folders), kind, {"tokenizer_class": name, **settings}))
                except InputError as error:
                    refused_settings.append((*settings, error.cause))
                    continue
                matched[name] += not found
                if found:
                    differing.append((name, kind, settings, found[0]))
    with capsys.disabled():
        print(
            f"\ntokenizer classes: {len(matched)} matched, {len(names) - len(matched)} refused; their settings: "
            f"{matched.total()} matched, {len(refused_settings)} refused, {len(differing)} differ"
        )
    assert differing == []
    assert {f"{name}Tokenizer" for name in COMMON} | {"PreTrainedTokenizer", "TokenizersBackend"} <= set(matched)
    assert {key for key, cause in refused_settings if key in cause} == {"split_special_tokens"}
    assert all(key in cause for key, cause in refused_settings)


def test_the_table_of_classes_is_the_librarys():
    classes, overruled = class_choices()
    assert set(overruled) == tokenization_auto.MODELS_WITH_INCORRECT_HUB_TOKENIZER_CLASS
    assert classes.keys() == tokenization_auto.TOKENIZER_MAPPING_NAMES.keys()
    for model_type, name in tokenization_auto.TOKENIZER_MAPPING_NAMES.items():
        if name:  # The others need a package that is not installed.
            assert classes[model_type] == name.removesuffix("Fast").replace("MistralCommonBackend", "TokenizersBackend")


@pytest.mark.slow_after(2)
@pytest.mark.parametrize("model_type", [*FAMILIES, "bert", "distilbert", "modernbert", "roberta", "xlm-roberta"])
def test_the_class_is_chosen_as_the_library_chooses_it(model_type, tmp_path):
    matched = 0
    for name in (None, "PreTrainedTokenizerFast", "LlamaTokenizer", "GPT2TokenizerFast", "BertTokenizer"):
        for kind in KINDS:
            settings = {"tokenizer_class": name} if name else {}
            folder = write(tmp_path / f"{name} {kind}", kind, settings, {"model_type": model_type})
            try:
                assert differences(folder) == [], (name, kind)
                matched += 1
            except InputError as error:
                assert "tokenizer_class" in error.cause  # noqa: PT017
    assert matched >= 5


@pytest.mark.slow_after(2)
@pytest.mark.parametrize(
    ("model_type", "kind", "settings"),
    [
        ("llama", "BPE", {"tokenizer_class": "LlamaTokenizer", "legacy": False, "sp_model_kwargs": {}}),
        ("llama", "byte-level BPE", {"tokenizer_class": "PreTrainedTokenizerFast", "unsloth_fixed": True}),
        ("mistral", "BPE", {"tokenizer_class": "LlamaTokenizer", "add_prefix_space": None, "legacy": True}),
        ("qwen2", "byte-level BPE", {"tokenizer_class": "Qwen2Tokenizer", "bos_token": None, "errors": "replace"}),
        ("qwen3", "byte-level BPE", {"tokenizer_class": "Qwen2Tokenizer", "split_special_tokens": False}),
        ("phi3", "BPE", {"tokenizer_class": "LlamaTokenizer", "use_default_system_prompt": False, "legacy": False}),
        ("gemma2", "BPE", {"tokenizer_class": "GemmaTokenizer", "spaces_between_special_tokens": False}),
        ("gemma3", "BPE", {"tokenizer_class": "GemmaTokenizer", "boi_token": "<new>", "processor_class": "Gemma3"}),
        ("smollm3", "byte-level BPE", {"fast": False, "clean_up_tokenization_spaces": True}),
        (
            "granite",
            "byte-level BPE",
            {"tokenizer_class": "GPT2Tokenizer", "vocab_size": 9, "extra_special_tokens": {}},
        ),
    ],
)
def test_a_language_models_chat_has_the_librarys_ids_and_so_has_its_bundle(model_type, kind, settings, tmp_path):
    template = "{{ bos_token or '' }}{% for m in messages %}<s>{{ m.content }}</s>{{ eos_token or '' }}{% endfor %}"
    usual = {"chat_template": template, "add_bos_token": True, "model_max_length": 10**30, "padding_side": "left"}
    folder = write(tmp_path / "model", kind, usual | settings, {"model_type": model_type})
    messages = [{"role": "user", "content": "the film"}, {"role": "assistant", "content": "is good"}]
    expected = transformers.AutoTokenizer.from_pretrained(folder).apply_chat_template(messages, return_dict=False)
    assert Tokenizer.from_model(folder).encode_chat(messages, open_answer=False) == expected
    for name, content in Tokenizer.from_model(folder).files().items():
        (tmp_path / name).write_bytes(content)
    assert Tokenizer.from_bundle(tmp_path).encode_chat(messages, open_answer=False) == expected


def test_a_bundles_tokenizer_is_not_settled_again(tmp_path):
    folder = write(tmp_path, "BPE", {"tokenizer_class": "LlamaTokenizer", "a_key_of_an_old_bundle": 1})
    assert (
        Tokenizer.from_bundle(folder).encode("<s>the")
        == tokenizer_of("BPE").encode("<s>the", add_special_tokens=False).ids
    )
    with pytest.raises(InputError, match="a_key_of_an_old_bundle"):
        Tokenizer.from_model(folder)


def test_a_split_of_the_models_own_is_kept_though_gpt2s_class_drops_it(tmp_path):
    folder = write(tmp_path, "byte-level BPE", {"tokenizer_class": "GPT2Tokenizer"}, {"model_type": "llama"})
    steps = [{"type": "Digits", "individual_digits": True}, FILES["byte-level BPE"]["pre_tokenizer"]]
    split = {"type": "Sequence", "pretokenizers": steps}
    edit_json(folder / "tokenizer.json", lambda file: file.update(pre_tokenizer=split))
    trained_with = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json")).encode("12", add_special_tokens=False)
    assert Tokenizer.from_model(folder).encode("12") == trained_with.ids
    assert len(transformers.AutoTokenizer.from_pretrained(folder).tokenize("12")) < len(trained_with.ids)


@pytest.mark.parametrize(
    "settings",
    [
        {"a_new_setting": True},
        {"auto_map": {"AutoTokenizer": ["own.Tokenizer", None]}},
        {"truncation_side": "middle"},
        {"fast_tokenizer_files": ["tokenizer.4.0.json"]},
        {"fix_mistral_regex": True},
        {"clean_up_tokenization_spaces": True},
        {"bos_token": 1},
    ],
)
def test_a_setting_that_is_not_followed_is_refused_by_name(settings, tmp_path):
    with pytest.raises(InputError, match=next(iter(settings))):
        Tokenizer.from_model(write(tmp_path, "Unigram", settings, {"model_type": "mistral"}))


def test_a_template_for_tools_in_a_file_of_its_own_reaches_the_bundle(tmp_path):
    folder = write(tmp_path / "model", "BPE", {})
    library = transformers.AutoTokenizer.from_pretrained(folder)
    library.chat_template = {"default": "plain", "tool_use": "with tools"}
    library.save_pretrained(folder)
    for name, content in Tokenizer.from_model(folder).files().items():
        (tmp_path / name).write_bytes(content)
    assert [Tokenizer.from_bundle(tmp_path).render([], open_answer=True, tools=tools) for tools in (None, [{}])] == [
        "plain",
        "with tools",
    ]


@pytest.mark.parametrize(
    "settings",
    [{"do_lower_case": False}, {"truncation_side": "left"}, {"tokenizer_class": "DistilBertTokenizer"}],
)
def test_an_onnx_model_is_fed_what_the_library_feeds_it(settings, tmp_path):
    folder = text_models.write_model(tmp_path, "BertForSequenceClassification", settings, output="scores")
    _, encoder, _ = text_models.read(CLASSIFIER, folder)
    library = transformers.AutoTokenizer.from_pretrained(folder)
    for item in ITEMS:
        expected = {"token_type_ids": [0] * 16, **library(*item, truncation=True, padding="max_length")}
        assert {name: array[0].tolist() for name, array in encoder.encode(item).arrays.items()} == expected


@pytest.mark.slow
def test_the_exporter_reports_what_no_tokenizer_json_holds(tmp_path):
    pytest.importorskip("onnxscript")
    from inlay.load.pytorch.child.text import load_tokenizer, text_reply
    from inlay.load.pytorch.messages import Request

    def reply(**settings):
        folder = write(tmp_path, "WordPiece", {"tokenizer_class": "BertTokenizer", **settings})
        return text_reply(load_tokenizer(Request(kind="transformers", name="it", path=str(folder))))

    assert [reply(truncation_side=side).cuts_from_the_left for side in ("left", "right")] == [True, False]
    with pytest.raises(InputError, match="split_special_tokens"):
        reply(split_special_tokens=True)
    with pytest.raises(InputError, match="ByT5Tokenizer"):
        reply(tokenizer_class="ByT5Tokenizer")
