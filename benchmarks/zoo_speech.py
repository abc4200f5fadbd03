"""Score the zoo's Whisper on recordings that calibration never saw."""

import shutil
from pathlib import Path

from inlay.load.media.audio import Recording
from inlay.models.whisper.features import RATE
from inlay.tasklib.modalities.sound.reader import TRANSCRIPTS, find_recordings
from job import Cells, Job
from measure import run_inlay

RECORDINGS = "speech"


def split(job: Job) -> tuple[Path, Path]:
    """Every third recording that is shorter than a window is for calibration, and the others are scored."""
    calibration = job.work / "speech/calibration"
    test = job.work / "speech/test"
    shutil.rmtree(job.work / "speech", ignore_errors=True)
    files = find_recordings(job.data / RECORDINGS).sources
    for_calibration = [file for file in files if Recording(file, RATE).seconds < 30][::3]
    for file in [*files, *(job.data / RECORDINGS).glob(TRANSCRIPTS)]:
        folder = calibration if file in for_calibration else test
        folder.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file, folder / file.name)
    return calibration, test


def word_errors(job: Job) -> Cells:
    _, test = split(job)
    report, _, _ = run_inlay("verify", job.bundle, "--input", test, "--on", "cpu")
    rates = report["word_errors"]
    different = round(rates["against_float"] * rates["float_words"])
    return {
        "Against float": f"{different} of {rates['float_words']} words differ; the word error rate is "
        f"{rates['against_truth']:.1%}, and float's {rates['float_against_truth']:.1%}"
    }
