"""OpenAI's route for transcriptions."""

import contextlib
import json
from collections.abc import AsyncIterator
from typing import Any, Literal

from pydantic import BaseModel, ValidationError
from starlette.datastructures import Headers, UploadFile
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.responses import Response

from inlay.errors import describe_invalid
from inlay.runtime.server.requests import ApiError
from inlay.tasks.speech.subtitles import FORMATS
from inlay.tasks.speech.transcription import Transcription

MAX_UPLOAD_BYTES = 25 * 2**20  # as OpenAI's
SECONDS_FOR_AN_UPLOAD = 300
_MOST_FIELDS = 32
# What Inlay cannot do, and the values that ask nothing of it.
_UNSUPPORTED = {
    "prompt": ("",),
    "temperature": ("0", "0.0"),
    "timestamp_granularities[]": ("segment",),
    "include[]": (),
}


class TranscriptionRequest(BaseModel):
    file: bytes
    language: str | None = None
    response_format: Literal["json", "text", "srt", "vtt", "verbose_json"] = "json"
    stream: bool = False


async def parse_upload(headers: Headers, body: bytes) -> TranscriptionRequest:
    async def whole() -> AsyncIterator[bytes]:
        yield body

    how = 'send multipart/form-data, with the recording as "file"'
    if not headers.get("content-type", "").lower().startswith("multipart/form-data"):
        raise ApiError(400, f"the request is not a form; {how}.", param="file")
    try:
        form = await MultiPartParser(headers, whole(), max_files=1, max_fields=_MOST_FIELDS).parse()  # type: ignore[arg-type]
    except (MultiPartException, ValueError):
        raise ApiError(400, f"the form cannot be read; {how}.", param="file") from None
    async with contextlib.AsyncExitStack() as stack:
        stack.push_async_callback(form.close)
        if not isinstance(file := form.get("file"), UploadFile):
            raise ApiError(400, f"the form has no file; {how}.", param="file")
        for name, value in form.multi_items():
            if value not in _UNSUPPORTED.get(name, (value,)):
                raise ApiError(400, f'"{name}" is not supported; leave it out.', "unsupported_parameter", name)
        try:
            return TranscriptionRequest.model_validate(
                {**{k: v for k, v in form.items() if v}, "file": await file.read()}
            )
        except ValidationError as error:
            raise ApiError(400, f"{describe_invalid(error)}.", param=str(error.errors()[0]["loc"][0])) from None


async def whole_reply(transcription: Transcription, kind: str) -> Response:
    async for _ in transcription:
        pass
    result = transcription.result
    if kind in ("text", "srt", "vtt"):
        return Response(FORMATS[kind.replace("text", "txt")](result), media_type="text/plain")
    document = {"text": result["text"], "usage": {"type": "duration", "seconds": result["duration"]}}
    if kind == "verbose_json":
        segments = [{"id": index, **each} for index, each in enumerate(result["segments"])]
        document |= {**result, "task": "transcribe", "segments": segments}
    return Response(json.dumps(document), media_type="application/json")


async def events(transcription: Transcription) -> AsyncIterator[dict[str, Any]]:
    is_first = True
    async for segment in transcription:
        yield {"type": "transcript.text.delta", "delta": segment["text"].lstrip() if is_first else segment["text"]}
        is_first = False
    yield {"type": "transcript.text.done", "text": transcription.result["text"]}
