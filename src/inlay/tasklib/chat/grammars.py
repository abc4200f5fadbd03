"""Hold an answer to a JSON schema, or a tool call to its tool's, with llguidance."""

import functools
import json
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from inlay.errors import InputError
from inlay.graph.arrays import Array, Floats
from inlay.models.chat import THINKING
from inlay.models.tokenizer import Tokenizer
from inlay.tasklib.chat.call_formats import CallFormat
from inlay.tasklib.chat.chat_options import ChatOptions
from inlay.tasklib.chat.prompts import Question

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

# With free white space, a small model may write nothing else until its context is full.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_NO_ARGUMENTS = {"type": "object", "properties": {}, "additionalProperties": False}
_TOKENS_IN_A_MARK = 16


class Grammars:
    """Makes the constraints for one tokenizer. The engine reads its vocabulary when that is first needed."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, end_tokens: Sequence[int]) -> None:
        self.tokenizer = tokenizer
        self.vocab_size = vocab_size
        self.end_tokens = list(end_tokens)

    @functools.cached_property
    def _vocabulary(self) -> "LLTokenizer":
        from llguidance import LLTokenizer

        size = self.vocab_size + len(self.tokenizer.spare_tokens)
        try:
            return LLTokenizer(self.tokenizer.definition, n_vocab=size, eos_token=self.end_tokens or None)
        except ValueError as error:
            raise InputError(
                f"the grammar engine cannot read this model's tokenizer: {error}.",
                "leave out tools, response_format and logprobs",
            ) from None

    def bytes_of(self, token: int) -> bytes:
        return self._vocabulary.decode_bytes([token])

    def tokens_of(self, text: str) -> list[int]:
        """The text's tokens with no space put before it, as in the middle of an answer."""
        return self._vocabulary.tokenize_str(text)

    def constraint(self, question: Question) -> "Constraint | None":
        options = question.options
        calls = question.form.calls
        constrains_calls = calls and (calls.opening or options.must_call or options.is_strict)
        if options.answer_schema is None and not constrains_calls:
            return None
        if not self.end_tokens:
            raise InputError("the model has no token that ends an answer.", "leave out tools and response_format")
        answer = None
        call = None
        if calls:
            call = self._matcher(_call_grammar(calls, options), "a tool's parameters")
        if options.answer_schema is not None and not options.must_call:
            grammar = f"start: {_json(options.answer_schema)}"
            if calls and not calls.opening:
                # Nothing tells the two apart at their start.
                grammar = f"{_call_grammar(calls, options, '| answer')}\nanswer: {_json(options.answer_schema)}"
            answer = self._matcher(grammar, "response_format")
        return Constraint(self, question, answer, call)

    def _matcher(self, grammar: str, of_what: str) -> "LLMatcher":
        from llguidance import LLMatcher

        matcher = LLMatcher(self._vocabulary, grammar, log_level=0)
        if matcher.is_error():
            raise InputError(f"the schema of {of_what} cannot be enforced: {_reason(matcher)}.", "simplify the schema")
        return matcher


def _reason(matcher: "LLMatcher") -> str:
    return matcher.get_error().strip().partition("\n")[0][:300]


def _json(schema: Mapping[str, Any], *, is_lenient: bool = False) -> str:
    return "%json " + json.dumps({**schema, "x-guidance": {**_LAYOUT, "lenient": is_lenient}})


def _call_grammar(form: CallFormat, options: ChatOptions, otherwise: str = "") -> str:
    """What follows the opening. Each schema is a rule of its own, so that its references keep their root."""
    if not form.is_list:
        body = "call"
    elif options.parallel_tool_calls and not options.must_call:
        body = '"[" call (", " call)* "]"'
    else:
        body = '"[" call "]"'
    choices = []
    rules = []
    for number, function in enumerate(options.callable):
        start = f'{{"name": {json.dumps(function.name, ensure_ascii=False)}, "{form.arguments_key}": '
        choices.append(f'{json.dumps(start, ensure_ascii=False)} arguments{number} "}}"')
        schema: Mapping[str, Any] = _NO_ARGUMENTS
        if function.parameters:
            schema = {"type": "object", **function.parameters}
        is_lenient = not (function.strict or options.must_call)
        rules.append(f"arguments{number}: {_json(schema, is_lenient=is_lenient)}")
    if form.opening:
        body = f"/[ \\n]/? {body}"
    if form.padding:
        # Many tokenizers have one token for a call's last brackets and the line break after them. If that were barred,
        # the model would rather write on in its last argument than end the call in any other way.
        body = f"{body} {json.dumps(form.padding)}"
    return "\n".join([f"start: {body} {otherwise}", f"call: {' | '.join(choices)}", *rules])


