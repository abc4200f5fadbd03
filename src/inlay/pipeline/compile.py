"""Compile a bundle's portable graphs: one binary a part, holding its prefill and its decode graph."""

from __future__ import annotations

from pathlib import Path

from inlay import progress
from inlay.backends.qnn.compile import Compiled, compile_job, compiler_options
from inlay.backends.qnn.jobs import Job
from inlay.bundle.manifest import Llm
from inlay.targets import Target


def compile_parts(folder: Path, llm: Llm, target: Target) -> list[Compiled]:
    compiled = []
    with progress.step("compile", len(llm.graphs)) as advance:
        for part in llm.parts:
            graphs = {graph.compiled: graph.portable for graph in (part.prefill, part.decode)}
            job = Job(folder=folder, graphs=graphs, binary=part.binary, provider_options=compiler_options(target))
            compiled.append(compile_job(job, target, advance))
    return compiled
