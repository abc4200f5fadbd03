"""The terminal text of any result."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from inlay import results
from inlay.report import network, terminal

_SUMMARIES: dict[type, Callable[[Any], str]] = {
    results.BenchResult: terminal.bench_summary,
    results.BuildResult: terminal.build_summary,
    results.CacheResult: terminal.cache_summary,
    results.DoctorResult: terminal.doctor_summary,
    results.MeasuredResult: terminal.measured_summary,
    results.ExportResult: terminal.export_summary,
    results.VerifyResult: terminal.verify_summary,
    results.CheckResult: network.check_summary,
    results.Comparison: network.comparison_summary,
    results.NetworkBenchResult: network.bench_summary,
    results.NetworkBuildResult: network.build_summary,
    results.NetworkRunResult: network.run_summary,
    results.NetworkVerifyResult: network.verify_summary,
}


def summary(result: object) -> str:
    return _SUMMARIES[type(result)](result)
