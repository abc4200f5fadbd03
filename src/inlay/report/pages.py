"""Results as self-contained HTML pages. They load nothing, and every name in them stays text."""

import base64
import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jinja2

from inlay.errors import InputError
from inlay.files import written_whole
from inlay.report import costs, network
from inlay.report.layout import lay_out
from inlay.report.summaries import summary
from inlay.results import CheckResult, LayersResult, NetworkVerifyResult

_COLUMN = 168
_ROW = 50
_MARGIN = 24
_BOX = (148, 30)
_PLOT = (900, 260)


@contextlib.contextmanager
def written(path: Path | None) -> Iterator[Callable[[object], object]]:
    """Yields what writes a result's page. A path that cannot be written is refused before the work begins."""
    if path is None:
        yield lambda _result: None
        return
    if path.suffix.lower() in (".onnx", ".tflite", ".pt2", ".npz", ".npy", ".toml", ".json"):
        raise InputError(f"{path} is not a name for a page.", "end it in .html")
    with written_whole(path) as draft:
        yield lambda result: draft.write_bytes(page(result).encode(errors="replace"))


def page(result: object) -> str:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("inlay.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.globals |= {
        "counted": network.counted,
        "share": network.share,
        "npu_share": network.npu_share,
        "places": network.PLACES,
        "decibels": network.decibels,
        "layer_columns": network.LAYER_COLUMNS,
        "measured": network.measured,
        "by_operator": costs.by_operator,
        "jpeg_url": lambda content: f"data:image/jpeg;base64,{base64.b64encode(content).decode()}",
    }
    if isinstance(result, LayersResult):
        return templates.get_template("layers.html").render(result=result, graphs=costs.by_graph(result))
    if isinstance(result, CheckResult):
        return templates.get_template("check.html").render(result=result, **_drawing(result))
    if isinstance(result, NetworkVerifyResult):
        return templates.get_template("verify.html").render(result=result, plots=_plots(result), size=_PLOT)
    return templates.get_template("page.html").render(text=summary(result))


def _drawing(result: CheckResult) -> dict[str, Any]:
    shown = [index for index, node in enumerate(result.nodes) if node.place != "folded"]
    visible = set(shown)
    edges = [edge for edge in result.edges if visible.issuperset(edge)]
    cells = lay_out(shown, edges)
    corners = {node: (_MARGIN + column * _COLUMN, _MARGIN + row * _ROW) for node, (column, row) in cells.items()}
    staying = {node.name: node for node in result.after_build.fallbacks}
    nodes = [staying.get(result.nodes[index].name, result.nodes[index]) for index in shown]
    return {
        "boxes": [(node, *corners[index]) for node, index in zip(nodes, shown, strict=True)],
        "curves": [_curve(corners[maker], corners[reader]) for maker, reader in edges],
        "box": _BOX,
        "width": max((x for x, _ in corners.values()), default=0) + _COLUMN + _MARGIN,
        "height": max((y for _, y in corners.values()), default=0) + _ROW,
    }


def _curve(maker: tuple[int, int], reader: tuple[int, int]) -> str:
    (x0, y0) = maker
    (x1, y1) = reader
    middle = _BOX[0] // 2
    start, end = f"M{x0 + middle} {y0 + _BOX[1]}", f"{x1 + middle} {y1}"
    if y1 - y0 <= _ROW:
        return f"{start}L{end}"
    lane = max(x0, x1) + _BOX[0] + 4 + (y0 // _ROW) % 4 * 4  # A long edge runs between two columns.
    return f"{start}L{lane} {y0 + _ROW - 6}V{y1 - 14}L{end}"


def _plots(result: NetworkVerifyResult) -> list[dict[str, Any]]:
    """For each graph, the SQNR after every layer, in the order that they run."""
    plots = []
    (width, height) = _PLOT
    for graph in dict.fromkeys(layer.graph for layer in result.layers):
        layers = [layer for layer in result.layers if layer.graph == graph]
        low = min(int(min(layer.sqnr_db for layer in layers) // 10 * 10), 0)
        high = min(int(max(max(layer.sqnr_db for layer in layers), 0) // 10 * 10 + 10), 100)
        step = height / (high - low)
        dots = [
            (
                layer,
                round(width * (layer.position + 0.5) / len(layers), 1),
                round((high - min(layer.sqnr_db, high)) * step, 1),
                rank < 5,
            )
            for rank, layer in enumerate(layers)
        ]
        ticks = [
            (level, round((high - level) * step, 1)) for level in range(low, high + 1, 10 if high - low <= 100 else 50)
        ]
        plots.append({"graph": graph, "dots": sorted(dots, key=lambda dot: dot[1]), "ticks": ticks})
    return plots
