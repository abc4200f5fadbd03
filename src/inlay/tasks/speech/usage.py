"""What an export tells an application about driving Whisper's two graphs."""

from inlay.models.whisper.features import FFT, HOP, RATE
from inlay.models.whisper.interface import FEATURES, LOGIT_STEP, LOGIT_ZERO_POINT, LOGITS
from inlay.tasks.speech.settings import SAMPLES_A_POSITION, SpeechSettings


def usage_notes(settings: SpeechSettings) -> list[str]:
    features = (
        f'"{FEATURES}" is Whisper\'s log-mel spectrogram of {settings.window_seconds:g} seconds at {RATE:,} Hz: '
        f"{settings.mel_bins} bands, windows of {FFT} samples, and a hop of {HOP}."
    )
    steps = (
        "Run the encoder once for a window. Then run the decoder once for each token, with the encoder's outputs, the "
        f"token, its position from 0 to {settings.context_length - 1}, and caches that start as zeros. "
        'Copy each "new" output into its "past" input at that position. '
    )
    keys = settings.states[0]
    if keys.layout == "columns":
        steps += "Positions are the third axis of the values, and the last axis of the keys."
    else:
        _, heads, length, head_size = keys.input_shape(settings.context_length)
        steps += (
            f"The cached keys are declared with the shape of the values, but their true shape is 1 x {heads} "
            f"x {head_size} x {length}, with the positions last."
        )
    return [features, steps, _logits(settings), _tokens(settings)]


def _logits(settings: SpeechSettings) -> str:
    if settings.cache_dtype == "uint8":
        return f'"{LOGITS}" are uint16: subtract {LOGIT_ZERO_POINT} and divide by {1 / LOGIT_STEP:g} for their values.'
    return f'"{LOGITS}" are {settings.cache_dtype}, and need no scaling.'


def _tokens(settings: SpeechSettings) -> str:
    tokens = settings.tokens
    language = tokens.checked_language(None)
    if language is None:
        any_language = next(iter(tokens.languages))
        start, _, task = tokens.prompt(any_language)
        prompt = f"{start}, a language's, and {task}"
    else:
        prompt = ", ".join(str(token) for token in tokens.prompt(language))
    return (
        f"A transcript's first tokens are {prompt}, and {tokens.end} ends it. Each segment is a time, its text and "
        f"another time, where token {tokens.first_time} is 0 s and each next one is {SAMPLES_A_POSITION / RATE:g} s "
        'later. The languages\' tokens, and those never to choose, are in inlay.json, under "task" and "tokens".'
    )
