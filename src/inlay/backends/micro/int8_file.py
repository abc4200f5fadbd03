"""The file that goes to the compiler: a planned graph, quantized, or the user's own quantized file."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from inlay.backends.micro.encodings import NoRangeError
from inlay.backends.micro.layers import is_layer, kept_weight
from inlay.backends.micro.loader import Int8Layout
from inlay.backends.micro.policy import Int8Policy
from inlay.backends.tflite_runtimes.session import TFLM
from inlay.errors import InputError
from inlay.graph.encodings import Encoding
from inlay.graph.values import GIVEN_WEIGHT, operand, origin
from inlay.place.plan import Plan
from inlay.place.stages import count_partitions
from inlay.results import NodeVerdict, Placement
from inlay.tflite.flatbuffer import to_bytes
from inlay.tflite.for_tflm import for_tflm
from inlay.tflite.kept import for_the_compiler, layer_types
from inlay.tflite.objects import Flatbuffer, Operator, Tensor
from inlay.tflite.read import is_translated
from inlay.tflite.tflm_kernels import is_users_own, what_is_lacking

_ON_NO_NPU = ("CEIL", "COS", "FLOOR", "ROUND", "SIN", "SQRT")  # One that gathers can run them once they are tables.
WRITE_IT_OTHERWISE = "write it with other operators; [cut] in a --recipe ends the model before it"
# Compiles a file, and returns the labels of the operators that stay on the CPU.
AskCompiler = Callable[[Flatbuffer], Collection[str]]


class NoKernelError(InputError):
    """An operator stays on the CPU, and the firmware's runtime could not run it."""


@dataclass(frozen=True)
class Int8File:
    layout: Int8Layout
    placement: Placement  # the rules', until a compiler has spoken
    operators: Mapping[str, int]  # by precision
    warnings: list[str]
    input_encodings: Mapping[str, Encoding]


@dataclass(frozen=True)
class _Placed:
    file: Flatbuffer
    on_cpu: set[Operator]
    fallbacks: list[NodeVerdict]
    channels_last: tuple[str, ...] = ()
    is_kept: bool = False


def write_int8_file(plan: Plan, policy: Int8Policy, path: Path, ask_compiler: AskCompiler | None = None) -> Int8File:
    placed = _placed(plan, policy, ask_compiler)
    on_cpu = placed.on_cpu
    if ask_compiler and any(map(what_is_lacking, placed.file.operators)):  # Only then does a wrong guess do harm.
        labels = ask_compiler(placed.file)
        on_cpu = {operator for operator in placed.file.operators if operator.label in labels}
    on_npu = set(placed.file.operators) - on_cpu
    file = for_tflm(placed.file, on_cpu | {each for each in on_npu if each.code in _ON_NO_NPU})
    refuse_without_kernel((each for each in file.operators if each not in on_npu), plan.component.file_name)
    path.write_bytes(to_bytes(file))
    users = plan.component.operators
    origins = {each.label: (each.origin, users.get(each.origin, each.code)) for each in file.operators}
    widths = Counter("w8a16" if _is_wide(each) else "w8a8" for each in file.operators)
    return Int8File(
        Int8Layout(channels_last=placed.channels_last, origins=origins, is_kept=placed.is_kept),
        Placement(len(on_npu), len(placed.fallbacks), count_partitions(plan.stages()), tuple(placed.fallbacks)),
        widths,
        [*_changed_edges(plan, file), *_own_operators(file), *([] if placed.is_kept else _rounded_again(plan, file))],
        {tensor.name: encoding for tensor, encoding in activation_encodings(file.inputs).items()},
    )


def activation_encodings(tensors: Iterable[Tensor]) -> dict[Tensor, Encoding]:
    activations = (tensor for tensor in tensors if tensor.is_computed)
    return {tensor: Encoding(*parameters) for tensor in activations if (parameters := tensor.encoding)}


