"""The tokenizer classes of `transformers`, each as the parts of a tokenizer.json that it makes from its settings.

Such a class takes only the vocabulary, the merges and a few other things from the file.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from inlay.errors import InputError
from inlay.models.tokenizer.files import SETTINGS
from inlay.models.tokenizer.settings import AddedToken, Token, TokenizerSettings, content_of

PipelineStep = dict[str, Any]

_SPACE_MARK = "▁"
_QWEN2_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_QWEN3_5_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+"
    r"|\s+(?!\S)|\s+"
)
_CLIP_WORDS = r"<\|startoftext\|>|<\|endoftext\|>|'s|'t|'re|'ve|'m|'ll|'d|[\p{L}]+|[\p{N}]|[^\s\p{L}\p{N}]+"


@dataclass(frozen=True)
class Ingredients:
    """What a class makes its parts from. `file` is the content of tokenizer.json."""

    file: PipelineStep
    settings: TokenizerSettings
    named_tokens: Mapping[str, str]
    ids: Mapping[str, int]

    def token(self, name: str) -> str:
        if name not in self.named_tokens:
            raise InputError(f'the tokenizer\'s class needs "{name}", which is null.', f"name it in {SETTINGS}")
        return self.named_tokens[name]

    def switch(self, name: str, *, default: bool) -> bool:
        value: bool | None = getattr(self.settings, name)
        if value is None:
            return default
        return value

    def character_map(self) -> PipelineStep | None:
        """SentencePiece's own normalizer, if the file has one."""
        for step in normalizer_steps(self.file):
            if step.get("type") == "Precompiled":
                return step
        return None


def _as_stated(settings: TokenizerSettings) -> list[Token]:
    return settings.additional_special_tokens or []


@dataclass(frozen=True)
class TokenizerClass:
    parts: Callable[[Ingredients], PipelineStep] | None = None  # With none, the file is taken as it stands.
    model: Literal["BPE", "byte-level BPE", "Unigram", "WordPiece"] | None = None
    named_tokens: Mapping[str, Token | None] = field(default_factory=dict)
    additional_tokens: Callable[[TokenizerSettings], list[Token]] = _as_stated
    gives_type_ids: bool = False
    resets_special_tokens: bool = False  # It adds them a second time, with no flags.


def normalizer_steps(file: PipelineStep) -> list[PipelineStep]:
    normalizer = file.get("normalizer")
    if normalizer is None:
        return []
    return list(normalizer.get("normalizers", [normalizer]))


def _normalizers(*steps: PipelineStep) -> PipelineStep:
    return {"type": "Sequence", "normalizers": list(steps)}


def _pre_tokenizers(*steps: PipelineStep) -> PipelineStep:
    return {"type": "Sequence", "pretokenizers": list(steps)}


def _replace(old: str, new: str, kind: str = "String") -> PipelineStep:
    return {"type": "Replace", "pattern": {kind: old}, "content": new}


def _split(pattern: str, behavior: str, kind: str = "Regex", *, invert: bool = False) -> PipelineStep:
    return {"type": "Split", "pattern": {kind: pattern}, "behavior": behavior, "invert": invert}


def _byte_level(*, add_prefix_space: bool, use_regex: bool = True) -> PipelineStep:
    return {"type": "ByteLevel", "add_prefix_space": add_prefix_space, "trim_offsets": True, "use_regex": use_regex}


def _metaspace(prepend_scheme: str, *, split: bool = True) -> PipelineStep:
    return {"type": "Metaspace", "replacement": _SPACE_MARK, "prepend_scheme": prepend_scheme, "split": split}


def _bpe(given: Ingredients, **options: object) -> PipelineStep:
    model = given.file["model"]
    defaults = {
        "dropout": None,
        "unk_token": None,
        "continuing_subword_prefix": None,
        "end_of_word_suffix": None,
        "fuse_unk": False,
        "byte_fallback": False,
        "ignore_merges": False,
    }
    return {"type": "BPE", **defaults, **options, "vocab": model["vocab"], "merges": model["merges"]}


def _unigram(given: Ingredients, unknown_id: int) -> PipelineStep:
    return {"type": "Unigram", "unk_id": unknown_id, "vocab": given.file["model"]["vocab"], "byte_fallback": False}


