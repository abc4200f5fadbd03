"""One ONNX file for each of a bundle's graphs, with all of its stages."""

from collections.abc import Iterable, Iterator
from pathlib import Path

import onnx_ir as ir

from inlay.backends.cpu.onnx_session import AS_WRITTEN
from inlay.bundle.manifest import Manifest
from inlay.bundle.pending import PendingBundle
from inlay.graph.join import joined


def write_models(pending: PendingBundle, manifest: Manifest) -> dict[str, str]:
    """The pending bundle holds the stages. Returns each component's file.

    Graphs that share their weights get none: each is one stage already, and they must be opened together.
    """
    for stage in manifest.stages:
        if manifest.model_of_stage(stage).shares_weights:
            continue
        file = manifest.device_file(stage)
        if file != stage.compiled:
            model = ir.load(pending.folder / file)
            if _strip_metadata(model):
                ir.save(model, pending.add(file, manifest.files[file].role))

    files = {}
    for name in manifest.components_with_own_weights:
        component = manifest.components[name]
        if len(manifest.components) == 1:
            files[name] = "model.onnx"
        else:
            files[name] = f"model_{name}.onnx"
        stage_files = [manifest.device_file(stage) for stage in component.stages]
        inputs = [tensor.name for tensor in component.inputs]
        outputs = [tensor.name for tensor in component.outputs]
        model = joined(pending.folder, stage_files, inputs, outputs)
        _load_each_binary_once(model.graph)
        ir.save(model, pending.add(files[name], "application"))
    return files


def session_settings(folder: Path, files: Iterable[str]) -> dict[str, str]:
    """What makes the CPU's stages compute as they did when the bundle was judged."""
    for file in files:
        for node in ir.load(folder / file).graph.all_nodes():
            if node.op_type == "DequantizeLinear":
                return dict(AS_WRITTEN)
    return {}


def _load_each_binary_once(graph: ir.Graph) -> None:
    """Each stage's own wrapper names its binary. In one model, the first node loads it for all."""
    loaded = set()
    for node in graph:
        if node.op_type != "EPContext":
            continue
        binary = node.attributes.get_string("ep_cache_context")
        if binary in loaded:
            node.attributes["main_context"] = ir.AttrInt64("main_context", 0)
            del node.attributes["ep_cache_context"]
        loaded.add(binary)


def _strip_metadata(model: ir.Model) -> bool:
    """Exporters note each node's stack trace, with the paths of the machine that they ran on. Says if any was there."""
    had_any = False
    for holder in _metadata_holders(model):
        foreign_keys = [key for key in holder.metadata_props if not key.startswith("inlay.")]
        if foreign_keys or holder.doc_string:
            had_any = True
        holder.doc_string = None
        for key in foreign_keys:
            del holder.metadata_props[key]
    return had_any


def _metadata_holders(model: ir.Model) -> Iterator[ir.Model | ir.Graph | ir.Node | ir.Value]:
    yield model
    for graph in (model.graph, *model.graph.subgraphs()):
        yield graph
        yield from graph.initializers.values()
        yield from graph.inputs
    nodes = list(model.graph.all_nodes())
    for function in model.functions.values():
        nodes.extend(function)
    for node in nodes:
        yield node
        yield from node.outputs
