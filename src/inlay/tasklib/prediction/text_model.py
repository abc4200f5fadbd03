"""Read a published text model: its graph at each length, what its files say of its tokens, and its calibration."""

import json
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from inlay.errors import InputError
from inlay.load.models.opened import Opened, open_model
from inlay.load.models.pretrained import Pretrained
from inlay.load.models.sentence_modules import SentenceModel, read_sentence_model
from inlay.load.pytorch.messages import Wanted
from inlay.load.recipe import Recipe
from inlay.load.samples.dataset import Sample, Samples, spread
from inlay.load.samples.survey import Survey
from inlay.models.families import FAMILIES
from inlay.models.tokenizer.classes import normalizer_steps
from inlay.models.tokenizer.encoder import EncoderTokenizer
from inlay.models.tokenizer.files import SETTINGS, TOKENIZER
from inlay.program import Program
from inlay.tasklib.networks.published import with_lengths
from inlay.tasklib.networks.samples import calibration_record
from inlay.tasklib.networks.tools import program_of
from inlay.tasklib.prediction.items import Source, built_in_items, by_graph, read_items
from inlay.tasklib.prediction.task import AS_TENSORS, FrontSettings, PredictionTask
from inlay.tasklib.prediction.text_encoder import TEXT_INPUTS, TextEncoder, TextSettings, length_of

_CALIBRATION_TOKENS = 4096  # for each length of text
_LEAST_TO_CALIBRATE = 8
_SHORTER = (32, 128)
_LONGEST_UNASKED = 512
_SHORTEST = 8
_NO_LIMIT = 2**31
# These count positions from after the padding token's id, so their tables have rows that no token gets.
_OFFSET_POSITIONS = ("roberta", "xlm-roberta", "xlm-roberta-xl", "camembert", "mpnet", "data2vec-text", "longformer")


def read_text_model(task: PredictionTask, model: Pretrained, recipe: Recipe) -> tuple[Opened, Program]:
    saved = read_sentence_model(model, task.sentence_model_type)
    lengths = text_lengths(model, saved, recipe)
    opened = open_model(model, Wanted(takes="text", outputs=task.outputs))
    names = {value.name for value in opened.model.graph.inputs}
    if not set(TEXT_INPUTS[:2]) <= names <= set(TEXT_INPUTS):
        raise InputError(f"the inputs of {model.name} are not input_ids and an attention_mask.", AS_TENSORS)
    program = program_of([opened], with_lengths(opened, recipe, lengths).model_copy(update={"context_length": ()}), ())
    for component in program.components:
        if any(spec.shape != (1, length_of(component.inputs)) for spec in component.inputs):
            raise InputError(f"{model.name} does not take one text at a time.", AS_TENSORS)
        component.name = f"tokens_{length_of(component.inputs)}"
    definition = opened.about.tokenizer or ""
    if saved.transformer.do_lower_case:
        definition = _lowercasing(definition)
    settings = text_settings(model, saved, opened, EncoderTokenizer(definition, f"the tokenizer of {model.name}"))
    program.settings["text"] = settings.model_dump(mode="json")
    program.files[TOKENIZER] = definition.encode()
    return opened, program


