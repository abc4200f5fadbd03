"""Whisper in float, on the CPU: what a bundle is calibrated with, and held to."""

from collections.abc import Mapping

from inlay.graph.arrays import Floats
from inlay.graph.cpu import CpuModel
from inlay.load.models.whisper import Whisper
from inlay.models.states import StateType
from inlay.models.whisper.graphs import decoder_graph, encoder_graph
from inlay.models.whisper.states import decoder_states
from inlay.tasks.speech.decoding import SpeechModel
from inlay.tasks.speech.settings import SpeechSettings


def speech_settings(whisper: Whisper, state_type: StateType = "float32") -> SpeechSettings:
    config = whisper.config
    return SpeechSettings(
        mel_bins=config.num_mel_bins,
        positions=config.max_source_positions,
        context_length=config.context_length,
        states=decoder_states(config, state_type),
        tokens=whisper.tokens,
    )


def float_model(whisper: Whisper, weights: Mapping[str, Floats]) -> SpeechModel:
    encoder = CpuModel(encoder_graph(whisper.config, weights))
    decoder = CpuModel(decoder_graph(whisper.config, weights))
    return SpeechModel(speech_settings(whisper), whisper.tokenizer, encoder.run, decoder.run)
