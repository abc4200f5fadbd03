"""Even out channels that one layer makes huge and the next undoes: they would take the tensor's one scale."""

import numpy as np
import onnx_ir as ir

from inlay.graph.arrays import Floats
from inlay.rewrite.editor import Editor, Replacement
from inlay.rewrite.layer_pairs import LayerPair

_TOLERATED_RATIO = 8
# A channel is dead if its weights are below this fraction of the largest. Training can leave most channels far below
# it, and they say nothing of the rest.
_DEAD = 1e-5


def fuse(node: ir.Node, edit: Editor) -> Replacement:
    """Equalize the channels that the layer `node` reads, between it and the layer that makes them."""
    pair = LayerPair.ending_at(node)
    if pair is None:
        return None
    source_peaks = np.abs(pair.source_weights).max(axis=(2, 3)).ravel()
    if pair.bias is not None and pair.bias.size == source_peaks.size:
        source_peaks = np.maximum(source_peaks, np.abs(pair.bias).ravel())
    reader_peaks = np.abs(pair.reader_weights).max(axis=(1, 3)).ravel()
    excess = _excess(source_peaks, reader_peaks, is_depthwise=pair.is_read_depthwise)
    if excess is None:
        return None
    return pair.divided(excess, edit)


def _excess(source_peaks: Floats, reader_peaks: Floats, *, is_depthwise: bool) -> Floats | None:
    """The factor by which each channel is too large, given its largest weight in each layer. None if all is well."""
    alive = (source_peaks > _DEAD * source_peaks.max()) & (reader_peaks > _DEAD * reader_peaks.max())
    if not alive.any():
        return None
    too_large = np.where(alive, source_peaks / np.median(source_peaks[alive]), 1)
    too_small = np.median(reader_peaks[alive]) / np.where(alive, reader_peaks, 1)
    if is_depthwise:
        too_small = too_large
    # A channel is out of line only if it is made too large and read too small, or the other way round.
    excess = np.median([too_large, too_small, np.ones_like(too_large)], axis=0).astype(np.float32)
    if excess.max() < _TOLERATED_RATIO:
        return None
    return np.asarray(np.maximum(excess, 1))
