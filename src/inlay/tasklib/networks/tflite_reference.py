"""A TFLite file as the reference for what is built from it."""

import functools
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field

import onnx_ir as ir

from inlay.backends.tflite_runtimes.choice import open_tflite
from inlay.backends.tflite_runtimes.session import TfliteSession
from inlay.backends.tflite_runtimes.trial import require_runnable
from inlay.component import Reference
from inlay.errors import InputError
from inlay.graph.arrays import Array
from inlay.graph.cpu import CpuModel
from inlay.graph.opaque import Completer, fed_name, opaque_results, with_results_as_inputs
from inlay.graph.values import PASSED_THROUGH, is_passed_through, name_of
from inlay.load.models.network import NetworkFile
from inlay.tflite.flatbuffer import to_bytes
from inlay.tflite.kept import has_integers
from inlay.tflite.objects import RESOURCE, Flatbuffer
from inlay.tflite.read import as_reference, load_source
from inlay.tflite.state import READS_AND_ASSIGNMENTS, is_quantizable_layer


class _FromTheFile(Completer):
    """Adds to a sample the results of the opaque nodes, as the file's own operators compute them."""

    def __init__(self, session: TfliteSession, fixed: Mapping[str, Array]) -> None:
        self._session = session
        self._fixed = fixed

    def __call__(self, sample: Mapping[str, Array]) -> dict[str, Array]:
        inputs = {**self._fixed, **sample}
        for name in self._session.input_shapes:
            if name not in inputs:
                raise InputError(
                    f'the cut has operators that run only in the whole file, from its input "{name}".',
                    "leave inputs out of [cut], or end it before those operators",
                )
        completed = dict(inputs)
        for name, array in self._session.run(inputs).items():
            completed[fed_name(name)] = array
        return completed

    def reset(self) -> None:
        self._session.reset()


@dataclass
class TfliteReference(Reference):
    """A whole file runs as it is, so that the reference owes nothing to how Inlay reads it.

    A part that was cut out runs as a graph, to which the file gives the results of the operators that were passed
    through.
    """

    source: NetworkFile
    is_whole: bool
    # A file needs a trial run if it has scales or operators that Inlay has not checked.
    needs_a_trial: bool
    _passed_a_trial: set[bytes] = field(default_factory=set, init=False, repr=False)

    def open(self) -> Callable[[Mapping[str, Array]], dict[str, Array]]:
        if self.is_whole:
            return open_tflite(self.source.path.name, self._content, is_in_float=self._is_plain_float).run
        model, complete = self.runnable(self.model, {}, with_outputs=True)
        run = CpuModel(model).run
        return lambda sample: run(complete(sample))

    def runnable(
        self, model: ir.Model, fixed: Mapping[str, Array], *, with_outputs: bool = False
    ) -> tuple[ir.Model, Completer]:
        results = opaque_results(model.graph)
        if not results:
            return super().runnable(model, fixed)
        wanted = set()
        for value in results:
            if _is_needed_to_calibrate(value) or (with_outputs and value.is_graph_output()):
                wanted.add(name_of(value))
        part = self._part_that_gives(wanted)
        fed = {tensor.name for tensor in part.outputs}

        complete = Completer()
        if fed:
            session = open_tflite(self.source.path.name, self._tried(part))
            complete = _FromTheFile(session, fixed)
        return with_results_as_inputs(model, fed), complete

    @functools.cached_property
    def _file(self) -> Flatbuffer:
        return as_reference(load_source(self.source.path, self.source.signature))

    @property
    def _is_plain_float(self) -> bool:
        """An operator that Inlay has not checked is run on the kernels with which it passed its trial."""
        return not has_integers(self._file) and not self.needs_a_trial

    @functools.cached_property
    def _content(self) -> bytes:
        return self._tried(self._file)

    def _part_that_gives(self, names: Collection[str]) -> Flatbuffer:
        outputs = [tensor for tensor in self._file.tensors if tensor.name in names and tensor.dtype != RESOURCE]
        return self._file.part(self._file.needed_for(outputs), outputs)

    def _tried(self, file: Flatbuffer) -> bytes:
        """The file's bytes, once they are known to run. A trial starts a process, so none is repeated."""
        content = to_bytes(file)
        if self.needs_a_trial and content not in self._passed_a_trial:
            require_runnable(self.source.path.name, content)
            self._passed_a_trial.add(content)
        return content


def _is_needed_to_calibrate(result: ir.Value) -> bool:
    """The result of a last custom operator, which may have no kernel here, is not needed."""
    for node in (result.producer(), *result.consumers()):
        if node is not None and (not is_passed_through(node) or _may_be_quantized(node)):
            return True
    return False


def _may_be_quantized(node: ir.Node) -> bool:
    operator = node.meta[PASSED_THROUGH]
    return operator.code in READS_AND_ASSIGNMENTS or is_quantizable_layer(operator)
