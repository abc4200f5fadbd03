"""The terminal text of any result."""

import functools
from typing import Any

from inlay import results, task_results
from inlay.report import costs, decoder, housekeeping, network, placement, predictions
from inlay.report.documents import fields_of
from inlay.report.terminal import table


@functools.singledispatch
def summary(result: Any) -> str:
    return summary_by_section(result.details, result)


@functools.singledispatch
def summary_by_section(details: Any, result: Any) -> str:
    """A task with a section of its own gets a row for each field, unless it registers better."""
    rows = []
    for name, value in fields_of(result).items():
        if name != "warnings":
            rows.append((name, str(value)))
    return table(rows)


summary.register(results.CacheResult, housekeeping.cache_summary)
summary.register(results.DoctorResult, housekeeping.doctor_summary)
summary.register(results.ExportResult, housekeeping.export_summary)
summary.register(results.CheckResult, placement.check_summary)
summary.register(results.Comparison, placement.comparison_summary)
summary.register(results.LayersResult, costs.layers_summary)
summary.register(results.MeasuredResult, costs.measured_summary)
summary.register(results.SideBySide, costs.side_by_side_summary)

summary_by_section.register(task_results.DecoderBench, decoder.bench_summary)
summary_by_section.register(task_results.DecoderBuild, decoder.build_summary)
summary_by_section.register(task_results.DecoderScores, decoder.verify_summary)
summary_by_section.register(task_results.NetworkBench, network.bench_summary)
summary_by_section.register(task_results.NetworkBuild, network.build_summary)
summary_by_section.register(task_results.NetworkScores, network.verify_summary)
summary_by_section.register(task_results.SavedArrays, network.run_summary)
summary_by_section.register(task_results.SpeechBench, network.speech_bench_summary)
summary_by_section.register(task_results.SpeechScores, network.speech_verify_summary)
summary_by_section.register(task_results.ItemResults, predictions.prediction_summary)
summary_by_section.register(task_results.Transcripts, predictions.transcript_summary)
