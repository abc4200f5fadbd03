"""The commands, for plain tensors."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import get_args

import onnx_ir as ir

from inlay import progress
from inlay.backends.loader import Loader
from inlay.backends.toolchain import Toolchain
from inlay.bundle.folder import Bundle
from inlay.bundle.manifest import Verification
from inlay.errors import InputError
from inlay.graph.builder import OPSET
from inlay.graph.infer import is_known
from inlay.graph.operators import is_standard
from inlay.graph.opsets import NEWEST_OPENED, NEWEST_QUANTIZED, newer_than
from inlay.graph.values import ORIGINAL_OPERATOR, origin
from inlay.load.media.preprocessing import Preprocessing
from inlay.load.models.network import NetworkFile, find_network
from inlay.load.models.opened import Found, Opened, open_model
from inlay.load.models.pretrained import Pretrained, find_pretrained
from inlay.load.pytorch.messages import Wanted
from inlay.load.recipe import Recipe
from inlay.load.samples.dataset import Sample
from inlay.program import Component, Program
from inlay.quantize.judge import SQNR
from inlay.results import NetworkVerifyResult, Place, Precision
from inlay.tasklib.networks.components import open_components
from inlay.tasklib.networks.model import Network
from inlay.tasklib.networks.published import wanted_of, with_duration, with_lengths, with_own_images
from inlay.tasklib.networks.run import run_to_npz
from inlay.tasklib.networks.samples import add_calibration_samples, fitting_samples
from inlay.tasklib.networks.switches import fix_switches
from inlay.tasklib.networks.verify import refuse_other_options, stored_samples, verify_outputs
from inlay.tasklib.tools import RunOptions, TaskTools, VerifyOptions, recipe_of


class TensorTools(TaskTools):
    def find(self, recipe: Recipe) -> Sequence[Found] | None:
        files = [find_network(name, recipe.revision_of(index)) for index, name in enumerate(recipe.model)]
        if None in files and len(files) > 1:
            raise InputError(f"{recipe.model[files.index(None)]} is not an ONNX or TFLite model.", "build it by itself")
        if files == [None] and (published := find_pretrained(recipe.model[0], recipe.revision_of(0))):
            return [published]
        return [file for file in files if file] or None

    def program(self, found: Sequence[Found], recipe: Recipe, toolchain: Toolchain) -> Program:
        self.check_options(recipe)
        toolchain.policy.precisions(recipe, has_ranges=True)  # What the chip lacks is refused before the slow work.
        program = self.read(found, recipe)
        untouched: dict[str, frozenset[str]] = {}
        for component in program.components:
            if names := toolchain.to_pass_through(component):
                untouched[component.source.name] = untouched.get(component.source.name, frozenset()) | names
        if untouched:
            again = [
                replace(each, untouched=untouched.get(each.name, frozenset()))
                if isinstance(each, NetworkFile)
                else each
                for each in found
            ]
            program = self.read(again, recipe)
        program.passes_operators_through = toolchain.rules.passed_through is not None
        return program

    def check_options(self, recipe: Recipe) -> None:
        check_graph_options(recipe)
        if recipe.context_length:
            raise InputError(
                "context lengths are for language models and text tasks.", "fix an ONNX model's with --shape"
            )

    def read(self, found: Sequence[Found], recipe: Recipe) -> Program:
        """The program, for a build or as the float model that `verify` holds a bundle to."""
        wanted = wanted_of(found[0], recipe) if isinstance(found[0], Pretrained) else Wanted()
        opened = [open_model(each, wanted) for each in found]
        recipe = with_own_images(opened[0], recipe)
        if isinstance(found[0], Pretrained):
            recipe = with_duration(found[0], opened[0], recipe)
        return program_of(opened, with_lengths(opened[0], recipe) if wanted.takes == "text" else recipe)

    def add_samples(self, program: Program) -> None:
        for component in program.components:
            if not (component.tflite and program.passes_operators_through):
                _refuse_unknown_operators(component)
            _refuse_newer_opset(component, program.recipe)
        with progress.step("read the samples"):
            self.add_calibration(program)

    def add_calibration(self, program: Program) -> None:
        add_calibration_samples(program)

    def verify(self, loader: Loader, place: Place, options: VerifyOptions) -> tuple[NetworkVerifyResult, Verification]:
        refuse_other_options(loader.bundle, options)
        samples, warnings = stored_samples(loader.bundle, options.input)
        result, record, _ = verify_outputs(loader, place, options, self, samples, warnings)
        return result, record

    def accuracy(self, result: NetworkVerifyResult) -> tuple[str, float | None]:
        return SQNR, min(score.sqnr_db for score in result.outputs)

    def run(self, loader: Loader, place: Place, options: RunOptions) -> object:
        return run_to_npz(loader, place, options)

    def photo_preprocessing(self, bundle: Bundle) -> Preprocessing | None:
        return recipe_of(bundle).images

    def usage_notes(self, bundle: Bundle) -> list[str]:
        how = self.photo_preprocessing(bundle)
        specs = [spec for each in bundle.manifest.components.values() for spec in each.input_specs]
        photos = [how.instructions(spec) for spec in specs if how and how.fits(spec)]
        return list(dict.fromkeys(photos)) or ["Prepare the inputs as for the original model."]

    def read_sample(self, bundle: Bundle, path: Path) -> dict[str, Sample]:
        fitting = fitting_samples(bundle, bundle.manifest.components, [path])
        return {name: next(iter(samples)) for name, samples in fitting.items()}


def program_of(opened: Sequence[Opened], recipe: Recipe, warnings: Sequence[str] = ()) -> Program:
    files = [each.file for each in opened]
    originals = [each.model for each in opened]
    with progress.step("fix the shapes"):
        recipe, on_switches = fix_switches(originals, recipe)
        components = open_components(files, originals, recipe)
    sources = {component.source.name: component.source for component in components}
    return Program(
        [Network(components)], [sources[file.name] for file in files], recipe, warnings=[*warnings, *on_switches]
    )


def check_graph_options(recipe: Recipe) -> None:
    precisions = get_args(Precision)
    if recipe.backend != "npu":
        raise InputError(f'an ONNX model is built for the NPU, not for "{recipe.backend}".', "leave out --backend")
    if recipe.precision not in ("auto", *precisions):
        raise InputError(
            f'Inlay cannot build an ONNX model at precision "{recipe.precision}".', f"use auto, {', '.join(precisions)}"
        )
    if recipe.bits_per_weight is not None:
        raise InputError("a budget of bits is for language models.", "leave out --bits-per-weight")
    if recipe.prefill_length is not None or recipe.draft_length is not None:
        raise InputError("prefill and draft lengths are for language models.", "fix an ONNX model's with --shape")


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
                f'node "{origin(node)}" of {component.file_name} is a {node.meta.get(ORIGINAL_OPERATOR, node.op_type)} '
                f"{'that Inlay can build only for a microcontroller' if component.tflite else what}.",
                "export it with standard operators, or leave it out with [cut] in a --recipe",
            )
