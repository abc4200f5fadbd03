"""Results as a person reads them. Everything is plain text, so a name with brackets is never taken for markup."""

import itertools
import shlex
import subprocess
import sys
from collections.abc import Iterable, Mapping, Sequence

from inlay.results import (
    BenchResult,
    BuildResult,
    CacheResult,
    DeviceMemory,
    DoctorResult,
    Drafting,
    ExportResult,
    MeasuredResult,
    VerifyResult,
)
from inlay.verdicts import Verdict

_WORST_LAYERS = 5


def printable(text: str) -> str:
    """Escape control characters, so that a name from a model cannot move the cursor or start a line."""
    return text if text.isprintable() else "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def table(rows: Iterable[Sequence[str]]) -> str:
    listed = [list(map(printable, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*listed, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in listed)


def verdict_row(verdict: Verdict, reason: str) -> tuple[str, str]:
    return "verdict", f"{verdict.upper() if verdict == 'wrong' else verdict}. {reason}"


def size(count: int) -> str:
    if count < 1000:
        return f"{count} bytes"
    return f"{count / 1e3:,.1f} kB" if count < 1e6 else f"{count / 1e6:,.1f} MB"


def duration(ms: float) -> str:
    return f"{ms:,.2f} ms" if ms >= 0.1 else f"{ms:.2g} ms"


def within(seconds: float) -> str:
    """The end of a sentence on how long something took, if that was long enough to measure."""
    return f" in {seconds:g} s" if seconds else ""


def time_taken(seconds: Mapping[str, float]) -> str:
    """The total, and the steps that took long enough to show."""
    steps = ", ".join(f"{name} {each:.0f} s" for name, each in seconds.items() if name != "total" and each > 0.5)
    total = f"{seconds['total']:.0f} s" if seconds["total"] > 0.5 else "under a second"
    return f"{total} ({steps})" if steps else total


def memory_rows(memory: DeviceMemory | None) -> list[tuple[str, str]]:
    if memory is None:
        return []
    parts = {
        "weights": memory.weights,
        "cache": memory.cache,
        "inputs and outputs": memory.inputs_and_outputs,
        "spill": memory.spill,
    }
    listed = ", ".join(f"{name} {size(count)}" for name, count in parts.items() if count)
    return [("device memory", f"{size(memory.total)} ({listed}); a process can map {size(memory.limit)}")]


def memory_paragraphs(memory: DeviceMemory | None) -> list[str]:
    return [table([row]) for row in memory_rows(memory)]


def command(*words: str) -> str:
    """A command that the user can paste into this system's shell."""
    return subprocess.list2cmdline(words) if sys.platform == "win32" else shlex.join(words)


def kibibytes(count: int | None) -> str:
    return "-" if count is None else f"{count / 1024:,.1f} KiB"


def targets_table(rows: Iterable[Mapping[str, str]]) -> str:
    """One table for each run of chips that have the same columns."""
    groups = itertools.groupby(rows, list)
    return "\n\n".join(table([headings, *(list(row.values()) for row in group)]) for headings, group in groups)


def build_summary(result: BuildResult) -> str:
    sizes = result.bytes
    chip = result.backend.upper()
    placement = "not known until it is compiled"
    device = size(sizes.device)
    next_step = command("inlay", "verify", result.output)
    if result.placement:
        placement = (
            f"{result.placement.npu_nodes:,} operators on the {chip}, {result.placement.cpu_nodes} fell back to the CPU"
        )
        binaries = "1 context binary" if result.parts == 1 else f"{result.parts} context binaries"
        device += f", with {binaries} of {size(sizes.binaries)}; {size(sizes.portable)} more are portable graphs"
    else:
        next_step += f", then on the device: {command('inlay', 'compile', result.output)}"
    sharing = (
        "prefill and decode share one context"
        if result.prefill_length > 1 or result.context_lengths[1:]
        else "there is only one graph"
    )
    if sizes.saved_by_sharing:
        sharing = f"{size(sizes.saved_by_sharing)} saved: prefill and decode use one copy of the weights"
    bits = f" at {result.bits_per_weight:.2f} bits a weight" if result.bits_per_weight else ""
    contexts = " and ".join(f"{length:,}" for length in result.context_lengths)
    windows = f"prefill {result.prefill_length}" + f", drafts of {result.draft_length}" * bool(result.draft_length)
    reused = f"; {result.reused_steps} steps came from the build cache" if result.reused_steps else ""
    rows = [
        ("bundle", f"{result.output}, from {result.model} for the {chip} of {result.target}"),
        ("graphs", f"{result.precision}{bits}, context {contexts}, {windows}"),
        ("placement", placement),
        ("CPU stages", ", ".join(result.cpu_stages)),
        ("device files", device),
        *memory_rows(result.memory),
        ("sharing", sharing),
        *(("repair", sentence) for sentence in result.repairs),
        ("time", time_taken(result.seconds) + reused),
        ("log", result.log),
        ("next", next_step),
        verdict_row(result.verdict, result.verdict_reason),
    ]
    return table(rows)


def cache_summary(result: CacheResult) -> str:
    held = f"{size(result.bytes)} in {result.entries} entries" if result.entries else "nothing"
    held += f", of at most {result.limit_bytes / 1e9:g} GB"
    freed = [("freed", size(result.freed_bytes))] if result.freed_bytes else []
    return table([("folder", result.folder), ("holds", held), *freed])


def export_summary(result: ExportResult) -> str:
    rows = [("exported", f"{result.output}, {size(result.bytes)}"), ("files", " ".join(result.files))]
    operators = [("operators", " ".join(result.operators))] if result.operators else []
    return table([*rows, *operators, ("next", result.next)])


def verify_summary(result: VerifyResult) -> str:
    change = result.perplexity / result.reference_perplexity - 1
    rows = [
        ("ran", result.ran),
        ("reference", result.reference),
        ("text", f"{result.tokens:,} tokens of {result.text}"),
        ("KL", f"{result.kl:.4f}"),
        ("top-1", f"{result.top1:.1%} agree"),
        ("perplexity", f"{result.perplexity:.2f}, against {result.reference_perplexity:.2f} ({change:+.2%})"),
        *(
            (name, f"KL {graph.kl:.4f}, top-1 {graph.top1:.1%}, on {graph.tokens:,} of the tokens")
            for name, graph in result.graphs.items()
        ),
    ]
    if result.passed is not None:
        rows.append(("--max-kl", f"{result.max_kl:g} is {'met' if result.passed else 'MISSED'}"))
    parts = [table(rows)]
    if result.layers:
        worst = [
            (layer.name, f"{layer.kl:.5f}", layer.tensors[0].name, layer.tensors[0].cause, f"{layer.tensors[0].kl:.5f}")
            for layer in result.layers[:_WORST_LAYERS]
        ]
        parts.append(table([("error enters", "KL, estimated", "worst tensor", "cause", "its KL"), *worst]))
    return "\n\n".join([*parts, table([verdict_row(result.verdict, result.verdict_reason)])])


def bench_summary(result: BenchResult) -> str:
    def row(name: str, tokens: int, cycles: int | None, ms: float | None, read: int, crossing: int) -> tuple[str, ...]:
        sizes = size(read), size(crossing)
        if not cycles or not ms:
            return name, "-", "-", "-", *sizes
        return (
            name,
            f"{cycles / 1e6:.2f} M" if cycles >= 1e5 else f"{cycles:,}",
            duration(ms),
            f"{tokens * 1000 / ms:,.0f}" if tokens else "-",
            *sizes,
        )

    window = result.prefill_length
    rows: list[tuple[str, ...]] = [("estimate", "cycles", "time", "tokens/s", "bytes read", "in and out")]
    for length, cost in {**result.shorter_contexts, result.context_length: result.estimate}.items():
        at = f", context {length:,}" if result.shorter_contexts else ""
        steps = {
            "prefill": (
                f"prefill window of {window}{at}",
                window,
                cost.prefill_cycles,
                cost.prefill_ms,
                cost.prefill_bytes_read,
            ),
            "decode": (f"decoded token{at}", 1, cost.decode_cycles, cost.decode_ms, cost.decode_bytes_read),
            "draft": (
                f"draft of {result.draft_length}{at}",
                0,
                cost.draft_cycles,
                cost.draft_ms,
                cost.draft_bytes_read or 0,
            ),
        }
        rows += [row(*steps[kind], crossing) for kind, crossing in cost.bytes_crossing.items()]
    cache = f"The cache is {size(result.estimate.cache_bytes)} of what goes in."
    memory = memory_paragraphs(result.memory)
    return "\n\n".join([table(rows), *memory, f"{result.note} {cache}", *_drafting_summary(result.drafting)])


def _drafting_summary(drafting: Drafting | None) -> list[str]:
    if drafting is None:
        return []
    rows = [
        (
            name,
            f"{each.tokens:,}",
            f"{each.tokens_per_step:.2f}",
            f"{each.cycles_per_token / 1e6:.2f} M" if each.cycles_per_token else "-",
            duration(each.host_ms_per_token),
        )
        for name, each in [*drafting.groups.items(), ("all", drafting)]
    ]
    return [
        table([("prompts", "tokens", "tokens a step", "cycles a token", "host a token"), *rows]),
        "The steps were counted on the reference CPU. The cycles are the estimate's, and the host is this machine.",
    ]


def measured_summary(result: MeasuredResult) -> str:
    is_llm = result.timings[0].graph is None
    header = ("power", *(("first token", "tokens/s") if is_llm else ("graph",)), "p50", "p90", "p99")
    rows = [
        (
            each.power,
            *((f"{each.first_token_ms:,.1f} ms", f"{each.tokens_per_second:,.1f}") if is_llm else (each.graph or "",)),
            *(f"{ms:,.3f} ms" for ms in (each.latency_ms.p50, each.latency_ms.p90, each.latency_ms.p99)),
        )
        for each in result.timings
    ]
    return "\n\n".join([table([header, *rows]), *memory_paragraphs(result.memory), f"Ran {result.ran}. {result.note}"])


def doctor_summary(result: DoctorResult) -> str:
    facts = [*result.machine.items(), ("log", result.log)]
    packages = [(name, version or "not installed") for name, version in result.packages.items()]
    abilities = [(each.name, "yes" if each.available else "NO", each.detail) for each in result.abilities]
    return "\n\n".join([table(facts), table(packages), table(abilities)])
