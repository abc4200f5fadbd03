"""Hand a bundle's int8 files to the vendor's compiler, which has the last word on each operator's place."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping
from pathlib import Path

from inlay import progress
from inlay.backends.ethos_u import compile as vela
from inlay.backends.neutron import compile as neutron
from inlay.bundle.manifest import Compilation, Int8File, Manifest
from inlay.errors import InputError, VendorError
from inlay.results import GraphEstimate, NodeVerdict, Placement
from inlay.targets import EthosU, Micro
from inlay.tflite.flatbuffer import NPU_OPERATORS, Flatbuffer, load


def compiler_version(target: Micro) -> dict[str, str]:
    """Empty if it is not installed."""
    name, version = (
        (vela.PACKAGE, vela.version()) if isinstance(target, EthosU) else (neutron.PACKAGE, neutron.version())
    )
    return {name: version} if version else {}


def require_compiler(target: Micro) -> None:
    if isinstance(target, EthosU):
        vela.require(target)
    elif not neutron.version():
        raise VendorError("NXP's converter is not installed.", f"{neutron.INSTALL}, beside Inlay")


def compile_files(folder: Path, manifest: Manifest, target: Micro) -> Manifest:
    """Without the compiler, only the sizes are checked."""
    graphs, tools = [], compiler_version(target)
    with progress.step("compile" if tools else "check the sizes"):
        for graph in manifest.network.graphs:
            (files,) = graph.npu_stages
            record = compile_file(
                folder / files.portable, folder / files.compiled if tools else None, graph.int8, target
            )
            if record.estimate and (excess := next(too_large(record.estimate, target), None)):
                raise InputError(
                    f"{graph.name} is too large for the chip: it {excess}.",
                    f"use a smaller model or input; if your board has more, edit `inlay targets {target.name} --toml`",
                )
            graphs.append(graph.model_copy(update={"tflite": record}))
    fallbacks = tuple(dict.fromkeys(verdict for graph in graphs for verdict in graph.int8.fallbacks))
    placement = Placement(sum(graph.int8.npu_operators for graph in graphs), len(fallbacks))
    network = manifest.network.model_copy(update={"graphs": tuple(graphs), "fallbacks": fallbacks})
    compiled = Compilation(tools=tools, placement=placement, bytes_saved_by_sharing=None) if tools else None
    return manifest.model_copy(update={"held_network": network, "compiled": compiled})


def compile_file(source: Path, destination: Path | None, record: Int8File, target: Micro) -> Int8File:
    before, reasons = load(source), dict[str, str]()
    activations, size = _peak_activations(before), source.stat().st_size
    estimate = GraphEstimate(None, None, None, None, sram_bytes=activations, flash_bytes=size)
    if destination is None:
        return record.model_copy(update={"estimate": estimate})
    if isinstance(target, EthosU):
        estimate, reasons = vela.compile_file(source, destination, target)
    else:
        neutron.compile_file(source, destination, target, fetches_weights=activations + size > target.sram_kb * 1024)
        estimate = GraphEstimate(None, None, None, None, sram_bytes=activations, flash_bytes=destination.stat().st_size)
    try:
        after = load(destination)
    except InputError as error:
        raise VendorError(f"the compiler's output is unusable: {error.cause}", "see its output in the log") from None
    left = {each.outputs[0].name: each.code for each in after.operators if each.code not in NPU_OPERATORS}
    return record.model_copy(
        update={
            "estimate": estimate,
            "npu_operators": max(len(before.operators) - len(left), 0),
            "partitions": len(after.operators) - len(left),
            "fallbacks": _fallbacks(left, reasons, record, "Vela" if isinstance(target, EthosU) else "NXP's converter"),
        }
    )


def _fallbacks(
    left: Mapping[str, str], reasons: Mapping[str, str], record: Int8File, tool: str
) -> tuple[NodeVerdict, ...]:
    """Where a rule agrees, its sentence and advice explain the node."""
    by_rule, found = {each.name: each for each in record.fallbacks}, dict[str, NodeVerdict]()
    for tensor, code in left.items():
        name, op = record.origins.get(tensor, (tensor, code))
        reason = f"{tool} leaves its {code} on the CPU" + (f": {reasons[tensor]}" if tensor in reasons else ".")
        own = NodeVerdict(name, op, "cpu", reason, "change it to fit, or accept the CPU's time", "compiler")
        found.setdefault(name, by_rule.get(name, own))
    return tuple(found.values())


def _peak_activations(file: Flatbuffer) -> int:
    """The most bytes that are alive at once, if the operators run one by one."""
    end = len(file.operators)
    born = dict.fromkeys(file.inputs, 0) | {t: at for at, each in enumerate(file.operators) for t in each.outputs}
    last = {t: at for at, each in enumerate(file.operators) for t in each.inputs} | dict.fromkeys(file.outputs, end)
    changes = [0] * (end + 2)
    for tensor, start in born.items():
        changes[start] += tensor.bytes
        changes[last.get(tensor, start) + 1] -= tensor.bytes
    return max(itertools.accumulate(changes))


def too_large(estimate: GraphEstimate, target: Micro) -> Iterator[str]:
    needs = {
        ("SRAM", "sram_kb"): estimate.sram_bytes or 0,
        ("DRAM" if estimate.dram_bytes else "flash", "flash_kb"): (estimate.flash_bytes or 0)
        + (estimate.dram_bytes or 0),
    }
    for (memory, field), size in needs.items():
        if size > (limit := getattr(target, field)) * 1024:
            yield f'needs {size / 1024:,.0f} KiB of {memory}, and "{field}" of {target.name} is {limit:,}'


def cpu_warnings(fallbacks: int, estimate: GraphEstimate | None) -> list[str]:
    if not fallbacks or estimate is None or estimate.cycles is None:
        return []
    return [f"Vela counts the nodes on the CPU ({fallbacks:,}) as 0 cycles, so its estimate is too low."]
