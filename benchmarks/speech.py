"""Build Whisper by name at both precisions, and score it on recordings that calibration never saw.

python benchmarks/speech.py WORK RECORDINGS [SIZE...] [--precision NAME]... [--emulator]

Every third recording of the folder that is shorter than a window is for calibration, and the others are scored.
Bundles stay in WORK, and are not made again. With --emulator, the shortest scored recording is also transcribed there.
"""

import argparse
import json
import shutil
import tempfile
from pathlib import Path

import onnx_ir as ir

from inlay.backends.qnn.estimate import estimate_graph
from inlay.backends.qnn.spec import stand_in_for
from inlay.backends.registry import Target
from inlay.graph.extract import ancestors, extract
from inlay.load.media.audio import Recording
from inlay.models.whisper.features import RATE
from inlay.tasklib.modalities.sound.reader import TRANSCRIPTS, find_recordings
from measure import inlay

TARGET = "snapdragon-x-elite"


def split(recordings: Path, work: Path) -> tuple[Path, Path]:
    files = find_recordings(recordings).sources
    calibration = [file for file in files if Recording(file, RATE).seconds < 30][::3]
    for file in [*files, *recordings.glob(TRANSCRIPTS)]:
        folder = work / "test"
        if file in calibration:
            folder = work / "calibration"
        folder.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file, folder / file.name)
    return work / "calibration", work / "test"


def cycles_without_the_projections(bundle: Path) -> int:
    """Of the encoder as other toolchains have it: up to its last norm, with a result in float."""
    model = ir.load(bundle / "portable/npu_encoder.onnx")
    end = ir.convenience.create_value_mapping(model.graph)["encoder.layer_norm"]
    needed = ancestors([end])
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "encoder.onnx"
        ir.save(extract([node for node in model.graph if node in needed], "encoder", [end]), path, external_data="data")
        return estimate_graph(path, stand_in_for(Target.load(TARGET)), lambda _: None).cycles


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("work", type=Path)
    parser.add_argument("recordings", type=Path)
    parser.add_argument("sizes", nargs="*", default=["tiny", "base"])
    parser.add_argument("--precision", action="append", choices=("fp16", "w8a16"))
    parser.add_argument("--emulator", action="store_true")
    arguments = parser.parse_args()
    calibration, test = split(arguments.recordings, arguments.work)
    for size in arguments.sizes:
        for precision in arguments.precision or ("fp16", "w8a16"):
            bundle = arguments.work / f"{size}-{precision}"
            record = bundle.with_suffix(".json")
            if not record.exists():
                options = ["--target", TARGET, "-o", bundle]
                if precision == "w8a16":
                    options += ["--calibration", calibration]
                record.write_text(json.dumps(inlay("build", f"openai/whisper-{size}", *options)))
            built, seconds, peak = json.loads(record.read_text())
            print(
                f"whisper-{size}, {precision}: {seconds:.0f} s, {peak / 2**30:.2f} GiB, "
                f"{built['bytes']['device'] / 1e6:.0f} MB, "
                f"{built['placement']['cpu_nodes']} nodes on the CPU, {built['verdict']}"
            )
            verified = inlay("verify", bundle, "--input", test, "--on", "cpu")[0]
            print(f"  {verified['verdict']}: {verified['verdict_reason']}")
            speech = inlay("bench", bundle)[0]["speech"]
            print(
                f"  {speech['window_cycles'] / 1e6:.2f} M cycles a window, {speech['token_cycles'] / 1e6:.2f} M a "
                f"token; real-time factor {speech['real_time_factor']:.4f}"
            )
            if precision == "w8a16":
                cycles = cycles_without_the_projections(bundle)
                print(f"  {cycles / 1e6:.2f} M a window without the cross-attention projections")
            if arguments.emulator:
                clip = min(find_recordings(test).sources, key=lambda file: file.stat().st_size)
                for place in ("emulator", "cpu"):
                    report, seconds, _ = inlay("run", bundle, "--input", clip, "--on", place)
                    print(f"  {clip.name} on the {place}, in {seconds:.0f} s: {report['results'][0]['text']}")


if __name__ == "__main__":
    main()
