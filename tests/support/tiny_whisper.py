"""A tiny random Whisper with a window of four seconds, and sounds for it to hear."""

import json
import wave

import numpy as np
from safetensors.numpy import save_file

from inlay.models.whisper.config import WhisperConfig
from inlay.models.whisper.features import features
from inlay.models.whisper.interface import LOGIT_STEP, LOGIT_ZERO_POINT
from inlay.tasklib.generation.state_buffers import States
from tests.support import tiny

RATE = 16_000
SPECIAL = ["endoftext", "startoftranscript", "en", "de", "yue", "translate", "transcribe", "nospeech", "notimestamps"]
END, START, ENGLISH, GERMAN, _, _, TRANSCRIBE, NO_SPEECH, NO_TIMES = range(256, 256 + len(SPECIAL))
FIRST_TIME = NO_TIMES + 1
NO_LETTERS = bytes(set(range(256)) - set(b" abcdefghijklmnopqrstuvwxyz"))  # A random model must still write words.
POSITIONS = 200
SIZES = {
    "vocab_size": FIRST_TIME + POSITIONS + 1,
    "num_mel_bins": 80,
    "d_model": 64,
    "encoder_layers": 2,
    "encoder_attention_heads": 2,
    "encoder_ffn_dim": 96,
    "decoder_layers": 2,
    "decoder_attention_heads": 2,
    "decoder_ffn_dim": 128,
    "max_source_positions": POSITIONS,
    "max_target_positions": 64,
}


def write_model(folder, *, is_multilingual=True, suppressed=b"(", takes_prompts=False, **sizes):
    tiny.write_tokenizer(folder)
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    special = {f"<|{name}|>": END + index for index, name in enumerate(SPECIAL)}
    if takes_prompts:  # The mark takes the place of a language, so that no other token moves.
        special["<|startofprev|>"] = special.pop("<|yue|>")
    tokenizer["added_tokens"] = [tokenizer["added_tokens"][0] | {"id": i, "content": t} for t, i in special.items()]
    tokenizer["model"]["vocab"] = {text: i for text, i in tokenizer["model"]["vocab"].items() if i < END} | special
    ids = {"bos_token_id": END, "eos_token_id": END, "pad_token_id": END, "decoder_start_token_id": START}
    config = {"architectures": ["WhisperForConditionalGeneration"], "model_type": "whisper", **ids, **SIZES, **sizes}
    generation = {
        "is_multilingual": is_multilingual,
        "max_initial_timestamp_index": 50,
        "suppress_tokens": [*suppressed, START],
    }
    for name, document in (
        ("tokenizer", tokenizer),
        ("tokenizer_config", {}),
        ("config", config),
        ("generation_config", generation),
    ):
        (folder / f"{name}.json").write_text(json.dumps(document))

    random = np.random.default_rng(0)
    weights = {}
    for name, shape in WhisperConfig(**config).weight_shapes().items():
        noise = random.normal(size=shape).astype(np.float32)
        if len(shape) == 1:
            weights[name] = 0.2 * noise + name.endswith("norm.weight")
        else:
            weights[name] = noise * np.float32(0.4 if "embed" in name else np.prod(shape[1:]) ** -0.5)
    save_file(
        {name if "proj_out" in name else f"model.{name}": each for name, each in weights.items()},
        folder / "model.safetensors",
        {"format": "pt"},
    )
    return folder


def babble(seconds, seed=0, rate=RATE):
    """Tones that swell and fade as syllables do."""
    random = np.random.default_rng(seed)
    time = np.arange(int(seconds * rate)) / rate
    voices = zip(random.uniform(200, 3000, 6), random.uniform(0.7, 2, 6), strict=True)
    sound = sum(np.sin(2 * np.pi * pitch * time) * np.sin(np.pi * pace * time) ** 4 for pitch, pace in voices)
    return (0.1 * sound).astype(np.float32)


def write_wav(path, samples, rate=RATE):
    path.parent.mkdir(parents=True, exist_ok=True)
    with wave.open(str(path), "wb") as file:
        file.setparams((1, 2, rate, 0, "NONE", ""))
        file.writeframes(np.rint(samples * 32767).astype("<i2").tobytes())
    return path


def forced_logits(model, sound, tokens):
    """The logits after each of these tokens."""
    settings = model.settings
    heard = model.encoder({"features": features(sound, settings.mel_bins, settings.window)})
    cache = States(settings.caches, settings.context_length)
    rows = []
    for position, token in enumerate(tokens):
        made = model.decoder(
            {"token": np.int32([[token]]), "position": np.int32([[position]]), **cache.tensors, **heard}
        )
        cache.write(made, position, slice(1))
        logits = made["logits"].ravel()
        rows.append((logits.astype(np.float32) - LOGIT_ZERO_POINT) * LOGIT_STEP if logits.dtype.kind == "u" else logits)
    return np.array(rows, np.float32)
