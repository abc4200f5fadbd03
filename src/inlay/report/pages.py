"""Results as self-contained HTML pages. They load nothing, and every name in them stays text."""

import base64
import contextlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import jinja2

from inlay.errors import InputError
from inlay.files import written_whole
from inlay.report import costs, network, placement, terminal
from inlay.report.layout import lay_out
from inlay.report.summaries import summary
from inlay.results import CheckResult, LayersResult
from inlay.task_results import LayerScore, NetworkScores, SpeechScores

_COLUMN = 168
_ROW = 50
_MARGIN = 24
_BOX = (148, 30)
_PLOT = (900, 260)
_MARKED_LAYERS = 5


@contextlib.contextmanager
def written(path: Path | None) -> Iterator[Callable[[object], object]]:
    """Yields what writes a result's page. A path that cannot be written is refused before the work begins."""
    if path is None:
        yield lambda _result: None
        return
    if path.suffix.lower() in (".onnx", ".tflite", ".pt2", ".npz", ".npy", ".toml", ".json"):
        raise InputError(f"{path} is not a name for a page.", "end it in .html")
    with written_whole(path) as file:
        yield lambda result: file.write_bytes(page(result).encode(errors="replace"))


def page(result: object) -> str:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("inlay.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.globals |= {
        "counted": terminal.counted,
        "share": terminal.share,
        "npu_share": placement.npu_share,
        "places": terminal.PLACES,
        "decibels": terminal.decibels,
        "layer_columns": network.LAYER_COLUMNS,
        "measured": terminal.measured,
        "by_operator": costs.by_operator,
        "jpeg_url": lambda content: f"data:image/jpeg;base64,{base64.b64encode(content).decode()}",
    }
    if isinstance(result, LayersResult):
        return templates.get_template("layers.html").render(result=result, graphs=costs.by_graph(result))
    if isinstance(result, CheckResult):
        return templates.get_template("check.html").render(result=result, **_drawing(result))
    details = getattr(result, "details", None)
    verify_page = templates.get_template("verify.html")
    if isinstance(details, NetworkScores):
        plots = _plots(details.layers)
        labelled = details.labelled and network.against_labels(details.labelled)
        return verify_page.render(
            result=result, outputs=details.outputs, layers=details.layers, plots=plots, size=_PLOT, labelled=labelled
        )
    if isinstance(details, SpeechScores):
        return verify_page.render(result=result, outputs=(), layers=(), plots=(), labelled=None)
    return templates.get_template("page.html").render(text=summary(result))


def _drawing(result: CheckResult) -> dict[str, Any]:
    shown = [index for index, node in enumerate(result.nodes) if node.place != "folded"]
    visible = set(shown)
    edges = [edge for edge in result.edges if visible.issuperset(edge)]
    corners = {}
    right = 0
    bottom = 0
    for index, (column, row) in lay_out(shown, edges).items():
        x = _MARGIN + column * _COLUMN
        y = _MARGIN + row * _ROW
        corners[index] = (x, y)
        right = max(right, x)
        bottom = max(bottom, y)

    staying_on_cpu = {node.name: node for node in result.after_build.fallbacks}
    boxes = []
    for index in shown:
        node = result.nodes[index]
        boxes.append((staying_on_cpu.get(node.name, node), *corners[index]))
    return {
        "boxes": boxes,
        "curves": [_curve(corners[maker], corners[reader]) for maker, reader in edges],
        "box": _BOX,
        "width": right + _COLUMN + _MARGIN,
        "height": bottom + _ROW,
    }


def _curve(maker: tuple[int, int], reader: tuple[int, int]) -> str:
    """An SVG path from the bottom of one box to the top of another, each given by its top left corner."""
    x0, y0 = maker
    x1, y1 = reader
    box_width, box_height = _BOX
    start = f"M{x0 + box_width // 2} {y0 + box_height}"
    end = f"{x1 + box_width // 2} {y1}"
    if y1 - y0 <= _ROW:
        return f"{start}L{end}"
    # A long edge runs between two columns, in one of four lanes.
    lane = max(x0, x1) + box_width + 4 + (y0 // _ROW) % 4 * 4
    return f"{start}L{lane} {y0 + _ROW - 6}V{y1 - 14}L{end}"


def _plots(worst_first: Sequence[LayerScore]) -> list[dict[str, Any]]:
    by_graph: dict[str, list[LayerScore]] = {}
    for layer in worst_first:
        by_graph.setdefault(layer.graph, []).append(layer)
    return [_plot(graph, layers) for graph, layers in by_graph.items()]


def _plot(graph: str, worst_first: Sequence[LayerScore]) -> dict[str, Any]:
    """The SQNR after every layer, in the order that they run."""
    width, height = _PLOT
    levels = [layer.sqnr_db for layer in worst_first]
    # The axis runs between multiples of 10 dB. It holds 0, and ends at 100.
    low = min(int(min(levels) // 10 * 10), 0)
    high = min(int(max(*levels, 0) // 10 * 10 + 10), 100)
    pixels_per_db = height / (high - low)

    dots = []
    for rank, layer in enumerate(worst_first):
        x = round(width * (layer.position + 0.5) / len(worst_first), 1)
        y = round((high - min(layer.sqnr_db, high)) * pixels_per_db, 1)
        dots.append((layer, x, y, rank < _MARKED_LAYERS))
    dots.sort(key=lambda dot: dot[1])

    tick_db = 10 if high - low <= 100 else 50
    ticks = [(level, round((high - level) * pixels_per_db, 1)) for level in range(low, high + 1, tick_db)]
    return {"graph": graph, "dots": dots, "ticks": ticks}
