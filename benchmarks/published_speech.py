"""Build Silero VAD and a Piper voice with default precision, and score their outputs on the emulator.

python benchmarks/published_speech.py SILERO.onnx

Silero's samples are in the .npz file beside it. Piper comes from the hub.
"""

import argparse
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from huggingface_hub import hf_hub_download

import inlay
from tests.support import piper_voice

TARGET = "snapdragon-x-elite"


def show(title: str, samples: Path, scratch: Path, **options: object) -> None:
    built = inlay.build(target=TARGET, output=scratch / "bundle", **options)
    placement = built.placement
    print(f"{title}: {built.precision}, {placement.npu_nodes} nodes on the NPU, {placement.cpu_nodes} on the CPU")
    verified = inlay.verify(built.output, input=samples, on="emulator")
    for score in verified.outputs:
        print(
            f"  {score.name}: {score.sqnr_db:.1f} dB over {verified.samples} samples, the median "
            f"{score.median_sample_db:.1f} dB, the worst {score.worst_sample_db:.1f} dB"
        )
    print(f"  {verified.verdict}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("silero", type=Path)
    silero = parser.parse_args().silero
    voice, config = (hf_hub_download(piper_voice.VOICES, piper_voice.VOICE + end) for end in ("", ".json"))
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        sound = silero.with_suffix(".npz")
        shapes = {"input": (1, 576), "state": (2, 1, 128)}
        show("Silero VAD", sound, scratch, model=silero, shape=shapes, calibration=sound)
        sentences = piper_voice.write_sentences(config, scratch / "sentences.npz")
        show("Piper", sentences, scratch, model=voice, calibration=sentences, **piper_voice.WITHOUT_NOISE)
        frames = piper_voice.write_vocoder_inputs(voice, sentences, scratch / "frames.npy")
        show("Piper's vocoder", frames, scratch, recipe=piper_voice.VOCODER_RECIPE)


if __name__ == "__main__":
    main()
