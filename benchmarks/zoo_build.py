"""Build one of the zoo's models as a user would, and give its verdict, its size and its estimated speed."""

import hashlib
import json
from pathlib import Path

from inlay.load.models.llm import open_llm
from inlay.load.models.pretrained import find_pretrained
from job import TARGET, Cells, Job
from measure import in_child_process, run_inlay


def build(job: Job) -> Cells:
    settings = job.settings
    model = _model(job)
    options = [option.format(data=job.data) for option in settings.get("options", [])]
    if settings.get("calibrated_on_speech"):
        from zoo_speech import split

        options += ["--calibration", split(job)[0]]
    target = settings.get("target", TARGET)
    report, seconds, peak = run_inlay("build", model, "--target", target, *options, "-o", job.bundle)

    chip = f"`{target}`"
    if report["backend"] != "npu":
        chip += f", {report['backend'].upper()}"
    cells = {
        "Model": Path(settings["model"]).name,
        "Chip": chip,
        "Precision": ", ".join(
            f"`{name}`" for name in sorted(report.get("operators") or [report["precision"]], key=len)
        ),
        "Verdict": f"`{report['verdict']}`",
        "Size": f"{report['bytes']['device'] / 1e6:,.0f} MB",
        "Build": f"{seconds:,.0f} s",
        "Memory": f"{peak / 2**30:.1f} GiB",
        "bundle": _files_digest(job.bundle),
    }
    # The GPU's compiler, which places the nodes, runs only on the device.
    if report["placement"]:
        cells["On the CPU"] = str(report["placement"]["cpu_nodes"])
    return cells | _speed(report, job.bundle)


def _model(job: Job) -> str | Path:
    """A model of the hub is fetched first, so that its download is not part of the build's time."""
    model = job.settings["model"]
    if job.settings.get("trained_here"):
        from hybrids import trained_model

        return trained_model(model, job.wikitext, job.work / "trained")
    if (job.data / model).exists():
        return job.data / model
    in_child_process(_download, model)
    return model


def _download(model: str) -> None:
    published = find_pretrained(model, None)
    if published:
        published.weight_files()
    else:
        open_llm(model).weights()


def _speed(report: dict, bundle: Path) -> Cells:
    on_chip = report["on_chip"]
    if on_chip and on_chip["tokens_per_second"]:
        return {
            "Tokens a second": _ranged(on_chip["tokens_per_second"]),
            "Of a prompt": _ranged(on_chip["prefill_tokens_per_second"]),
        }
    if report["backend"] != "npu":
        return {}
    bench, _, _ = run_inlay("bench", bundle)
    if bench["on_chip"] is None:
        return {"Milliseconds": _rounded(bench["estimate"]["ms"])}
    graphs = [bench["on_chip"], *bench["on_chip"]["others"]]
    if len(graphs) == 1:
        return {"Milliseconds": _ranged(graphs[0]["milliseconds"])}
    times = [f"{_rounded(graph['milliseconds']['value'])} for `{graph['of']}`" for graph in graphs]
    return {"Milliseconds": ", ".join(times)}


def _ranged(figure: dict) -> str:
    return f"{_rounded(figure['value'])} ({_rounded(figure['low'])} to {_rounded(figure['high'])})"


def _rounded(value: float) -> str:
    """An estimate has two good digits at best."""
    return f"{float(f'{value:.2g}'):,g}"


def _files_digest(bundle: Path) -> str:
    """The recipe and the other files that are the user's to edit name this machine's paths."""
    files = json.loads((bundle / "inlay.json").read_text(encoding="utf-8"))["files"]
    hashes = {name: file["sha256"] for name, file in files.items() if file["role"] != "config"}
    return hashlib.sha256(json.dumps(hashes, sort_keys=True).encode()).hexdigest()[:16]
