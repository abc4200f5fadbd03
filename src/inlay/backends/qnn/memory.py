"""The device memory that a bundle's binaries need, by their own metadata."""

import contextlib
import math
from collections.abc import Iterator, Sequence

from inlay.backends.qnn import provider
from inlay.backends.qnn.binary import BinaryInfo
from inlay.backends.qnn.child import WorkerError, events
from inlay.backends.qnn.jobs import MetadataJob
from inlay.backends.qnn.spec import Hexagon
from inlay.bundle.folder import Bundle
from inlay.bundle.manifest import Manifest, StoredMemory
from inlay.errors import VendorError
from inlay.logs import vendor_log
from inlay.results import DeviceMemory


def memory_of(binary: BinaryInfo) -> StoredMemory:
    """One graph of a binary runs at a time, so they spill into one buffer. All else is counted for each."""
    own_weights = 0
    inputs_and_outputs = 0
    inner_tensors = 0
    for graph in binary.graphs:
        own_weights += graph.own_bytes
        inputs_and_outputs += graph.io_bytes
        inner_tensors += graph.tensor_bytes
    shared_weights = max(graph.shared_weight_bytes for graph in binary.graphs)
    spill_buffer = max(graph.spill_bytes for graph in binary.graphs)
    return StoredMemory(
        weights=shared_weights + own_weights,
        inputs_and_outputs=inputs_and_outputs,
        spill=spill_buffer + inner_tensors,
        largest_graph_io=max(graph.io_bytes for graph in binary.graphs),
    )


def memory_needed(binaries: Sequence[StoredMemory], cache_bytes: int, chip: Hexagon) -> DeviceMemory:
    """What all the binaries need together. They count the cache among their inputs, and here it is shown apart."""
    weights = 0
    inputs_and_outputs = 0
    spill = 0
    total = 0
    for binary in binaries:
        weights += binary.weights
        inputs_and_outputs += binary.inputs_and_outputs
        spill += binary.spill
        total += binary.total
    return DeviceMemory(
        weights=weights,
        cache=cache_bytes,
        inputs_and_outputs=max(inputs_and_outputs - cache_bytes, 0),
        spill=spill,
        total=total,
        limit=chip.mappable_mb * 2**20,
    )


def memory_of_binaries(bundle: Bundle) -> list[StoredMemory]:
    """What each of the bundle's binaries takes on the NPU. A bundle for the GPU has none."""
    manifest = bundle.manifest
    if manifest.compiled is None or manifest.backend != "npu" or not manifest.binaries:
        return []
    return list((manifest.compiled.memory or read_memory(bundle)).values())


def read_memory(bundle: Bundle) -> dict[str, StoredMemory]:
    """Ask the binaries themselves, for a bundle whose manifest does not say."""
    provider.plugin()
    bundle.check_files("compiled")
    names = list(bundle.manifest.binaries)
    job = MetadataJob(folder=bundle.folder, binaries=names)
    try:
        with contextlib.closing(events(job, vendor_log())) as answers:
            memories = [memory_of(event.binary) for event in answers if event.binary]
    except WorkerError as failure:
        raise VendorError(
            f"Qualcomm's library, reading the binaries of {bundle.folder}, {str(failure).rstrip('.')}.",
            f"run `inlay compile {bundle.folder}`",
        ) from None
    return dict(zip(names, memories, strict=True))


def reused_io_options(manifest: Manifest, chip: Hexagon) -> dict[str, str]:
    """Tell QNN that a decoder's graphs take turns on one cache. Else it makes room for every graph's own, as it loads.

    Twice the largest graph's inputs and outputs leaves room for the caches of shorter contexts. The emulator refuses
    the option, so it is given only to a bundle that would not fit in one process without it.
    """
    if manifest.compiled is None:
        return {}
    binaries = manifest.compiled.memory.values()
    if sum(binary.total for binary in binaries) <= chip.mappable_mb * 2**20:
        return {}
    useful_limits = []
    for binary in binaries:
        limit = 2 * binary.largest_graph_io
        if limit < binary.inputs_and_outputs:
            useful_limits.append(limit)
    if not useful_limits:
        return {}
    megabytes = math.ceil(max(useful_limits) / 2**20)
    return {"htp_reused_io_limit_mb": str(megabytes)}


def load_warnings(manifest: Manifest, binaries: Sequence[StoredMemory], chip: Hexagon) -> Iterator[str]:
    """Why a device may fail to load the bundle."""
    limit = chip.mappable_mb * 2**20
    needs = [binary.total for binary in binaries]
    smaller = "a lower --precision, a shorter --context-length or a smaller --shape needs less"
    can_map = f"one process of the NPU of {chip.name} can map about {limit / 1e6:,.0f} MB"
    if max(needs, default=0) > limit:
        yield f"One binary needs {max(needs) / 1e6:,.0f} MB, and {can_map}. Expect it not to load; {smaller}."
    elif sum(needs) > limit:
        yield (
            f"The bundle needs {sum(needs) / 1e6:,.0f} MB, and {can_map}. QNN must spread it over several, which is "
            f'slower, and can fail with error 1002, "Failed to find available PD"; {smaller}.'
        )
    if manifest.compiled and manifest.compiled.bytes_saved_by_sharing and not chip.can_share_weights:
        yield (
            f"The graphs share their weights, which Qualcomm says needs Hexagon v73, and {chip.name} has "
            f"v{chip.htp_arch}. The device may refuse the binary; `inlay verify --on device` tells."
        )