def refuse_without_kernel(on_cpu: Iterable[Operator], model: str, next_step: str = WRITE_IT_OTHERWISE) -> None:
    for operator in on_cpu:
        if lacking := what_is_lacking(operator):
            raise NoKernelError(
                f'node "{operator.origin}" of {model} stays on the CPU, and {TFLM} has no {lacking}.',
                next_step,
            )


def _placed(plan: Plan, policy: Int8Policy, ask_compiler: AskCompiler | None) -> _Placed:
    types = policy.types_for(plan)
    if keeps := policy.keeps(plan.component, types):
        kept = _kept(plan, policy)
        if "uint8" not in layer_types(kept.file) or (ask_compiler and _is_taken_whole(kept.file, ask_compiler)):
            return kept
    try:
        written = policy.quantized(plan)
    except NoRangeError:  # What the converter left in float can stay so, as the compiler alone would leave it.
        if policy.can_keep(plan.component, types) and not keeps:
            return _kept(plan, policy)
        raise
    on_cpu = {operator for operator, node in written.nodes.items() if not plan.decisions[node].precisions}
    return _Placed(written.file, on_cpu, plan.fallbacks(), written.channels_last)


def _kept(plan: Plan, policy: Int8Policy) -> _Placed:
    assert plan.component.tflite is not None
    file = for_the_compiler(plan.component.tflite)
    fallbacks = {each.name: each for each in plan.fallbacks()}
    for operator in file.operators:
        real = (each.dtype for each in operator.activations if each.scale is not None or each.dtype == "float32")
        if odd := next((dtype for dtype in real if dtype not in policy.layer_types), None):
            reason = f"The NPU does not compute in {odd}."
            verdict = NodeVerdict(operator.origin, operator.code, "cpu", reason, "quantize it to int8", "tensor_type")
            fallbacks.setdefault(operator.origin, verdict)
    on_cpu = {operator for operator in file.operators if operator.origin in fallbacks}
    return _Placed(file, on_cpu, list(fallbacks.values()), is_kept=True)


def _is_taken_whole(file: Flatbuffer, ask_compiler: AskCompiler) -> bool:
    """Firmware has next to no uint8 kernels, so the NPU must take every operator that would need one."""
    left = ask_compiler(file)
    return not any(each.label in left and is_translated(each) and what_is_lacking(each) for each in file.operators)


def _is_wide(operator: Operator) -> bool:
    return any(each.dtype == "int16" and each.encoding for each in operator.outputs or operator.computed_inputs)


def _changed_edges(plan: Plan, file: Flatbuffer) -> Iterator[str]:
    """A warning for firmware that was written for the source's own integers."""
    source = plan.component.tflite or file
    before = {each.name: each.dtype for each in (*source.inputs, *source.outputs) if each.scale is not None}
    for tensor in (*file.inputs, *file.outputs):
        if before.get(tensor.name, tensor.dtype) != tensor.dtype:
            yield f'"{tensor.name}" was {before[tensor.name]}, and firmware must now take it as {tensor.dtype}.'


def _own_operators(file: Flatbuffer) -> Iterator[str]:
    for code in dict.fromkeys(operator.code for operator in file.all_operators() if is_users_own(operator)):
        yield f'{TFLM} has no kernel for the custom operator "{code}"; the firmware must bring one.'


def _rounded_again(plan: Plan, file: Flatbuffer) -> Iterator[str]:
    """Warnings for a model that came quantized in a way that the chip cannot take."""
    wide = [name for name, encoding in plan.component.encodings.items() if encoding.bits > 8]
    if wide and not any(map(_is_wide, file.operators)):
        yield f'{len(wide):,} tensors, such as "{wide[0]}", had 16 bits, and were rounded again to 8.'
    given = [node for node in filter(is_layer, plan.graph) if operand(node, 1).meta.get(GIVEN_WEIGHT)]
    if changed := [origin(node) for node in given if kept_weight(node) is None]:
        yield f'{len(changed):,} layers, such as "{changed[0]}", had no symmetric int8 weights, and were rounded again.'
