"""The process in which Qualcomm's compiler runs: a job on stdin, events on stdout, the vendor's noise on stderr."""

import faulthandler
import json
import os
import signal
import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnxruntime as ort
from pydantic import TypeAdapter

from inlay import resources
from inlay.backends.qnn import provider
from inlay.backends.qnn.binary import read_binary_info
from inlay.backends.qnn.jobs import (
    BINARY_SUFFIX,
    CompileJob,
    Event,
    GraphDone,
    Job,
    JobOutcome,
    MetadataJob,
    Trial,
    TrialJob,
)
from inlay.files import scratch_folder

_RECORD_PLACEMENT = {"session.record_ep_graph_assignment_info": "1"}


def run(job: CompileJob) -> Iterator[Event]:
    # The provider names a graph after its path. A relative one gives the same binary wherever the folder is, and a
    # detour through a folder named for the content keeps two bundles from having graphs of one name.
    detour = f"{job.fingerprint}/../" if job.fingerprint else ""
    if job.fingerprint:
        Path(job.fingerprint).mkdir()
    if job.verbose:
        ort.set_default_logger_severity(0)  # reaches the back end only if set before the provider is registered
    # The provider names the binary after the first wrapper, so that one gets its own name only at the end.
    first_wrapper = job.binary.removesuffix(BINARY_SUFFIX) + ".onnx"
    sessions = []  # The shared context lives only as long as they do.
    for index, (wrapper, graph) in enumerate(job.graphs.items(), start=1):
        settings = {
            "ep.context_enable": "1",
            "ep.context_embed_mode": "0",
            "ep.context_file_path": first_wrapper if index == 1 else wrapper,
            **_RECORD_PLACEMENT,
        }
        if len(job.graphs) > 1:
            settings |= {**provider.SHARE_CONTEXTS, "ep.stop_share_ep_contexts": str(int(index == len(job.graphs)))}
        options = provider.qnn_session_options(job.provider_options, settings)
        options.log_severity_level = 0 if job.verbose else 2
        sessions.append(ort.InferenceSession(detour + graph, options, enable_fallback=False))
        yield Event(graph=_count_nodes(sessions[-1]))
        resources.release_memory()
    for wrapper, session in zip(job.graphs, sessions, strict=True):
        if wrapper in job.runs:
            _run_samples(session, job.runs[wrapper])
    del session
    sessions.clear()
    if job.fingerprint:
        Path(job.fingerprint).rmdir()
    Path(first_wrapper).replace(next(iter(job.graphs)))
    unshared = (wrapper.removesuffix(".onnx") + BINARY_SUFFIX for wrapper in job.graphs)
    if strays := [name for name in unshared if name != job.binary and Path(name).exists()]:
        raise ValueError(f"it did not share one context between the graphs, and also wrote {', '.join(strays)}")
    if provider.is_htp(job.provider_options):  # The records that say most are the HTP's own.
        yield Event(binary=read_binary_info(Path(job.binary)))


def run_trials(job: TrialJob) -> Iterator[Event]:
    for trial in job.trials:
        with scratch_folder() as traces:
            try:
                yield Event(outcome=_try(trial, job.provider_options, traces))
            except Exception as error:  # ONNX Runtime's errors have no common base.
                yield Event(outcome=JobOutcome(error=str(error).strip()[-300:]))


def _try(trial: Trial, provider_options: dict[str, str], traces: Path) -> JobOutcome:
    traced = {**provider_options, "enable_framework_op_trace": "1", "framework_op_trace_dir": str(traces)}
    options = provider.qnn_session_options(
        traced, {**_RECORD_PLACEMENT, **dict.fromkeys(provider.NO_CPU_FALLBACK, "0")}
    )
    session = ort.InferenceSession(trial.graph, options, enable_fallback=False)
    reasons = {
        node["node_name"]: node["reason"]
        for trace in traces.glob("*.json")
        for node in json.loads(trace.read_bytes()).get("unsupported_nodes", [])
    }
    on_cpu = (
        each for each in session.get_provider_graph_assignment_info() if each.ep_name != provider.plugin().EP_NAME
    )
    refused = {node.name: reasons.get(node.name, "") for subgraph in on_cpu for node in subgraph.get_nodes()}
    if trial.inputs and not refused:
        _run_samples(session, trial)
    return JobOutcome(refused=refused)


def _run_samples(session: ort.InferenceSession, trial: Trial) -> None:
    assert trial.inputs
    assert trial.outputs
    with np.load(trial.inputs) as stored:
        arrays = [stored[name] for name in stored]
    names = [value.name for value in session.get_inputs()]
    runs = [
        session.run(None, dict(zip(names, map(np.asarray, sample), strict=True)))
        for sample in zip(*arrays, strict=True)
    ]
    np.savez(trial.outputs, *map(np.stack, zip(*runs, strict=True)))


def _count_nodes(session: ort.InferenceSession) -> GraphDone:
    """Count the operators on each side. Q and DQ nodes count only on the CPU, as on the NPU they are no work."""
    done = GraphDone(npu_nodes=0, cpu_nodes=0)
    for subgraph in session.get_provider_graph_assignment_info():
        operators = [node.op_type for node in subgraph.get_nodes()]
        if subgraph.ep_name == provider.plugin().EP_NAME:
            done.npu_nodes += sum(operator not in ("QuantizeLinear", "DequantizeLinear") for operator in operators)
        else:
            done.cpu_nodes += len(operators)
    return done


def _events(job: Job) -> Iterator[Event]:
    os.chdir(job.folder)
    if isinstance(job, MetadataJob):
        return (Event(binary=read_binary_info(Path(name))) for name in job.binaries)
    return run(job) if isinstance(job, CompileJob) else run_trials(job)


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent hears Ctrl-C too, and ends this process.
    faulthandler.enable()
    with os.fdopen(os.dup(1), "w", encoding="utf-8", buffering=1) as events:
        os.dup2(2, 1)
        try:
            for event in _events(TypeAdapter(Job).validate_json(sys.stdin.buffer.read())):
                print(event.model_dump_json(), file=events)
        except Exception as error:  # Whatever it is, the parent reports it.
            print(Event(error=str(error).strip() or repr(error)).model_dump_json(), file=events)
            raise


if __name__ == "__main__":
    main()
