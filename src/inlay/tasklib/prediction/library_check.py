"""What the comparisons of photos and of texts with the model's library share."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from inlay.component import Component, Reference
from inlay.graph.operators import multiply_adds
from inlay.load.models.pretrained import Pretrained
from inlay.load.models.sentence_modules import MODULES
from inlay.load.pytorch.library import Inquiry
from inlay.load.pytorch.questions import LibraryQuestion
from inlay.tasklib.prediction.head import Head
from inlay.tasklib.program import Program
from inlay.verdicts import Judgement

_SETTINGS_AND_VOCABULARIES = ("*.json", "*.txt", "*.model", "*.jinja", "*.codes")
_FILES_OF_MODULES = ("*/config.json", "*/model.safetensors")
REPORT_IT = "That is a fault of Inlay's; please report it."


class LibraryCheck:
    def __init__(self, task_name: str, model: Pretrained, head: Head) -> None:
        self.task_name = task_name
        self.model = model
        self.head = head

    @property
    def library(self) -> str:
        if self.model.is_timm:
            return "timm"
        if self.task_name == "reranking" or (self.task_name == "text-embedding" and self.model.has(MODULES)):
            return "sentence-transformers"
        return "transformers"

    @property
    def weights_beside_onnx(self) -> list[Path]:
        """Where a folder has both, the library's users run the weights. Who names an ONNX file means that file,
        and weights on the hub are not worth a download."""
        model = self.model
        if model.onnx is None or model.onnx.name != model.name or model.source.revision:
            return []
        return model.weight_files()

    @property
    def advice_on_answers(self) -> str:
        if self.weights_beside_onnx:
            return "If the folder's ONNX file is older than its weights, export it again; if not, please report this."
        return f"{REPORT_IT} Until then, build with --task tensors, and read the outputs yourself."

    def inquiry_of(
        self,
        program: Program,
        answerer: str,
        details: Mapping[str, Any],
        attachments: Mapping[str, bytes],
        items: Sequence[Path],
    ) -> Inquiry:
        """`items` are the user's files that the library is to read."""
        folder = self.model.source.folder.absolute()
        onnx_file = None
        if self.model.onnx and not self.weights_beside_onnx:
            onnx_file = self.model.onnx.path.absolute().relative_to(folder).as_posix()
        question = LibraryQuestion(
            answerer=answerer,
            packages=(self.library, "torch", "transformers"),
            path=str(folder),
            details={"task": self.task_name, "onnx": onnx_file, **details},
        )
        patterns = list(_SETTINGS_AND_VOCABULARIES)
        if self.model.has(MODULES):
            patterns += _FILES_OF_MODULES
        files = []
        for pattern in patterns:
            for file in sorted(folder.glob(pattern)):
                if file.is_file():
                    files.append(file)
        # The build has hashed the weights that it read, unless a commit of the hub's stands for them.
        (source,) = program.sources
        weights = source.sha256 or (source.name, source.revision)
        return Inquiry(question, [*files, *self.weights_beside_onnx, *items], weights, attachments)

    def outcome(self, compared: str | None, errors: Sequence[str]) -> Judgement:
        """The finding where no difference was found. That the library failed is no evidence against the bundle."""
        sentences = []
        if compared:
            sentences.append(compared)
        if errors:
            items = "one item" if len(errors) == 1 else f"{len(errors)} items"
            sentences.append(f"For {items}, nothing was compared with {self.library}, as it failed: {errors[0]}.")
        return Judgement("good", " ".join(sentences))


def quantized_file(component: Component) -> Reference | None:
    """The model as it came, if it rounds its activations.

    Each of its layers spreads a value that rounds the other way, so it gives the library's answer only for exactly
    the library's input.
    """
    if component.as_published is None and component.came_quantized:
        return component.reference
    return component.as_published


def affordable_count(component: Component, most_multiply_adds: float, counts: range) -> int:
    """How many items that much work allows, within `counts`."""
    multiply_adds_per_item = sum(multiply_adds(node) for node in component.model.graph)
    count = int(most_multiply_adds / max(multiply_adds_per_item, 1))
    return min(max(count, counts[0]), counts[-1])
