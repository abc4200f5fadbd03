"""The figures of language models that zoo.py lacks: sharing, resuming, speed, drafts, and other tools beside Inlay.

python benchmarks/llm.py WORK [SECTION...] --text FILE [--prompts FILE] [--olive SCRIPT]

WORK is the zoo's folder. Its bundles are used, and those that are missing are built there.
SCRIPT takes a folder and the text, runs Olive, and prints each pass's seconds and GiB, then "olive: ... KL x".
"""

import argparse
import itertools
import os
import re
import shutil
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np
import onnx_ir as ir

from inlay import Session
from inlay.backends.qnn.compile import compile_apart
from inlay.backends.qnn.estimate import estimate_graph
from inlay.backends.qnn.spec import stand_in_for
from inlay.backends.registry import Target, chip_of, loader_for
from inlay.bundle.folder import Bundle
from inlay.graph.builder import GraphBuilder
from inlay.graph.encodings import Encoding
from inlay.graph.store import WeightStore
from inlay.load.models.llm import open_llm
from inlay.models.reference import FloatModel
from inlay.quantize.decoder.table import DecoderTable
from inlay.tasklib.decoders.corpus import first_tokens, read_plain_text, read_prompts
from inlay.tasklib.decoders.scoring import Passage, compare, cut_passages, score
from inlay.tasklib.decoders.verify import load_for_scoring
from inlay.tasklib.generation.loading import static_model
from inlay.tasklib.generation.sequence import TokenSequence
from inlay.tasklib.generation.settings import settings_of
from inlay.tasks.text_generation.draft_count import TOKENS_AN_ANSWER
from measure import INLAY, inlay
from stock_rounding import RoundedByOnnxRuntime
from zoo import Row, Zoo, make_scorers, read_rows
from zoo_text import TEXT_TOKENS

ROWS = read_rows()
SMALL_ROWS = {"w8a16": ROWS["smol135"], "w4a16": ROWS["smol135-w4"]}
LARGE_ROWS = {"w8a16": ROWS["smol1b7"], "w4a16": ROWS["smol1b7-w4"]}
SMALL = SMALL_ROWS["w8a16"].model
TARGET = SMALL_ROWS["w8a16"].target
PRECISIONS = tuple(SMALL_ROWS)
TIMED_ROUNDS = 5


