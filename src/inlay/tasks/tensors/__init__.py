"""Plain tensors: any ONNX or TFLite model, run on arrays and judged by how close its outputs come to float."""

from __future__ import annotations

from typing import TYPE_CHECKING

from inlay.backends.loader import Loaded
from inlay.bundle.folder import Bundle
from inlay.tasklib.modalities.modality import Modality
from inlay.tasklib.networks.runner import TensorRunner
from inlay.tasklib.task import Runner, SessionScope, Task

if TYPE_CHECKING:
    from inlay.tasklib.tools import TaskTools


class Tensors(Task):
    name = "tensors"
    subject = "an ONNX or TFLite model"
    takes = Modality("arrays")
    usage = "use --input and --output, or `run`"
    rank = 100  # It takes any file, so a task that knows more of a model is asked first.

    def tools(self) -> TaskTools:
        from inlay.tasklib.networks.tools import TensorTools

        return TensorTools()

    def runner(self, bundle: Bundle, loaded: Loaded, scope: SessionScope) -> Runner:
        return TensorRunner(self, list(loaded.components.values()))


TASK = Tensors()
