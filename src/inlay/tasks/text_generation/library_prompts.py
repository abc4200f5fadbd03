"""Hold the tokens of a bundle's prompts to those of `transformers`."""

import json
from collections.abc import Callable, Sequence
from datetime import datetime
from functools import partial

from inlay.backends.loader import Loader
from inlay.errors import InputError
from inlay.files import read_json_object
from inlay.load.models.llm import LlmSource, adapter_of
from inlay.load.models.source import CONFIG
from inlay.load.pytorch.library import Inquiry
from inlay.load.pytorch.questions import LibraryQuestion, LibraryReply
from inlay.measures import common_prefix_length
from inlay.models.tokenizer import Tokenizer
from inlay.models.tokenizer.files import FILES, TOKENIZER
from inlay.tasklib.program import Program
from inlay.verdicts import Judgement

_TEXTS = (
    "The Café Müller opened in 1984, and it's still there.",
    " def twice(x):\n\treturn  2 * x  # 12345.67\n\n京都 😀",
)
_TURNS = [
    {"role": "user", "content": "What is 12 times 34?"},
    {"role": "assistant", "content": "It's 408."},
    {"role": "user", "content": "Thanks! Now say it in Français."},
]
_CHATS = (_TURNS, [{"role": "system", "content": "Be brief."}, _TURNS[0]])
_ALSO_READ = ("added_tokens.json", "vocab.json", "merges.txt", "tokenizer.model")
_SHOWN_TOKENS = 4


class PromptComparison:
    def __init__(self, source: LlmSource) -> None:
        self._folder = source.source.folder
        adapter = adapter_of(source)
        if adapter and (adapter.source.folder / TOKENIZER).is_file():
            self._folder = adapter.source.folder

    def inquiry(self, program: Program) -> Inquiry:
        folder = self._folder
        question = LibraryQuestion(
            answerer="prompt_tokens",
            packages=("transformers",),
            path=str(folder.absolute()),
            details={"texts": _TEXTS, "chats": _CHATS},
        )
        files = [folder / name for name in (*FILES, *_ALSO_READ) if (folder / name).is_file()]
        # Of the config, only what chooses the tokenizer's class counts, so the models of a family share one reply.
        config = {}
        if (folder / CONFIG).is_file():
            config = read_json_object(folder / CONFIG)
        return Inquiry(question, files, facts=(config.get("model_type"), config.get("tokenizer_class")))

    def findings(self, program: Program, reply: LibraryReply, loader: Loader) -> list[Judgement]:
        tokenizer = Tokenizer.from_bundle(loader.bundle.folder)
        prompts: list[tuple[str, Callable[[], list[int]], list[int]]] = []
        for messages, chat in zip(_CHATS, reply.values["chats"], strict=True):
            if chat is not None:
                # The reply may come from the cache, and be days old.
                then = datetime.fromisoformat(chat["time"])
                encode_chat = partial(tokenizer.encode_chat, messages, open_answer=True, now=then)
                prompts.append(("a chat", encode_chat, chat["tokens"]))
        for text, expected in zip(_TEXTS, reply.values["texts"], strict=True):
            prompts.append(("a plain text", partial(_plain_tokens, tokenizer, text), expected))

        for kind, encode, expected in prompts:
            try:
                ours = encode()
            except InputError as error:
                return [_fault(f"Inlay refuses {kind} that transformers takes: {error.cause}")]
            if ours != expected:
                place = common_prefix_length(ours, expected)
                return [
                    _fault(
                        f"The tokens of {kind} differ from those of transformers: from token {place}, the bundle has "
                        f"{_spelled(tokenizer, ours[place:])}, and the library {_spelled(tokenizer, expected[place:])}."
                    )
                ]
        reason = f"The tokens of {len(prompts)} prompts are those of transformers"
        if reply.values["has_own_split"]:
            reason += ", once it splits text as the model's tokenizer.json says"
        return [Judgement("good", f"{reason}.")]


def _plain_tokens(tokenizer: Tokenizer, text: str) -> list[int]:
    return tokenizer.opening + tokenizer.encode(text)


def _spelled(tokenizer: Tokenizer, tokens: Sequence[int]) -> str:
    shown = list(tokens[:_SHOWN_TOKENS])
    return f"{shown} ({json.dumps(tokenizer.decode(shown, with_special=True), ensure_ascii=False)})"


def _fault(what: str) -> Judgement:
    advice = "Save the tokenizer again with `AutoTokenizer`'s `save_pretrained`; if that does not help, report it."
    return Judgement("doubtful", f"{what} {advice}")
