"""The networks that Qualcomm has measured on devices, as Inlay builds them, and the compiler's estimate of each.

Their weights are random, as the estimate does not depend on their values.
"""

import json
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from inlay.backends.qnn.estimate import reference_ms
from inlay.backends.qnn.speed_fit import GraphWork
from inlay.backends.qnn.speeds import edge_bytes
from inlay.backends.registry import Target, toolchain_for
from inlay.bundle.pending import PendingBundle
from inlay.load.pytorch.child.torchvision_import import import_torchvision
from inlay.pipeline.recipes import gather
from inlay.pipeline.steps import open_program
from inlay.tasklib.program import Build
from inlay.tasklib.tools import ReadsSamples
from measure import in_child_process

# Qualcomm's name for fp16 on the NPU.
FLOAT = "float"
_SAMPLES = 2


@dataclass(frozen=True)
class Network:
    # This is a hub name, or else it makes a PyTorch module and its inputs.
    source: str | Callable[[], tuple[object, dict[str, np.ndarray]]]
    precisions: tuple[str, ...]


def _photos(side: int) -> dict[str, np.ndarray]:
    return {"pixels": np.random.default_rng(0).standard_normal((_SAMPLES, 1, 3, side, side), np.float32)}


def _from_timm(name: str) -> Callable[[], tuple[object, dict[str, np.ndarray]]]:
    def make() -> tuple[object, dict[str, np.ndarray]]:
        import timm

        return timm.create_model(name), _photos(224)

    return make


def _texts(tokens: int) -> dict[str, np.ndarray]:
    ids = np.random.default_rng(0).integers(1000, 30000, (_SAMPLES, 1, tokens))
    mask = np.ones_like(ids)
    mask[0, :, tokens // 2 :] = 0
    return {"ids": ids, "mask": mask}


def _mask_filler(kind: str) -> Callable[[], tuple[object, dict[str, np.ndarray]]]:
    """Qualcomm's BERT models compute the logits of every position, and give the likeliest token at one."""

    def make() -> tuple[object, dict[str, np.ndarray]]:
        import torch
        import transformers

        class MaskFiller(torch.nn.Module):
            def __init__(self) -> None:
                super().__init__()
                config = transformers.AutoConfig.for_model(kind)
                self.model = transformers.AutoModelForMaskedLM.from_config(config, attn_implementation="eager")

            def forward(self, ids: torch.Tensor, mask: torch.Tensor, position: torch.Tensor) -> torch.Tensor:
                every_position = self.model(input_ids=ids, attention_mask=mask).logits
                return every_position.index_select(1, position).argmax(-1)

        return MaskFiller(), _texts(384) | {"position": np.full((_SAMPLES, 1), 5)}

    return make


def _minilm() -> tuple[object, dict[str, np.ndarray]]:
    import torch
    import transformers

    class Embedder(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            config = transformers.BertConfig(hidden_size=384, intermediate_size=1536, num_hidden_layers=6)
            self.model = transformers.AutoModel.from_config(config, attn_implementation="eager")

        def forward(self, ids: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
            tokens = self.model(input_ids=ids, attention_mask=mask).last_hidden_state
            weights = mask[..., None].float()
            return torch.nn.functional.normalize((tokens * weights).sum(1) / weights.sum(1))

    return Embedder(), _texts(128)


# The keys and the precisions are those of Qualcomm's file.
NETWORKS = {
    "mobilenet_v2": Network(_from_timm("mobilenetv2_100"), (FLOAT, "w8a8", "w8a16")),
    "mobilenet_v3_large": Network(_from_timm("mobilenetv3_large_100"), (FLOAT, "w8a8")),
    "efficientnet_b0": Network(_from_timm("efficientnet_b0"), (FLOAT,)),
    "resnet18": Network(_from_timm("resnet18"), (FLOAT, "w8a8")),
    "resnet50": Network(_from_timm("resnet50"), (FLOAT, "w8a8")),
    "vit": Network(_from_timm("vit_base_patch16_224"), (FLOAT, "w8a8", "w8a16")),
    "minilm_v2": Network(_minilm, (FLOAT, "w8a8")),
    "distil_bert_base_uncased_hf": Network(_mask_filler("distilbert"), (FLOAT, "w8a16")),
    "bert_base_uncased_hf": Network(_mask_filler("bert"), (FLOAT, "w8a16")),
    "whisper_tiny": Network("openai/whisper-tiny", (FLOAT,)),
    "whisper_base": Network("openai/whisper-base", (FLOAT,)),
}


def graph_work(work: Path, name: str, precision: str, target: str) -> dict[str, GraphWork]:
    """Each graph of the network, as it is built for the target."""
    milliseconds = _saved(work / f"{name}.{precision}.{target}.json", _estimate, work, name, precision, target)
    crossing = _saved(work / f"{name}.edges.json", _edge_bytes, work, name, target)
    return {graph: GraphWork(milliseconds[graph], crossing[graph]) for graph in milliseconds}


def _saved(path: Path, function: Callable[..., dict], *arguments: object) -> dict:
    """The function's result, which is made only if the file does not hold it."""
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(in_child_process(function, *arguments)), encoding="utf-8")
    return json.loads(path.read_text(encoding="utf-8"))


def _edge_bytes(work: Path, name: str, target: str) -> dict[str, int]:
    _, program = open_program(gather(None, model=_source(work, name)), toolchain_for(Target.load(target)))
    return {component.name: edge_bytes([*component.inputs, *component.outputs]) for component in program.components}


def _source(work: Path, name: str) -> str | Path:
    source = NETWORKS[name].source
    if isinstance(source, str):
        return source
    return _exported(work, name)


def _estimate(work: Path, name: str, precision: str, target: str) -> dict[str, float]:
    """A build up to its portable graphs. Its checks would take the most time, and say nothing of random weights."""
    model = _source(work, name)
    options = {"precision": "fp16"}
    if precision != FLOAT:
        options = {"precision": precision, "calibration": str(work / f"{name}.npz")}
    toolchain = toolchain_for(Target.load(target))
    task, program = open_program(gather(None, model=model, **options), toolchain)
    tools = task.tools()
    if isinstance(tools, ReadsSamples):
        tools.add_samples(program)

    (network,) = program.models
    milliseconds = {}
    with tempfile.TemporaryDirectory(dir=work) as scratch:
        folder = Path(scratch)
        build = Build(program, toolchain, PendingBundle(folder, folder))
        network.quantize(build)
        for graph, component in network.write(build).components.items():
            stages = [stage for stage in component.stages if not stage.on_host]
            milliseconds[graph] = sum(reference_ms(folder / stage.portable, lambda _: None) for stage in stages)
    return milliseconds


def _exported(work: Path, name: str) -> Path:
    path = work / f"{name}.onnx"
    samples_path = path.with_suffix(".npz")
    if samples_path.exists():
        return path
    import torch

    import_torchvision()
    torch.manual_seed(0)
    module, samples = NETWORKS[name].source()
    example = tuple(torch.from_numpy(array[0]) for array in samples.values())
    torch.onnx.export(module.eval(), example, path, input_names=list(samples), dynamo=True, verbose=False)
    np.savez(samples_path, **samples)
    return path
