"""Fill in the templates of this folder."""

import json
import re
from pathlib import Path

import jinja2


def rendered(template: str, **values: object) -> str:
    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    templates.filters |= {"quoted": json.dumps, "as_text": _as_text}
    return templates.get_template(template).render(values)


def _as_text(text: str) -> str:
    """One line, in which no name from a model can become a link, an image or HTML."""
    line = " ".join(text.split())
    # Markdown reads an underscore as emphasis only at the start of a word.
    return re.sub(r"([\\*<\[]|(?<!\w)_)", r"\\\1", line)
