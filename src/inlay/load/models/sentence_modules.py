"""What the files of a sentence-transformers model say. A module or a key that is not listed here is refused."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, Protocol, TypeVar

from pydantic import AliasChoices, BaseModel, ConfigDict, Field, PositiveInt, ValidationError, field_validator

from inlay.errors import InputError, describe_invalid
from inlay.files import parse_json, read_text

MODULES = "modules.json"
ModelType = Literal["SentenceTransformer", "CrossEncoder"]
PoolingMode = Literal["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]
Activation = Literal["Identity", "Tanh", "ReLU", "GELU", "Sigmoid", "SiLU"]

_MODEL_CONFIG = "config_sentence_transformers.json"
_TRANSFORMER_CONFIGS = [
    f"sentence_{name}_config.json"
    for name in ("bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")
]
_AS_TENSORS = "build it with --task tensors, and read its outputs yourself"
# Older files have a switch for each mode. The vectors of several are joined in this order.
_SWITCHES: dict[str, PoolingMode] = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}


class ModelFiles(Protocol):
    """A model's files, as `Pretrained` gives them."""

    @property
    def name(self) -> str: ...

    def has(self, file: str) -> bool: ...

    def file(self, name: str) -> Path: ...

    def settings(self, name: str) -> dict[str, Any]: ...


class _Config(BaseModel):
    """A field of the type `Any` changes no result."""

    model_config = ConfigDict(frozen=True, extra="forbid", protected_namespaces=())


class _Entry(_Config):
    type: str
    path: str = ""
    idx: Any = None
    name: Any = None
    kwargs: Any = None  # These name the arguments that a caller may pass on to the module.


class _Modules(_Config):
    modules: list[_Entry] = Field(min_length=1)


class _ModelConfig(_Config):
    model_type: str = "SentenceTransformer"
    prompts: dict[str, str | None] = {}
    default_prompt_name: str | None = None
    truncate_dim: PositiveInt | None = None
    activation_fn: str | None = None
    version: Any = Field(default=None, alias="__version__")
    requirements: Any = None
    similarity_fn_name: Any = None
    keep_in_fp32_modules: Any = None


class _LoadingArguments(_Config):
    """They choose how the library computes, and Inlay's reference is always in float32."""

    attn_implementation: Any = None
    dtype: Any = None
    torch_dtype: Any = None
    trust_remote_code: Any = None
    use_cache: Any = None


class _TokenizerArguments(_Config):
    model_max_length: PositiveInt | None = None
    truncation_side: Literal["left", "right"] | None = None
    padding_side: Any = None
    trust_remote_code: Any = None
    use_fast: Any = None


class _TextArguments(_Config):
    max_length: PositiveInt | None = None
    truncation: Literal[True, "longest_first"] = True
    padding: Any = None
    pad_to_multiple_of: Any = None


class _ProcessingArguments(_Config):
    text: _TextArguments = _TextArguments()
    common: _Config = _Config()
    audio: Any = None
    image: Any = None
    video: Any = None


class _TextCall(_Config):
    method: Literal["forward", "get_text_features"]
    method_output_name: Literal["last_hidden_state", "logits", "pooler_output", "text_embeds"] | None


class _Modalities(_Config):
    """With "message", the library would put each text through a chat template."""

    text: _TextCall | None = None
    audio: Any = None
    image: Any = None
    video: Any = None


class TransformerModule(_Config):
    transformer_task: Literal["feature-extraction", "sequence-classification"] = "feature-extraction"
    max_seq_length: PositiveInt | None = None
    do_lower_case: bool = False
    modality_config: _Modalities = _Modalities()
    module_output_name: Literal["token_embeddings", "sentence_embedding", "scores"] | None = None
    model_kwargs: _LoadingArguments | None = Field(
        default=None, validation_alias=AliasChoices("model_args", "model_kwargs")
    )
    config_kwargs: _LoadingArguments | None = Field(
        default=None, validation_alias=AliasChoices("config_args", "config_kwargs")
    )
    processor_kwargs: _TokenizerArguments = Field(
        default=_TokenizerArguments(), validation_alias=AliasChoices("tokenizer_args", "processor_kwargs")
    )
    processing_kwargs: _ProcessingArguments = _ProcessingArguments()
    tokenizer_name_or_path: None = None
    query_length: None = None
    document_length: None = None
    query_expansion: None = None
    backend: Any = None
    unpad_inputs: Any = None

    @property
    def longest(self) -> int | None:
        """The length at which it cuts a text, if it has one of its own."""
        return self.processing_kwargs.text.max_length or self.processor_kwargs.model_max_length or self.max_seq_length


class PoolingModule(_Config):
    pooling_mode: tuple[PoolingMode, ...] = Field(min_length=1)
    include_prompt: bool = True
    embedding_dimension: Any = None
    word_embedding_dimension: Any = None


class _PooledVectorConfig(_Config):
    """A module that could also be set to work on each token's vector."""

    module_input_name: Literal["sentence_embedding"] = "sentence_embedding"
    module_output_name: Literal["sentence_embedding"] | None = None


class DenseModule(_PooledVectorConfig):
    in_features: PositiveInt
    out_features: PositiveInt
    bias: bool = True
    activation_function: Activation = "Tanh"
    use_residual: bool = False

    @field_validator("activation_function", mode="before")
    @classmethod
    def _class_name(cls, path: object) -> object:
        return torch_class(path)


class NormalizeModule(_PooledVectorConfig):
    pass


class LayerNormModule(_Config):
    dimension: PositiveInt


