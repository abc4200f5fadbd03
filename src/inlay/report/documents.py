"""The JSON form of a result."""

import dataclasses
import json
from typing import Any


def to_json(result: Any) -> str:
    return json.dumps(result, default=dataclasses.asdict, indent=2, allow_nan=False)
