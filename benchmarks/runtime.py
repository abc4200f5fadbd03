"""What the runtime costs: `Session.run` over a bare ONNX Runtime call, and generation beside onnxruntime-genai.

python benchmarks/runtime.py [LLM_BUNDLE...]
"""

import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

import inlay
from inlay.backends.qnn.application.exported.chat import Chat
from inlay.pipeline.export import export
from tests.support.networks import build, first_sample, perceptron, saved

TOKENS = 48
ANSWERS = 7


def median_seconds(first: Callable[[int], object], second: Callable[[int], object], times: int) -> list[float]:
    """The two take turns, so that a change in the machine's load slows both alike."""
    seconds = [], []
    for turn in range(times + 1):
        for work, taken in zip((first, second), seconds, strict=True):
            started = time.perf_counter()
            work(turn)
            taken.append(time.perf_counter() - started)
    return [statistics.median(taken[1:]) for taken in seconds]


def overhead(bundle: str, sample: dict, on: str, power: str | None) -> None:
    with inlay.Session(bundle, on=on) as session:
        bare = session._graphs[0]._session  # This is the very graph that the session runs.
        ours, theirs = median_seconds(
            lambda _: session.run(sample, power=power), lambda _: bare.run(None, sample), 5000
        )
    how = f"{on}, changing the mode at every run" if power else on
    print(f"run on the {how}: {ours * 1e6:.0f} us, bare {theirs * 1e6:.0f} us, added {(ours - theirs) * 1e6:.0f} us")


def generation(bundle: str, scratch: Path) -> None:
    export(bundle, scratch / "cpu", "cpu")
    chat = Chat(scratch / "cpu")
    counts = []
    with inlay.Session(bundle, on="cpu") as session:

        def messages(turn: int) -> list[dict[str, str]]:
            return [{"role": "user", "content": f"Tell a story, {turn}."}]

        def ours(turn: int) -> None:
            # A new conversation has an empty cache, as genai has after a restart.
            answer = session.conversation().generate(messages(turn)[0]["content"], max_tokens=TOKENS)
            list(answer)
            counts.append(len(answer.tokens))

        def theirs(turn: int) -> None:
            chat.restart()
            counts.append(len(chat.ask(messages(turn), counts[-1])))

        our_seconds, their_seconds = median_seconds(ours, theirs, ANSWERS)
    assert counts[::2] == counts[1::2], "the two made different numbers of tokens"
    tokens = statistics.median(counts)
    rates = f"Inlay {tokens / our_seconds:.1f} tokens/s, genai {tokens / their_seconds:.1f}"
    print(f"{bundle}, on the reference CPU, prompt included: {rates}")


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        model = saved(lambda s: perceptron(s, rows=1, width=8), Path(scratch))
        bundle = build(model).output
        for on, power in (("cpu", None), ("emulator", None), ("emulator", "burst")):
            overhead(bundle, first_sample(model), on, power)
        for llm in sys.argv[1:]:
            generation(llm, Path(scratch))


if __name__ == "__main__":
    main()
