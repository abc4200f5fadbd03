"""OpenAI's route for transcriptions."""

import asyncio
import threading
from collections.abc import AsyncIterator
from typing import Any, ClassVar, Literal

from pydantic import ConfigDict, PositiveInt
from starlette.datastructures import Headers, UploadFile
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.responses import Response
from starlette.types import Send

from inlay.load.media.audio import Recording
from inlay.models.whisper.features import RATE
from inlay.runtime.server.endpoint import Endpoint, json_response, turn_for
from inlay.runtime.server.errors import ApiError, unsupported
from inlay.runtime.server.models import ServedModel
from inlay.runtime.server.requests import ApiRequest, validated
from inlay.runtime.server.streams import send_stream, until_done
from inlay.runtime.server.threads import in_thread
from inlay.runtime.session import Session
from inlay.tasklib.modalities.sound.subtitles import FORMATS
from inlay.tasklib.verbs import Transcript

_MOST_FIELDS = 32
_BYTES_PARSED_AT_ONCE = 2**16
_HOW = 'send multipart/form-data, with the recording as "file"'


class TranscriptionRequest(ApiRequest):
    # A form has only texts.
    model_config = ConfigDict(strict=False)
    # A recording is always cut into windows where it is quietest.
    neutral: ClassVar = {"timestamp_granularities": "segment", "chunking_strategy": "auto"}
    next_steps: ClassVar = {
        "keywords": 'write them in "prompt"',
        "languages": 'give one as "language", or none to have it detected',
        "timestamp_granularities": 'only "segment" is',
    }

    file: bytes
    language: str | None = None
    prompt: str | None = None
    response_format: Literal["json", "text", "srt", "vtt", "verbose_json"] = "json"
    stream: bool = False
    temperature: float = 0
    track: PositiveInt | None = None


class Transcriptions(Endpoint[TranscriptionRequest]):
    kind = TranscriptionRequest

    async def parse(self, headers: Headers, body: bytes) -> TranscriptionRequest:
        asked = validated(await _fields_of(headers, body), self.kind)
        if asked.temperature != 0:
            raise unsupported("temperature", 'a "temperature" other than 0 is not supported.')
        if asked.stream and asked.response_format not in ("json", "text"):
            raise unsupported("stream", f"a stream has only text, and no {asked.response_format}; leave one out.")
        return asked

    async def answer(self, model: ServedModel, asked: TranscriptionRequest, send: Send) -> Response | None:
        async with turn_for(model, lambda: _start(model.session, asked)) as transcription:
            if asked.stream:
                await send_stream(until_done(_events(transcription)), send)
                return None
            return await _whole_reply(transcription, asked.response_format)


async def _fields_of(headers: Headers, body: bytes) -> dict[str, Any]:
    """The form's fields that are not empty. One that comes with several values is a list of them."""

    async def pieces() -> AsyncIterator[bytes]:
        for start in range(0, len(body), _BYTES_PARSED_AT_ONCE):
            yield body[start : start + _BYTES_PARSED_AT_ONCE]
            await asyncio.sleep(0)  # The parser runs on the event loop, which has others to answer.

    if not headers.get("content-type", "").lower().startswith("multipart/form-data"):
        raise ApiError(400, f"the request is not a form; {_HOW}.", param="file")
    try:
        parser = MultiPartParser(headers, pieces(), max_files=1, max_fields=_MOST_FIELDS)  # type: ignore[arg-type]
        form = await parser.parse()
    except (MultiPartException, ValueError):
        raise ApiError(400, f"the form cannot be read; {_HOW}.", param="file") from None
    try:
        file = form.get("file")
        if not isinstance(file, UploadFile):
            raise ApiError(400, f"the form has no file; {_HOW}.", param="file")
        values_by_name: dict[str, list[object]] = {}
        for name, value in form.multi_items():
            if value:
                values_by_name.setdefault(name.removesuffix("[]"), []).append(value)
        fields = {name: values[0] if len(values) == 1 else values for name, values in values_by_name.items()}
        return fields | {"file": await file.read()}
    finally:
        await form.close()


async def _start(session: Session, asked: TranscriptionRequest) -> Transcript:
    """The recording is read through first. For an hour of sound that takes seconds, so it ends when cancelled."""
    has_left = threading.Event()

    def read() -> Transcript:
        recording = Recording(asked.file, RATE, asked.track, has_left.is_set)
        return session.transcribe(recording, language=asked.language, prompt=asked.prompt)

    return await in_thread(read, has_left.set)


async def _whole_reply(transcription: Transcript, kind: str) -> Response:
    async for _ in transcription:
        pass
    result = transcription.result
    if kind in ("text", "srt", "vtt"):
        suffix = "txt" if kind == "text" else kind
        return Response(FORMATS[suffix](result), media_type="text/plain")
    document = {"text": result["text"], "usage": {"type": "duration", "seconds": result["duration"]}}
    if kind == "verbose_json":
        segments = []
        for index, (segment, details) in enumerate(zip(result["segments"], transcription.details, strict=True)):
            segments.append({"id": index, **segment, **details})
        # No language is detected in a recording with no speech, and OpenAI's clients require a text.
        document |= {**result, "language": result["language"] or "", "task": "transcribe", "segments": segments}
    return json_response(document)


async def _events(transcription: Transcript) -> AsyncIterator[dict[str, Any]]:
    is_first = True
    async for segment in transcription:
        text = segment["text"]
        if is_first:
            text = text.lstrip()
            is_first = False
        yield {"type": "transcript.text.delta", "delta": text}
    yield {"type": "transcript.text.done", "text": transcription.result["text"]}
