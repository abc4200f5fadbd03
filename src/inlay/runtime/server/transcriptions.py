"""OpenAI's route for transcriptions."""

import asyncio
import json
import threading
from collections.abc import AsyncIterator
from typing import Any, Literal

from pydantic import BaseModel, PositiveInt, ValidationError
from starlette.datastructures import Headers, UploadFile
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.responses import Response

from inlay.load.media.audio import Recording
from inlay.models.whisper.features import RATE
from inlay.runtime.server.requests import ApiError, invalid_request
from inlay.runtime.server.threads import in_thread
from inlay.runtime.session import Session
from inlay.tasklib.modalities.sound.subtitles import FORMATS
from inlay.tasklib.verbs import Transcript

MAX_UPLOAD_BYTES = 25 * 2**20  # OpenAI has the same limit.
SECONDS_FOR_AN_UPLOAD = 300
_MOST_FIELDS = 32
_BYTES_PARSED_AT_ONCE = 2**16
# Inlay cannot heed these fields. Each is given with the values that ask for nothing.
_UNSUPPORTED = {
    "prompt": ("",),
    "timestamp_granularities": ("segment",),
    "timestamp_granularities[]": ("segment",),
    "include": (),
    "include[]": (),
    "known_speaker_names[]": (),
    "known_speaker_references[]": (),
}


class TranscriptionRequest(BaseModel):
    file: bytes
    language: str | None = None
    response_format: Literal["json", "text", "srt", "vtt", "verbose_json"] = "json"
    stream: bool = False
    temperature: float = 0
    track: PositiveInt | None = None


async def parse_upload(headers: Headers, body: bytes) -> TranscriptionRequest:
    async def pieces() -> AsyncIterator[bytes]:
        for start in range(0, len(body), _BYTES_PARSED_AT_ONCE):
            yield body[start : start + _BYTES_PARSED_AT_ONCE]
            await asyncio.sleep(0)  # The parser runs on the event loop, which has others to answer.

    how = 'send multipart/form-data, with the recording as "file"'
    if not headers.get("content-type", "").lower().startswith("multipart/form-data"):
        raise ApiError(400, f"the request is not a form; {how}.", param="file")
    try:
        parser = MultiPartParser(headers, pieces(), max_files=1, max_fields=_MOST_FIELDS)  # type: ignore[arg-type]
        form = await parser.parse()
    except (MultiPartException, ValueError):
        raise ApiError(400, f"the form cannot be read; {how}.", param="file") from None
    try:
        file = form.get("file")
        if not isinstance(file, UploadFile):
            raise ApiError(400, f"the form has no file; {how}.", param="file")
        for name, value in form.multi_items():
            if name in _UNSUPPORTED and value not in _UNSUPPORTED[name]:
                raise ApiError(400, f'"{name}" is not supported; leave it out.', "unsupported_parameter", name)
        fields: dict[str, object] = {name: value for name, value in form.items() if value}
        fields["file"] = await file.read()
    finally:
        await form.close()

    try:
        asked = TranscriptionRequest.model_validate(fields)
    except ValidationError as error:
        raise invalid_request(error) from None
    if asked.temperature != 0:
        raise ApiError(400, 'a "temperature" other than 0 is not supported.', "unsupported_parameter", "temperature")
    return asked


async def start(session: Session, asked: TranscriptionRequest) -> Transcript:
    """The recording is read through first. For an hour of sound that takes seconds, so it ends when cancelled."""
    has_left = threading.Event()

    def read() -> Transcript:
        recording = Recording(asked.file, RATE, asked.track, has_left.is_set)
        return session.transcribe(recording, language=asked.language)

    return await in_thread(read, has_left.set)


async def whole_reply(transcription: Transcript, kind: str) -> Response:
    async for _ in transcription:
        pass
    result = transcription.result
    if kind in ("text", "srt", "vtt"):
        suffix = "txt" if kind == "text" else kind
        return Response(FORMATS[suffix](result), media_type="text/plain")
    document = {"text": result["text"], "usage": {"type": "duration", "seconds": result["duration"]}}
    if kind == "verbose_json":
        segments = [{"id": index, **segment} for index, segment in enumerate(result["segments"])]
        document |= {**result, "task": "transcribe", "segments": segments}
    return Response(json.dumps(document), media_type="application/json")


async def events(transcription: Transcript) -> AsyncIterator[dict[str, Any]]:
    is_first = True
    async for segment in transcription:
        text = segment["text"]
        if is_first:
            text = text.lstrip()
            is_first = False
        yield {"type": "transcript.text.delta", "delta": text}
    yield {"type": "transcript.text.done", "text": transcription.result["text"]}
