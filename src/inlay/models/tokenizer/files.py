"""The names of a tokenizer's files, as `transformers` saves them."""

from pathlib import Path
from typing import Any

from inlay.files import read_json_object

TOKENIZER = "tokenizer.json"
SETTINGS = "tokenizer_config.json"
SPECIAL_TOKENS = "special_tokens_map.json"
ADDED_TOKENS = "added_tokens.json"
TEMPLATE = "chat_template.jinja"
OLDER_TEMPLATE = "chat_template.json"
TEMPLATE_FOR_TOOLS = "additional_chat_templates/tool_use.jinja"
FILES = (TOKENIZER, SETTINGS, TEMPLATE, SPECIAL_TOKENS, ADDED_TOKENS, OLDER_TEMPLATE, TEMPLATE_FOR_TOOLS)


def optional_json(path: Path) -> dict[str, Any]:
    """The file's content, which is empty if there is no such file."""
    if not path.is_file():
        return {}
    return read_json_object(path)
