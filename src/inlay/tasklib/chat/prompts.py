"""Turn a prompt and its options into tokens that fit a bundle, and into what the answer must be."""

import bisect
import functools
import secrets
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from inlay.errors import InputError
from inlay.models.chat import THINKING, Messages
from inlay.models.tokenizer import Tokenizer
from inlay.tasklib.chat.answer_parts import AnswerForm
from inlay.tasklib.chat.chat_options import ChatOptions, for_templates, with_instruction
from inlay.tasklib.chat.photo_prompts import MAX_PHOTOS, PhotoPrompts, count_photos, without_photos
from inlay.tasklib.chat.tool_prompts import ToolPrompts
from inlay.tasklib.generation.options import GenerationOptions, ReasoningEffort
from inlay.tasklib.generation.sampling import Sampling
from inlay.tasklib.generation.settings import SamplingDefaults
from inlay.tasklib.generation.spans import PromptItem, Span, flatten, token_ids

# So many of a prompt's last tokens show whether its template has opened or closed the thinking.
_ENDING_TOKENS = 16
_BARRING_BIAS = -100


class PromptTooLongError(InputError):
    pass


@dataclass(frozen=True)
class PlainText:
    """A text that is continued as it stands, with no chat template."""

    text: str


@dataclass(frozen=True)
class SpanPrompt:
    """Tokens and rows of embeddings, which are continued as they stand, with no chat template and no opening token."""

    spans: Sequence[Span]


Prompt = str | Messages | PlainText | SpanPrompt


class PhotoTiles(NamedTuple):
    """How many tiles a photo has in a prompt, and how many it would have with all the room that it needs."""

    given: int
    wanted: int


@dataclass(frozen=True)
class Question:
    prompt: tuple[PromptItem, ...]
    sampling: Sampling
    options: ChatOptions
    form: AnswerForm
    # These messages were left out to make room.
    dropped: range
    defaults: SamplingDefaults = field(default_factory=SamplingDefaults)
    photo_tiles: tuple[PhotoTiles, ...] = ()

    @functools.cached_property
    def tokens(self) -> tuple[int, ...]:
        return tuple(token_ids(self.prompt))


