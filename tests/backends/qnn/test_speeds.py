"""The estimated speed on the named chip, in `build` and in `bench`."""

import csv
import dataclasses
import shutil

import pytest

import inlay
from inlay.backends.qnn import binaries
from inlay.backends.qnn.spec import Hexagon
from inlay.backends.qnn.speed_fit import GraphWork, stored_fit
from inlay.backends.qnn.speeds import HtpSpeeds
from inlay.backends.registry import built_in_targets
from inlay.backends.speeds import DecoderWork
from inlay.bundle.folder import Bundle
from inlay.pipeline.bench import bench
from inlay.pipeline.speed import on_chip
from inlay.report.speed import speed_rows
from inlay.report.summaries import summary
from inlay.results import OnChip, Ranged
from inlay.tasks.text_generation.costs import decoder_work
from tests.support import networks
from tests.support.language_models import CONTEXT, PREFILL
from tests.support.places import SHARED
from tests.support.stored_bundles import STORED

TIMINGS = SHARED / "data/devices/timings.csv"
X_ELITE = inlay.Target.load("snapdragon-x-elite")
QWEN3_1_7B = DecoderWork(
    context_length=4096,
    prefill_length=128,
    weight_bytes=1_409_286_144 // 2 + 311_164_928,
    cache_bytes=28 * 2 * 8 * 128 * 4096,
    layer_weights=1_409_286_144,
    scores=28 * 16 * 4096,
)


def large_perceptron(sketch):
    return networks.perceptron(sketch, rows=64, width=512)


def test_every_snapdragon_but_two_has_an_estimate_inside_its_range():
    chips = [chip for chip in built_in_targets() if isinstance(chip, Hexagon)]
    unlike_any = [chip for chip in chips if stored_fit().of_chip(chip) is None]
    assert [chip.name for chip in unlike_any] == ["snapdragon-888", "snapdragon-8cx-gen-3"]
    for chip in set(chips) - set(unlike_any):
        speed = HtpSpeeds(chip).of_decoder(QWEN3_1_7B)
        graph = stored_fit().graph_milliseconds(chip, GraphWork(3.0, 10**6), in_fp16=chip.fp16)
        for estimate in (graph, speed.tokens_per_second, speed.prefill_tokens_per_second):
            assert 0 < estimate.low < estimate.value < estimate.high, chip.name


@pytest.mark.skipif(not TIMINGS.exists(), reason="Qualcomm's measurements are not here")
def test_a_measured_decoder_lies_near_its_estimate_on_every_chip():
    with TIMINGS.open(newline="") as file:
        wanted = ("qwen3_1_7b", "geniex_qairt", "4096")
        rows = [row for row in csv.DictReader(file) if (row["model"], row["runtime"], row["context"]) == wanted]
    assert len(rows) == 6
    for row in rows:
        chip = X_ELITE.model_copy(update={"soc_model": int(row["soc_model"])})
        decoded, read = stored_fit().decoder_rates(chip, QWEN3_1_7B)
        assert decoded.value == pytest.approx(float(row["decode_tok_s"]), rel=0.15)
        assert read.value == pytest.approx(float(row["prefill_tok_s"]), rel=0.15)


def test_a_chip_that_was_not_measured_takes_a_like_ones_figures_with_a_wider_range_and_says_so():
    own = HtpSpeeds(inlay.Target.load("snapdragon-8-elite")).of_decoder(QWEN3_1_7B)
    unknown = X_ELITE.model_copy(update={"name": "mine", "soc_model": 4000, "htp_arch": 79})
    like = HtpSpeeds(unknown).of_decoder(QWEN3_1_7B)
    assert like.tokens_per_second.value == own.tokens_per_second.value
    assert like.tokens_per_second.low < own.tokens_per_second.low
    assert "on a like chip, snapdragon-8-elite" in like.note
    assert "like chip" not in own.note
    assert "language models on other chips" in HtpSpeeds(inlay.Target.load("qcs6490")).of_decoder(QWEN3_1_7B).note


