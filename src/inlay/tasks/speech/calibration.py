"""Calibration samples from recordings. The decoder's are the steps of the model's own transcripts."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from inlay import progress
from inlay.errors import InputError
from inlay.graph.arrays import Array, Floats
from inlay.load.media.audio import Recording, every_track
from inlay.load.models.whisper import Whisper
from inlay.load.samples.dataset import Sample, Samples, spread
from inlay.models.attention_conditioning import ChannelStatistics, condition, watching
from inlay.models.whisper import interface
from inlay.models.whisper.features import RATE
from inlay.models.whisper.graphs import decoder_graph, encoder_graph
from inlay.tasklib.generation.state_buffers import States
from inlay.tasks.speech.decoding import SpeechModel, decode_window
from inlay.tasks.speech.float_model import speech_settings
from inlay.tasks.speech.transcription import Transcription
from inlay.tasks.speech.windows import Windows, is_steady

MOST_RECORDINGS = 64
# So many windows are taken as they were recorded, and as many again are filled with several short recordings.
MOST_WINDOWS = 8
_MOST_STEPS = 512
# The tokens that open a transcript have activations far larger than any other's, so their steps are always taken.
_OPENING_STEPS = 4
# So many windows are transcribed a second time, after a prompt.
_PROMPTED_WINDOWS = 4


def speech_windows(files: Sequence[Path], size: int, where: str) -> list[Floats]:
    """Windows from all over the recordings, and from each of a file's sound tracks."""
    recordings: list[Recording] = []
    for file in spread(files, MOST_RECORDINGS):
        recordings += every_track(file, RATE)
    recordings = spread(recordings, MOST_RECORDINGS)
    windows_per_recording = math.ceil(MOST_WINDOWS / len(recordings))
    found: list[Floats] = []
    for recording in recordings:
        found += _windows_of(recording, size, windows_per_recording)
    if not found:
        raise InputError(f"there is no speech in {where}, only silence or steady noise.", "give recordings of speech")
    return spread(found, MOST_WINDOWS) + _joined(found, size)


def _windows_of(recording: Recording, size: int, count: int) -> Iterator[Floats]:
    """About so many windows that are not steady noise, evenly spaced."""
    stride = math.ceil(recording.length / size / count)
    windows = Windows(recording.blocks(), size)
    next_due = 0
    while len(samples := windows.next()):
        if windows.start >= next_due and not is_steady(samples):
            yield samples.copy()
            next_due = windows.start + (stride - 1) * size
        windows.advance(len(samples))


def _joined(windows: Sequence[Floats], size: int) -> list[Floats]:
    """Short windows, joined into full ones. A long recording reaches positions of the decoder that they never do."""
    short = [samples for samples in windows if len(samples) < size // 2]
    joined = []
    for first in spread(range(len(short)), min(MOST_WINDOWS, len(short) // 2)):
        pieces = []
        length = 0
        for piece in short[first:] + short[:first]:
            length += len(piece)
            if length > size:
                break
            pieces.append(piece)
        joined.append(np.concatenate(pieces))
    return joined


def transcribed(model: SpeechModel, windows: Sequence[Floats], step: str) -> list[str]:
    language = model.settings.tokens.checked_language(None)
    texts = []
    with progress.step(step, len(windows)) as advance:
        for samples in windows:
            texts.append(Transcription(model, Recording(samples, RATE), language).finish()["text"])
            advance(1)
    return texts


def condition_on(whisper: Whisper, weights: dict[str, Floats], windows: Sequence[Floats]) -> list[str]:
    """Condition every attention for what the windows give it. Returns the float model's transcripts."""
    config = whisper.config
    seen = {}
    for module in config.attention_modules():
        seen[f"{module}.k_proj"] = ChannelStatistics(config.d_model)
        seen[f"{module}.v_proj"] = ChannelStatistics(config.d_model)
    encoder = watching(encoder_graph(config, weights), seen)
    decoder = watching(decoder_graph(config, weights), seen)
    model = SpeechModel(speech_settings(whisper), whisper.tokenizer, encoder, decoder)
    texts = transcribed(model, windows, "transcribe in float")
    for module in config.attention_modules():
        condition(weights, module, seen[f"{module}.k_proj"], seen[f"{module}.v_proj"])
    return texts


@dataclass(frozen=True)
class _Step:
    token: Array
    position: Array
    new_rows: Sample


@dataclass
class _Window:
    features: Array
    encoder_outputs: Mapping[str, Array]
    steps: list[_Step] = field(default_factory=list)


def samples_of(model: SpeechModel, windows: Sequence[Floats], name: str) -> dict[str, Samples]:
    """Each graph's samples. A step's cache is made again from the rows before it, so memory holds one at a time."""
    recorded = _record(model, windows)
    every_step = []
    for window_number, window in enumerate(recorded):
        for step_number in range(len(window.steps)):
            every_step.append((window_number, step_number))
    chosen = set(spread(every_step, _MOST_STEPS))
    for window_number, step_number in every_step:
        latest_steps = recorded[window_number].steps[: step_number + 1][-_OPENING_STEPS:]
        if any(step.token.item() == model.settings.tokens.start for step in latest_steps):
            chosen.add((window_number, step_number))

    def encoder_samples() -> Iterator[Sample]:
        for window in recorded:
            yield {interface.FEATURES: window.features}

    def decoder_samples() -> Iterator[Sample]:
        for window_number, window in enumerate(recorded):
            caches = States(model.settings.caches, model.settings.context_length)
            for step_number, step in enumerate(window.steps):
                if (window_number, step_number) in chosen:
                    sample = {interface.TOKEN: step.token, interface.POSITION: step.position}
                    for input_name, cache in caches.tensors.items():
                        sample[input_name] = cache.copy()
                    yield {**sample, **window.encoder_outputs}
                caches.write(step.new_rows, int(step.position.item()), slice(1))

    return {
        interface.ENCODER: Samples(name, len(recorded), encoder_samples),
        interface.DECODER: Samples(name, len(chosen), decoder_samples),
    }


def _record(model: SpeechModel, windows: Sequence[Floats]) -> list[_Window]:
    """Transcribe the windows, and keep what went into each run of a graph."""
    recorded: list[_Window] = []

    def encoder(inputs: Mapping[str, Array]) -> Mapping[str, Array]:
        outputs = model.encoder(inputs)
        recorded.append(_Window(inputs[interface.FEATURES], outputs))
        return outputs

    def decoder(inputs: Mapping[str, Array]) -> Mapping[str, Array]:
        outputs = model.decoder(inputs)
        new_rows = {cache.output: outputs[cache.output] for cache in model.settings.caches}
        recorded[-1].steps.append(_Step(inputs[interface.TOKEN], inputs[interface.POSITION], new_rows))
        return outputs

    watched = replace(model, encoder=encoder, decoder=decoder)
    texts = transcribed(watched, windows, "record the decoder's steps")
    _decode_after_prompts(watched, windows, texts)
    return recorded


def _decode_after_prompts(model: SpeechModel, windows: Sequence[Floats], texts: Sequence[str]) -> None:
    """A prompt gives activations that no transcript does. Here a window's prompt is the text of the one before."""
    if model.prompt_mark is None:
        return
    language = model.settings.tokens.checked_language(None)
    for index in spread(range(len(windows)), _PROMPTED_WINDOWS):
        tokens = model.tokenizer.encode(f" {texts[index - 1]}")[: model.settings.longest_prompt]
        decode_window(model, model.new_sequence(), windows[index], language, prompt=[model.prompt_mark, *tokens])