def _template(given: Ingredients, single: str, pair: str) -> PipelineStep:
    """A post-processor. Each piece is $A, $B or a token's name, and ":1" gives it the second type."""
    processor: PipelineStep = {"type": "TemplateProcessing", "single": [], "pair": [], "special_tokens": {}}
    for form, pieces in (("single", single), ("pair", pair)):
        for piece in pieces.split():
            name, _, written_type = piece.partition(":")
            type_id = int(written_type or 0)
            if name.startswith("$"):
                processor[form].append({"Sequence": {"id": name[1:], "type_id": type_id}})
                continue
            token = given.token(f"{name}_token")
            processor[form].append({"SpecialToken": {"id": token, "type_id": type_id}})
            processor["special_tokens"][token] = {"id": token, "ids": [given.ids[token]], "tokens": [token]}
    return processor


def _bert_template(given: Ingredients) -> PipelineStep:
    return _template(given, "cls $A sep", "cls $A sep $B:1 sep:1")


def _roberta_template(given: Ingredients, first: str = "cls", last: str = "sep") -> PipelineStep:
    return _template(given, f"{first} $A {last}", f"{first} $A {last} {last} $B {last}")


def _bert(given: Ingredients) -> PipelineStep:
    return {
        "normalizer": {
            "type": "BertNormalizer",
            "clean_text": True,
            "handle_chinese_chars": given.settings.tokenize_chinese_chars,
            "strip_accents": given.settings.strip_accents,
            "lowercase": given.switch("do_lower_case", default=True),
        },
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "model": {
            "type": "WordPiece",
            "unk_token": given.token("unk_token"),
            "continuing_subword_prefix": "##",
            "max_input_chars_per_word": 100,
            "vocab": given.file["model"]["vocab"],
        },
        "post_processor": _bert_template(given),
        "decoder": {"type": "WordPiece", "prefix": "##", "cleanup": True},
    }


def _mpnet(given: Ingredients) -> PipelineStep:
    return _bert(given) | {"post_processor": _roberta_template(given)}


def _gpt2(given: Ingredients) -> PipelineStep:
    return {
        "normalizer": None,
        "pre_tokenizer": _byte_level(add_prefix_space=given.switch("add_prefix_space", default=False)),
        "model": _bpe(given, continuing_subword_prefix="", end_of_word_suffix=""),
        "decoder": _byte_level(add_prefix_space=True),
    }


def _roberta(given: Ingredients) -> PipelineStep:
    return _gpt2(given) | {"post_processor": _roberta_template(given)}


def _gpt_neox(given: Ingredients) -> PipelineStep:
    return _gpt2(given) | {"normalizer": {"type": "NFC"}, "post_processor": _template(given, "$A", "$A $B:1")}


def _qwen2(given: Ingredients, words: str = _QWEN2_WORDS) -> PipelineStep:
    to_bytes = _byte_level(add_prefix_space=given.switch("add_prefix_space", default=False), use_regex=False)
    pre_tokenizer = _pre_tokenizers(_split(words, "Isolated"), to_bytes)
    return _gpt2(given) | {"normalizer": {"type": "NFC"}, "pre_tokenizer": pre_tokenizer}


def _qwen3_5(given: Ingredients) -> PipelineStep:
    return _qwen2(given, _QWEN3_5_WORDS)


def _clip(given: Ingredients) -> PipelineStep:
    words = _split(_CLIP_WORDS, "Removed", invert=True)
    return {
        "normalizer": _normalizers({"type": "NFC"}, _replace(r"\s+", " ", "Regex"), {"type": "Lowercase"}),
        "pre_tokenizer": _pre_tokenizers(words, _byte_level(add_prefix_space=False)),
        "model": _bpe(
            given, continuing_subword_prefix="", end_of_word_suffix="</w>", unk_token=given.token("unk_token")
        ),
        "post_processor": _roberta_template(given, "bos", "eos"),
        "decoder": _byte_level(add_prefix_space=True),
    }


def _piece_decoder(*more: PipelineStep) -> PipelineStep:
    steps = [_replace(_SPACE_MARK, " "), {"type": "ByteFallback"}, {"type": "Fuse"}, *more]
    return {"type": "Sequence", "decoders": steps}


