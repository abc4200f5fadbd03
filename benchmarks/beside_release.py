"""Cycles, cache and build times, beside those of an earlier commit, which is run from the repository's own history.

    python benchmarks/beside_release.py WORK [SECTION...] [--commit HASH] [--yolo FILE --photos FOLDER]

The sections are shapes, cache, encoders and builds. A build's time needs an idle machine.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tarfile
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

from inlay.models.config_json import parse_config
from inlay.models.states import total_bytes
from inlay.quantize.decoder.layer_encodings import NPU_STATES

ROOT = Path(__file__).parents[1]
TARGET = "snapdragon-x-elite"
SHAPES = ("llama-3.2-1b", "qwen3-1.7b", "llama-3.2-3b")
STEPS = {128: "a window of 128", 32: "a draft of 32", 1: "decode"}
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
MINILM_IN_ONNX = "Xenova/all-MiniLM-L6-v2"
BUILT = (MINILM, "distilbert/distilbert-base-uncased-finetuned-sst-2-english", "openai/whisper-tiny")
GEMMA_3_1B = {
    "model_type": "gemma3_text",
    "hidden_size": 1152,
    "intermediate_size": 6912,
    "num_hidden_layers": 26,
    "num_attention_heads": 4,
    "num_key_value_heads": 1,
    "head_dim": 256,
    "vocab_size": 262144,
    "max_position_embeddings": 32768,
    "sliding_window": 512,
    "sliding_window_pattern": 6,
}
_SHAPE_LINE = re.compile(r"^(\S+), (\d+) tokens: ([\d.]+) M cycles, ([\d.]+) times", re.MULTILINE)


@dataclass(frozen=True)
class Checkout:
    folder: Path

    def python(self, *arguments: object) -> str:
        """What Python prints with this checkout's Inlay, and an empty build cache."""
        with tempfile.TemporaryDirectory() as cache:
            environment = {**os.environ, "PYTHONPATH": str(self.folder / "src"), "INLAY_CACHE_DIR": cache}
            command = [sys.executable, *map(str, arguments)]
            return subprocess.check_output(command, env=environment, text=True)

    def inlay(self, *arguments: object) -> dict:
        return json.loads(self.python("-m", "inlay", *arguments, "--json"))


def checked_out(commit: str, work: Path) -> Checkout:
    folder = work / commit
    if not folder.exists():
        archive = work / f"{commit}.tar"
        subprocess.run(["git", "archive", "--output", archive, commit, "src", "benchmarks"], cwd=ROOT, check=True)
        with tarfile.open(archive) as files:
            files.extractall(folder, filter="data")
    return Checkout(folder)


def shapes(earlier: Checkout, now: Checkout, _: argparse.Namespace) -> None:
    printed = []
    for checkout in (earlier, now):
        printed.append(checkout.python(checkout.folder / "benchmarks/llm_shapes.py", *SHAPES, "--tokens", *STEPS))
    print("| Shape | Step | Then, M cycles | Now | Ratio | Times the limit |\n" + "|---" * 6 + "|")
    for old, new in zip(*map(_SHAPE_LINE.findall, printed), strict=True):
        name, tokens, cycles, times_the_limit = new
        ratio = float(cycles) / float(old[2])
        print(f"| {name} | {STEPS[int(tokens)]} | {old[2]} | {cycles} | {ratio:.2f} | {times_the_limit} |")


def cache(*_: object) -> None:
    """The earlier commit gives every layer a full cache."""
    states = parse_config(GEMMA_3_1B, "Gemma 3 1B").states(NPU_STATES)
    read = total_bytes(states, 4096)
    full = total_bytes([state.unwindowed() for state in states], 4096)
    print(f"Gemma 3 1B's shape at 4,096 reads {read / 1e6:.1f} MB a step, of {full / 1e6:.1f} MB: {read / full:.2f}.")


def encoders(earlier: Checkout, now: Checkout, options: argparse.Namespace) -> None:
    print("| Model, at 128 tokens | Then, M cycles | Now |\n|---|---|---|")
    for model in (MINILM, MINILM_IN_ONNX):
        cells = []
        for checkout in (earlier, now):
            with tempfile.TemporaryDirectory(dir=options.work) as folder:
                bundle = Path(folder, "bundle")
                checkout.inlay("build", model, "--target", TARGET, "--context-length", 128, "-o", bundle)
                cells.append(f"{checkout.inlay('bench', bundle)['estimate']['cycles'] / 1e6:.3f}")
        print(f"| {model} | {' | '.join(cells)} |")


def builds(earlier: Checkout, now: Checkout, options: argparse.Namespace) -> None:
    models: list[list[object]] = [[name] for name in BUILT]
    if options.yolo:
        models.append([options.yolo, "--calibration", options.photos])
    print("| Model | Then | Now | Ratio |\n|---|---|---|---|")
    for arguments in models:
        seconds = []
        cells = []
        for checkout in (earlier, now):
            with tempfile.TemporaryDirectory(dir=options.work) as folder:
                started = time.perf_counter()
                report = checkout.inlay("build", *arguments, "--target", TARGET, "-o", Path(folder, "bundle"))
                seconds.append(time.perf_counter() - started - report["seconds"].get("download", 0))
            cells.append(f"{seconds[-1]:.0f} s, `{report['verdict']}`")
        print(f"| {Path(arguments[0]).name} | {' | '.join(cells)} | {seconds[1] / seconds[0]:.2f} |")


SECTIONS = {section.__name__: section for section in (shapes, cache, encoders, builds)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("work", type=Path)
    parser.add_argument("sections", nargs="*", help=f"all by default: {', '.join(SECTIONS)}")
    parser.add_argument("--commit", default="637c408")
    parser.add_argument("--yolo", type=Path, help="YOLOv8n as an int8 TFLite file")
    parser.add_argument("--photos", type=Path, help="its calibration photos")
    options = parser.parse_intermixed_args()
    for name in options.sections:
        if name not in SECTIONS:
            parser.error(f"there is no section {name}")
    if options.yolo and not options.photos:
        parser.error("--yolo needs --photos")
    options.work = options.work.absolute()
    options.work.mkdir(parents=True, exist_ok=True)
    earlier = checked_out(options.commit, options.work)
    for name in options.sections or SECTIONS:
        SECTIONS[name](earlier, Checkout(ROOT), options)
        print(flush=True)


if __name__ == "__main__":
    main()
