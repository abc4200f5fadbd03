"""A schema that answers are held to, and a way to read an answer to its end."""

from tests.support.lazy import LazyModule

jsonschema = LazyModule("jsonschema")
PLACE = {
    "type": "object",
    "properties": {"city": {"type": "string", "maxLength": 6}, "unit": {"$ref": "#/$defs/unit"}},
    "required": ["city", "unit"],
    "additionalProperties": False,
    "$defs": {"unit": {"enum": ["°C", "°F"]}},
}
AS_A_PLACE = {"type": "json_schema", "json_schema": {"name": "place", "schema": PLACE}}


def finished(answer):
    assert "".join(answer) == answer.text
    return answer
