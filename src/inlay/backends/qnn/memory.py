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


def memory_of(binary: BinaryInfo) -> StoredMemory:
    """One graph of a binary runs at a time, so they spill into one buffer. All else is counted for each."""
    graphs = binary.graphs
    return StoredMemory(
        weights=max(graph.shared_weight_bytes for graph in graphs) + sum(graph.own_bytes for graph in graphs),
        inputs_and_outputs=sum(graph.io_bytes for graph in graphs),
        spill=max(graph.spill_bytes for graph in graphs) + sum(graph.tensor_bytes for graph in graphs),
        largest_graph_io=max(graph.io_bytes for graph in graphs),
    )


def read_memory(bundle: Bundle) -> dict[str, StoredMemory]:
    """Ask the binaries themselves, for a bundle whose manifest does not say."""
    provider.plugin()
    bundle.check_files("compiled")
    names = list(bundle.manifest.binaries)
    try:
        with contextlib.closing(events(MetadataJob(folder=bundle.folder, binaries=names), vendor_log())) as answers:
            return dict(zip(names, [memory_of(event.binary) for event in answers if event.binary], strict=True))
    except WorkerError as failure:
        raise VendorError(
            f"Qualcomm's library, reading the binaries of {bundle.folder}, {str(failure).rstrip('.')}.",
            f"run `inlay compile {bundle.folder}`",
        ) from None


def reused_io_options(manifest: Manifest, chip: Hexagon) -> dict[str, str]:
    """Tell QNN that a decoder's graphs take turns on one cache. Else it makes room for every graph's own, as it loads.

    Twice the largest graph's inputs and outputs leaves room for the caches of shorter contexts. The emulator refuses
    the option, so it is given only to a bundle that would not fit in one process without it.
    """
    binaries = manifest.compiled.memory.values() if manifest.compiled else ()
    if sum(each.total for each in binaries) <= chip.mappable_mb * 2**20:
        return {}
    limits = [2 * each.largest_graph_io for each in binaries if 2 * each.largest_graph_io < each.inputs_and_outputs]
    return {"htp_reused_io_limit_mb": str(math.ceil(max(limits) / 2**20))} if limits else {}


def load_warnings(manifest: Manifest, binaries: Sequence[StoredMemory], chip: Hexagon) -> Iterator[str]:
    """Why a device may fail to load the bundle."""
    limit = chip.mappable_mb * 2**20
    needs = [each.total for each in binaries]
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
