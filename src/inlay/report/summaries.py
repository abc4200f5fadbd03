"""The terminal text of any result."""

import dataclasses
import functools
from typing import Any

from inlay import results
from inlay.report import costs, network, predictions, terminal


@functools.singledispatch
def summary(result: Any) -> str:
    """The text of a result. A task with a result of its own gets a row for each field, unless it registers better."""
    return terminal.table(
        (name, str(value)) for name, value in dataclasses.asdict(result).items() if name != "warnings"
    )


summary.register(results.BenchResult, terminal.bench_summary)
summary.register(results.BuildResult, terminal.build_summary)
summary.register(results.CacheResult, terminal.cache_summary)
summary.register(results.DoctorResult, terminal.doctor_summary)
summary.register(results.MeasuredResult, terminal.measured_summary)
summary.register(results.ExportResult, terminal.export_summary)
summary.register(results.VerifyResult, terminal.verify_summary)
summary.register(results.CheckResult, network.check_summary)
summary.register(results.Comparison, network.comparison_summary)
summary.register(results.NetworkBenchResult, network.bench_summary)
summary.register(results.NetworkBuildResult, network.build_summary)
summary.register(results.NetworkRunResult, network.run_summary)
summary.register(results.NetworkVerifyResult, network.verify_summary)
summary.register(results.PredictionResult, predictions.prediction_summary)
summary.register(results.LayersResult, costs.layers_summary)
summary.register(results.SideBySide, costs.side_by_side_summary)
summary.register(results.TranscriptResult, predictions.transcript_summary)
