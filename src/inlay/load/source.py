"""Find a model's files, in a local folder or on the Hugging Face hub."""

import contextlib
import os
import re
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from glob import escape
from pathlib import Path

from inlay import progress
from inlay.errors import InputError, explain_os_errors

CONFIG = "config.json"
ADAPTER_CONFIG = "adapter_config.json"
GENAI_CONFIG = "genai_config.json"
GENAI_PIPELINE = "decoder-pipeline"  # the model type there of a pipeline of static graphs
_LOG_IN = "accept its terms on its page, then log in with `hf auth login`, or set HF_TOKEN"
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)


@dataclass(frozen=True)
class Source:
    name: str  # a hub name, or a folder's absolute path
    folder: Path
    revision: str | None  # the hub's commit; None for a folder

    def fetch(self, files: Sequence[str], *, are_small: bool = False) -> None:
        """Download those of `files` that the model has, if it comes from the hub. Large ones get a bar."""
        if self.revision and not all((self.folder / file).is_file() for file in files):
            from huggingface_hub.utils.tqdm import disable_progress_bars

            has_bars = sys.stderr.isatty() and not are_small  # The client's own would litter a log.
            step = progress.unshown_step if has_bars else progress.step
            with step("download"), contextlib.nullcontext() if has_bars else disable_progress_bars():
                _download(self.name, self.revision, [*files, CONFIG])  # The client warns if nothing matches.


def open_source(model: str | os.PathLike[str], files: Sequence[str], revision: str | None = None) -> Source:
    """Find the model and fetch `files`, which are small. Later fetches come from the same commit."""
    name = os.fspath(model)
    path = Path(model).expanduser()
    with explain_os_errors(path):
        if name and revision is None and path.is_dir():
            return Source(str(path.resolve()), path, None)
        if revision is None and path.is_file():
            raise InputError(f"{name} is a file, not a model's folder.", "name the folder that holds config.json")
    if not _HUB_NAME.fullmatch(name):
        raise InputError(
            f'"{name}" is neither a folder nor a hub name.',
            "give a folder with config.json and safetensors weights, or a name such as "
            "HuggingFaceTB/SmolLM2-135M-Instruct",
        )
    from huggingface_hub.utils.tqdm import disable_progress_bars

    with progress.step("download"), disable_progress_bars():
        folder = _download(name, revision, [*files, ADAPTER_CONFIG])  # No kind of model may overlook an adapter.
    return Source(name, folder, folder.name)


def _download(name: str, revision: str | None, files: Sequence[str]) -> Path:
    import huggingface_hub  # slow to import, and a local folder has no need of it
    from huggingface_hub import constants, errors

    with explain_os_errors(constants.HF_HUB_CACHE):
        try:
            patterns = [escape(file) for file in files]
            return Path(huggingface_hub.snapshot_download(name, revision=revision, allow_patterns=patterns))
        except errors.GatedRepoError:
            raise InputError(f"{name} is gated on the hub.", _LOG_IN) from None
        except (errors.RepositoryNotFoundError, errors.HFValidationError):
            raise InputError(
                f"there is no folder or hub model named {name}.",
                "check the spelling; for a private model, log in with `hf auth login`",
            ) from None
        except Exception as error:  # The client's network errors have no common base.
            if isinstance(error, OSError) and error.errno:
                raise
            reason = str(error.__cause__ or error).strip().partition("\n")[0][:160]
            # The client reports some refusals of access as if the network were down.
            is_refused = getattr(getattr(error.__cause__ or error, "response", None), "status_code", 0) in (401, 403)
            raise InputError(
                f"{name} is not a folder, and the hub did not give it ({reason}).",
                f"if it is gated, {_LOG_IN}"
                if is_refused
                else "check the spelling and the network, or name a local folder",
            ) from None
