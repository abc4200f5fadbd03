"""Read a published text model: its graph at each length, what its files say of its tokens, and its calibration."""

from pathlib import Path
from typing import Any

from inlay.errors import InputError
from inlay.load.opened import Opened, open_model
from inlay.load.pretrained import Pretrained
from inlay.load.pytorch.messages import Wanted
from inlay.load.recipe import Recipe
from inlay.load.samples import spread
from inlay.load.survey import Survey
from inlay.models.encoder_tokenizer import EncoderTokenizer
from inlay.models.tokenizer import SETTINGS, TOKENIZER
from inlay.program import Program
from inlay.tasks.prediction.items import as_samples, built_in_items, by_graph, read_items
from inlay.tasks.prediction.task import AS_TENSORS, FrontSettings, PredictionTask
from inlay.tasks.prediction.text_encoder import TEXT_INPUTS, TextSettings, length_of
from inlay.tasks.tensors.published import with_lengths
from inlay.tasks.tensors.samples import calibration_record
from inlay.tasks.tensors.tools import program_of

_CALIBRATION_TOKENS = 4096  # for each length of text
_LEAST_TO_CALIBRATE = 8
_SHORTER = (32, 128)
_LONGEST_UNASKED = 512
_SHORTEST = 8
_SENTENCE_TRANSFORMER = "sentence_bert_config.json"
# These count positions from after the padding token's id, so their tables have rows that no token gets.
_OFFSET_POSITIONS = ("roberta", "xlm-roberta", "xlm-roberta-xl", "camembert", "mpnet", "data2vec-text", "longformer")


def read_text_model(task: PredictionTask, model: Pretrained, recipe: Recipe) -> tuple[Opened, Program]:
    lengths = text_lengths(model, recipe)
    opened = open_model(model, Wanted(takes="text", outputs=task.outputs))
    names = {value.name for value in opened.model.graph.inputs}
    if not set(TEXT_INPUTS[:2]) <= names <= set(TEXT_INPUTS):
        raise InputError(f"the inputs of {model.name} are not input_ids and an attention_mask.", AS_TENSORS)
    program = program_of([opened], with_lengths(opened, recipe, lengths).model_copy(update={"context_length": ()}), ())
    for component in program.components:
        if any(spec.shape != (1, length_of(component.inputs)) for spec in component.inputs):
            raise InputError(f"{model.name} does not take one text at a time.", AS_TENSORS)
        component.name = f"tokens_{length_of(component.inputs)}"
    program.settings["text"] = text_settings(model, opened).model_dump(mode="json")
    program.files[TOKENIZER] = (opened.about.tokenizer or "").encode()
    return opened, program


def add_text_calibration(task: PredictionTask, program: Program, paths: list[Path]) -> None:
    found = [read_items(task, path) for path in paths] or [built_in_items(task, "calibration")]
    graphs = {component.name: component.inputs for component in program.components}
    encoder = task.encoder(graphs, FrontSettings.model_validate(program.settings), program.files)
    sources = spread([source for items in found for source in items.sources], _CALIBRATION_TOKENS)
    routed = by_graph(encoder, sources, next(iter(graphs)), _LEAST_TO_CALIBRATE)
    for component in program.components:
        most = max(_CALIBRATION_TOKENS // length_of(component.inputs), _LEAST_TO_CALIBRATE)
        name = ", ".join(items.name for items in found)
        component.samples = as_samples(name, encoder, component.name, spread(routed[component.name], most))
        component.survey = Survey.of(component.samples)
    if len(sources) < _LEAST_TO_CALIBRATE:
        program.warnings.append("Calibration saw only a few lines; without --calibration it has the built-in text.")
    program.calibration = calibration_record(program.components)


def text_lengths(model: Pretrained, recipe: Recipe) -> list[int]:
    """The lengths that were asked for, or else a few, up to that at which the model's library cuts a text."""
    config = model.config.get("text_config") or model.config
    positions = _number(config.get("max_position_embeddings"))
    if positions and config.get("model_type") in _OFFSET_POSITIONS:
        positions -= (_number(config.get("pad_token_id")) or 1) + 1
    for length in recipe.context_length:
        if not _SHORTEST <= length <= (positions or length):
            most = f"{positions:,}" if positions else "any number"
            raise InputError(f"{model.name} cannot take {length:,} tokens.", f"choose from {_SHORTEST} to {most}")
    stated = model.settings(_SENTENCE_TRANSFORMER).get("max_seq_length") or model.settings(SETTINGS).get(
        "model_max_length"
    )
    longest = min(filter(None, (_number(stated), positions, _LONGEST_UNASKED)))
    return sorted(set(recipe.context_length)) or [*(each for each in _SHORTER if 1.5 * each <= longest), longest]


def text_settings(model: Pretrained, opened: Opened) -> TextSettings:
    tokenizer = EncoderTokenizer(opened.about.tokenizer or "", f"the tokenizer of {model.name}")
    config = model.config.get("text_config") or model.config
    if tokenizer.highest_id >= (size := _number(config.get("vocab_size")) or tokenizer.highest_id + 1):
        raise InputError(
            f'the tokenizer of {model.name} has ids up to {tokenizer.highest_id}, but "vocab_size" is {size}.',
            "use the tokenizer that belongs to this model",
        )
    named = model.settings(SETTINGS).get("pad_token")
    padding = opened.about.padding_token
    if padding is None:
        padding = tokenizer.token_id(str(named.get("content") if isinstance(named, dict) else named))
    prompts = model.settings("config_sentence_transformers.json")
    return TextSettings(
        padding_token=_number(config.get("pad_token_id")) or 0 if padding is None else padding,
        lowercase=bool(model.settings(_SENTENCE_TRANSFORMER).get("do_lower_case")),
        prefix=str((prompts.get("prompts") or {}).get(prompts.get("default_prompt_name"), "")),
    )


def _number(given: Any) -> int | None:
    return int(given) if isinstance(given, int | float) and 0 < given < 2**31 else None
