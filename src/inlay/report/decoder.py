"""A language model's results, as a person reads them."""

from inlay.report.speed import speed_paragraphs, speed_rows
from inlay.report.terminal import (
    Row,
    command,
    duration,
    memory_row,
    met_or_missed,
    paragraphs,
    size,
    table,
    time_taken,
    verdict_row,
)
from inlay.results import BenchResult, BuildResult, VerifyResult
from inlay.task_results import DecoderBench, DecoderBuild, DecoderScores, Drafting, Estimate

_WORST_LAYERS = 5


def build_summary(details: DecoderBuild, result: BuildResult) -> str:
    processor = result.backend.upper()
    sizes = result.bytes
    placement = "not known until it is compiled"
    device_files = size(sizes.device)
    next_step = command("inlay", "verify", result.output)
    if details.placement:
        nodes = details.placement
        placement = f"{nodes.npu_nodes:,} operators on the {processor}, {nodes.cpu_nodes} fell back to the CPU"
        binaries = "1 context binary" if details.parts == 1 else f"{details.parts} context binaries"
        device_files += f", with {binaries} of {size(sizes.binaries)}; {size(sizes.portable)} more are portable graphs"
    else:
        next_step += f", then on the device: {command('inlay', 'compile', result.output)}"

    time = time_taken(result.seconds)
    if result.reused_steps:
        time += f"; {result.reused_steps} steps came from the build cache"

    rows: list[Row] = [
        ("bundle", f"{result.output}, from {result.model} for the {processor} of {result.target}"),
        ("graphs", _graphs(details, result.precision)),
        ("placement", placement),
        ("CPU stages", ", ".join(details.cpu_stages)),
        ("device files", device_files),
    ]
    if result.memory:
        rows.append(memory_row(result.memory))
    rows += speed_rows(result.on_chip)
    rows.append(("sharing", _sharing(details, sizes.saved_by_sharing)))
    for sentence in details.repairs:
        rows.append(("repair", sentence))
    rows += [
        ("time", time),
        ("log", result.log),
        ("next", next_step),
        verdict_row(result.verdict, result.verdict_reason),
    ]
    return table(rows)


def _graphs(details: DecoderBuild, precision: str) -> str:
    text = precision
    if details.bits_per_weight:
        text += f" at {details.bits_per_weight:.2f} bits a weight"
    contexts = " and ".join(f"{length:,}" for length in details.context_lengths)
    text += f", context {contexts}, prefill {details.prefill_length}"
    if details.draft_length:
        text += f", drafts of {details.draft_length}"
    return text


def _sharing(details: DecoderBuild, bytes_saved: int | None) -> str:
    if bytes_saved:
        return f"{size(bytes_saved)} saved: prefill and decode use one copy of the weights"
    if details.prefill_length > 1 or len(details.context_lengths) > 1:
        return "prefill and decode share one context"
    return "there is only one graph"


def verify_summary(details: DecoderScores, result: VerifyResult) -> str:
    change = details.perplexity / details.reference_perplexity - 1
    rows = [
        ("ran", result.ran),
        ("reference", result.reference),
        ("text", f"{details.tokens:,} tokens of {details.text}"),
        ("KL", f"{details.kl:.4f}"),
        ("top-1", f"{details.top1:.1%} agree"),
        ("perplexity", f"{details.perplexity:.2f}, against {details.reference_perplexity:.2f} ({change:+.2%})"),
    ]
    for name, graph in details.graphs.items():
        rows.append((name, f"KL {graph.kl:.4f}, top-1 {graph.top1:.1%}, on {graph.tokens:,} of the tokens"))
    if result.passed is not None:
        rows.append(("--max-kl", f"{details.max_kl:g} is {met_or_missed(result.passed)}"))
    parts = [table(rows)]

    if details.layers:
        layers = [("error enters", "KL, estimated", "worst tensor", "cause", "its KL")]
        for layer in details.layers[:_WORST_LAYERS]:
            tensor = layer.tensors[0]
            layers.append((layer.name, f"{layer.kl:.5f}", tensor.name, tensor.cause, f"{tensor.kl:.5f}"))
        parts.append(table(layers))
    parts.append(table([verdict_row(result.verdict, result.verdict_reason)]))
    return paragraphs(parts)


def bench_summary(details: DecoderBench, result: BenchResult) -> str:
    rows: list[Row] = [("estimate", "cycles", "bytes read", "in and out")]
    for length, cost in details.shorter_contexts.items():
        rows += _step_rows(details, cost, f", context {length:,}")
    if details.shorter_contexts:
        rows += _step_rows(details, details.estimate, f", context {details.context_length:,}")
    else:
        rows += _step_rows(details, details.estimate, "")

    parts = [*speed_paragraphs(result.on_chip), table(rows)]
    if result.memory:
        parts.append(table([memory_row(result.memory)]))
    parts.append(f"{result.note} The cache is {size(details.estimate.cache_bytes)} of what goes in.")
    if details.drafting:
        parts += _drafting_summary(details.drafting)
    return paragraphs(parts)


def _step_rows(details: DecoderBench, cost: Estimate, context: str) -> list[Row]:
    window = details.prefill_length
    crossing = cost.bytes_crossing
    rows: list[Row] = [
        (
            f"prefill window of {window}{context}",
            _cycles(cost.prefill_cycles),
            size(cost.prefill_bytes_read),
            size(crossing["prefill"]),
        ),
        (
            f"decoded token{context}",
            _cycles(cost.decode_cycles),
            size(cost.decode_bytes_read),
            size(crossing["decode"]),
        ),
    ]
    if "draft" in crossing:
        rows.append(
            (
                f"draft of {details.draft_length}{context}",
                _cycles(cost.draft_cycles),
                size(cost.draft_bytes_read or 0),
                size(crossing["draft"]),
            )
        )
    return rows


def _cycles(cycles: int | None) -> str:
    if not cycles:
        return "-"
    if cycles < 1e5:
        return f"{cycles:,}"
    return f"{cycles / 1e6:.2f} M"


def _drafting_summary(drafting: Drafting) -> list[str]:
    rows = [("prompts", "tokens", "tokens a step", "cycles a token", "host a token")]
    for name, group in [*drafting.groups.items(), ("all", drafting)]:
        cycles = "-"
        if group.cycles_per_token:
            cycles = f"{group.cycles_per_token / 1e6:.2f} M"
        rows.append(
            (name, f"{group.tokens:,}", f"{group.tokens_per_step:.2f}", cycles, duration(group.host_ms_per_token))
        )
    return [
        table(rows),
        "The steps were counted on the reference CPU. The cycles are the estimate's, and the host is this machine.",
    ]
