"""Find a model's files, in a local folder or on the Hugging Face hub."""

import contextlib
import difflib
import os
import re
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from glob import escape
from pathlib import Path

from inlay import progress
from inlay.errors import InputError, explain_os_errors
from inlay.load.models.other_formats import refuse_by_content, refuse_by_suffix

CONFIG = "config.json"
ADAPTER_CONFIG = "adapter_config.json"
GENAI_CONFIG = "genai_config.json"
# This is the model type that a genai_config.json gives a pipeline of static graphs.
GENAI_PIPELINE = "decoder-pipeline"
_LOG_IN = "accept its terms on its page, then log in with `hf auth login`, or set HF_TOKEN"
_NAME_A_MODEL = (
    "give a folder with config.json and safetensors weights, or a name such as HuggingFaceTB/SmolLM2-135M-Instruct"
)
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)


@dataclass(frozen=True)
class Source:
    """A model's folder.

    From the hub, `name` is the hub's name and `revision` its commit. Otherwise `name` is the folder's absolute path,
    and there is no `revision`.
    """

    name: str
    folder: Path
    revision: str | None

    def has(self, file: str) -> bool:
        """Whether the file is on the disk. One on the hub must have been fetched."""
        return (self.folder / file).is_file()

    def fetch(self, files: Sequence[str], *, are_small: bool = False) -> None:
        """Download those of `files` that the model has, if it comes from the hub. Large ones get a bar."""
        if not self.revision or all(self.has(file) for file in files):
            return
        from huggingface_hub.utils.tqdm import disable_progress_bars

        wanted = [*files, CONFIG]  # The client warns if nothing matches.
        if sys.stderr.isatty() and not are_small:
            with progress.unshown_step("download"):
                _download(self.name, self.revision, wanted)
        else:
            # The client's own bars would litter a log.
            with progress.step("download"), disable_progress_bars():
                _download(self.name, self.revision, wanted)


def open_source(model: str | os.PathLike[str], files: Sequence[str], revision: str | None = None) -> Source:
    """Find the model and fetch `files`, which are small. Later fetches come from the same commit."""
    name = os.fspath(model)
    path = Path(model).expanduser()
    with explain_os_errors(path):
        if name and revision is None and path.is_dir():
            return Source(str(path.resolve()), path, None)
        if revision is None and path.is_file():
            refuse_by_content(path)
            raise InputError(f"{name} is a file, not a model's folder.", "name the folder that holds config.json")
    if not _HUB_NAME.fullmatch(name):
        refuse_by_suffix(name)
        next_step = _similar_folder(path) or _NAME_A_MODEL
        raise InputError(f'"{name}" is neither a folder nor a hub name.', next_step)
    from huggingface_hub.utils.tqdm import disable_progress_bars

    with progress.step("download"), disable_progress_bars():
        folder = _download(name, revision, [*files, ADAPTER_CONFIG])  # No kind of model may overlook an adapter.
    return Source(name, folder, folder.name)


def _download(name: str, revision: str | None, files: Sequence[str]) -> Path:
    import huggingface_hub  # It is slow to import, and a local folder has no need of it.
    from huggingface_hub import constants, errors

    with explain_os_errors(constants.HF_HUB_CACHE):
        try:
            patterns = [escape(file) for file in files]
            return Path(huggingface_hub.snapshot_download(name, revision=revision, allow_patterns=patterns))
        except Exception as error:  # The client's network errors have no common base.
            if isinstance(error, OSError) and error.errno:
                raise
            cause = error.__cause__ or error  # The client reports some refusals as if the network were down.
            if isinstance(error, errors.GatedRepoError) or isinstance(cause, errors.GatedRepoError):
                raise InputError(f"{name} is gated on the hub.", _LOG_IN) from None
            is_unknown = isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError)
            response = getattr(cause, "response", None)
            is_refused = getattr(response, "status_code", 0) in (401, 403)
            failure = None
            if not is_unknown and not is_refused:
                failure = str(cause).strip().partition("\n")[0][:160]
            raise _not_found(name, revision, failure) from None


def _not_found(name: str, revision: str | None, failure: str | None) -> InputError:
    """A name such as "models/mine" may be meant as a folder or as a hub name.

    `failure` says why the hub gave no answer. It is None if the hub answered with a refusal.
    """
    path = Path(name)
    if revision is None and path.parent.is_dir():
        return InputError(
            f"there is no folder {name}, and the hub gave no model of that name.",
            _similar_folder(path) or "check the spelling",
        )
    if failure is None:
        return InputError(
            f"there is no folder {name}, and the hub has no model of that name that is open to you.",
            "check the spelling; for a model that needs an account, log in with `hf auth login`",
        )
    return InputError(
        f"{name} is not a folder, and the hub did not give it ({failure}).",
        "check the spelling and the network, or name a local folder",
    )


def _similar_folder(path: Path) -> str | None:
    """The step to take, if a folder beside this missing one has nearly its name."""
    with contextlib.suppress(OSError, ValueError):
        folders = [other.name for other in path.parent.iterdir() if other.is_dir()]
        similar = difflib.get_close_matches(path.name, folders, n=1, cutoff=0.8)
        if similar:
            return f"check the spelling; there is a folder {path.with_name(similar[0])}"
    return None
