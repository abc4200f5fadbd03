"""`inlay run` for a language model: one answer, or a chat."""

import sys
import time
from collections.abc import Sequence
from pathlib import Path

from inlay import progress
from inlay.cli import interrupts
from inlay.cli.common import warn, warn_if_slow
from inlay.errors import InputError
from inlay.report.documents import to_json
from inlay.results import On, RunResult
from inlay.runtime.preview import preview
from inlay.runtime.session import Session
from inlay.task_results import GeneratedText
from inlay.tasklib.chat.answers import Generation, NonFiniteLogitsError
from inlay.tasklib.chat.conversation import Conversation
from inlay.tasklib.chat.photo_prompts import user_message
from inlay.tasklib.chat.prompts import Prompt
from inlay.tasklib.generation.options import GenerationOptions

_IMAGE = "/image "
_HELP = "/image FILE adds a photo, /reset starts afresh, Ctrl-C stops an answer, and /exit or Ctrl-D leaves."


def talk(
    bundle: Path,
    prompt: str | None,
    images: Sequence[Path],
    system: str | None,
    options: GenerationOptions,
    on: On,
    power: str,
    drafts: bool | None,
    as_json: bool,
) -> None:
    if prompt is None and as_json:
        raise InputError("a chat is not one JSON document.", "add --prompt TEXT, or --input PATH --output FILE.npz")
    asked: Prompt | None = prompt
    if images:
        asked = [user_message(prompt or "", images)]
    ran = preview(bundle, on, asked, options)
    warn_if_slow(on)
    with Session(bundle, on=on, power=power, drafts=drafts) as session:
        print(f"running {ran}", file=sys.stderr)
        if prompt is None:
            _chat(session, images, system, options)
            return
        started = time.perf_counter()
        answer = session.conversation(system).generate(prompt, images, **options)
        if as_json:
            "".join(answer)
        else:
            _print_as_it_comes(answer)

    warnings = _on_fewer_tiles(answer)
    if answer.stop_reason == "context_full":
        warnings.append("The answer stops here because the context is full; build with a larger --context-length.")
    if as_json:
        seconds = round(time.perf_counter() - started, 2)
        details = GeneratedText(
            answer.text, answer.reasoning, len(answer.prompt_tokens), tuple(answer.tokens), answer.stop_reason
        )
        print(to_json(RunResult(session.on, ran, seconds, tuple(warnings), details=details)))
    warn(warnings)


def _on_fewer_tiles(answer: Generation) -> list[str]:
    given = sum(tiles.given for tiles in answer.photo_tiles)
    wanted = sum(tiles.wanted for tiles in answer.photo_tiles)
    if given == wanted:
        return []
    return [f"The context has room for {given} of {wanted} tiles, so the model sees less detail than it could."]


def _print_as_it_comes(answer: Generation) -> None:
    """The model's thinking goes to stderr."""
    reasoning_shown = 0
    try:
        for piece in answer.steps():
            print(answer.reasoning[reasoning_shown:], end="", file=sys.stderr, flush=True)
            is_first_piece = bool(piece) and piece == answer.text
            if reasoning_shown and is_first_piece:
                print("\n", file=sys.stderr, flush=True)
            reasoning_shown = len(answer.reasoning)
            print(piece, end="", flush=True)
    finally:
        print(flush=True)


def _chat(session: Session, images: Sequence[Path], system: str | None, options: GenerationOptions) -> None:
    """Questions come from stdin, a line each. Only the answers go to stdout. The photos go with the first."""
    conversation = session.conversation(system)
    is_typed = sys.stdin.isatty()
    if is_typed:
        print(_HELP, file=sys.stderr)
    unanswered = 0
    waiting = list(images)
    while True:
        line = _next_line(is_typed=is_typed)
        if line in (None, "/exit", "/quit"):
            break
        if line == "/reset":
            conversation = session.conversation(system)
        elif line and line.startswith(_IMAGE):
            waiting.append(Path(line.removeprefix(_IMAGE).strip()))
        elif line:
            photos, waiting = waiting, []
            try:
                _answer(conversation, line, photos, options)
            except InputError as error:
                warn([error.cause])
                if not is_typed:
                    unanswered += 1
            except NonFiniteLogitsError as error:
                if not is_typed:  # A script must see the failure in the exit status.
                    raise
                warn([f"{error.cause} Next: {error.next_step}."])
            except KeyboardInterrupt as stop:
                if isinstance(stop, interrupts.Terminated) or not is_typed:
                    raise
                interrupts.forget()
    if waiting:
        warn([f"No question came after {waiting[-1]}, so the model has not seen it."])
    if unanswered:
        raise InputError(f"{unanswered:,} of the lines got no answer.", "see the warnings above, and give those again")


def _answer(conversation: Conversation, question: str, images: Sequence[Path], options: GenerationOptions) -> None:
    with progress.silenced():
        answer = conversation.generate(question, images, **(options | {"truncation": "auto"}))
        if answer.dropped_messages:
            warn([f"The context is full, so the oldest {answer.dropped_messages} messages are dropped."])
        warn(_on_fewer_tiles(answer))
        _print_as_it_comes(answer)
    if answer.stop_reason == "context_full":
        warn(["The answer stops here because the context is full."])


def _next_line(*, is_typed: bool) -> str | None:
    if is_typed:
        print("> ", end="", file=sys.stderr, flush=True)
    try:
        line = sys.stdin.buffer.readline().decode(sys.stdin.encoding)
    except UnicodeDecodeError:
        raise InputError(f"a line of the input is not {sys.stdin.encoding} text.", "save it in that encoding") from None
    if not line:
        return None
    return line.strip().lstrip("\ufeff")
