"""The rule for every request, at every depth: a field is followed, or cannot change the answer, or is refused."""

import json
from collections.abc import Collection, Mapping
from typing import Any, ClassVar, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator
from pydantic_core import PydanticCustomError

from inlay.errors import InputError, describe_invalid
from inlay.files import parse_json
from inlay.runtime.server.errors import ApiError, unsupported

_UNSUPPORTED = "unsupported_parameter"
_EMPTY: tuple[object, ...] = ("", [], {})


class RequestObject(BaseModel):
    """An object of a request. The fields that it declares are followed, and any other must ask for nothing."""

    model_config = ConfigDict(strict=True, allow_inf_nan=False)

    # These fields do not change the answer.
    harmless: ClassVar[Collection[str]] = ()
    # Other servers heed these fields, and Inlay cannot. Each is given with the value that asks for nothing.
    neutral: ClassVar[Mapping[str, object]] = {}
    # These fields ask for something even when they are empty.
    switches: ClassVar[Collection[str]] = ()
    # This is what to do in place of a field, where leaving it out is not enough.
    next_steps: ClassVar[Mapping[str, str]] = {}

    @model_validator(mode="before")
    @classmethod
    def _ignores_nothing(cls, given: object) -> object:
        if not isinstance(given, dict):
            return given
        followed = [field.alias or name for name, field in cls.model_fields.items()]
        for name, value in given.items():
            if name in followed or name in cls.harmless or value is None:
                continue
            asks_nothing = value in _EMPTY or value == cls.neutral.get(name)
            if name in cls.switches or not asks_nothing:
                facts = {"name": name, "next_step": cls.next_steps.get(name, "leave it out")}
                raise PydanticCustomError(_UNSUPPORTED, "it is not supported", facts)
        return given


class ApiRequest(RequestObject):
    harmless: ClassVar[Collection[str]] = {
        *("user", "metadata", "store", "service_tier", "safety_identifier", "prediction", "request_id", "priority"),
        *("prompt_cache_key", "prompt_cache_retention", "cache_prompt", "cache_salt", "keep_alive"),
    }

    model: str | None = None


Asked = TypeVar("Asked", bound=ApiRequest)


def parse_request(body: bytes, kind: type[Asked]) -> Asked:
    try:
        document: Any = parse_json(body.decode("utf-8-sig"), "the request")
        # Python's parser lets through half of a surrogate pair, and NaN, of which no message or reply can be made.
        json.dumps(document, ensure_ascii=False, allow_nan=False).encode()
    except UnicodeError:
        raise ApiError(400, "the request is not valid Unicode in UTF-8.") from None
    except InputError as error:
        raise ApiError(400, error.cause) from None
    except ValueError:
        raise ApiError(400, "the request has a number that is infinite or NaN.") from None
    if not isinstance(document, dict):
        raise ApiError(400, "the request is not a JSON object.")
    return validated(document, kind)


def validated(document: dict[str, Any], kind: type[Asked]) -> Asked:
    try:
        return kind.model_validate(document)
    except ValidationError as error:
        raise _refusal(error) from None


def _refusal(error: ValidationError) -> ApiError:
    """The API's error, which names the request's first field at fault, if the fault is of one field."""
    for fault in error.errors():
        if fault["type"] != _UNSUPPORTED:
            continue
        name = fault["ctx"]["name"]
        next_step = fault["ctx"]["next_step"]
        if not fault["loc"]:
            return unsupported(name, f'"{name}" is not supported; {next_step}.')
        field = str(fault["loc"][0])
        return unsupported(field, f'"{name}" is not supported in "{field}"; {next_step}.')

    location = error.errors()[0]["loc"]
    field = ""
    if location:
        field = str(location[0])
    return ApiError(400, f"{describe_invalid(error)}.", param=field)
