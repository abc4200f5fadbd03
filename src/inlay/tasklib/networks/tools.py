"""The commands, for plain tensors."""

import functools
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import get_args

import onnx_ir as ir

from inlay import progress
from inlay.backends.handover import Handover, WholeTask
from inlay.backends.loader import Loader
from inlay.backends.toolchain import Toolchain
from inlay.bundle.folder import Bundle
from inlay.component import Component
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
from inlay.load.models.signatures import by_signature
from inlay.load.pytorch.messages import Wanted
from inlay.load.recipe import Recipe
from inlay.load.samples.dataset import Sample
from inlay.results import Place, Precision, RunResult
from inlay.tasklib.networks.components import input_names, open_components, signature_names
from inlay.tasklib.networks.frames import with_frames
from inlay.tasklib.networks.model import Network
from inlay.tasklib.networks.published import wanted_of, with_duration, with_lengths, with_own_images
from inlay.tasklib.networks.reporting import trial_of_each_graph
from inlay.tasklib.networks.run import run_to_npz
from inlay.tasklib.networks.sample_shapes import with_shapes_of_samples
from inlay.tasklib.networks.samples import add_calibration_samples, fitting_samples
from inlay.tasklib.networks.switches import fix_switches
from inlay.tasklib.networks.verify import score_outputs, stored_samples
from inlay.tasklib.program import Program
from inlay.tasklib.recipes import recipe_of
from inlay.tasklib.scores import Score, VerifyOptions
from inlay.tasklib.tools import HandsOver, ReadsSamples, RunOptions, RunsFiles, TaskTools


class TensorTools(TaskTools, ReadsSamples, RunsFiles, HandsOver):
    verify_options: tuple[str, ...] = ("input", "min_sqnr", "state")

    def match(self, recipe: Recipe) -> Sequence[Found] | None:
        files = []
        for index, name in enumerate(recipe.model):
            file = find_network(name, recipe.revision_of(index))
            if file is not None:
                files.append(file)
            elif len(recipe.model) > 1:
                raise InputError(f"{name} is not an ONNX or TFLite model.", "build it by itself")
        files = by_signature(files, recipe.signature)
        if files:
            return files
        published = find_pretrained(recipe.model[0], recipe.revision_of(0))
        if published is None:
            return None
        return [published]

    def program(self, found: Sequence[Found], recipe: Recipe, toolchain: Toolchain) -> Program:
        self.check_options(recipe)
        toolchain.policy.precisions(recipe, has_ranges=True)  # What the chip lacks is refused before the slow work.
        program = self.read(found, recipe)

        # Only a model that has been read can show which of its operators the compiler should get as they came.
        untouched: dict[str, frozenset[str]] = {}
        for component in program.components:
            names = toolchain.to_pass_through(component)
            if names:
                source = component.source.name
                untouched[source] = untouched.get(source, frozenset()) | names
        if untouched:
            marked = []
            for model in found:
                if isinstance(model, NetworkFile):
                    model = replace(model, untouched=untouched.get(model.name, frozenset()))
                marked.append(model)
            program = self.read(marked, recipe)

        program.passes_operators_through = toolchain.rules.passed_through is not None
        return program

    def check_options(self, recipe: Recipe) -> None:
        precisions = get_args(Precision)
        if recipe.precision not in ("auto", *precisions):
            raise InputError(
                f'Inlay cannot build an ONNX model at precision "{recipe.precision}".',
                f"use auto, {', '.join(precisions)}",
            )

    def read(self, found: Sequence[Found], recipe: Recipe) -> Program:
        """The program, for a build or as the float model that `verify` holds a bundle to."""
        first = found[0]
        wanted = Wanted()
        if isinstance(first, Pretrained):
            wanted = wanted_of(first, recipe)
        opened = [open_model(model, wanted) for model in found]

        recipe, on_shapes = with_shapes_of_samples([model.model for model in opened], recipe)
        recipe = with_own_images(opened[0], recipe)
        if isinstance(first, Pretrained):
            recipe = with_duration(first, opened[0], recipe)
        if wanted.takes == "text":
            recipe = with_lengths(opened[0], recipe)
        program = program_of(opened, recipe, on_shapes)
        with_frames(program)
        return program

    def refuse_unbuildable(self, program: Program) -> None:
        for component in program.components:
            if not (component.tflite and program.passes_operators_through):
                _refuse_unknown_operators(component)
            _refuse_newer_opset(component, program.recipe)

    def add_samples(self, program: Program) -> None:
        with progress.step("read the samples"):
            self.add_calibration(program)

    def add_calibration(self, program: Program) -> None:
        add_calibration_samples(program)

    def score(self, loader: Loader, place: Place, options: VerifyOptions) -> Score:
        samples, warnings = stored_samples(loader.bundle, options.input)
        score, _ = score_outputs(loader, place, options, self, samples, warnings)
        return score

    def run(self, loader: Loader, place: Place, options: RunOptions) -> RunResult:
        return run_to_npz(loader, place, options)

    def handover(self, bundle: Bundle, sample: Path | None) -> Handover:
        given = {}
        if sample:
            given = first_arrays(bundle, sample)
        photos = recipe_of(bundle).images
        trials = functools.partial(trial_of_each_graph, bundle, given)
        notes = _usage_notes(bundle, photos)
        task = WholeTask(notes=["There is no task.onnx, as nothing says what the model's outputs mean."])
        return Handover("inlay.Session or ONNX Runtime", notes, trials, bool(given), photos, task=task)


