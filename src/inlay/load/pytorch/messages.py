"""What the exporting process is asked for, and what it answers. Both are files in its working folder."""

from typing import Literal

from pydantic import BaseModel, ConfigDict

from inlay.load.models.stated_images import StatedImages

ONNX_FILE = "model.onnx"
DATA_FILE = "model.onnx.data"
ANSWER_FILE = "answer.json"
# As an output's name, this asks for one vector an item, whatever the model calls it.
FEATURES = "features"
# This is the dynamic dimension of a text model's inputs.
SEQUENCE = "sequence"
PIXELS = "pixel_values"
# Every call of `from_pretrained` gets these arguments.
OWN_FILES_ONLY = {"local_files_only": True, "trust_remote_code": False}

ExportKind = Literal["transformers", "timm", "pt2"]


class Wanted(BaseModel):
    """What a task needs of a checkpoint."""

    model_config = ConfigDict(frozen=True)

    takes: Literal["photos", "text"] | None = None
    # With none named, all that the model has are exported.
    outputs: tuple[str, ...] = ()
    # This takes the place of the model's own size.
    image_size: tuple[int, int] | None = None
    # The model's preprocessing is not read where the user has described it.
    reads_preprocessing: bool = True


class Request(BaseModel):
    kind: ExportKind
    name: str
    path: str
    wanted: Wanted = Wanted()


class ExportReply(BaseModel):
    """What the model's library knows beyond the graph, or else the error."""

    images: StatedImages | None = None
    # This is the text of a tokenizer.json.
    tokenizer: str | None = None
    padding_token: int | None = None
    cuts_from_the_left: bool = False
    labels: dict[int, str] = {}
    # An error is its cause and the next step.
    error: tuple[str, str] | None = None
    # The hash of the exported files shows any damage to them in the cache.
    sha256: str | None = None
