"""Read a bundle's preprocessing and its head."""

from typing import Any

from inlay.bundle.folder import Bundle
from inlay.bundle.manifest import known_fields
from inlay.errors import explain_os_errors
from inlay.tasklib.modalities.encoder import ItemEncoder
from inlay.tasklib.modalities.modality import EncodedModality
from inlay.tasklib.prediction.head import Head


def open_encoder_and_head(
    bundle: Bundle, modality: EncodedModality[Any], head_class: type[Head]
) -> tuple[ItemEncoder, Head]:
    settings = bundle.manifest.task.model_dump()
    head = bundle.parse(head_class.stored_kind(settings), settings)
    files = {}
    with explain_os_errors(bundle.folder):
        for name in (*head.file_names, *modality.file_names):
            files[name] = (bundle.folder / name).read_bytes()
    head.load_files(files)

    graphs = {name: component.input_specs for name, component in bundle.manifest.components.items()}
    item_settings = bundle.parse(modality.settings_model, known_fields(modality.settings_model, settings))
    return modality.encoder(graphs, item_settings, files, finds_words=head.needs_words), head
