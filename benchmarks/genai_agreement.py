"""Check that stock onnxruntime-genai, on a bundle's CPU export, gives Inlay's own greedy tokens.

python benchmarks/genai_agreement.py BUNDLE...

Here Inlay runs the graphs as they are written, as genai does. Its reference CPU's integer products round differently.
"""

import json
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from unittest import mock

import inlay
from inlay.backends.cpu import shared_weights
from inlay.backends.cpu.onnx_session import open_on_cpu
from inlay.backends.qnn.application.exported.chat import Chat
from inlay.backends.registry import loader_for
from inlay.bundle.folder import Bundle
from inlay.tasklib.generation.loading import static_model
from inlay.tasklib.generation.sequence import TokenSequence
from inlay.tasklib.generation.settings import settings_of

MAX_TOKENS = 32
TURNS = ("What is the capital of France?", "Which river runs through it?", "Name one museum there.")
FILLER = "the quick brown fox ran past the old mill and down to the river where it stopped to drink"


def command(*arguments: object) -> dict:
    words = [sys.executable, "-m", "inlay", *map(str, arguments), "--json"]
    return json.loads(subprocess.run(words, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, check=True).stdout)


def prompt_of_length(session: inlay.Session, tokens: int) -> str:
    """A request that is exactly this long once it is in the chat template."""
    words = ["Repeat this:", *FILLER.split() * tokens]
    for count in range(1, len(words)):
        prompt = " ".join(words[:count])
        if len(session.generate(prompt).prompt_tokens) == tokens:
            return prompt
    sys.exit(f"No prompt has exactly {tokens} tokens.")


def comparisons(bundle: Path) -> Iterator[tuple[str, list[int], list[int]]]:
    """Each case's name, Inlay's tokens and genai's."""
    with tempfile.TemporaryDirectory() as scratch, inlay.Session(bundle, on="cpu") as session:
        command("export", bundle, "-o", Path(scratch) / "cpu", "--for", "cpu")
        chat = Chat(Path(scratch) / "cpu", do_sample=False, repetition_penalty=1.0)
        for length in (chat.window * 3 // 4, chat.window, chat.window * 3 + 5):
            prompt = prompt_of_length(session, length)
            answer = session.generate(prompt, max_tokens=MAX_TOKENS, temperature=0, repetition_penalty=1)
            "".join(answer)
            chat.restart()
            theirs = chat.ask([{"role": "user", "content": prompt}], MAX_TOKENS)
            yield f"a prompt of {length} tokens", answer.tokens, theirs
        history = []
        for number, question in enumerate(TURNS, start=1):
            history.append({"role": "user", "content": question})
            answer = session.generate(history, max_tokens=MAX_TOKENS, temperature=0, repetition_penalty=1)
            text = "".join(answer)
            chat.restart()
            yield f"chat turn {number}, read afresh", answer.tokens, chat.ask(history, MAX_TOKENS)
            history.append({"role": "assistant", "content": text})
        yield from turns_on_one_cache(bundle, chat)


def turns_on_one_cache(bundle: Path, chat: Chat) -> Iterator[tuple[str, list[int], list[int]]]:
    """Prefill and decode round differently, which can turn a near tie. So here both sides keep their cache."""
    opened = Bundle.open(bundle)
    sequence = TokenSequence(static_model(settings_of(opened), loader_for(opened).load("cpu")))
    history = []
    chat.restart()
    for number, question in enumerate(TURNS, start=1):
        history.append({"role": "user", "content": question})
        theirs = chat.ask(history, MAX_TOKENS)
        ours = []
        prompt = chat.tokenizer.encode(chat.tokenizer.apply_chat_template(json.dumps(history))).tolist()
        *_, logits = sequence.prefill(prompt[sequence.length :])
        while (token := int(logits[-1].argmax())) not in chat.end_tokens:
            ours.append(token)
            if len(ours) == MAX_TOKENS:
                break
            logits = sequence.decode(token)
        yield f"chat turn {number}, on one cache", ours, theirs
        history.append({"role": "assistant", "content": chat.tokenizer.decode(theirs)})


@mock.patch.object(shared_weights, "open_sharing_weights", lambda paths: list(map(open_on_cpu, paths)))
def main() -> None:
    agreed = True
    for folder in sys.argv[1:]:
        for name, ours, theirs in comparisons(Path(folder)):
            outcome = "equal"
            if ours != theirs:
                outcome = f"DIFFER {ours} {theirs}"
                agreed = False
            print(f"{folder}: {name}: {len(ours)} tokens, {outcome}")
    sys.exit(0 if agreed else 1)


if __name__ == "__main__":
    main()
