"""Serve a language model, an embedder, a reranker and Whisper on one port, and call them as an application does.

python benchmarks/server.py FOLDER --recording SPEECH.wav [--clients 40] [--rounds 6]

The bundles that FOLDER lacks are built there first.
"""

import argparse
import collections
import contextlib
import statistics
import sys
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from measure import inlay
from tests.support.agent_sdk import run_agent
from tests.support.clients import accepted, openai, post, serving
from tests.support.crowd import as_json, crowd, every_kind_of_request

MODELS = {
    "granite": "ibm-granite/granite-4.0-350m",
    "embedder": "sentence-transformers/all-MiniLM-L6-v2",
    "reranker": "cross-encoder/ms-marco-MiniLM-L6-v2",
    "ears": "openai/whisper-tiny",
}
QUESTIONS = ["What is the weather in Oslo?", "Why does bread rise?"]
PASSAGES = [
    "Yeast gives off a gas, which the dough traps.",
    "It is snowing in Norway's capital.",
    "Tides follow the moon.",
]
MOST_GROWTH = 0.05


def agent_calls_its_tool(port: int, *, streams: bool, **options: str) -> bool:
    cities = []

    def get_weather(city: str) -> str:
        """Give the weather in a city."""
        cities.append(city)
        return "It is snowing, at -7 degrees."

    result = run_agent(port, QUESTIONS[0], get_weather, streams=streams, **options)
    print(f"agent, {streams=}, {options}: called for {cities}, and said {result.final_output!r}", flush=True)
    return cities == ["Oslo"] and "snow" in result.final_output


def milliseconds_of_an_embedding(port: int) -> float:
    ask = as_json("/v1/embeddings", model="embedder", input=QUESTIONS[0])
    times = []
    for _ in range(20):
        started = time.perf_counter()
        assert ask.answer(port)[0] == 200
        times.append(1000 * (time.perf_counter() - started))
    return statistics.median(times)


def time_an_embedding_beside_long_answers(port: int) -> None:
    alone = milliseconds_of_an_embedding(port)
    essay = as_json("/v1/responses", model="granite", input="Write a long essay on the history of Rome.", stream=True)
    with contextlib.ExitStack() as stack:
        connections = [stack.enter_context(contextlib.closing(essay.send(port))) for _ in range(18)]
        stream = connections[0].getresponse()
        while b"output_text.delta" not in stream.readline():
            pass
        assert essay.answer(port)[0] == 429
        beside = milliseconds_of_an_embedding(port)
    print(f"an embedding: {alone:.0f} ms alone, and {beside:.0f} ms while long answers fill their queue", flush=True)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--recording", type=Path, required=True, help="A few seconds of speech.")
    parser.add_argument("--target", default="snapdragon-x-elite")
    parser.add_argument("--clients", type=int, default=40)
    parser.add_argument("--rounds", type=int, default=6)
    arguments = parser.parse_args()
    bundles = [arguments.folder / name for name in MODELS]
    for bundle in bundles:
        if not bundle.exists():
            inlay("build", MODELS[bundle.name], "--target", arguments.target, "-o", bundle)

    with serving(*bundles) as (port, server):
        for card in post(port, b"", "/v1/models", method="GET")[1]["data"]:
            accepted(openai.types.Model, card)
        calls = [agent_calls_its_tool(port, streams=streams) for streams in (False, True)]
        calls.append(agent_calls_its_tool(port, streams=False, model="granite", instructions="You are helpful."))

        asks = every_kind_of_request(MODELS, QUESTIONS, PASSAGES, arguments.recording.read_bytes(), max_tokens=12)
        sizes = {"clients": arguments.clients, "rounds": arguments.rounds, "requests_a_client": 2}
        rounds = []
        for state in crowd(port, server.pid, asks, **sizes, longest_stay=3):
            rounds.append(state)
            held = f"{state.resident_bytes / 2**20:,.0f} MiB  {state.descriptors} descriptors"
            print(f"round {len(rounds)}: {dict(sorted(state.outcomes.items()))}  {held}", flush=True)
        time_an_embedding_beside_long_answers(port)

    outcomes = sum((state.outcomes for state in rounds), collections.Counter())
    warm = rounds[len(rounds) // 4]
    growth = rounds[-1].resident_bytes / warm.resident_bytes - 1
    more_descriptors = rounds[-1].descriptors - warm.descriptors
    print(
        f"{dict(outcomes)}. After the first quarter, memory grew by {growth:.1%} and descriptors by {more_descriptors}."
    )
    return int(not all(calls) or outcomes["wrong"] > 0 or growth > MOST_GROWTH or more_descriptors > 0)


if __name__ == "__main__":
    sys.exit(main())