def first_arrays(bundle: Bundle, path: Path) -> dict[str, Sample]:
    """The first sample of the user's data, for each component that can take it."""
    fitting = fitting_samples(bundle, bundle.manifest.components, [path])
    return {name: next(iter(samples)) for name, samples in fitting.items()}


def program_of(opened: Sequence[Opened], recipe: Recipe, warnings: Sequence[str] = ()) -> Program:
    files = [model.file for model in opened]
    originals = [model.model for model in opened]
    signatures = tuple(file.signature for file in files if file.signature)
    recipe = _by_tensor_names(recipe, originals).model_copy(update={"signature": signatures})
    with progress.step("fix the shapes"):
        recipe, on_switches = fix_switches(originals, recipe)
        components = open_components(files, originals, recipe)
    by_name = {component.source.name: component.source for component in components}
    # A file is one source, however many of its signatures are built.
    names = [file.name for file in files]
    sources = [by_name[name] for name in (dict.fromkeys(names) if signatures else names)]
    return Program([Network(components)], sources, recipe, warnings=[*warnings, *on_switches])


def _by_tensor_names(recipe: Recipe, originals: Sequence[ir.Model]) -> Recipe:
    """The recipe in which `shape` and `set` name each input by its tensor, where they went by a signature."""
    tensors: dict[str, str] = {}
    for model in originals:
        inputs = input_names([model])
        tensors |= {name: tensor for tensor, name in signature_names(model).items() if tensor in inputs}

    def renamed(assignment: str) -> str:
        name, sign, numbers = assignment.rpartition("=")
        return tensors.get(name.strip(), name) + sign + numbers

    return recipe.model_copy(
        update={"shape": tuple(map(renamed, recipe.shape)), "set": tuple(map(renamed, recipe.set))}
    )


def _usage_notes(bundle: Bundle, photos: Preprocessing | None) -> list[str]:
    notes = []
    for component in bundle.manifest.components.values():
        for spec in component.input_specs:
            if photos and photos.fits(spec) and photos.instructions(spec) not in notes:
                notes.append(photos.instructions(spec))
    return notes or ["Prepare the inputs as for the original model."]


def _refuse_newer_opset(component: Component, recipe: Recipe) -> None:
    if recipe.precision != "fp16" and recipe.calibration:
        limit = NEWEST_QUANTIZED
        verb = "quantizes"
    else:
        limit = NEWEST_OPENED
        verb = "runs"
    opset = component.model.opset_imports.get("", 0)
    if opset <= limit:
        return
    for node in component.model.graph:
        if not is_standard(node):
            continue
        reason = newer_than(node, limit, opset)
        if reason:
            raise InputError(
                f'node "{origin(node)}" ({node.op_type}) needs a later opset than {limit}, as {reason}, '
                f"and ONNX Runtime {verb} none.",
                f"export the model with opset {OPSET}",
            )


def _refuse_unknown_operators(component: Component) -> None:
    for node in ir.traversal.RecursiveGraphIterator(component.model.graph):
        if is_known(node):
            continue
        operator = node.meta.get(ORIGINAL_OPERATOR, node.op_type)
        if component.tflite:
            problem = "that Inlay can build only for a microcontroller"
        else:
            problem = f'of the domain "{node.domain or "ai.onnx"}", which neither the NPU nor ONNX Runtime has'
        raise InputError(
            f'node "{origin(node)}" of {component.file_name} is a {operator} {problem}.',
            "export it with standard operators, or leave it out with [cut] in a --recipe",
        )
