"""Plain tensors: any ONNX or TFLite model, run on arrays and judged by how close its outputs come to float."""

from __future__ import annotations

from typing import TYPE_CHECKING

from inlay.load.options import NetworkOptions
from inlay.tasklib.modalities.modality import Modality
from inlay.tasklib.networks.runner import TensorRunner
from inlay.tasklib.task import Task

if TYPE_CHECKING:
    from inlay.tasklib.tools import TaskTools


class Tensors(Task):
    name = "tensors"
    subject = "an ONNX or TFLite model"
    takes = Modality("arrays")
    usage = "use --input and --output, or `run`"
    # It takes any file, so a task that knows more of a model is asked first.
    rank = 100
    options = NetworkOptions
    runner = TensorRunner

    def tools(self) -> TaskTools:
        from inlay.tasklib.networks.tools import TensorTools

        return TensorTools()


TASK = Tensors()
