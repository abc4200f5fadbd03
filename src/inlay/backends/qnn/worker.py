"""The process in which Qualcomm's compiler runs: a job on stdin, events on stdout, the vendor's noise on stderr."""

from __future__ import annotations

import faulthandler
import os
import signal
import sys
from collections.abc import Iterator
from pathlib import Path

import onnxruntime as ort

from inlay.backends.qnn import provider
from inlay.backends.qnn.binary import read_binary_info
from inlay.backends.qnn.jobs import BINARY_SUFFIX, Event, GraphDone, Job


def run(job: Job) -> Iterator[Event]:
    # The provider names a graph after its path, so relative paths give the same binary wherever the folder is.
    os.chdir(job.folder)
    if job.verbose:
        ort.set_default_logger_severity(0)  # reaches the back end only if set before the provider is registered
    # The provider names the binary after the first wrapper, so that one gets its own name only at the end.
    first_wrapper = job.binary.removesuffix(BINARY_SUFFIX) + ".onnx"
    binaries = {path.name for path in Path().glob("*.bin")}
    sessions = []  # The shared context lives only as long as they do.
    for index, (wrapper, graph) in enumerate(job.graphs.items(), start=1):
        settings = {
            "ep.context_enable": "1",
            "ep.context_embed_mode": "0",
            "ep.context_file_path": first_wrapper if index == 1 else wrapper,
            "session.record_ep_graph_assignment_info": "1",
        }
        if len(job.graphs) > 1:
            settings |= {**provider.SHARE_CONTEXTS, "ep.stop_share_ep_contexts": str(int(index == len(job.graphs)))}
        options = provider.qnn_session_options(job.provider_options, settings)
        options.log_severity_level = 0 if job.verbose else 2
        sessions.append(ort.InferenceSession(graph, options, enable_fallback=False))
        yield Event(graph=_count_nodes(sessions[-1]))
    sessions.clear()
    Path(first_wrapper).replace(next(iter(job.graphs)))
    if strays := {path.name for path in Path().glob("*.bin")} - binaries - {job.binary}:
        raise ValueError(f"it did not share one context between the graphs, and also wrote {', '.join(strays)}")
    if provider.is_htp(job.provider_options):  # The records that say most are the HTP's own.
        yield Event(binary=read_binary_info(Path(job.binary)))


def _count_nodes(session: ort.InferenceSession) -> GraphDone:
    """On the NPU, Q and DQ nodes only describe the operator between them. On the CPU they would be work."""
    done = GraphDone(npu_nodes=0, cpu_nodes=0)
    for subgraph in session.get_provider_graph_assignment_info():
        operators = [node.op_type for node in subgraph.get_nodes()]
        if subgraph.ep_name == provider.plugin().EP_NAME:
            done.npu_nodes += sum(operator not in ("QuantizeLinear", "DequantizeLinear") for operator in operators)
        else:
            done.cpu_nodes += len(operators)
    return done


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent hears Ctrl-C too, and ends this process.
    faulthandler.enable()
    with os.fdopen(os.dup(1), "w", encoding="utf-8", buffering=1) as events:
        os.dup2(2, 1)
        try:
            for event in run(Job.model_validate_json(sys.stdin.buffer.read())):
                print(event.model_dump_json(), file=events)
        except Exception as error:  # Whatever it is, the parent reports it.
            print(Event(error=str(error).strip() or repr(error)).model_dump_json(), file=events)
            raise


if __name__ == "__main__":
    main()
