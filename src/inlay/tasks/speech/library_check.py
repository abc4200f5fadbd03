"""Hold the float model to `transformers`, from a recording's file to the first tokens.

A bundle is judged against that float model, and the two share their features, their prompt and their tokenizer.
"""

import contextlib
import io
import wave
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from inlay.backends.loader import Loader
from inlay.graph.arrays import Array, Floats
from inlay.load.media.audio import CancelledError, Recording
from inlay.load.models.whisper import Whisper
from inlay.load.pytorch.library import Inquiry
from inlay.load.pytorch.questions import LibraryQuestion, LibraryReply
from inlay.measures import common_prefix_length
from inlay.models.tokenizer import Tokenizer
from inlay.models.whisper import interface
from inlay.models.whisper.features import RATE, features
from inlay.tasklib.program import Program
from inlay.tasks.speech.decoding import SpeechModel, decode_window
from inlay.tasks.speech.float_model import float_model, speech_settings
from inlay.tasks.speech.hum import hum_in_syllables
from inlay.tasks.speech.settings import settings_of
from inlay.verdicts import Judgement

_RECORDING = "hum.wav"
_TEXT = " The Café Müller opened in 1984, and it's still there. 京都"
# The encoder and the decoder are each cut to so many layers. All are read alike, and all would double the memory.
_MOST_LAYERS = 4
_NEW_TOKENS = 4
# The features span about 2, and the library's float32 spectrum is off by 0.001 in its quiet bands.
_FEATURES_APART = 0.01
# This is a share of the logits' standard deviation.
_LOGITS_APART = 0.01
_NEAR_TIE = 0.01


class SpeechComparison:
    def __init__(self, whisper: Whisper) -> None:
        config = whisper.config
        shallow = config.model_copy(
            update={
                "encoder_layers": min(config.encoder_layers, _MOST_LAYERS),
                "decoder_layers": min(config.decoder_layers, _MOST_LAYERS),
            }
        )
        self._is_whole = shallow == config
        self._whisper = replace(whisper, config=shallow)
        self._forced = [whisper.tokens.start, whisper.tokens.first_time, *whisper.tokenizer.encode(_TEXT)[:4]]
        self._file = _as_wav(hum_in_syllables(speech_settings(whisper).window))

    def inquiry(self, program: Program) -> Inquiry:
        folder = self._whisper.files.source.folder.absolute()
        details = {
            "recording": _RECORDING,
            "most_layers": _MOST_LAYERS,
            "forced": self._forced,
            "new_tokens": _NEW_TOKENS,
            "text": _TEXT,
        }
        question = LibraryQuestion(
            answerer="speech_answers", packages=("transformers", "torch"), path=str(folder), details=details
        )
        files = sorted([*folder.glob("*.json"), *folder.glob("merges.txt")])
        (source,) = program.sources
        return Inquiry(question, files, source.sha256 or (source.name, source.revision), {_RECORDING: self._file})

    def findings(self, program: Program, reply: LibraryReply, loader: Loader) -> list[Judgement]:
        difference = self._difference(reply, loader)
        if difference:
            return [Judgement("doubtful", f"{difference} That is a fault of Inlay's; please report it.")]
        compared = "features, logits and first tokens"
        if reply.values["tokens"] is None:
            compared = "features and logits"
        depth = ""
        if not self._is_whole:
            depth = f", with up to {_MOST_LAYERS} layers of each graph,"
        return [Judgement("good", f"In float{depth} a made-up recording has the {compared} of transformers.")]

    def _difference(self, reply: LibraryReply, loader: Loader) -> str | None:
        """The first difference from the library, as a sentence."""
        stored = settings_of(loader.bundle)
        samples = np.concatenate(list(Recording(self._file, RATE).blocks()))
        ours = features(samples, stored.mel_bins, stored.window)
        apart = np.abs(ours - reply.arrays["features"]).max()
        if apart > _FEATURES_APART:
            return f"A recording's features differ from those of transformers, by up to {apart:.2g}."

        text = Tokenizer.from_bundle(loader.bundle.folder).decode(reply.values["text_tokens"])
        if text != reply.values["text"]:
            return f"Tokens that transformers reads as {reply.values['text']!r} are read as {text!r}."

        model = float_model(self._whisper, self._whisper.weights())
        sound = model.encoder({interface.FEATURES: ours})
        model = replace(model, settings=model.settings.changed(tokens=stored.tokens), encoder=lambda _inputs: sound)
        expected = reply.arrays["logits"]
        forced_logits = _forced_logits(model, sound, self._forced)
        error = float(np.sqrt(np.square(forced_logits - expected).mean()))
        if not error <= _LOGITS_APART * expected.std():
            return f"The float model's logits differ from those of transformers, by {error:.2g} on average."

        expected_tokens = reply.values["tokens"]
        if expected_tokens is None:
            return None
        tokens, logits = _first_tokens(model, samples, len(expected_tokens))
        place = common_prefix_length(tokens, expected_tokens)
        if place == len(expected_tokens):
            return None
        if 0 < place < len(tokens):
            before = logits[place - 1]
            if abs(before[tokens[place]] - before[expected_tokens[place]]) < _NEAR_TIE:
                return None
        return f"A recording's first tokens are {tokens}, and those of transformers are {expected_tokens}."


def _forced_logits(model: SpeechModel, sound: Mapping[str, Array], tokens: Sequence[int]) -> Floats:
    """The logits after each of these tokens."""
    sequence = model.new_sequence()
    sequence.attend_to(sound)
    return np.concatenate([sequence.decode(token) for token in tokens])


def _first_tokens(model: SpeechModel, samples: Floats, count: int) -> tuple[list[int], list[Array]]:
    """What a transcription feeds the decoder, from its prompt on, and the logits after each."""
    special = model.settings.tokens
    tokens: list[int] = []
    logits: list[Array] = []

    def decoder(inputs: Mapping[str, Array]) -> Mapping[str, Array]:
        outputs = model.decoder(inputs)
        row = outputs[interface.LOGITS].ravel().copy()
        # A hum is no speech, and the transcription would stop here.
        row[special.no_speech] = row.min()
        tokens.append(int(inputs[interface.TOKEN].item()))
        logits.append(row)
        return {**outputs, interface.LOGITS: row}

    watched = replace(model, decoder=decoder)
    language = special.checked_language(None)
    with contextlib.suppress(CancelledError):
        hypothesis = decode_window(watched, watched.new_sequence(), samples, language, lambda: len(tokens) == count)
        if hypothesis.is_finished:
            tokens.append(special.end)
    return tokens, logits


def _as_wav(samples: Floats) -> bytes:
    content = io.BytesIO()
    with wave.open(content, "wb") as file:
        file.setparams((1, 2, RATE, 0, "NONE", ""))
        file.writeframes(np.rint(samples * 32767).astype("<i2").tobytes())
    return content.getvalue()
