"""The process in which Qualcomm's compiler runs: a job on stdin, events on stdout, the vendor's noise on stderr."""

import faulthandler
import json
import os
import signal
import sys
import tempfile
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
from inlay.backends.qnn.narrow_paths import short_name

_RECORD_PLACEMENT = {"session.record_ep_graph_assignment_info": "1"}


def run(job: CompileJob) -> Iterator[Event]:
    # The provider names a graph after its path. A relative one gives the same binary wherever the folder is, and a
    # detour through a folder named for the content keeps two bundles from having graphs of one name.
    detour = ""
    if job.fingerprint:
        detour = f"{job.fingerprint}/../"
    if job.verbose:
        # The severity reaches QNN's libraries only if it is set before the provider is registered.
        ort.set_default_logger_severity(0)

    # The provider names the binary after the first wrapper, so that one gets its own name only at the end.
    wrappers = list(job.graphs)
    provisional_wrapper = job.binary.removesuffix(BINARY_SUFFIX) + ".onnx"
    # The shared context lives only as long as these sessions do.
    sessions = []
    for wrapper, graph in job.graphs.items():
        written_as = wrapper
        if wrapper == wrappers[0]:
            written_as = provisional_wrapper
        options = _compiling_options(job, written_as, is_last=wrapper == wrappers[-1])
        sessions.append(ort.InferenceSession(detour + graph, options, enable_fallback=False))
        yield Event(graph=_count_nodes(sessions[-1]))
        resources.release_memory()
    for index, wrapper in enumerate(wrappers):
        if wrapper in job.runs:
            _run_samples(sessions[index], job.runs[wrapper])
    sessions.clear()

    Path(provisional_wrapper).replace(wrappers[0])
    _check_only_one_binary(job)
    # The records that say most are the HTP's own.
    if provider.is_htp(job.provider_options):
        yield Event(binary=read_binary_info(Path(job.binary)))


def _compiling_options(job: CompileJob, wrapper: str, *, is_last: bool) -> ort.SessionOptions:
    settings = {
        "ep.context_enable": "1",
        "ep.context_embed_mode": "0",
        "ep.context_file_path": wrapper,
        **_RECORD_PLACEMENT,
    }
    if len(job.graphs) > 1:
        settings |= provider.SHARE_CONTEXTS
        settings["ep.stop_share_ep_contexts"] = str(int(is_last))
    options = provider.qnn_session_options(job.provider_options, settings)
    options.log_severity_level = 0 if job.verbose else 2
    return options


def _check_only_one_binary(job: CompileJob) -> None:
    extra_binaries = []
    for wrapper in job.graphs:
        own_binary = wrapper.removesuffix(".onnx") + BINARY_SUFFIX
        if own_binary != job.binary and Path(own_binary).exists():
            extra_binaries.append(own_binary)
    if extra_binaries:
        raise ValueError(f"it did not share one context between the graphs, and also wrote {', '.join(extra_binaries)}")


def run_trials(job: TrialJob) -> Iterator[Event]:
    for trial in job.trials:
        # On Windows the provider misreads an option that is not in ASCII, so it gets this folder by its name alone.
        with tempfile.TemporaryDirectory(dir=".", ignore_cleanup_errors=True) as traces:
            try:
                yield Event(outcome=_try(trial, job.provider_options, Path(Path(traces).name)))
            except Exception as error:  # ONNX Runtime's errors have no common base.
                yield Event(outcome=JobOutcome(error=str(error).strip()[-300:]))


def _try(trial: Trial, provider_options: dict[str, str], traces: Path) -> JobOutcome:
    """Let refused nodes fall back to the CPU, and read the provider's reasons from its trace."""
    traced = {**provider_options, "enable_framework_op_trace": "1", "framework_op_trace_dir": str(traces)}
    with_fallback = dict.fromkeys(provider.NO_CPU_FALLBACK, "0")
    options = provider.qnn_session_options(traced, {**_RECORD_PLACEMENT, **with_fallback})
    session = ort.InferenceSession(trial.graph, options, enable_fallback=False)

    reasons = {}
    for trace in traces.glob("*.json"):
        for record in json.loads(trace.read_bytes()).get("unsupported_nodes", []):
            reasons[record["node_name"]] = record["reason"]
    refused = {}
    for subgraph in session.get_provider_graph_assignment_info():
        if subgraph.ep_name != provider.plugin().EP_NAME:
            for node in subgraph.get_nodes():
                refused[node.name] = reasons.get(node.name, "")
    if trial.inputs and not refused:
        _run_samples(session, trial)
    return JobOutcome(refused=refused)


def _run_samples(session: ort.InferenceSession, trial: Trial) -> None:
    assert trial.inputs
    assert trial.outputs
    with np.load(trial.inputs) as stored:
        arrays = [stored[name] for name in stored]
    names = [value.name for value in session.get_inputs()]
    runs = []
    for index in range(len(arrays[0])):
        feeds = {name: np.asarray(array[index]) for name, array in zip(names, arrays, strict=True)}
        runs.append(session.run(None, feeds))
    outputs = []
    for position in range(len(session.get_outputs())):
        outputs.append(np.stack([results[position] for results in runs]))
    np.savez(trial.outputs, *outputs)


def _count_nodes(session: ort.InferenceSession) -> GraphDone:
    """Count the operators on each side. Q and DQ nodes count only on the CPU, as on the NPU they are no work."""
    done = GraphDone(npu_nodes=0, cpu_nodes=0)
    for subgraph in session.get_provider_graph_assignment_info():
        is_on_npu = subgraph.ep_name == provider.plugin().EP_NAME
        for node in subgraph.get_nodes():
            if not is_on_npu:
                done.cpu_nodes += 1
            elif node.op_type not in ("QuantizeLinear", "DequantizeLinear"):
                done.npu_nodes += 1
    return done


def _events(job: Job) -> Iterator[Event]:
    os.chdir(short_name(job.folder))  # The provider makes some of its paths absolute.
    if isinstance(job, MetadataJob):
        for name in job.binaries:
            yield Event(binary=read_binary_info(Path(name)))
    elif isinstance(job, CompileJob):
        yield from run(job)
    else:
        yield from run_trials(job)


def main() -> None:
    # The parent gets Ctrl-C too, and ends this process. On Windows it sees that only once this pipe has closed.
    signal.signal(signal.SIGINT, signal.SIG_DFL if sys.platform == "win32" else signal.SIG_IGN)
    faulthandler.enable()
    with os.fdopen(os.dup(1), "w", encoding="utf-8", buffering=1) as events:
        # Whatever the vendor's libraries print goes to stderr, and leaves stdout to the events.
        os.dup2(2, 1)
        try:
            job: Job = TypeAdapter(Job).validate_json(sys.stdin.buffer.read())
            for event in _events(job):
                print(event.model_dump_json(), file=events)
        except Exception as error:  # Whatever it is, the parent reports it.
            print(Event(error=str(error).strip() or repr(error)).model_dump_json(), file=events)
            raise


if __name__ == "__main__":
    main()