def add_text_calibration(task: PredictionTask, program: Program, paths: list[Path]) -> None:
    found = [read_items(task, path) for path in paths]
    if sum(len(items.sources) for items in found) < _LEAST_TO_CALIBRATE:  # So few would leave the ranges too narrow.
        found.append(built_in_items(task, "calibration"))
    graphs = {component.name: component.inputs for component in program.components}
    encoder = task.encoder(graphs, FrontSettings.model_validate(program.settings), program.files)
    sources = spread([source for items in found for source in items.sources], _CALIBRATION_TOKENS)
    assert isinstance(encoder, TextEncoder)

    # A prompt changes the range of every layer, so each has its share of the texts.
    prompted = encoder.with_every_prompt()
    least = math.ceil(_LEAST_TO_CALIBRATE / len(prompted))
    routed: dict[str, list[tuple[TextEncoder, Source]]] = {graph: [] for graph in graphs}
    for number, with_prompt in enumerate(prompted):
        share = sources[number :: len(prompted)] or sources
        for graph, own in by_graph(with_prompt, share, next(iter(graphs)), least).items():
            most = math.ceil(_CALIBRATION_TOKENS // encoder.lengths[graph] / len(prompted))
            routed[graph] += [(with_prompt, source) for source in spread(own, max(most, least))]

    name = ", ".join(items.name for items in found)
    for component in program.components:
        component.samples = _samples(name, component.name, routed[component.name])
        component.survey = Survey.of(component.samples)
    program.calibration = calibration_record(program.components)


def _samples(name: str, graph: str, items: Sequence[tuple[TextEncoder, Source]]) -> Samples:
    def read() -> Iterator[Sample]:
        for encoder, source in items:
            yield encoder.encode(source, graph).arrays

    return Samples(name, len(items), read)


def text_lengths(model: Pretrained, saved: SentenceModel, recipe: Recipe) -> list[int]:
    """The lengths that were asked for, or else a few, up to that at which the model's library cuts a text."""
    positions = _positions(model)
    for length in recipe.context_length:
        if not _SHORTEST <= length <= (positions or length):
            most = f"{positions:,}" if positions else "any number"
            raise InputError(f"{model.name} cannot take {length:,} tokens.", f"choose from {_SHORTEST} to {most}")
    if recipe.context_length:
        return sorted(set(recipe.context_length))
    longest = min(_library_limit(model, saved), _LONGEST_UNASKED)
    return [*(length for length in _SHORTER if 1.5 * length <= longest), longest]


def text_settings(model: Pretrained, saved: SentenceModel, opened: Opened, tokenizer: EncoderTokenizer) -> TextSettings:
    vocab_size = _number(_text_config(model).get("vocab_size"))
    if vocab_size and tokenizer.highest_needed_id >= vocab_size:
        raise InputError(
            f'the tokenizer of {model.name} has ids up to {tokenizer.highest_needed_id}, but "vocab_size" is '
            f"{vocab_size}.",
            "use the tokenizer that belongs to this model",
        )
    if model.onnx:
        settled = model.settled_tokenizer
        padding = tokenizer.token_id(settled.named_tokens.get("pad_token", ""))
        cuts_from_the_left = settled.cuts_from_the_left
        takes_type_ids = any(value.name == "token_type_ids" for value in opened.model.graph.inputs)
        gives_type_ids = settled.gives_type_ids or not takes_type_ids
    else:  # The library has made the tokenizer, and the export takes only the inputs that it gives.
        padding = opened.about.padding_token
        cuts_from_the_left = opened.about.cuts_from_the_left
        gives_type_ids = True
    if side := saved.transformer.processor_kwargs.truncation_side:
        cuts_from_the_left = side == "left"
    return TextSettings(
        padding_token=_padding_token(model, padding, vocab_size),
        prefix=saved.default_prompt,
        prompts=saved.prompts,
        pools_prompt=saved.pooling is None or saved.pooling.include_prompt,
        cuts_from_the_left=cuts_from_the_left,
        gives_type_ids=gives_type_ids,
        vocab_size=vocab_size,
        library_limit=_library_limit(model, saved),
    )


def _padding_token(model: Pretrained, of_tokenizer: int | None, vocab_size: int | None) -> int:
    config = _text_config(model)
    of_config = config.get("pad_token_id")
    is_decoder = str(config.get("model_type")) in FAMILIES
    if is_decoder and model.architecture.endswith("ForSequenceClassification"):
        # Such a classifier reads the last token that is not this one, whatever the mask says.
        if not isinstance(of_config, int):
            raise InputError(
                f'{model.name} has no "pad_token_id", so it would classify the padding in place of the text.',
                "set it in config.json to a token that no text ends with",
            )
        return of_config
    if of_tokenizer is not None and of_tokenizer < (vocab_size or _NO_LIMIT):
        return of_tokenizer
    return _number(of_config) or 0


def _text_config(model: Pretrained) -> dict[str, Any]:
    config: dict[str, Any] = model.config.get("text_config") or model.config
    return config


def _positions(model: Pretrained) -> int | None:
    config = _text_config(model)
    positions = _number(config.get("n_positions" if config.get("model_type") == "gpt2" else "max_position_embeddings"))
    if positions and config.get("model_type") in _OFFSET_POSITIONS:
        positions -= (_number(config.get("pad_token_id")) or 1) + 1
    return positions


def _library_limit(model: Pretrained, saved: SentenceModel) -> int:
    """The most tokens that the model's library reads of a text."""
    settings = model.settings(SETTINGS)
    stated = saved.transformer.longest or _number(settings.get("model_max_length", settings.get("max_len")))
    return min(stated or _NO_LIMIT, _positions(model) or _NO_LIMIT)


def _lowercasing(definition: str) -> str:
    """The tokenizer with the step that sentence-transformers gives it for "do_lower_case"."""
    file = json.loads(definition)
    steps = normalizer_steps(file)
    if {"type": "Lowercase"} not in steps:
        file["normalizer"] = {"type": "Sequence", "normalizers": [{"type": "Lowercase"}, *steps]}
    return json.dumps(file, ensure_ascii=False)


def _number(given: Any) -> int | None:
    return int(given) if isinstance(given, int | float) and 0 < given < _NO_LIMIT else None
