"""`inlay bench`: the compiler's estimate of what a bundle costs on its chip."""

from __future__ import annotations

import functools
import os
from collections.abc import Iterable, Mapping, Sequence

from inlay import progress, resources
from inlay.backends.qnn.child import side_by_side
from inlay.backends.qnn.estimate import Cost, estimate_cost
from inlay.bundle.folder import Bundle
from inlay.bundle.manifest import Manifest, Part
from inlay.errors import VendorError
from inlay.pipeline.llm.compile_parts import compiler_memory, weights_in
from inlay.pipeline.micro.compile import cpu_warnings
from inlay.results import BenchResult, Estimate, GraphEstimate, NetworkBenchResult
from inlay.targets import EthosU, Hexagon, Micro, stand_in_for


def bench(bundle: str | os.PathLike[str]) -> BenchResult | NetworkBenchResult:
    opened = Bundle.open(bundle)
    manifest, target = opened.manifest, opened.manifest.target
    if not isinstance(target, Hexagon):
        return _as_recorded(manifest, target)
    if manifest.backend != "npu":
        raise VendorError(
            "there is no estimate for a GPU bundle: only Qualcomm's NPU compiler has a cost model.",
            "time `inlay run --json` on the device",
        )
    opened.check_files("portable")
    stand_in = stand_in_for(target)
    files = tuple(
        graph.portable for graph in (manifest.llm.graphs if manifest.held_llm else manifest.network.npu_stages)
    )
    with progress.step("compile for an estimate", len(files)) as advance:
        paths = [opened.folder / file for file in files]
        tasks = [functools.partial(estimate_cost, path, stand_in or target, advance) for path in paths]
        at_once = resources.jobs_at_once(max((compiler_memory(weights_in(path), 1) for path in paths), default=1))
        costs = dict(zip(files, side_by_side(tasks, at_once), strict=True))
    if manifest.held_network:
        graphs = {
            graph.name: _added([costs[stage.portable] for stage in graph.npu_stages], stand_in)
            for graph in manifest.network.graphs
        }
        return NetworkBenchResult(
            "not run", target.name, files, next(iter(graphs.values())), graphs, _note(target, stand_in)
        )
    llm = manifest.llm
    estimates = {length: _of_context(parts, costs, stand_in) for length, parts in llm.contexts.items()}
    return BenchResult(
        ran_on="not run",
        target=target.name,
        context_length=llm.context_length,
        prefill_length=llm.prefill_length,
        files=files,
        estimate=estimates.pop(llm.context_length),
        note=_note(target, stand_in),
        shorter_contexts=estimates,
    )


def _of_context(parts: Sequence[Part], costs: Mapping[str, Cost], stand_in: Hexagon | None) -> Estimate:
    prefill = _added([costs[part.prefill.portable] for part in parts], stand_in)
    decode = _added([costs[part.decode.portable] for part in parts], stand_in)
    return Estimate(
        stand_in=prefill.stand_in,
        prefill_cycles=prefill.cycles,
        decode_cycles=decode.cycles,
        prefill_ms=prefill.ms,
        decode_ms=decode.ms,
        prefill_bytes_read=prefill.bytes_read or 0,
        decode_bytes_read=decode.bytes_read or 0,
    )


def _as_recorded(manifest: Manifest, target: Micro) -> NetworkBenchResult:
    """A microcontroller's estimate is made when it is compiled."""
    network = manifest.network
    graphs = {graph.name: graph.int8.estimate or GraphEstimate(None, None, None, None) for graph in network.graphs}
    first, files = next(iter(graphs.values())), tuple(map(manifest.device_file, network.npu_stages))
    note = "There is no estimate of cycles for Neutron. SRAM is the activations' peak, and flash the file's size."
    if isinstance(target, EthosU):
        note = f"Vela's estimate for {target.name} ({target.system_config}, {target.memory_mode})."
    warnings = tuple(cpu_warnings(len(network.fallbacks), first))
    return NetworkBenchResult("not run", target.name, files, first, graphs, f"{note} Nothing was run.", warnings)


def _added(costs: Sequence[Cost], stand_in: Hexagon | None) -> GraphEstimate:
    return GraphEstimate(
        stand_in=stand_in.name if stand_in else None,
        cycles=_total(cost.cycles for cost in costs),
        ms=_milliseconds(cost.microseconds for cost in costs),
        bytes_read=sum(cost.bytes_read for cost in costs),
    )


def _total(amounts: Iterable[int | None]) -> int | None:
    listed = list(amounts)
    return None if None in listed else sum(filter(None, listed))


def _milliseconds(microseconds: Iterable[int | None]) -> float | None:
    total = _total(microseconds)
    return None if total is None else total / 1000


def _note(target: Hexagon, stand_in: Hexagon | None) -> str:
    if stand_in is None:
        return (
            f"No chip can stand in: the compiler has no cost model for Hexagon v{target.htp_arch}, so there is no "
            f"estimate of cycles or time. The bytes are its figures for {target.name}. Nothing was run."
        )
    chip = f"Hexagon v{target.htp_arch}, {target.vtcm_mb} MB of VTCM"
    who = target.name if stand_in.soc_model == target.soc_model else f"{stand_in.name}, standing in for {target.name}"
    return f"The compiler's estimate for {who} ({chip}). It leaves out the CPU stages. Nothing was run."
