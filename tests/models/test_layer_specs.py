"""Each layer has its own sizes, and a build reads no weight more often than it must."""

from collections import Counter
from dataclasses import replace

import numpy as np
import pytest

from inlay.backends.qnn.decoder_gpu import GpuQuantizer
from inlay.backends.qnn.decoder_weights import GpuWeights
from inlay.load.models import transformers_folder
from inlay.load.models.llm import open_llm
from inlay.models.blocks.attention import SelfAttention
from inlay.models.blocks.mlp import GatedMlp
from inlay.models.config_json import parse_config
from inlay.models.folding import FoldedWeights
from inlay.models.weights import HEAD, PlainlyNamed
from inlay.quantize.decoder.conditioned import NpuWeights
from tests.support import tiny
from tests.support.language_models import build
from tests.support.logits import TOKENS, bundle_logits, float_logits, worst_sqnr

# The first layer's six heads are stacked in threes on the NPU, and the second's in fours, under the same mask.
LAYERS = [
    {"num_attention_heads": 6, "num_key_value_heads": 6, "head_dim": 16},
    {"num_attention_heads": 4, "num_key_value_heads": 4, "head_dim": 16, "intermediate_size": 64},
    {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 32, "rope_theta": 50.0},
]


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["npu", "gpu"])
def test_layers_may_differ_in_their_heads_and_widths(backend, tmp_path, monkeypatch):
    """No family does yet, so each layer is taken from a model that has its sizes throughout."""
    configs = [tiny.config(num_hidden_layers=len(LAYERS), **sizes) for sizes in LAYERS]
    specs = tuple(parse_config(config, "model").specs[index] for index, config in enumerate(configs))

    def with_each_layers_own(made):
        for index, config in enumerate(configs):
            for name, tensor in tiny.tensors(config).items():
                if name.startswith(f"model.layers.{index}."):
                    made[name] = tensor

    model = tiny.write_model(tmp_path / "model", configs[0], change=with_each_layers_own)
    monkeypatch.setattr(transformers_folder, "parse_config", lambda *given: replace(parse_config(*given), specs=specs))
    result = build(model, tmp_path / "bundle", backend=backend)
    assert result.verdict == "good"
    assert worst_sqnr(bundle_logits(result.output, TOKENS), float_logits(model)) > 25


def test_only_a_layers_first_block_may_look_at_other_tokens():
    spec = parse_config(tiny.config(), "model").specs[0]
    with pytest.raises(ValueError, match="first"):
        replace(spec, blocks=(GatedMlp(), SelfAttention()))


@pytest.fixture
def reads(monkeypatch):
    """How often each of a checkpoint's tensors is read."""
    counts = Counter()
    read = PlainlyNamed.read

    def counted(checkpoint, name):
        counts[name] += 1
        return read(checkpoint, name)

    monkeypatch.setattr(PlainlyNamed, "read", counted)
    return counts


def folded(folder, model_type, **settings):
    return FoldedWeights(open_llm(tiny.write_model(folder, tiny.config(model_type, **settings))).weights())


def test_a_head_with_a_bias_is_read_once(reads, tmp_path):
    weights = folded(tmp_path, "gpt2")
    NpuWeights(weights).head()
    assert reads[HEAD] == 1
    quantizer = GpuQuantizer(weights, [[1, 2]], 8, keeps_blocks=True, uses_gptq=False)
    quantizer.run.stream = np.ones((2, weights.config.hidden_size), np.float32)
    quantizer.head()
    assert reads[HEAD] == 2


def test_the_gpus_stream_scale_reads_only_norms(reads, tmp_path):
    weights = folded(tmp_path, "gemma2", head_dim=16)
    assert GpuWeights(weights).stream_scale == 1
    assert reads
    assert all("norm" in name for name in reads)
