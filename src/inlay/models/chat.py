"""Render a model's chat template. It comes with the model, so it runs in a sandbox."""

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.nodes import Node
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from inlay.errors import InputError

Messages = Sequence[Mapping[str, Any]]
THINKING = ("<think>", "</think>")


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's words for training, and changes nothing in the text."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: object, **options: Any) -> str:
    """Jinja's own filter escapes for HTML, which is not what models were trained on."""
    options.setdefault("ensure_ascii", False)
    return json.dumps(value, **options)


class ChatTemplate:
    def __init__(self, source: str, special_tokens: Mapping[str, str]) -> None:
        self.source = source
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
        )
        environment.filters["tojson"] = _to_json
        try:
            self._template = environment.from_string(source, globals={**special_tokens, "raise_exception": _refuse})
        except (jinja2.TemplateError, RecursionError, SyntaxError) as error:
            raise InputError(f"the model's chat template does not parse: {error}.", "correct the template") from None

    def render(
        self, messages: Messages, *, open_answer: bool, now: datetime | None = None, variables: Mapping[str, Any] = {}
    ) -> str:
        """The `variables` are `tools`, and any that are the template's own."""
        try:
            return self._template.render(
                {"tools": None, "documents": None, **variables},
                messages=messages,
                add_generation_prompt=open_answer,
                strftime_now=(now or datetime.now()).strftime,
            )
        except Exception as error:  # A template can raise anything that Python can.
            raise InputError(
                f"the model's chat template failed on these messages: {error}.",
                "check the messages' roles and order, or correct the template",
            ) from None


def checked_messages(messages: object, where: str, contents: tuple[type, ...] = (str,)) -> Messages:
    if isinstance(messages, list | tuple) and messages and all(_is_message(each, contents) for each in messages):
        return messages
    raise InputError(
        f"{where} is not a list of chat messages.", 'give each as {"role": "user", "content": "some text"}'
    )


def _is_message(message: object, contents: tuple[type, ...]) -> bool:
    if not isinstance(message, Mapping):
        return False
    return isinstance(message.get("role"), str) and isinstance(message.get("content"), contents)
