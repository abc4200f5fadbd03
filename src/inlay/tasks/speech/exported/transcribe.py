"""Transcribe a recording with the Whisper model of this folder: `python transcribe.py RECORDING [--language CODE]`.

task.onnx turns a window of sound into what the decoder attends to. The rest is here: where a window ends, which ones
hold speech, and which token comes next.
"""

import argparse
import itertools
import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import av
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray
from sessions import open_session  # type: ignore[import-not-found]
from tokenizers import Tokenizer

FOLDER = Path(__file__).parent
RATE = 16_000
# One of the encoder's positions has so many samples, and so has the step between two time tokens.
STEP = 320
# A window ends in a pause of this length, and the sound's level is taken over spans of this one.
PAUSE = RATE // 5
SPAN = RATE // 10
# A change of sound is a rise by at least so many decades of power.
LEAST_RISE = 0.5
# A window has no speech if the model is sure of that, or thinks it likely and is unsure of its own words.
SURELY_NO_SPEECH = 0.85
LIKELY_NO_SPEECH = 0.6


class Transcriber:
    def __init__(self) -> None:
        self.settings = json.loads((FOLDER / "inlay.json").read_text(encoding="utf-8"))["task"]
        self.special = self.settings["tokens"]
        self.tokenizer = Tokenizer.from_file(str(FOLDER / "tokenizer.json"))
        self.encoder = open_session("task.onnx")
        self.decoder = open_session("model_decoder.onnx")
        self.caches = [state for state in self.settings["states"] if state["kind"] != "cross_attention"]
        self.states: dict[str, NDArray[Any]] = {}

    def transcribe(self, sound: NDArray[Any], language: str | None = None) -> Iterator[str]:
        """The text, a window at a time. With no language, that of the first speech is taken."""
        language = language or self.special.get("language")
        size = whole_size = self.settings["positions"] * STEP
        while len(sound):
            window = next_window(sound, size)
            size = whole_size
            if steady := steady_opening(window):
                sound = sound[steady:]
                continue
            heard_language, tokens, is_finished = self.decode(window, language)
            text, taken = self.settled(tokens, is_finished, len(window))
            if tokens:
                language = heard_language
            if not is_finished and taken == len(window) and len(window) >= 8 * RATE:
                size = len(window) // 2  # The decoder gave no time to go on from. Half as much may fit.
                continue
            yield text
            sound = sound[taken:]

    def decode(self, window: NDArray[Any], language: str | None) -> tuple[str | None, list[int], bool]:
        """The language, the tokens, and whether the model ended them. A window with no speech has no tokens."""
        special = self.special
        names = [state["input"] for state in self.settings["states"] if state not in self.caches]
        self.states = dict(zip(names, self.encoder.run(names, {"samples": window}), strict=True))
        for cache in self.caches:
            shape = [self.settings["context_length"] if size == "context" else size for size in cache["shape"]]
            self.states[cache["input"]] = np.zeros(shape, cache["dtype"])

        logits = self.step(special["start"], 0)
        no_speech = np.exp(log_softmax(logits)[special["no_speech"]])
        if no_speech >= SURELY_NO_SPEECH:
            return language, [], True
        position = 1
        if languages := special["languages"]:
            language = language or max(languages, key=lambda code: logits[languages[code]])
            self.step(languages[language], 1)
            logits = self.step(special.get("translate") or special["transcribe"], 2)
            position = 3

        # The first try is greedy. A decoder that loops is tried again at higher temperatures.
        tries = []
        for temperature in (0, 0.4, 0.8):
            tokens, ending, mean_log_probability = self.generate(logits, position, temperature)
            if ending != "loop":
                break
            tries.append(tokens)
        else:
            tokens = tries[0]
        if no_speech >= LIKELY_NO_SPEECH and (ending == "loop" or mean_log_probability < -1):
            return language, [], True
        return language, tokens, ending == "end"

    def generate(self, logits: NDArray[Any], position: int, temperature: float) -> tuple[list[int], str, float]:
        """The tokens, how they ended, and their mean log-probability."""
        random = np.random.default_rng(0)
        tokens: list[int] = []
        chosen_scores = []
        while True:
            scores = log_softmax(self.allowed(logits, tokens))
            token = int(scores.argmax())
            if temperature:
                weights = np.exp(scores / temperature)
                token = int(random.choice(len(weights), p=weights / weights.sum()))
            chosen_scores.append(scores[token])
            mean = float(np.mean(chosen_scores))
            if token == self.special["end"]:
                return tokens, "end", mean
            tokens.append(token)
            if repetition := self.repetition(tokens):
                return tokens[:repetition], "loop", mean
            if position == self.settings["context_length"]:
                return tokens, "full", mean
            logits = self.step(token, position)
            position += 1

    def step(self, token: int, position: int) -> NDArray[Any]:
        """Put the token into the caches, and return the logits of the next."""
        inputs = {"token": np.array([[token]], np.int32), "position": np.array([[position]], np.int32)}
        names = ["logits", *(cache["output"] for cache in self.caches)]
        logits, *new_rows = self.decoder.run(names, inputs | self.states)
        for cache, new in zip(self.caches, new_rows, strict=True):
            state = self.states[cache["input"]]
            if cache["layout"] == "rows":
                state[:, :, position] = new[:, :, 0]
            else:  # Keys lie with their positions last, whatever shape is declared.
                state.reshape(new.size, -1)[:, position] = new.ravel()
        # Integers are in steps of 1/256. Their zero point does not matter to a softmax.
        real: NDArray[Any] = logits.ravel().astype(np.float64) / (256 if logits.dtype.kind == "u" else 1)
        if not np.isfinite(real).all():
            raise ValueError("the model's output is infinite or NaN")
        return real

    def allowed(self, logits: NDArray[Any], tokens: list[int]) -> NDArray[Any]:
        """The logits of what may come next. Each segment is a time, some text, and a later time."""
        end, first_time = self.special["end"], self.special["first_time"]
        logits = logits.copy()
        logits[self.special["suppressed"]] = -np.inf
        logits[end + 1 : first_time] = -np.inf
        if not tokens:
            logits[:first_time] = -np.inf
            if self.special["latest_start"] is not None:
                logits[first_time + self.special["latest_start"] + 1 :] = -np.inf
        elif tokens[-1] < first_time:  # A segment is open.
            logits[first_time : max(tokens) + 1] = -np.inf
        elif len(tokens) == 1 or tokens[-2] >= first_time:  # One has just been opened.
            logits[first_time:] = -np.inf
        else:  # One has just been closed.
            logits[:end] = -np.inf
            logits[first_time : max(tokens)] = -np.inf
        # The probability that a time comes now is spread over many times.
        if np.logaddexp.reduce(logits[first_time:]) > logits[:first_time].max():
            logits[:first_time] = -np.inf
        return logits

    def repetition(self, tokens: list[int]) -> int:
        """If the text ends with the same words many times over, the place of the first word that repeats, or else 0."""
        places = [place for place, token in enumerate(tokens) if token < self.special["end"]]
        text = [tokens[place] for place in places]
        for period in range(1, len(text) // 4 + 1):
            start = len(text) - max(4 * period, 24)
            if start >= 0 and text[start:-period] == text[start + period :]:
                second_round = range(places[start + period - 1] + 1, places[start + 2 * period])
                word_starts = (at for at in second_round if self.tokenizer.decode([tokens[at]]).startswith(" "))
                return next(word_starts, second_round[0])
        return 0

    def settled(self, tokens: list[int], is_finished: bool, length: int) -> tuple[str, int]:
        """A window's text, and how many samples it accounts for. An open segment is left to the next window."""
        first_time = self.special["first_time"]
        times = [place for place, token in enumerate(tokens) if token >= first_time]
        if len(times) >= 2 and (len(times) % 2 or not is_finished):
            closing = times[1::2][-1]
            end = (tokens[closing] - first_time) * STEP
            if RATE <= end <= length - RATE // 2:
                tokens = tokens[:closing]
                length = end
        segments = itertools.groupby(tokens, lambda token: token < first_time)
        texts = [self.tokenizer.decode(list(segment)) for is_text, segment in segments if is_text]
        return "".join(text for text in texts if text.strip()), length


def log_softmax(logits: NDArray[Any]) -> NDArray[Any]:
    scores: NDArray[Any] = logits - np.logaddexp.reduce(logits)
    return scores


def next_window(sound: NDArray[Any], size: int) -> NDArray[Any]:
    """It ends before a gap of two seconds, or else in the quietest moment of its last third, so that no word is cut."""
    sounding = np.flatnonzero(sound[:size])
    gaps = np.flatnonzero(np.diff(sounding) > 2 * RATE)
    if len(gaps):
        return sound[: sounding[gaps[0]] + PAUSE]
    if len(sound) <= size:
        return sound
    energy = np.square(np.diff(sound[size * 2 // 3 : size][::-1]), dtype=np.float64).cumsum()
    return sound[: size - (energy[PAUSE:] - energy[:-PAUSE]).argmin() - PAUSE // 2]


def steady_opening(window: NDArray[Any]) -> int:
    """How many samples of silence, hiss or hum can be passed over. Whisper hears words in those."""
    spans = len(window) // SPAN
    if spans < 2 or not window.any():
        return len(window)
    differences = np.diff(window[: spans * SPAN], prepend=window[0])
    levels = log_mel(differences).reshape(8, 10, spans, -1).mean(axis=(1, 3))  # This is by band and span.
    ordered = np.sort(levels)
    if (ordered[:, -2] - ordered[:, spans // 10] < LEAST_RISE).all():
        return len(window)
    spread = np.maximum.accumulate(levels, axis=1) - np.minimum.accumulate(levels, axis=1)
    first_change = SPAN * int((spread >= LEAST_RISE).any(axis=0).argmax())
    return first_change - RATE // 2 if first_change > RATE else 0


def log_mel(samples: NDArray[Any]) -> NDArray[Any]:
    """The decades of power in 80 bands of Slaney's scale, every 10 ms."""
    frames = sliding_window_view(np.pad(samples, 200, "reflect"), 400)[::160][:-1]
    power = np.abs(np.fft.rfft(frames * np.hanning(401)[:-1])) ** 2
    mels = np.linspace(0, 15 + 27 * np.log(8) / np.log(6.4), 82)
    edges = sliding_window_view(np.where(mels < 15, mels * 1000 / 15, 1000 * 6.4 ** ((mels - 15) / 27)), 3)
    bands = [np.interp(np.fft.rfftfreq(400, 1 / RATE), band, [0, 2 / np.ptp(band), 0]) for band in edges]
    levels: NDArray[Any] = np.log10(np.maximum(np.array(bands) @ power.T, 1e-10))
    return levels


def read_sound(path: str) -> NDArray[Any]:
    """The first sound track of any file that FFmpeg reads, with its channels averaged."""
    resampler = av.AudioResampler("fltp", rate=RATE)
    blocks = []
    with Path(path).open("rb") as file, av.open(file, "r") as container:
        if container.streams.audio:
            for frame in itertools.chain(container.decode(audio=0), [None]):
                blocks += [block.to_ndarray().mean(axis=0) for block in resampler.resample(frame)]
    if not blocks:
        raise ValueError("it holds no sound")
    return np.concatenate(blocks)


def main() -> None:
    parser = argparse.ArgumentParser(description="Transcribe a recording.")
    parser.add_argument("recording")
    parser.add_argument("--language", help="a code such as de; by default it is detected")
    arguments = parser.parse_args()
    sys.stdout.reconfigure(encoding="utf-8")  # type: ignore[union-attr]
    try:
        sound = read_sound(arguments.recording)
        transcriber = Transcriber()
        known = list(transcriber.special["languages"]) or ["en"]
        if arguments.language not in (None, *known):
            parser.error(f"the model's languages are {', '.join(known)}")
        print("".join(transcriber.transcribe(sound, arguments.language)).strip())
    except (OSError, ValueError, av.FFmpegError) as error:
        sys.exit(f"error: {arguments.recording} cannot be transcribed: {error}")


if __name__ == "__main__":
    main()