def _llama(given: Ingredients) -> PipelineStep:
    if given.switch("add_prefix_space", default=True):
        # The legacy form puts a space after every special token too.
        prepend_scheme = "always" if given.settings.legacy else "first"
        decoder = _piece_decoder({"type": "Strip", "content": " ", "start": 1, "stop": 0})
    else:
        prepend_scheme = "never"
        decoder = _piece_decoder()
    return {
        "normalizer": None,
        "pre_tokenizer": _metaspace(prepend_scheme, split=False),
        "model": _bpe(given, fuse_unk=True, byte_fallback=True),
        "decoder": decoder,
    }


def _gemma(given: Ingredients) -> PipelineStep:
    return {
        "normalizer": _replace(" ", _SPACE_MARK),
        "pre_tokenizer": _split(" ", "MergedWithPrevious", "String"),
        "model": _bpe(given, fuse_unk=True, byte_fallback=True, unk_token=given.token("unk_token")),
        "decoder": _piece_decoder(),
    }


def _sentencepiece(given: Ingredients, unknown_id: int, *, add_prefix_space: bool) -> PipelineStep:
    if add_prefix_space:
        spaces = _metaspace("always")
    else:
        spaces = _metaspace("never")
    return {
        "normalizer": given.character_map(),
        "pre_tokenizer": _pre_tokenizers({"type": "WhitespaceSplit"}, spaces),
        "model": _unigram(given, unknown_id),
        "decoder": spaces,
    }


def _xlm_roberta(given: Ingredients) -> PipelineStep:
    parts = _sentencepiece(given, unknown_id=3, add_prefix_space=given.switch("add_prefix_space", default=True))
    return parts | {"post_processor": _roberta_template(given, "bos", "eos")}


def _camembert(given: Ingredients) -> PipelineStep:
    pieces = [piece for piece, _ in given.file["model"]["vocab"]]
    unknown = given.token("unk_token")
    unknown_id = 0
    if unknown in pieces:
        unknown_id = pieces.index(unknown)
    return _xlm_roberta(given) | {"model": _unigram(given, unknown_id)}


def _camembert_tokens(settings: TokenizerSettings) -> list[Token]:
    if settings.additional_special_tokens is None:
        return ["<s>NOTUSED", "</s>NOTUSED", "<unk>NOTUSED"]
    return settings.additional_special_tokens


def _t5_tokens(settings: TokenizerSettings) -> list[Token]:
    stated = _as_stated(settings)
    if any("<extra_id_" in content_of(token) for token in stated):
        return stated
    sentinels = [f"<extra_id_{number}>" for number in range(settings.extra_ids)]
    return [*stated, *sentinels]


def _t5(given: Ingredients) -> PipelineStep:
    parts = _sentencepiece(given, unknown_id=2, add_prefix_space=True)
    return parts | {"post_processor": _template(given, "$A eos", "$A eos $B eos")}


def _albert(given: Ingredients) -> PipelineStep:
    steps = [_replace("``", '"'), _replace("''", '"')]
    if not given.settings.keep_accents:
        steps += [{"type": "NFKD"}, {"type": "StripAccents"}]
    if given.switch("do_lower_case", default=True):
        steps.append({"type": "Lowercase"})
    character_map = given.character_map()
    if character_map:
        steps.append(character_map)
    parts = _sentencepiece(given, unknown_id=1, add_prefix_space=given.switch("add_prefix_space", default=True))
    parts["normalizer"] = _normalizers(*steps)
    parts["post_processor"] = given.file.get("post_processor") or _bert_template(given)
    return parts


def _deberta_v2(given: Ingredients) -> PipelineStep:
    strip_end = {"type": "Strip", "strip_left": False, "strip_right": True}
    steps: list[PipelineStep] = []
    if given.settings.do_lower_case:
        steps.append({"type": "Lowercase"})
    character_map = given.character_map()
    if character_map:
        steps += [character_map, strip_end, _replace(" {2,}", " ", "Regex")]
    else:
        steps += [_replace(r"\s{2,}|[\n\r\t]", " ", "Regex"), {"type": "NFC"}, strip_end]

    if given.switch("add_prefix_space", default=True):
        spaces = _metaspace("always")
    else:
        spaces = _metaspace("first")
    splits = [spaces]
    if given.settings.split_by_punct:
        splits.insert(0, {"type": "Punctuation", "behavior": "Isolated"})

    vocabulary = given.file["model"]["vocab"]
    unknown = [given.token("unk_token"), 0.0]
    unknown_id = given.settings.unk_id
    if unknown in vocabulary:
        unknown_id = vocabulary.index(unknown)
    return {
        "normalizer": _normalizers(*steps),
        "pre_tokenizer": _pre_tokenizers(*splits),
        "model": _unigram(given, unknown_id),
        "post_processor": _bert_template(given),
        "decoder": spaces,
    }