class Figures:
    def __init__(self, arguments: argparse.Namespace) -> None:
        self.work = arguments.work.absolute()
        self.zoo = Zoo(self.work, make_scorers(self.work, arguments.text))
        self.text = arguments.text
        self.prompts = arguments.prompts
        self.olive_script = arguments.olive
        self.precisions = arguments.precision or PRECISIONS

    def bundle_folder(self, row: Row) -> Path:
        self.zoo.built(row)
        return self.zoo.bundle_folder(row)

    def sharing(self) -> None:
        row = SMALL_ROWS["w8a16"]
        shared = self.zoo.built(row)["bytes"]["binaries"]
        bundle = Bundle.open(self.bundle_folder(row))
        with tempfile.TemporaryDirectory() as scratch:
            for stage in itertools.chain(*bundle.manifest.binaries.values()):
                compile_apart(bundle.folder / stage.portable, Path(scratch), chip_of(bundle), lambda _: None)
            apart = sum(path.stat().st_size for path in Path(scratch).glob("*.bin"))
        print(f"shared {shared / 1e6:.1f} MB, compiled apart {apart / 1e6:.1f} MB: {shared / apart:.3f}")

    def onnxruntime(self) -> None:
        source = open_llm(SMALL)
        ids = first_tokens(source.tokenizer, read_plain_text(self.text), TEXT_TOKENS + 1)
        passages = cut_passages(ids, source.tokenizer.opening, 1024, TEXT_TOKENS)
        sequences = [passage.tokens for passage in passages]
        ours = FloatModel(RoundedByOnnxRuntime(source.weights())).logits(sequences)
        theirs = FloatModel(source.weights()).logits(sequences)
        following = []
        for passage in passages:
            following += passage.following
        comparisons = [compare(*row) for row in zip(ours, theirs, following, strict=True)]
        kl, top1, loss, _ = np.mean(comparisons, axis=0)
        print(f"ONNX Runtime's 4 bits: KL {kl:.4f}, top-1 {top1:.1%}, perplexity {np.exp(loss):.2f}")

    def cycles(self) -> None:
        rate = cycles_a_byte()
        print(f"reading memory costs {rate * 1000:.1f} cycles a kB")
        for precision, row in SMALL_ROWS.items():
            folder = self.bundle_folder(row)
            cost = self.zoo.measure(row, "cycles")["estimate"]
            llm = settings_of(Bundle.open(folder))
            cache = llm.cache_bytes(llm.context_length)
            once = (folder / "portable/weights.data").stat().st_size + cache
            steps = []
            for kind in ("prefill", "decode"):
                cycles = cost[f"{kind}_cycles"]
                milliseconds = cost[f"{kind}_ms"]
                read = cost[f"{kind}_bytes_read"]
                steps.append(f"{kind} {cycles / 1e6:.2f} M cycles, {milliseconds:.2f} ms, {read / 1e6:.1f} MB read")
            print(f"{precision}: {'; '.join(steps)}; {once / 1e6:.1f} MB read once {once * rate / 1e6:.2f} M cycles")

    def speed(self) -> None:
        for precision in self.precisions:
            row = SMALL_ROWS[precision]
            speeds = sorted(tokens_a_second(self.bundle_folder(row)) for _ in range(TIMED_ROUNDS))
            print(
                f"{row.name}: {np.median(speeds):.1f} tokens/s on the reference CPU, "
                f"from {speeds[0]:.1f} to {speeds[-1]:.1f}"
            )
            self.time_verify(row)

    def time_verify(self, row: Row) -> None:
        report, seconds, peak = inlay("verify", self.bundle_folder(row), "--text", self.text, "--on", "cpu")
        print(f"  verify: {report['tokens']:,} tokens in {seconds:.0f} s and {peak / 2**30:.2f} GiB")

    def drafts(self) -> None:
        assert self.prompts, "this section needs --prompts"
        for precision in self.precisions:
            row = SMALL_ROWS[precision]
            self.show_bench(row, with_prompts=True)
            show_agreement(self.bundle_folder(row), self.prompts)

    def large(self) -> None:
        assert self.prompts, "this section needs --prompts"
        for precision in self.precisions:
            row = LARGE_ROWS[precision]
            self.show_bench(row, with_prompts=precision == "w4a16")
            answer, seconds, peak = inlay("run", self.bundle_folder(row), "--prompt", "What is the capital of France?")
            print(f"  run: {answer['text']!r} in {seconds:.0f} s and {peak / 2**30:.2f} GiB")
            self.time_verify(row)

    def show_bench(self, row: Row, *, with_prompts: bool) -> None:
        if with_prompts:
            report, _, _ = inlay("bench", self.bundle_folder(row), "--prompts", self.prompts)
        else:
            report = self.zoo.measure(row, "cycles")
        cost = report["estimate"]
        print(
            f"{row.name}: a draft of {report['draft_length']} takes {cost['draft_cycles'] / 1e6:.2f} M cycles; "
            f"{cost['bytes_crossing']['decode'] / 1e6:.1f} MB cross in a decode step"
        )
        if not with_prompts:
            return
        for name, group in {**report["drafting"]["groups"], "all": report["drafting"]}.items():
            cycles = group["cycles_per_token"]
            print(
                f"  {name}: {group['tokens_per_step']:.2f} tokens a step, {cycles / 1e6:.2f} M cycles a token "
                f"({cycles / cost['decode_cycles']:.2f} of a decode step), "
                f"{group['host_ms_per_token']:.2f} ms of the host's"
            )

    def resume(self) -> None:
        row = SMALL_ROWS["w8a16"]
        whole = Bundle.open(self.bundle_folder(row))
        folder = self.work / "resumed"
        shutil.rmtree(folder, ignore_errors=True)
        arguments = "build", *row.build_arguments, "-o", folder
        with tempfile.TemporaryDirectory(dir=self.work) as cache:
            os.environ["INLAY_CACHE_DIR"] = cache
            with subprocess.Popen([*INLAY, *arguments]) as build:
                while build.poll() is None and not list(Path(cache).rglob("layer14.npz")):
                    time.sleep(0.05)
                build.kill()
            for attempt in ("after the kill", "once more"):
                report, wall, _ = inlay(*arguments)
                same = Bundle.open(folder).manifest.files == whole.manifest.files
                print(f"{attempt}: {report['reused_steps']} steps reused, {wall:.0f} s, the same files: {same}")

    def olive(self) -> None:
        assert self.olive_script, "this section needs --olive"
        shutil.rmtree(self.work / "olive" / "cache", ignore_errors=True)
        command = ["bash", self.olive_script, self.work / "olive", self.text]
        printed = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
        passes = re.findall(r"^(\S+) +([\d.]+) s +([\d.]+) GiB", printed, re.MULTILINE)
        compiles = ["context" in name.lower() for name, _, _ in passes]
        compiler = compiles.index(True)
        theirs = {
            "seconds before the compiler": sum(float(seconds) for _, seconds, _ in passes[:compiler]),
            "seconds in all": sum(float(seconds) for _, seconds, _ in passes),
            "peak GiB": max(float(peak) for *_, peak in passes),
            "KL": float(re.findall(r"^olive: .*KL ([\d.]+)", printed, re.MULTILINE)[0]),
        }
        row = SMALL_ROWS["w4a16"]
        report = self.zoo.built(row, again=True)  # Both tools are timed in the same run.
        source = open_llm(SMALL)
        # These are the tokens that Olive's script scores.
        ids = source.tokenizer.encode(self.text.read_text(encoding="utf-8")[-20000:])
        passages = [Passage(ids[start : start + 256], ids[start + 1 : start + 257]) for start in range(0, 1024, 256)]
        bundle = Bundle.open(self.bundle_folder(row))
        model = static_model(settings_of(bundle), load_for_scoring(loader_for(bundle), "cpu"))
        scores = score(model, source.reference(), passages, 8)
        print(f"{printed}Inlay's perplexity {scores.perplexity:.2f}, float {scores.reference_perplexity:.2f}")
        wall = report["wall_seconds"]
        before_compiler = wall - report["seconds"]["compile"] - report["seconds"]["write the bundle"]
        ours = before_compiler, wall, report["peak_bytes"] / 2**30, scores.overall.kl
        for (name, figure), our in zip(theirs.items(), ours, strict=True):
            print(f"{name}: Inlay {our:.4g}, Olive {figure:.4g}, ratio {our / figure:.2f}")


