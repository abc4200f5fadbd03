"""Chat with the model of this folder through onnxruntime-genai: `python chat.py [QUESTION]...`.

Each question is one turn. With none, they are read from the standard input, one a line.
"""

import contextlib
import itertools
import json
import math
import os
import sys
from collections.abc import Iterator
from pathlib import Path

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # This must come before the import.
import onnxruntime_genai as og  # type: ignore[import-untyped]


class Chat:
    def __init__(self, folder: Path, **search: float) -> None:
        """`search` overrides the model's own sampling in genai_config.json: `do_sample=False` is greedy."""
        self.search = search
        config = json.loads((folder / "genai_config.json").read_text(encoding="utf-8"))["model"]
        self.context_length = config["context_length"]
        self.window = config["decoder"]["sliding_window"]["window_size"]
        ends = config.get("eos_token_id", [])
        self.end_tokens = ends if isinstance(ends, list) else [ends]
        if config["decoder"]["session_options"]["provider_options"]:
            import onnxruntime_qnn

            provider = onnxruntime_qnn.get_library_path()
            os.environ["ADSP_LIBRARY_PATH"] = str(Path(provider).parent)
            og.register_execution_provider_library("QNNExecutionProvider", provider)
        # On Windows, Qualcomm's provider fails on a path outside the system's code page.
        with contextlib.chdir(folder):
            self.model = og.Model(".")
            self.tokenizer = og.Tokenizer(self.model)
        added = json.loads((folder / "tokenizer.json").read_text(encoding="utf-8")).get("added_tokens", [])
        self.markers = [token["content"] for token in added if token["special"]]
        self.restart()

    def restart(self) -> None:
        """A pipeline cannot rewind, so a new generator is the way back."""
        params = og.GeneratorParams(self.model)
        params.set_search_options(**self.search)
        self.generator = og.Generator(self.model, params)
        self.cached: list[int] = []

    def prompt(self, messages: list[dict[str, str]]) -> list[int]:
        """genai's tokenizer would take a marker in a message for the template's own, such as the end of a turn."""
        for message, marker in itertools.product(messages, self.markers):
            if message["role"] == "user" and marker in message["content"]:
                raise ValueError(f"a question cannot hold {marker}, which the model takes for a control token")
        text = self.tokenizer.apply_chat_template(json.dumps(messages), add_generation_prompt=True)
        return [int(token) for token in self.tokenizer.encode(text)]

    def ask(self, messages: list[dict[str, str]], max_tokens: int = 200) -> list[int]:
        return self.continue_from(self.prompt(messages), max_tokens)

    def continue_from(self, tokens: list[int], max_tokens: int) -> list[int]:
        return list(itertools.islice(self.answer(tokens), max_tokens))

    def answer(self, tokens: list[int]) -> Iterator[int]:
        """The answer to the whole conversation so far. Only what the cache lacks is read."""
        new = tokens[len(self.cached) :]
        if not new or tokens[: len(self.cached)] != self.cached or not self.fits(new):
            self.restart()
            new = tokens
        if not self.fits(new):
            raise ValueError("the conversation does not fit the context")
        if self.window == 1 and len(tokens) == 1:
            raise ValueError("at a prefill length of 1, genai crashes on a first prompt of one token")
        self.generator.append_tokens(new)
        self.cached = list(tokens)
        answer: list[int] = []
        while not self.is_full():
            self.cached += answer[-1:]  # A sampled token enters the cache only as the next one is asked for.
            self.generator.generate_next_token()
            token = int(self.generator.get_next_tokens()[0])
            if token in self.end_tokens:
                break
            answer.append(token)
            yield token

    def is_full(self) -> bool:
        return bool(self.generator.token_count() >= self.context_length)

    def fits(self, new: list[int]) -> bool:
        """genai pads an append to whole windows after it has checked the length, and can then overrun its buffer."""
        padded = math.ceil(len(new) / self.window) * self.window
        return bool(self.generator.token_count() + padded <= self.context_length)


def main() -> None:
    for stream in (sys.stdin, sys.stdout):
        stream.reconfigure(encoding="utf-8")  # type: ignore[union-attr]
    chat = Chat(Path(__file__).parent)
    messages = []
    for question in sys.argv[1:] or sys.stdin:
        messages.append({"role": "user", "content": question.rstrip("\n")})
        pieces = chat.tokenizer.create_stream()
        answer = ""
        try:
            for token in chat.answer(chat.prompt(messages)):
                piece = pieces.decode(token)
                answer += piece
                print(piece, end="", flush=True)
        except ValueError as error:
            sys.exit(f"error: {error}")
        print()
        if chat.is_full():
            sys.exit(f"error: the conversation has filled the context of {chat.context_length:,} tokens")
        messages.append({"role": "assistant", "content": answer})


if __name__ == "__main__":
    main()
