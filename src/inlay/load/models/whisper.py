"""A Whisper checkpoint: its sizes, its weights, and what its tokens mean."""

from dataclasses import dataclass

from inlay.errors import InputError
from inlay.files import sha256_of_all
from inlay.graph.arrays import Floats
from inlay.load.models.checkpoint import SafetensorsCheckpoint, shard_names
from inlay.load.models.pretrained import Pretrained
from inlay.load.models.source import CONFIG
from inlay.load.models.whisper_settings import check_features, read_config
from inlay.load.models.whisper_tokens import read_special_tokens, read_tokenizer
from inlay.models.tokenizer import Tokenizer
from inlay.models.whisper.config import WhisperConfig
from inlay.models.whisper.tokens import SpecialTokens

_HEAD = "proj_out.weight"


@dataclass(frozen=True)
class Whisper:
    files: Pretrained
    config: WhisperConfig
    tokenizer: Tokenizer
    tokens: SpecialTokens

    def weights(self) -> dict[str, Floats]:
        self.files.weight_files()
        folder = self.files.source.folder
        checkpoint = SafetensorsCheckpoint(folder, shard_names(folder), self.files.name)
        stored = {name.removeprefix("model."): name for name in checkpoint.shapes}
        shapes = self.config.weight_shapes()
        if _HEAD in stored:  # `transformers` does not tie a head that the checkpoint holds, whatever the config says.
            shapes[_HEAD] = (self.config.vocab_size, self.config.d_model)
        for name, shape in shapes.items():
            if name not in stored or checkpoint.shapes[stored[name]] != shape:
                raise InputError(
                    f'{self.files.name} has no tensor "{name}" of the shape {list(shape)} that its {CONFIG} implies.',
                    "fetch both files again",
                )
        return {name: checkpoint.read(stored[name]) for name in shapes}

    def sha256(self) -> str | None:
        """The hash of a local model's files. For a model from the hub, its commit says as much."""
        source = self.files.source
        if source.revision:
            return None
        names = [CONFIG, *shard_names(source.folder)]
        return sha256_of_all(source.folder / name for name in names)


def open_whisper(model: Pretrained) -> Whisper:
    config = read_config(model)
    check_features(model, config)
    tokenizer = read_tokenizer(model)
    return Whisper(model, config, tokenizer, read_special_tokens(model, config, tokenizer.added_tokens))