def tokens_a_second(folder: Path) -> float:
    return inlay("bench", folder, "--on", "cpu")[0]["timings"][0]["tokens_per_second"]


def greedy_answers(folder: Path, prompts: list, *, drafts: bool) -> list:
    with Session(folder, on="cpu", drafts=drafts) as session:
        answers = [session.generate(prompt, max_tokens=TOKENS_AN_ANSWER, temperature=0) for prompt in prompts]
        for answer in answers:
            "".join(answer)
    return answers


def show_agreement(folder: Path, prompts: Path) -> None:
    """Compare greedy answers with drafts and without. Where they part, give the gap between the two tokens."""
    asked = []
    for group in read_prompts(prompts).values():
        asked += group
    without_drafts = greedy_answers(folder, asked, drafts=False)
    with_drafts = greedy_answers(folder, asked, drafts=True)
    different = []
    for plain, drafted in zip(without_drafts, with_drafts, strict=True):
        if plain.tokens != drafted.tokens:
            different.append((plain, drafted))
    print(f"  {len(asked) - len(different)} of {len(asked)} answers with drafts equal plain decoding's")
    bundle = Bundle.open(folder)
    for plain, drafted in different:
        agreements = [ours == theirs for ours, theirs in itertools.zip_longest(plain.tokens, drafted.tokens)]
        place = agreements.index(False)
        sequence = TokenSequence(static_model(settings_of(bundle), load_for_scoring(loader_for(bundle), "cpu")))
        *_, logits = sequence.prefill(plain.prompt_tokens)
        for token in plain.tokens[:place]:
            logits = sequence.decode(token)
        second, first = np.sort(logits[0])[-2:]
        print(f"    one parts at token {place}, where the two best logits are {first - second:.4f} apart")


def cycles_a_byte() -> float:
    """The slope between two products of one row with a large matrix, which do little but read it."""
    cycles = []
    sizes = (4096, 8192)
    with tempfile.TemporaryDirectory() as scratch:
        for outputs in sizes:
            graph = GraphBuilder("read")
            store = WeightStore(Path(scratch) / "weights")
            store.add("w", np.random.default_rng(0).integers(-127, 128, (2048, outputs), np.int8))
            store.add("w/scale", np.full(outputs, 1e-3, np.float32))
            product = graph.op("MatMul", "y", graph.input("x", [1, 1, 2048]), graph.weight("w", [2048, outputs]))
            graph.output(product, [1, 1, outputs])
            table = DecoderTable(open_llm(SMALL).config, store)
            table.encodings |= dict.fromkeys("xy", Encoding.uint16(-8, 8))
            model = graph.model()
            table.quantize_graph(model)
            path = Path(scratch) / "read.onnx"
            ir.save(model, path)
            cycles.append(estimate_graph(path, stand_in_for(Target.load(TARGET)), lambda _: None).cycles)
    return (cycles[1] - cycles[0]) / (2048 * (sizes[1] - sizes[0]))


SECTIONS = ("olive", "speed", "sharing", "resume", "onnxruntime", "cycles", "drafts", "large")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("work", type=Path)
    parser.add_argument("sections", nargs="*", help=", ".join(SECTIONS))
    parser.add_argument("--text", type=Path, required=True)
    parser.add_argument("--prompts", type=Path)
    parser.add_argument("--precision", choices=PRECISIONS, action="append", help="for speed, drafts, large")
    parser.add_argument("--olive", type=Path)
    arguments = parser.parse_args()
    if unknown := set(arguments.sections) - set(SECTIONS):
        parser.error(f"there is no section {unknown.pop()}")
    arguments.work.mkdir(parents=True, exist_ok=True)
    figures = Figures(arguments)
    needs = {"olive": arguments.olive, "drafts": arguments.prompts, "large": arguments.prompts}
    for section in arguments.sections or [name for name in SECTIONS if needs.get(name, True)]:
        print(f"== {section}", flush=True)
        getattr(figures, section)()


if __name__ == "__main__":
    main()