class Constraint:
    """Which tokens may come next. Thinking is free, and so is an answer with no schema, until it opens a call."""

    def __init__(
        self, grammars: Grammars, question: Question, answer: "LLMatcher | None", call: "LLMatcher | None"
    ) -> None:
        self._grammars = grammars
        self._tokenizer = grammars.tokenizer
        self._call = call
        self._opening = ""
        if question.form.calls:
            self._opening = question.form.calls.opening
        self._opening_tokens = self._tokenizer.encode(self._opening)
        self._is_thinking = question.form.is_thinking
        self._tokens: list[int] = []
        must_call = question.options.must_call
        self._is_free = answer is None and not must_call
        self._allows_more_calls = self._is_free and question.options.parallel_tool_calls
        self._may_start_a_bare_call = self._is_free and not self._opening

        # The grammar that holds now comes into force after the forced tokens. With none, any token may come.
        self._matcher = answer
        self._forced: list[int] = []
        if must_call:
            self._matcher = call
            self._forced = list(self._opening_tokens)

        # Whatever the grammar says, the answer's first token may also open the thinking or a call.
        self._thinking_token = None
        if question.form.may_think:
            self._thinking_token = self._tokenizer.id_of(THINKING[0])
        self._call_token = None
        if answer and self._opening_tokens:
            self._call_token = self._opening_tokens[0]

    def restrict(self, logits: Floats) -> Floats:
        if self._is_thinking and not self._is_free:
            allowed = np.ones(len(logits), bool)
            allowed[self._grammars.end_tokens] = False
        elif self._is_thinking or self._matcher is None:
            return logits
        else:
            allowed = self._by_the_grammar(self._matcher)
            for token in (self._thinking_token, self._call_token):
                if token is not None:
                    allowed[token] = True
        return np.where(allowed, logits, -np.inf)

    def accept(self, token: int) -> None:
        self._tokens.append(token)
        if self._is_thinking or token == self._thinking_token:
            self._is_thinking = not self._ends_with(THINKING[1])
            self._thinking_token = None
            return
        if token == self._call_token:
            self._matcher = self._call
            self._forced = list(self._opening_tokens)
        self._thinking_token = None
        self._call_token = None
        if self._forced:
            self._forced.pop(0)
        elif self._may_start_a_bare_call:
            self._hold_a_bare_call(token)
        elif self._matcher is None:
            if self._call and self._opening and self._ends_with(self._opening):
                self._matcher = self._call.deep_copy()
        else:
            self._matcher.consume_token(token)
            if self._allows_more_calls and self._matcher.is_stopped() and not self._matcher.is_error():
                self._matcher = None

    def _hold_a_bare_call(self, token: int) -> None:
        """Where calls have no opening mark, an answer that starts as a JSON object is one."""
        start = self._tokenizer.decode([token]).strip()
        if not start:
            return
        self._may_start_a_bare_call = False
        if self._call and start in ("{", '{"'):
            self._allows_more_calls = False
            self._matcher = self._call.deep_copy()
            self._matcher.consume_tokens(self._grammars.tokens_of(start))

    def _by_the_grammar(self, matcher: "LLMatcher") -> Array:
        size = self._grammars.vocab_size
        if self._forced:
            forced: Array = np.arange(size) == self._forced[0]
            return forced
        allowed = np.frombuffer(matcher.compute_logit_bias(), np.uint8)[:size] > 0
        if matcher.is_error():
            raise InputError(f"the schema could not be followed to its end: {_reason(matcher)}.", "simplify the schema")
        return allowed

    def _ends_with(self, mark: str) -> bool:
        return self._tokenizer.decode(self._tokens[-_TOKENS_IN_A_MARK:], with_special=True).rstrip().endswith(mark)
