"""The JSON form of a result."""

import dataclasses
import json
from typing import Any

from inlay.results import ONLY_ON_A_PAGE


def to_json(result: Any) -> str:
    return json.dumps(result, default=_fields, indent=2, allow_nan=False)


def _fields(result: Any) -> dict[str, Any]:
    names = (each.name for each in dataclasses.fields(result) if ONLY_ON_A_PAGE not in each.metadata)
    return {name: getattr(result, name) for name in names}
