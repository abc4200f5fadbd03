"""The JSON form of a result."""

import dataclasses
import json
from typing import Any

from inlay.results import ONLY_ON_A_PAGE, WithDetails


def to_json(result: Any) -> str:
    """JSON has no NaN and no infinity, so such a figure is null."""
    plain = json.loads(json.dumps(result, default=fields_of), parse_constant=lambda _: None)
    return json.dumps(plain, indent=2)


def fields_of(result: Any) -> dict[str, Any]:
    """The keys of a result's document, with those of its task's section among them."""
    fields = {}
    for field in dataclasses.fields(result):
        if ONLY_ON_A_PAGE not in field.metadata:
            fields[field.name] = getattr(result, field.name)
    if isinstance(result, WithDetails):
        del fields["details"]
        fields.update(fields_of(result.details))
    return fields
