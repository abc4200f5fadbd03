"""The JSON form of a result."""

import dataclasses
import json
from typing import Any

from inlay.results import ONLY_ON_A_PAGE


def to_json(result: Any) -> str:
    """JSON has no NaN and no infinity, so such a figure is null."""
    plain = json.loads(json.dumps(result, default=_fields), parse_constant=lambda _: None)
    return json.dumps(plain, indent=2)


def _fields(result: Any) -> dict[str, Any]:
    names = (each.name for each in dataclasses.fields(result) if ONLY_ON_A_PAGE not in each.metadata)
    return {name: getattr(result, name) for name in names}
