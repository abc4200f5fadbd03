"""The tiny Whisper with the settings that published checkpoints have."""

import json

from inlay.load.models.pretrained import find_pretrained
from inlay.load.models.whisper import open_whisper
from tests.support import tiny_whisper
from tests.support.folders import edit_json
from tests.support.tiny_whisper import END, ENGLISH, GERMAN, NO_TIMES, START, TRANSCRIBE

GENERATION = "generation_config.json"
FEATURES = "preprocessor_config.json"
CANTONESE = GERMAN + 1
TRANSLATE = TRANSCRIBE - 1
# As the published models have them.
PUBLISHED = {
    "decoder_start_token_id": START,
    "eos_token_id": END,
    "pad_token_id": END,
    "no_timestamps_token_id": NO_TIMES,
    "lang_to_id": {"<|en|>": ENGLISH, "<|de|>": GERMAN, "<|yue|>": CANTONESE},
    "task_to_id": {"transcribe": TRANSCRIBE, "translate": TRANSLATE},
    "forced_decoder_ids": [[1, None], [2, TRANSCRIBE]],
    "begin_suppress_tokens": [32, END],
    "suppress_tokens": list(range(START, NO_TIMES)),
}


def model_with(folder, generation=None, config=None, extractor=None, **sizes):
    tiny_whisper.write_model(folder, **sizes)
    (folder / FEATURES).write_text(json.dumps({"chunk_length": 4, **(extractor or {})}))
    edit_json(folder / GENERATION, lambda document: document.update(PUBLISHED | (generation or {})))
    edit_json(folder / "config.json", lambda document: document.update(config or {}))
    return folder


def opened(folder):
    return open_whisper(find_pretrained(str(folder), None))
