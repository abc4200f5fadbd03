"""One ONNX file for each of a bundle's graphs, with all of its stages."""

from collections.abc import Iterable
from pathlib import Path

import onnx_ir as ir

from inlay.backends.cpu.onnx_session import AS_WRITTEN
from inlay.bundle.draft import Draft
from inlay.bundle.manifest import Manifest
from inlay.graph.join import joined


def write_models(draft: Draft, manifest: Manifest) -> dict[str, str]:
    """The draft holds the stages. Returns each component's file.

    Graphs that share their weights get none: each is one stage already, and they must be opened together.
    """
    components = {name: manifest.components[name] for name in manifest.components_with_own_weights}
    for stage in manifest.stages:
        if (
            not manifest.model_of_stage(stage).shares_weights
            and (file := manifest.device_file(stage)) != stage.compiled
        ):
            model = ir.load(draft.folder / file)
            if _drop_remarks(model):
                ir.save(model, draft.add(file, manifest.files[file].role))
    files = {}
    for name, component in components.items():
        files[name] = "model.onnx" if len(manifest.components) == 1 else f"model_{name}.onnx"
        inputs, outputs = ([tensor.name for tensor in side] for side in (component.inputs, component.outputs))
        model = joined(draft.folder, list(map(manifest.device_file, component.stages)), inputs, outputs)
        _load_each_binary_once(model.graph)
        ir.save(model, draft.add(files[name], "application"))
    return files


def session_settings(folder: Path, files: Iterable[str]) -> dict[str, str]:
    """What makes the CPU's stages compute as they did when the bundle was judged."""
    nodes = (node for file in files for node in ir.load(folder / file).graph.all_nodes())
    return dict(AS_WRITTEN) if any(node.op_type == "DequantizeLinear" for node in nodes) else {}


def _load_each_binary_once(graph: ir.Graph) -> None:
    """Each stage's own wrapper names its binary. In one model, the first node loads it for all."""
    loaded = set()
    for node in (node for node in graph if node.op_type == "EPContext"):
        binary = node.attributes.get_string("ep_cache_context")
        if binary in loaded:
            node.attributes["main_context"] = ir.AttrInt64("main_context", 0)
            del node.attributes["ep_cache_context"]
        loaded.add(binary)


def _drop_remarks(model: ir.Model) -> bool:
    """Exporters note each node's stack trace, with the paths of the machine that they ran on. Says if any was there."""
    graphs = [model.graph, *model.graph.subgraphs()]
    nodes = [*model.graph.all_nodes(), *(node for function in model.functions.values() for node in function)]
    weights = [value for graph in graphs for value in graph.initializers.values()]
    values = [*(value for graph in graphs for value in graph.inputs), *(out for node in nodes for out in node.outputs)]
    had_any = False
    remarked: list[ir.Model | ir.Graph | ir.Node | ir.Value] = [model, *graphs, *nodes, *weights, *values]
    for each in remarked:
        foreign = [key for key in each.metadata_props if not key.startswith("inlay.")]
        had_any |= bool(foreign or each.doc_string)
        each.doc_string = None
        for key in foreign:
            del each.metadata_props[key]
    return had_any
