"""A chat model at 4 bits, by Olive's own workflow for the HTP.

The data's `olive.sh` takes a folder and the text, and runs Olive. It prints each pass's seconds and GiB, and then
"olive: ... KL x".
"""

import re
import shutil
import subprocess

from job import Cells, Job


def olive(job: Job) -> Cells:
    shutil.rmtree(job.work / "olive/cache", ignore_errors=True)
    command = ["bash", job.data / "olive.sh", job.work / "olive", job.wikitext]
    printed = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    passes = re.findall(r"^\S+ +([\d.]+) s +([\d.]+) GiB", printed, re.MULTILINE)
    (kl,) = re.findall(r"^olive: .*KL ([\d.]+)", printed, re.MULTILINE)
    return {
        "Build": f"{sum(float(seconds) for seconds, _ in passes):,.0f} s",
        "Memory": f"{max(float(peak) for _, peak in passes):.1f} GiB",
        "KL": f"{float(kl):.3f}",
    }