def _named(**tokens: Token | None) -> dict[str, Token | None]:
    return {f"{name}_token": token for name, token in tokens.items()}


_END = "<|endoftext|>"
_BERT_TOKENS = _named(unk="[UNK]", sep="[SEP]", pad="[PAD]", cls="[CLS]", mask="[MASK]")
_DEBERTA_TOKENS = _BERT_TOKENS | _named(bos="[CLS]", eos="[SEP]")
_ROBERTA_TOKENS = _named(bos="<s>", eos="</s>", unk="<unk>", sep="</s>", pad="<pad>", cls="<s>", mask="<mask>")
_MASK_WITH_ITS_SPACE = _named(mask=AddedToken(content="<mask>", lstrip=True))

AS_IT_STANDS = TokenizerClass()
GPT2 = TokenizerClass(_gpt2, "byte-level BPE", _named(bos=_END, eos=_END, unk=_END, pad=None))
LLAMA = TokenizerClass(_llama, "BPE", _named(bos="<s>", eos="</s>", unk="<unk>"))
_BERT = TokenizerClass(_bert, "WordPiece", _BERT_TOKENS, gives_type_ids=True)
_ROBERTA = TokenizerClass(_roberta, "byte-level BPE", _ROBERTA_TOKENS)
_QWEN2 = TokenizerClass(_qwen2, "byte-level BPE", _named(eos=_END, unk=_END, pad=_END))

CLASSES = {
    **dict.fromkeys(("TokenizersBackend", "PreTrainedTokenizer", "PythonBackend", "BloomTokenizer"), AS_IT_STANDS),
    **dict.fromkeys(("BertTokenizer", "ElectraTokenizer", "MobileBertTokenizer", "SqueezeBertTokenizer"), _BERT),
    **dict.fromkeys(("RobertaTokenizer", "BartTokenizer", "LongformerTokenizer"), _ROBERTA),
    "AlbertTokenizer": TokenizerClass(_albert, "Unigram", _DEBERTA_TOKENS | _named(unk="<unk>", pad="<pad>")),
    "CamembertTokenizer": TokenizerClass(
        _camembert, "Unigram", _ROBERTA_TOKENS | _MASK_WITH_ITS_SPACE, additional_tokens=_camembert_tokens
    ),
    "CLIPTokenizer": TokenizerClass(
        _clip, "byte-level BPE", _named(bos="<|startoftext|>", eos=_END, unk=_END, pad=_END)
    ),
    "DebertaTokenizer": replace(_ROBERTA, named_tokens=_DEBERTA_TOKENS, gives_type_ids=True),
    "DebertaV2Tokenizer": TokenizerClass(_deberta_v2, "Unigram", _DEBERTA_TOKENS, gives_type_ids=True),
    "DistilBertTokenizer": replace(_BERT, gives_type_ids=False),
    "GemmaTokenizer": TokenizerClass(
        _gemma, "BPE", _named(bos="<bos>", eos="<eos>", unk="<unk>", pad="<pad>", mask="<mask>")
    ),
    "GPT2Tokenizer": GPT2,
    "GPTNeoXTokenizer": replace(GPT2, parts=_gpt_neox, named_tokens={**GPT2.named_tokens, "pad_token": "<|padding|>"}),
    "LlamaTokenizer": LLAMA,
    "MPNetTokenizer": TokenizerClass(_mpnet, "WordPiece", _ROBERTA_TOKENS | _named(unk="[UNK]") | _MASK_WITH_ITS_SPACE),
    "Qwen2Tokenizer": replace(_QWEN2, resets_special_tokens=True),
    "Qwen3_5Tokenizer": replace(_QWEN2, parts=_qwen3_5),
    "T5Tokenizer": TokenizerClass(
        _t5, "Unigram", _named(eos="</s>", unk="<unk>", pad="<pad>"), additional_tokens=_t5_tokens
    ),
    # The library's class also writes Whisper's prompt around a text, which is of use only in training.
    "WhisperTokenizer": replace(GPT2, named_tokens=_named(bos=_END, eos=_END, unk=_END)),
    "XLMRobertaTokenizer": TokenizerClass(_xlm_roberta, "Unigram", _ROBERTA_TOKENS),
}
