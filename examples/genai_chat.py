"""Chat with an exported bundle through stock onnxruntime-genai: `python genai_chat.py FOLDER QUESTION...`.

Each question is one turn. It does the things that only the application can; docs/deploy.md says why.
"""

import json
import math
import sys
from pathlib import Path

import onnxruntime_genai as og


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

            og.register_execution_provider_library("QNNExecutionProvider", onnxruntime_qnn.get_library_path())
        self.model = og.Model(str(folder))
        self.tokenizer = og.Tokenizer(self.model)
        self.restart()

    def restart(self) -> None:
        """A pipeline cannot rewind, so a new generator is the way back."""
        params = og.GeneratorParams(self.model)
        params.set_search_options(**self.search)
        self.generator = og.Generator(self.model, params)
        self.cached: list[int] = []

    def ask(self, messages: list[dict[str, str]], max_tokens: int = 200) -> list[int]:
        prompt = self.tokenizer.apply_chat_template(json.dumps(messages), add_generation_prompt=True)
        return self.continue_from(self.tokenizer.encode(prompt).tolist(), max_tokens)

    def continue_from(self, tokens: list[int], max_tokens: int) -> list[int]:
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
        while len(answer) < max_tokens and self.generator.token_count() < self.context_length:
            self.cached += answer[-1:]  # A sampled token enters the cache only as the next one is asked for.
            self.generator.generate_next_token()
            token = int(self.generator.get_next_tokens()[0])
            if token in self.end_tokens:
                break
            answer.append(token)
        return answer

    def fits(self, new: list[int]) -> bool:
        """genai pads an append to whole windows after it has checked the length, and can then overrun its buffer."""
        padded = math.ceil(len(new) / self.window) * self.window
        return self.generator.token_count() + padded <= self.context_length


if __name__ == "__main__":
    chat = Chat(Path(sys.argv[1]))
    history = []
    for question in sys.argv[2:]:
        history.append({"role": "user", "content": question})
        history.append({"role": "assistant", "content": chat.tokenizer.decode(chat.ask(history))})
        print(history[-1]["content"])