class PromptEncoder:
    def __init__(
        self,
        tokenizer: Tokenizer,
        vocab_size: int,
        context_length: int,
        defaults: SamplingDefaults | None = None,
        photos: PhotoPrompts | None = None,
    ) -> None:
        self._photos = photos
        self._tokenizer = tokenizer
        self._vocab_size = vocab_size
        self._context_length = context_length
        self._defaults = defaults or SamplingDefaults()

    @functools.cached_property
    def _tool_prompts(self) -> ToolPrompts:
        return ToolPrompts(self._tokenizer)

    def question(self, prompt: Prompt, given: Mapping[str, Any], *, in_one_tile: bool = False) -> Question:
        unknown = given.keys() - GenerationOptions.__annotations__.keys()
        if unknown:
            raise TypeError(f"generate() got an unexpected keyword argument {min(unknown)!r}")
        for_sampling = dict(given)
        options = ChatOptions.taken_from(for_sampling)
        asked = Sampling(**for_sampling)
        sampling = asked.with_defaults(self._defaults.options())
        self._require_known_tokens(sampling.logit_bias or (), "logit_bias")

        items: Sequence[PromptItem]
        form = AnswerForm()
        dropped = range(0)
        photo_tiles: tuple[PhotoTiles, ...] = ()
        if isinstance(prompt, PlainText):
            items = self._plain(prompt.text, options)
        elif isinstance(prompt, SpanPrompt):
            _refuse_chat_options(options)
            items = flatten(prompt.spans)
            self._require_known_tokens(token_ids(items), "the prompt")
        else:
            if isinstance(prompt, str):
                prompt = [{"role": "user", "content": prompt}]
            self._require_room_for(count_photos(prompt))
            messages = for_templates(prompt)
            room = min(asked.max_tokens or self._context_length // 4, self._context_length // 2)
            if options.truncation == "auto":
                dropped = self._oldest_to_drop(messages, options, room)
            kept = [*messages[: dropped.start], *messages[dropped.stop :]]
            items, photo_tiles = self._chat_with_photos(kept, options, room, in_one_tile=in_one_tile)
            form = self._form(token_ids(items), messages, options)
            sampling = self._at_the_effort(options.reasoning_effort, form, sampling)
        if not items:
            raise InputError("the prompt is empty.", "give the model some text to continue")
        if len(items) > self._context_length:
            raise PromptTooLongError(
                f"the prompt is {len(items):,} tokens long, any chat template included, "
                f"and the bundle's context holds {self._context_length:,}.",
                "shorten the prompt, or build again with a larger --context-length",
            )
        if sampling.max_tokens is None and self._defaults.max_length is not None:
            sampling = self._within(self._defaults.max_length, len(items), sampling)
        return Question(tuple(items), sampling, options, form, dropped, self._defaults, photo_tiles)

    def _require_known_tokens(self, tokens: Iterable[int], where: str) -> None:
        for token in tokens:
            if not 0 <= token < self._vocab_size:
                raise InputError(f"{where} names the token {token}.", f"use ids from 0 to {self._vocab_size - 1}")

    def _within(self, max_length: int, prompt_length: int, sampling: Sampling) -> Sampling:
        """The model's own limit on the whole text, unless the context ends first."""
        if max_length >= self._context_length:
            return sampling
        if prompt_length >= max_length:
            raise PromptTooLongError(
                f'the prompt is {prompt_length:,} tokens long, and the model\'s own "max_length" is {max_length:,}.',
                "give max_tokens, which replaces that limit",
            )
        return sampling.model_copy(update={"max_tokens": max_length - prompt_length})

    def _at_the_effort(self, effort: ReasoningEffort | None, form: AnswerForm, sampling: Sampling) -> Sampling:
        """The template has had its switch. Where that left the thinking to the model, its opening token is barred."""
        if effort == "medium" and not form.may_think:
            raise InputError("the model does not think before it answers.", 'set the reasoning effort to "none"')
        if effort != "none" or not form.may_think:
            return sampling
        opening = self._tokenizer.id_of(THINKING[0])
        if form.is_thinking or opening is None:
            raise InputError("the model's thinking cannot be switched off.", 'set the reasoning effort to "medium"')
        return sampling.with_defaults({"logit_bias": {opening: _BARRING_BIAS}})

    def _plain(self, text: object, options: ChatOptions) -> list[int]:
        if not isinstance(text, str):
            raise InputError(f"the text to continue is a {type(text).__name__}.", "give a str")
        _refuse_chat_options(options)
        return self._tokenizer.opening + self._tokenizer.encode(text)

    def _require_room_for(self, photos: int) -> None:
        if photos and self._photos is None:
            raise InputError("this bundle takes no photos.", "build a vision-language model, such as SmolVLM")
        if photos > MAX_PHOTOS:
            raise InputError(f"the messages have {photos:,} photos.", f"give at most {MAX_PHOTOS}")

    def _chat_with_photos(
        self, messages: Messages, options: ChatOptions, room: int, *, in_one_tile: bool
    ) -> tuple[Sequence[PromptItem], tuple[PhotoTiles, ...]]:
        """The photos get as many tiles as leave this room for the answer, and each at least one."""
        _, photos = without_photos(messages)
        if not photos or self._photos is None:
            return self._chat(messages, options), ()
        layout = self._photos.layout
        edges = layout.edges()
        if in_one_tile:
            edges = edges[-1:]
        for edge in edges:
            tokens = self._chat(messages, options, edge)
            if len(tokens) + room <= self._context_length:
                break
        if len(tokens) > self._context_length:
            raise PromptTooLongError(
                f"with each photo as one tile the prompt is {len(tokens):,} tokens long, "
                f"and the bundle's context holds {self._context_length:,}.",
                "give fewer photos or less text, or build again with a larger --context-length",
            )
        tiles = []
        for photo in photos:
            wanted = layout.grid(photo.size, layout.longest_edge)
            tiles.append(PhotoTiles(layout.grid(photo.size, edge).tiles, wanted.tiles))
        return self._photos.items(tokens, photos, edge), tuple(tiles)

    def _chat(self, messages: Messages, options: ChatOptions, edge: int | None = None) -> list[int]:
        """Any photos have this longest edge, or else the least. Their rows are only a token each."""
        tokenizer = self._tokenizer
        messages, photos = without_photos(messages)
        if options.instructions:
            messages = with_instruction(messages, "\n\n".join(options.instructions))
        messages, tools, own = tokenizer.guard.tagged([messages, options.tools_as_given, options.template_variables])
        variables: dict[str, Any] = {}
        if tools or any(message["role"] == "tool" or "tool_calls" in message for message in messages):
            messages, variables = self._tool_prompts.prepared(messages, tools)
        if options.continue_final_message:
            text = self._rendered_to_the_last_word(messages, own | variables)
        else:
            text = tokenizer.render(messages, open_answer=options.opens_an_answer, **own, **variables)
        if photos and self._photos:
            text = self._photos.marked_up(text, photos, edge or self._photos.layout.edges()[-1])
        return tokenizer.encode_guarded(text)

    def _rendered_to_the_last_word(self, messages: Messages, variables: Mapping[str, Any]) -> str:
        """The chat without whatever the template writes after the text of its last message."""
        if not isinstance(messages[-1]["content"], str):
            raise InputError("a message with a photo cannot be continued.", "leave out continue_final_message")
        # Digits pass through any filter of a template. The space after them shows whether it trims the message.
        mark = str(10**23 + secrets.randbelow(9 * 10**23))
        last = {**messages[-1], "content": f"{messages[-1]['content']}{mark} "}
        rendered = self._tokenizer.render([*messages[:-1], last], open_answer=False, **variables)
        text, found, rest = rendered.rpartition(mark)
        if not found:
            raise InputError(
                "the model's chat template leaves out the last message, so it cannot be continued.",
                "leave out continue_final_message",
            )
        if rest.startswith(" "):
            return text
        return text.rstrip()

    def _oldest_to_drop(self, messages: Messages, options: ChatOptions, room: int) -> range:
        """Whole turns, after the system messages and before the last turn, until the answer has room."""
        first = 0
        for index, message in enumerate(messages):
            if message["role"] != "system":
                first = index
                break
        turn_starts = [first]
        for index in range(first + 1, len(messages)):
            if messages[index]["role"] == "user":
                turn_starts.append(index)

        def fits(start: int) -> bool:
            return len(self._chat([*messages[:first], *messages[start:]], options)) + room <= self._context_length

        first_kept_turn = bisect.bisect_left(turn_starts, True, hi=len(turn_starts) - 1, key=fits)
        return range(first, turn_starts[first_kept_turn])

    def _form(self, tokens: list[int], messages: Messages, options: ChatOptions) -> AnswerForm:
        form = self._thinking_form(tokens, messages, options)
        if not options.callable:
            return form
        if not self._tool_prompts.can_read_calls:
            raise InputError(
                "this model does not write its tool calls as JSON in a way that Inlay reads.", "leave out tools"
            )
        return form.with_calls(self._tool_prompts.format, [function.name for function in options.callable])

    def _thinking_form(self, tokens: list[int], messages: Messages, options: ChatOptions) -> AnswerForm:
        opening, closing = THINKING
        template = self._tokenizer.template
        thinks = template is not None and closing in template.source
        begun = ""
        if options.continue_final_message:
            begun = messages[-1]["content"].strip()
        if begun:
            is_thinking = thinks and begun.rfind(opening) > begun.rfind(closing)
            return AnswerForm(may_think=is_thinking, is_thinking=is_thinking, is_continued=True)
        if not thinks:
            return AnswerForm()
        ending = self._tokenizer.decode(tokens[-_ENDING_TOKENS:], with_special=True).rstrip()
        return AnswerForm(may_think=not ending.endswith(closing), is_thinking=ending.endswith(opening))


def _refuse_chat_options(options: ChatOptions) -> None:
    if options.tools or options.chat_template_kwargs or options.truncation == "auto":
        raise InputError("tools, chat_template_kwargs and truncation are for chats.", "give messages, not a text")
    if options.instructions or options.reasoning_effort:
        raise InputError(
            "verbosity, reasoning_effort and a schema's description are for chats.", "give messages, not a text"
        )
    if options.continue_final_message or options.add_generation_prompt:
        raise InputError("continue_final_message and add_generation_prompt are for chats.", "give messages, not a text")
