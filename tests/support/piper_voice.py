"""A published Piper voice, and inputs for it."""

import json
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort

from tests.support.places import ROOT

VOICES, VOICE = "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
PHONEMES = (
    "ðə kˈɛɾəl ɪz ˌɔn ðə stˈoʊv.",  # noqa: RUF001
    "plˈiːz klˈoʊz ðə wˈɪndoʊ bᵻfˌoɹ juː lˈiːv.",  # noqa: RUF001
    "ɪt ɹˈeɪnd ˈɔːl nˈaɪt, ænd ðə ɹˈɪvɚ ɹˈoʊz.",  # noqa: RUF001
    "hˌaʊ mˈɛni bˈʊks dˈɪd ʃiː bɹˈɪŋ?",  # noqa: RUF001
)
WITHOUT_NOISE = {"shape": "input=1,128", "set": "scales=0,1,0"}
VOCODER_RECIPE = ROOT / "examples/piper_vocoder.toml"


def write_sentences(voice_config, path):
    """Each phoneme is followed by a pad, between a start and an end mark."""
    table = json.loads(Path(voice_config).read_text(encoding="utf-8"))["phoneme_id_map"]
    rows = [[table[mark][0] for mark in "_".join(f"^{text}$")] for text in PHONEMES]
    padded = np.array([np.pad(row, (0, 128 - len(row))) for row in rows])
    np.savez(path, input=padded, input_lengths=list(map(len, rows)))
    return path


def write_vocoder_inputs(voice, sentences, path):
    """The first frames that the float model gives its vocoder, for two of the sentences."""
    frames = "/Mul_7_output_0"
    model = onnx.load(voice)
    model.graph.output.add(name=frames)
    whole = ort.InferenceSession(model.SerializeToString())
    with np.load(sentences) as stored:
        feeds = [{name: stored[name][index : index + 1] for name in stored} for index in range(2)]
    np.save(path, [whole.run([frames], feed | {"scales": np.float32([0, 1, 0])})[0][..., :64] for feed in feeds])
    return path