class _DropoutModule(_Config):
    dropout: Any = None


VectorModule = DenseModule | NormalizeModule | LayerNormModule
_AFTER_POOLING: dict[str, type[VectorModule | _DropoutModule]] = {
    "Dense": DenseModule,
    "Normalize": NormalizeModule,
    "LayerNorm": LayerNormModule,
    "Dropout": _DropoutModule,
}


@dataclass(frozen=True)
class SentenceModel:
    """`is_described` says that it has a modules.json. `later` has the modules after the pooling, with their folders."""

    is_described: bool = False
    transformer: TransformerModule = field(default_factory=TransformerModule)
    pooling: PoolingModule | None = None
    later: list[tuple[str, VectorModule]] = field(default_factory=list)
    prompts: dict[str, str] = field(default_factory=dict)
    default_prompt: str = ""
    truncate_dim: int | None = None
    activation_fn: str | None = None


def read_sentence_model(model: ModelFiles, model_type: ModelType | None) -> SentenceModel:
    """The model as the library's class of that name loads it. Without a modules.json, it reads none of these files."""
    prompts: dict[str, str] = {}
    if model_type == "SentenceTransformer":
        prompts = {"query": "", "document": ""}
    if model_type is None or not model.has(MODULES):
        return SentenceModel(prompts=prompts)

    saved = model.settings(_MODEL_CONFIG)
    saved_type = saved.get("model_type", "SentenceTransformer")
    if model_type == "CrossEncoder" and saved_type != model_type:
        return SentenceModel()  # These are the files of an embedder from which it was trained.
    if saved_type != model_type:
        raise InputError(f'"model_type" of {model.name} is {saved_type!r}, which gives no single vector.', _AS_TENSORS)
    config = _parsed(_ModelConfig, saved, _MODEL_CONFIG, model)
    for name, prompt in config.prompts.items():
        prompts[name] = prompt or ""
    if config.default_prompt_name not in (None, *prompts):
        raise InputError(
            f'"default_prompt_name" of {model.name} is "{config.default_prompt_name}", and it has no such prompt.',
            f"correct {_MODEL_CONFIG}",
        )

    entries = _entries(model)
    transformer = _transformer(model, entries.pop(0))
    pooling = None
    if entries and _kind(entries[0]) == "Pooling" and model_type == "SentenceTransformer":
        pooling = _pooling(model, entries.pop(0))
    later = []
    for entry in entries:
        if _kind(entry) not in _AFTER_POOLING or model_type == "CrossEncoder":
            raise _unknown_module(model, entry)
        file = f"{entry.path}/config.json"
        module = _parsed(_AFTER_POOLING[_kind(entry)], model.settings(file), file, model)
        if not isinstance(module, _DropoutModule):
            later.append((entry.path, module))
    return SentenceModel(
        is_described=True,
        transformer=transformer,
        pooling=pooling,
        later=later,
        prompts=prompts,
        default_prompt=prompts.get(config.default_prompt_name or "", ""),
        truncate_dim=config.truncate_dim,
        activation_fn=config.activation_fn,
    )


def torch_class(path: object) -> object:
    """The name of one of PyTorch's own classes, without its module. Anything else is left as it is."""
    if isinstance(path, str) and path.startswith("torch."):
        return path.rpartition(".")[2]
    return path


def _entries(model: ModelFiles) -> list[_Entry]:
    listed = parse_json(read_text(model.file(MODULES)), f"{MODULES} of {model.name}")
    return list(_parsed(_Modules, {"modules": listed}, MODULES, model).modules)


def _kind(entry: _Entry) -> str:
    """A repository's own class may have the name of one of the library's, so it keeps its whole path."""
    if entry.type.startswith("sentence_transformers."):
        return entry.type.rpartition(".")[2]
    return entry.type


def _unknown_module(model: ModelFiles, entry: _Entry) -> InputError:
    return InputError(f"{model.name} has the module {_kind(entry)} where Inlay cannot follow it.", _AS_TENSORS)


def _transformer(model: ModelFiles, entry: _Entry) -> TransformerModule:
    if _kind(entry) != "Transformer":
        raise _unknown_module(model, entry)
    if entry.path not in ("", "."):
        raise InputError(
            f'{model.name} keeps its Transformer in "{entry.path}".', "save it again with sentence-transformers"
        )
    for file in _TRANSFORMER_CONFIGS:
        settings = model.settings(file)
        if settings:
            return _parsed(TransformerModule, settings, file, model)
    return TransformerModule()


def _pooling(model: ModelFiles, entry: _Entry) -> PoolingModule:
    file = f"{entry.path}/config.json"
    settings = model.settings(file)
    if not settings:
        raise InputError(f"{model.name} has no {file}, which says how its tokens are pooled.", "fetch the whole model")
    switched_on = []
    for switch, mode in _SWITCHES.items():
        if settings.pop(switch, False):
            switched_on.append(mode)
    modes = settings.get("pooling_mode") or switched_on or "mean"
    if isinstance(modes, str):
        modes = [modes]
    settings["pooling_mode"] = modes
    return _parsed(PoolingModule, settings, file, model)


_Kind = TypeVar("_Kind", bound=_Config)


def _parsed(kind: type[_Kind], settings: dict[str, Any], file: str, model: ModelFiles) -> _Kind:
    try:
        return kind.model_validate(settings)
    except ValidationError as error:
        raise InputError(f"in {file} of {model.name}, {describe_invalid(error)}.", _AS_TENSORS) from None
