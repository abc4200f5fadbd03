"""Read a published text model: its graph at each length, what its files say of its tokens, and its calibration."""

import json
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from inlay.errors import InputError
from inlay.load.models.opened import Found, Opened, open_model
from inlay.load.models.pretrained import Pretrained
from inlay.load.models.sentence_modules import ModelType, SentenceModel, read_sentence_model
from inlay.load.pytorch.messages import Wanted
from inlay.load.recipe import Recipe
from inlay.load.samples.dataset import Sample, Samples, holds_arrays, spread
from inlay.load.samples.survey import Survey
from inlay.load.samples.text_items import Texts
from inlay.models.families import FAMILIES
from inlay.models.tokenizer.classes import normalizer_steps
from inlay.models.tokenizer.encoder import EncoderTokenizer
from inlay.models.tokenizer.files import SETTINGS, TOKENIZER
from inlay.tasklib.modalities.text import Text, TextSection
from inlay.tasklib.modalities.text.encoder import TEXT_INPUTS, TextEncoder, TextSettings, length_of
from inlay.tasklib.networks.published import with_lengths
from inlay.tasklib.networks.samples import add_calibration_samples, calibration_record
from inlay.tasklib.networks.tools import program_of
from inlay.tasklib.prediction.head import Head
from inlay.tasklib.prediction.library_texts import TextComparison
from inlay.tasklib.prediction.model_reader import AS_TENSORS, ModelReader, graphs_of
from inlay.tasklib.program import Program

# The graph of each length is calibrated on about so many tokens.
_CALIBRATION_TOKENS = 4096
_LEAST_TO_CALIBRATE = 8
_SHORTER = (32, 128)
_LONGEST_UNASKED = 512
_SHORTEST = 8
_NO_LIMIT = 2**31
# These count positions from after the padding token's id, so their tables have rows that no token gets.
_OFFSET_POSITIONS = ("roberta", "xlm-roberta", "xlm-roberta-xl", "camembert", "mpnet", "data2vec-text", "longformer")


