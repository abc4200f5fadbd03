"""A published model as its users load it. Where it is an ONNX file, that takes the place of its PyTorch weights."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from transformers.utils.generic import ModelOutput

from inlay.graph.cpu import CpuModel
from inlay.load.models.onnx_file import read_model
from inlay.load.pytorch.messages import OWN_FILES_ONLY
from inlay.load.pytorch.questions import LibraryQuestion

AS_FLOAT32 = {"use_safetensors": True, "dtype": torch.float32}


class OnnxRun:
    """Runs an ONNX file on the tensors that a processor or a tokenizer gives."""

    def __init__(self, file: str) -> None:
        model = read_model(Path(file))
        # Some exporters list the weights among the inputs.
        self._inputs: list[Any] = [value for value in model.graph.inputs if not value.is_initializer()]
        model.graph.inputs[:] = self._inputs
        self._model = CpuModel(model)
        self.output_shapes = {output.name: output.shape for output in self._model.outputs}

    def __call__(self, inputs: dict[str, Any]) -> dict[str, torch.Tensor]:
        if "pixel_values" in inputs:
            (only_input,) = self._inputs
            return self._run({only_input.name: inputs["pixel_values"].numpy()})

        tokens = inputs["input_ids"].shape[1]
        feeds = {}
        for spec in self._inputs:
            row = inputs.get(spec.name, torch.zeros(1, tokens)).numpy()
            length = tokens
            if isinstance(spec.shape[1], int):
                length = spec.shape[1]
            feeds[spec.name] = np.pad(row, ((0, 0), (0, length - tokens))).astype(spec.dtype.numpy())
        outputs = self._run(feeds)
        for name, output in outputs.items():
            if output.ndim == 3:  # It has a row for each token, and the file's fixed length may have added some.
                outputs[name] = output[:, :tokens]
        return outputs

    def _run(self, feeds: dict[str, Any]) -> dict[str, torch.Tensor]:
        return {name: torch.from_numpy(array) for name, array in self._model.run(feeds).items()}


class OnnxModel(transformers.PreTrainedModel):  # type: ignore[misc]
    """To the libraries' pipelines and modules, it is a model like any other."""

    def __init__(self, config: Any, run: OnnxRun, needed: str) -> None:
        """If the file has no output of the name that is `needed`, its first stands for that."""
        config._attn_implementation = "eager"
        super().__init__(config)
        self._run = run
        self._needed = needed
        self._weight = torch.nn.Parameter(torch.zeros(1))  # The libraries tell a model's device and type by this.

    def forward(self, **inputs: Any) -> Any:
        outputs = self._run(inputs)
        outputs.setdefault(self._needed, next(iter(outputs.values())))
        return ModelOutput(outputs)


def load_published(question: LibraryQuestion, needed: str) -> tuple[Any, list[str]]:
    """The model of `transformers`, and the weights that its class has and its checkpoint lacks."""
    config = transformers.AutoConfig.from_pretrained(question.path, **OWN_FILES_ONLY)
    onnx_file = question.details["onnx"]
    if onnx_file:
        run = OnnxRun(f"{question.path}/{onnx_file}")
        if question.details["task"].endswith("classification"):
            _name_every_label(config, run)
        return OnnxModel(config, run, needed), []
    kind = getattr(transformers, config.architectures[0])
    model, report = kind.from_pretrained(question.path, output_loading_info=True, **AS_FLOAT32, **OWN_FILES_ONLY)
    return model, list(report["missing_keys"])


def _name_every_label(config: Any, run: OnnxRun) -> None:
    """Weights always fit their config. An ONNX file may have more labels than the config beside it names."""
    shapes = run.output_shapes
    first_shape = next(iter(shapes.values()))
    count = shapes.get("logits", first_shape)[-1]
    if isinstance(count, int):
        config.id2label = {index: config.id2label.get(index, f"LABEL_{index}") for index in range(count)}


def number_the_labels(model: Any) -> list[str]:
    """Have a pipeline give the labels' numbers, as two labels may share a name. Return the names."""
    names = [model.config.id2label[index] for index in range(model.config.num_labels)]
    model.config.id2label = {index: str(index) for index in range(len(names))}
    return names


def label_scores(ranked: list[dict[str, Any]], names: list[str]) -> dict[str, Any]:
    """The answer of a classifier's pipeline, once its labels are numbered."""
    in_order = sorted(ranked, key=lambda entry: int(entry["label"]))
    return {"scores": [entry["score"] for entry in in_order], "labels": names}
