"""Errors in OpenAI's shape."""

import json
import logging

from starlette.responses import Response

from inlay.errors import InputError
from inlay.tasklib.chat.answers import NonFiniteLogitsError
from inlay.tasklib.chat.prompts import PromptTooLongError

_KINDS = {
    401: "authentication_error",
    403: "permission_error",
    429: "rate_limit_error",
    500: "server_error",
    503: "server_error",
}
_HEADERS = {429: {"retry-after": "1"}, 401: {"www-authenticate": "Bearer"}}
_log = logging.getLogger("uvicorn.error")


class ApiError(Exception):
    def __init__(self, status: int, message: str, code: str | None = None, param: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        kind = _KINDS.get(status, "invalid_request_error")
        self.document = {"error": {"message": message, "type": kind, "param": param, "code": code}}

    def response(self) -> Response:
        headers = _HEADERS.get(self.status)
        return Response(json.dumps(self.document), self.status, headers, media_type="application/json")


def unsupported(field: str, message: str) -> ApiError:
    """The refusal of a field that Inlay cannot follow."""
    return ApiError(400, message, "unsupported_parameter", field)


def as_api_error(error: Exception) -> ApiError:
    if isinstance(error, ApiError):
        return error
    if isinstance(error, InputError):
        code = None
        if isinstance(error, PromptTooLongError):
            code = "context_length_exceeded"
        return ApiError(400, f"{error.cause} Next: {error.next_step}.", code)
    _log.error("%s", error)
    if isinstance(error, NonFiniteLogitsError):  # Unlike a vendor's message, this one names no file of the server's.
        return ApiError(500, f"{error.cause} Next: {error.next_step}.", "non_finite_logits")
    return ApiError(500, "the model could not be run; the server's log has the cause.")