@dataclass
class TextModelReader(ModelReader):
    task_name: str
    outputs: tuple[str, ...]
    modality: Text
    sentence_model_type: ModelType | None
    finds_words: bool

    needed_file = "a tokenizer"

    def accepts(self, model: Pretrained) -> bool:
        return model.takes_text

    def check_options(self, recipe: Recipe) -> None:
        if recipe.context_length and recipe.shape:
            raise InputError("both --context-length and --shape give the lengths of text.", "leave out --shape")

    def read(self, model: Found, recipe: Recipe) -> tuple[Opened, Program]:
        assert isinstance(model, Pretrained)
        saved = read_sentence_model(model, self.sentence_model_type)
        lengths = text_lengths(model, saved, recipe)
        opened = open_model(model, Wanted(takes="text", outputs=self.outputs))
        names = {value.name for value in opened.model.graph.inputs}
        if not {"input_ids", "attention_mask"} <= names <= set(TEXT_INPUTS):
            raise InputError(f"the inputs of {model.name} are not input_ids and an attention_mask.", AS_TENSORS)

        with_shapes = with_lengths(opened, recipe, lengths).model_copy(update={"context_length": ()})
        program = program_of([opened], with_shapes)
        for component in program.components:
            length = length_of(component.inputs)
            if any(spec.shape != (1, length) for spec in component.inputs):
                raise InputError(f"{model.name} does not take one text at a time.", AS_TENSORS)
            component.name = f"tokens_{length}"

        definition = opened.about.tokenizer or ""
        if saved.transformer.do_lower_case:
            definition = _lowercasing(definition)
        tokenizer = EncoderTokenizer(definition, f"the tokenizer of {model.name}")
        program.settings["text"] = text_settings(model, saved, opened, tokenizer).model_dump(mode="json")
        program.files[TOKENIZER] = definition.encode()
        return opened, program

    def encoder(self, program: Program) -> TextEncoder:
        settings = TextSection.model_validate(program.settings)
        return self.modality.encoder(graphs_of(program), settings, program.files, finds_words=self.finds_words)

    def comparison(self, model: Pretrained, opened: Opened, head: Head, recipe: Recipe) -> TextComparison:
        return TextComparison(self.task_name, model, head, self.encoder, self.modality)

    def add_calibration(self, program: Program) -> None:
        paths = [Path(place).expanduser() for place in program.recipe.calibration]
        if any(holds_arrays(path) for path in paths):
            add_calibration_samples(program)
            return

        reader = self.modality.reader()
        names = []
        sources: list[Texts] = []
        for path in paths:
            items = reader.read(path)
            names.append(items.name)
            sources += items.sources
        if len(sources) < _LEAST_TO_CALIBRATE:  # So few would leave the ranges too narrow.
            built_in = reader.built_in("calibration")
            names.append(built_in.name)
            sources += built_in.sources

        batches = self._calibration_batches(self.encoder(program), spread(sources, _CALIBRATION_TOKENS))
        for component in program.components:
            component.samples = _samples(", ".join(names), component.name, batches[component.name])
            component.survey = Survey.of(component.samples)
        program.calibration = calibration_record(program.components)

    def _calibration_batches(
        self, encoder: TextEncoder, sources: list[Texts]
    ) -> dict[str, list[tuple[TextEncoder, Texts]]]:
        """Each graph's texts, each with an encoder that puts one of the model's prompts before it.

        A prompt changes the range of every layer, so each has its share of the texts.
        """
        reader = self.modality.reader()
        prompted_encoders = encoder.with_every_prompt()
        prompt_count = len(prompted_encoders)
        least = math.ceil(_LEAST_TO_CALIBRATE / prompt_count)
        batches: dict[str, list[tuple[TextEncoder, Texts]]] = {graph: [] for graph in encoder.lengths}
        for number, prompted in enumerate(prompted_encoders):
            share = sources[number::prompt_count]
            if not share:
                share = sources
            for graph, batch in reader.batches(prompted, share, least).items():
                texts_per_graph = _CALIBRATION_TOKENS // encoder.lengths[graph]
                most = max(math.ceil(texts_per_graph / prompt_count), least)
                for source in spread(batch, most):
                    batches[graph].append((prompted, source))
        return batches


def _samples(name: str, graph: str, items: Sequence[tuple[TextEncoder, Texts]]) -> Samples:
    def read() -> Iterator[Sample]:
        for encoder, source in items:
            yield encoder.encode(source, graph).arrays

    return Samples(name, len(items), read)


def text_lengths(model: Pretrained, saved: SentenceModel, recipe: Recipe) -> list[int]:
    """The lengths that were asked for, or else a few, up to that at which the model's library cuts a text."""
    positions = _positions(model)
    for length in recipe.context_length:
        if length < _SHORTEST or (positions and length > positions):
            most = f"{positions:,}" if positions else "any number"
            raise InputError(f"{model.name} cannot take {length:,} tokens.", f"choose from {_SHORTEST} to {most}")
    if recipe.context_length:
        return sorted(set(recipe.context_length))
    longest = min(_library_limit(model, saved), _LONGEST_UNASKED)
    shorter = [length for length in _SHORTER if 1.5 * length <= longest]
    return [*shorter, longest]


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
    if config.get("model_type") == "gpt2":
        positions = _number(config.get("n_positions"))
    else:
        positions = _number(config.get("max_position_embeddings"))
    if positions and config.get("model_type") in _OFFSET_POSITIONS:
        padding_token = _number(config.get("pad_token_id")) or 1
        positions -= padding_token + 1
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
    """A setting's value, if it is a positive number and does not stand for "no limit"."""
    if isinstance(given, int | float) and 0 < given < _NO_LIMIT:
        return int(given)
    return None
