"""What the exporting process is asked for, and what it answers. Both are files in its working folder."""

from typing import Literal

from pydantic import BaseModel, ConfigDict

from inlay.load.models.stated_images import StatedImages

ONNX_FILE = "model.onnx"
DATA_FILE = "model.onnx.data"
ANSWER_FILE = "answer.json"
FEATURES = "features"  # asks for one vector an item, whatever the model calls it
SEQUENCE = "sequence"  # the dynamic dimension of a text model's inputs
PIXELS = "pixel_values"
OWN_FILES_ONLY = {"local_files_only": True, "trust_remote_code": False}  # for every `from_pretrained`


class Wanted(BaseModel):
    """What a task needs of a checkpoint."""

    model_config = ConfigDict(frozen=True)

    takes: Literal["photos", "text"] | None = None
    outputs: tuple[str, ...] = ()  # with none, all that the model has
    image_size: tuple[int, int] | None = None  # in place of its own
    reads_preprocessing: bool = True  # It does not where the user has described it.


class Request(BaseModel):
    kind: Literal["transformers", "timm", "pt2"]
    name: str
    path: str
    wanted: Wanted = Wanted()


class ExportReply(BaseModel):
    """What the model's library knows beyond the graph, or else the error."""

    images: StatedImages | None = None
    tokenizer: str | None = None  # as a tokenizer.json has it
    padding_token: int | None = None
    cuts_from_the_left: bool = False
    labels: dict[int, str] = {}
    error: tuple[str, str] | None = None  # its cause, and the next step
    sha256: str | None = None  # of the exported files, by which damage in the cache is noticed