def test_a_byte_of_cache_costs_more_than_a_byte_of_weights():
    def rate(**more):
        return stored_fit().decoder_rates(X_ELITE, dataclasses.replace(QWEN3_1_7B, **more))[0].value

    extra = 10**8
    assert (
        rate(cache_bytes=QWEN3_1_7B.cache_bytes + extra) < rate(weight_bytes=QWEN3_1_7B.weight_bytes + extra) < rate()
    )


def test_figures_are_shown_to_two_digits():
    shorter = OnChip("context 1,024", None, Ranged(154, 130, 182), Ranged(5230, 4410, 6200))
    assert speed_rows(OnChip("net", Ranged(0.2564, 0.17, 12.34), others=(shorter,))) == [
        ("estimated speed", "net: 0.26 ms (0.17 to 12)"),
        ("estimated speed", "context 1,024: 150 tokens/s (130 to 180); a prompt at 5,200 tokens/s (4,400 to 6,200)"),
    ]


def test_a_decoders_work_is_read_from_its_bundle(built):
    (work,) = decoder_work(Bundle.open(built.output))
    # The tiny model has 2 layers of 96 channels, 6 query heads and 2 key heads of 16, and 128 neurons.
    assert (work.context_length, work.prefill_length) == (CONTEXT, PREFILL)
    assert work.layer_weights == 2 * 96 * (2 * 96 + 2 * 32 + 3 * 128)
    assert work.scores == 2 * 6 * CONTEXT
    assert work.cache_bytes == 2 * 2 * 2 * 16 * CONTEXT
    assert built.on_chip == HtpSpeeds(X_ELITE).of_decoder(work)
    assert "tokens/s" in summary(built)


@pytest.mark.parametrize("name", ["format-1/llm-npu-4-bits", "format-2/llm-npu-8-bits"])
def test_a_released_decoder_has_a_speed(name):
    assert on_chip(Bundle.open(STORED / name), may_compile=False).tokens_per_second.value > 100


def test_the_gpu_has_none():
    assert on_chip(Bundle.open(STORED / "format-2/llm-gpu"), may_compile=True) is None


@pytest.mark.slow
def test_build_and_bench_give_a_network_the_same_milliseconds_for_its_own_chip(tmp_path):
    model = networks.saved(large_perceptron, tmp_path)
    slow = networks.build(model, target="qcs6490", output=tmp_path / "slow")
    fast = networks.build(model, target="snapdragon-x2-elite")
    assert slow.on_chip.milliseconds.value > 3 * fast.on_chip.milliseconds.value
    (estimated_ms,) = Bundle.open(fast.output).manifest.compiled.reference_ms.values()
    assert estimated_ms > 0
    work = GraphWork(estimated_ms, edge_bytes=2 * 64 * 512 * 4)
    chip = inlay.Target.load("snapdragon-x2-elite")
    assert fast.on_chip.milliseconds == stored_fit().graph_milliseconds(chip, work, in_fp16=False)
    benched = bench(fast.output)
    assert benched.on_chip == fast.on_chip
    assert "The speed on snapdragon-x2-elite is an estimate" in summary(benched)


@pytest.mark.slow
def test_bench_gives_each_graph_of_a_released_network_its_milliseconds(tmp_path):
    speed = bench(shutil.copytree(STORED / "format-1/onnx-two-shapes", tmp_path / "bundle")).on_chip
    assert [graph.milliseconds.value > 0 for graph in (speed, *speed.others)] == [True, True]


@pytest.mark.slow
def test_a_build_whose_estimate_fails_goes_on_and_says_so(tmp_path, monkeypatch):
    def refuse(*_):
        raise inlay.VendorError("no.", "none")

    monkeypatch.setattr(binaries, "reference_ms", refuse)
    result = networks.build(networks.saved(networks.perceptron, tmp_path))
    assert (result.verdict, result.on_chip) == ("good", None)
    assert any("no estimate" in warning for warning in result.warnings)
