"""The commands, for plain tensors."""

from collections.abc import Sequence
from typing import get_args

import onnx_ir as ir

from inlay import progress
from inlay.backends.loader import Loader
from inlay.backends.toolchain import Toolchain
from inlay.bundle.manifest import Verification
from inlay.errors import InputError
from inlay.graph.builder import OPSET
from inlay.graph.infer import is_known
from inlay.graph.operators import is_standard
from inlay.graph.opsets import NEWEST_OPENED, NEWEST_QUANTIZED, newer_than
from inlay.graph.values import origin
from inlay.load.network import NetworkFile, find_network, open_network
from inlay.load.recipe import Recipe
from inlay.program import Component, Program
from inlay.results import NetworkRunResult, NetworkVerifyResult, Place, Precision
from inlay.tasks.tensors.components import open_components
from inlay.tasks.tensors.run import run_to_npz
from inlay.tasks.tensors.samples import add_calibration_samples
from inlay.tasks.tensors.switches import fix_switches
from inlay.tasks.tensors.verify import verify_outputs
from inlay.tasks.tools import RunOptions, TaskTools, VerifyOptions


class TensorTools(TaskTools):
    def find(self, recipe: Recipe) -> Sequence[NetworkFile] | None:
        files = [find_network(name, recipe.revision_of(index)) for index, name in enumerate(recipe.model)]
        if None in files and len(files) > 1:
            raise InputError(f"{recipe.model[files.index(None)]} is not an ONNX or TFLite model.", "build it by itself")
        return [file for file in files if file] or None

    def program(self, found: Sequence[NetworkFile], recipe: Recipe, toolchain: Toolchain) -> Program:
        _check_options(recipe)
        toolchain.policy.precisions(recipe, has_ranges=True)  # What the chip lacks is refused before the slow work.
        with progress.step("read the model"):
            originals = list(map(open_network, found))
            recipe, warnings = fix_switches(originals, recipe)
            components = open_components(found, originals, recipe)
        sources = {component.source.name: component.source for component in components}
        return Program(components, [sources[file.name] for file in found], recipe, warnings=warnings)

    def add_samples(self, program: Program) -> None:
        for component in program.components:
            _refuse_unknown_operators(component)
            _refuse_newer_opset(component, program.recipe)
        with progress.step("read the samples"):
            add_calibration_samples(program)

    def verify(self, loader: Loader, place: Place, options: VerifyOptions) -> tuple[NetworkVerifyResult, Verification]:
        return verify_outputs(loader, place, options)

    def run(self, loader: Loader, place: Place, options: RunOptions) -> NetworkRunResult:
        return run_to_npz(loader, place, options)


def _check_options(recipe: Recipe) -> None:
    precisions = get_args(Precision)
    if recipe.backend != "npu":
        raise InputError(f'an ONNX model is built for the NPU, not for "{recipe.backend}".', "leave out --backend")
    if recipe.precision not in ("auto", *precisions):
        raise InputError(
            f'Inlay cannot build an ONNX model at precision "{recipe.precision}".', f"use auto, {', '.join(precisions)}"
        )
    if recipe.bits_per_weight is not None:
        raise InputError("a budget of bits is for language models.", "leave out --bits-per-weight")
    if recipe.context_length or recipe.prefill_length is not None or recipe.draft_length is not None:
        raise InputError(
            "context, prefill and draft lengths are for language models.", "fix an ONNX model's with --shape"
        )


def _refuse_newer_opset(component: Component, recipe: Recipe) -> None:
    opset = component.model.opset_imports.get("", 0)
    is_quantized = recipe.precision != "fp16" and recipe.calibration
    limit = NEWEST_QUANTIZED if is_quantized else NEWEST_OPENED
    for node in filter(is_standard, component.model.graph) if opset > limit else ():
        if newer := newer_than(node, limit, opset):
            raise InputError(
                f'node "{origin(node)}" ({node.op_type}) needs a later opset than {limit}, as {newer}, '
                f"and ONNX Runtime {'quantizes' if is_quantized else 'runs'} none.",
                f"export the model with opset {OPSET}",
            )


def _refuse_unknown_operators(component: Component) -> None:
    for node in ir.traversal.RecursiveGraphIterator(component.model.graph):
        if not is_known(node):
            what = f'of the domain "{node.domain or "ai.onnx"}", which neither the NPU nor ONNX Runtime has'
            raise InputError(
                f'node "{origin(node)}" of {component.file_name} is a {node.op_type} '
                f"{'in a form that Inlay cannot read' if component.is_tflite else what}.",
                "export it with standard operators, or leave it out with [cut] in a --recipe",
            )
