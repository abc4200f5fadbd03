"""Whisper in float, on the CPU: what a bundle is calibrated with, and held to."""

from collections.abc import Mapping

from inlay.graph.arrays import Floats
from inlay.graph.cpu import CpuModel
from inlay.load.models.whisper import Whisper
from inlay.models.whisper.graphs import decoder_graph, encoder_graph
from inlay.tasks.speech.decoding import SpeechModel
from inlay.tasks.speech.settings import SpeechSettings


def float_settings(whisper: Whisper) -> SpeechSettings:
    config = whisper.config
    return SpeechSettings(
        mel_bins=config.num_mel_bins,
        positions=config.max_source_positions,
        layers=config.decoder_layers,
        heads=config.decoder_attention_heads,
        head_size=config.d_model // config.decoder_attention_heads,
        context_length=config.context_length,
        cache_dtype="float32",
        tokens=whisper.tokens,
        declares_key_columns=True,
    )


def float_model(whisper: Whisper, weights: Mapping[str, Floats]) -> SpeechModel:
    encoder, decoder = (CpuModel(graph(whisper.config, weights)).run for graph in (encoder_graph, decoder_graph))
    return SpeechModel(float_settings(whisper), whisper.tokenizer, encoder, decoder)
