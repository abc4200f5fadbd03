"""The file that goes to the compiler: a planned graph, quantized, or the user's own quantized file."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from inlay.backends.micro.encodings import NoRangeError
from inlay.backends.micro.layers import is_layer, kept_weight
from inlay.backends.micro.loader import Int8Layout
from inlay.backends.micro.policy import Int8Policy
from inlay.backends.tflite_runtimes.choice import is_not_in_litert
from inlay.backends.tflite_runtimes.litert_session import LiteRtSession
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

# No NPU has these operators. One that gathers can run them once they are look-up tables.
_ON_NO_NPU = ("CEIL", "COS", "FLOOR", "ROUND", "SIN", "SQRT")
WRITE_IT_OTHERWISE = "write it with other operators; [cut] in a --recipe ends the model before it"
# This compiles a file, and returns the labels of the operators that stay on the CPU.
AskCompiler = Callable[[Flatbuffer], Collection[str]]


class NoKernelError(InputError):
    """An operator stays on the CPU, and the firmware's runtime could not run it."""


@dataclass(frozen=True)
class Int8File:
    layout: Int8Layout
    # This is the placement that the rules give, which a compiler may yet change.
    placement: Placement
    # The operators are counted by their precision.
    operators: Mapping[str, int]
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
    on_cpu = _operators_on_the_cpu(placed, ask_compiler)
    on_npu = set(placed.file.operators) - on_cpu
    as_tables = {operator for operator in on_npu if operator.code in _ON_NO_NPU}
    # LiteRT has a kernel for whatever its converter wrote, but lacks some of the int8 ones that Inlay writes.
    file = for_tflm(placed.file, as_tables if policy.runs_linux and placed.is_kept else on_cpu | as_tables)
    if not policy.runs_linux:
        needing_kernels = [operator for operator in file.operators if operator not in on_npu]
        refuse_without_kernel(needing_kernels, plan.component.file_name)
    path.write_bytes(to_bytes(file))

    origins = {}
    precisions: Counter[str] = Counter()
    for operator in file.operators:
        users_operator = plan.component.operators.get(operator.origin, operator.code)
        origins[operator.label] = (operator.origin, users_operator)
        if _has_16_bits(operator):
            precisions["w8a16"] += 1
        else:
            precisions["w8a8"] += 1
    layout = Int8Layout(channels_last=placed.channels_last, origins=origins, is_kept=placed.is_kept)
    partitions = count_partitions(plan.stages())
    placement = Placement(len(on_npu), len(placed.fallbacks), partitions, tuple(placed.fallbacks))

    warnings = [*_changed_edges(plan, file), *_wide_edges(plan, file), *_own_operators(file, policy)]
    if not placed.is_kept:
        warnings += _rounded_again(plan, file)
    return Int8File(layout, placement, precisions, warnings, activation_encodings(file.inputs))


def _operators_on_the_cpu(placed: _Placed, ask_compiler: AskCompiler | None) -> set[Operator]:
    """The compiler is asked only if some operator has no kernel, as only then does a wrong guess of the rules harm."""
    operators = placed.file.operators
    if ask_compiler is None or not any(what_is_lacking(operator) for operator in operators):
        return placed.on_cpu
    labels = ask_compiler(placed.file)
    return {operator for operator in operators if operator.label in labels}


def activation_encodings(tensors: Iterable[Tensor]) -> dict[str, Encoding]:
    """The encodings of those of the tensors that are quantized activations, by name."""
    encodings = {}
    for tensor in tensors:
        if tensor.is_computed and tensor.encoding:
            encodings[tensor.name] = Encoding(*tensor.encoding)
    return encodings


def refuse_without_kernel(on_cpu: Iterable[Operator], model: str, next_step: str = WRITE_IT_OTHERWISE) -> None:
    for operator in on_cpu:
        if lacking := what_is_lacking(operator):
            raise NoKernelError(
                f'node "{operator.origin}" of {model} stays on the CPU, and {TFLM} has no {lacking}.',
                next_step,
            )


def _placed(plan: Plan, policy: Int8Policy, ask_compiler: AskCompiler | None) -> _Placed:
    """The user's own file if it can be kept, and else the plan's graph, quantized."""
    types = policy.types_for(plan)
    is_quantized_already = policy.keeps(plan.component, types)
    if is_quantized_already:
        kept = _kept(plan, policy)
        if "uint8" not in layer_types(kept.file) or policy.runs_linux:
            return kept
        if ask_compiler is not None and _needs_no_uint8_kernel(kept.file, ask_compiler):
            return kept

    try:
        written = policy.quantized(plan)
    except NoRangeError:
        # What the converter left in float can stay so, as the compiler alone would leave it.
        if policy.can_keep(plan.component, types) and not is_quantized_already:
            return _kept(plan, policy)
        raise
    on_cpu = set()
    for operator, node in written.nodes.items():
        if not plan.decisions[node].precisions:
            on_cpu.add(operator)
    fallbacks = plan.fallbacks()
    for operator in written.file.operators:
        if operator not in on_cpu and "uint8" not in policy.layer_types and _reads_bytes(operator):
            on_cpu.add(operator)
            fallbacks.append(_lacked_type_verdict(operator, "uint8"))
    return _Placed(written.file, on_cpu, fallbacks, written.channels_last)


def _reads_bytes(operator: Operator) -> bool:
    return any(tensor.dtype == "uint8" for tensor in operator.computed_inputs)


def _lacked_type_verdict(operator: Operator, dtype: str) -> NodeVerdict:
    reason = f"The NPU does not compute in {dtype}."
    return NodeVerdict(operator.origin, operator.code, "cpu", reason, "quantize it to int8", "tensor_type")


def _kept(plan: Plan, policy: Int8Policy) -> _Placed:
    assert plan.component.tflite is not None
    file = for_the_compiler(plan.component.tflite)
    fallbacks = {verdict.name: verdict for verdict in plan.fallbacks()}
    for operator in file.operators:
        if dtype := _type_that_the_npu_lacks(operator, policy):
            fallbacks.setdefault(operator.origin, _lacked_type_verdict(operator, dtype))
    on_cpu = {operator for operator in file.operators if operator.origin in fallbacks}
    return _Placed(file, on_cpu, list(fallbacks.values()), is_kept=True)


def _type_that_the_npu_lacks(operator: Operator, policy: Int8Policy) -> str | None:
    for tensor in operator.activations:
        if not tensor.holds_indices and tensor.dtype not in policy.layer_types:
            return tensor.dtype
    return None


def _needs_no_uint8_kernel(file: Flatbuffer, ask_compiler: AskCompiler) -> bool:
    """Firmware has next to no uint8 kernels, so the NPU must take every operator that would need one."""
    on_cpu = ask_compiler(file)
    for operator in file.operators:
        if operator.label in on_cpu and is_translated(operator) and what_is_lacking(operator):
            return False
    return True


def _has_16_bits(operator: Operator) -> bool:
    """An operator that has no result is judged by its inputs."""
    tensors = operator.outputs or operator.computed_inputs
    return any(tensor.dtype == "int16" and tensor.encoding for tensor in tensors)


def _changed_edges(plan: Plan, file: Flatbuffer) -> Iterator[str]:
    """Warnings for firmware that was written for the source's own integers."""
    source = plan.component.tflite
    if source is None:
        return
    source_types = {}
    for tensor in (*source.inputs, *source.outputs):
        if tensor.scale is not None:
            source_types[tensor.name] = tensor.dtype
    for tensor in (*file.inputs, *file.outputs):
        source_type = source_types.get(tensor.name, tensor.dtype)
        if source_type != tensor.dtype:
            yield f'"{tensor.name}" was {source_type}, and firmware must now take it as {tensor.dtype}.'


def _wide_edges(plan: Plan, file: Flatbuffer) -> Iterator[str]:
    """A warning where it was `auto` that gave an input or an output 16 bits."""
    wide = [f'"{tensor.name}"' for tensor in (*file.inputs, *file.outputs) if tensor.dtype == "int16"]
    if wide and plan.widths:
        yield f"Firmware must take {', '.join(wide)} as int16, as 8 bits lose too much; --precision w8a8 keeps to 8."


def _own_operators(file: Flatbuffer, policy: Int8Policy) -> Iterator[str]:
    runtime, program, is_lacking = TFLM, "firmware", is_users_own
    if policy.runs_linux:
        runtime, program, is_lacking = LiteRtSession.runtime, "application", is_not_in_litert
    codes = [operator.code for operator in file.all_operators() if is_lacking(operator)]
    for code in dict.fromkeys(codes):
        yield f'{runtime} has no kernel for the operator "{code}"; the {program} must bring one.'


def _rounded_again(plan: Plan, file: Flatbuffer) -> Iterator[str]:
    """Warnings for a model that came quantized in a way that the chip cannot take."""
    wide = [name for name, encoding in plan.component.encodings.items() if encoding.bits > 8]
    if wide and not any(_has_16_bits(operator) for operator in file.operators):
        yield f'{len(wide):,} tensors, such as "{wide[0]}", had 16 bits, and were rounded again to 8.'

    changed = []
    for node in plan.graph:
        came_quantized = is_layer(node) and operand(node, 1).meta.get(GIVEN_WEIGHT)
        if came_quantized and kept_weight(node) is None:
            changed.append(origin(node))
    if changed:
        yield f'{len(changed):,} layers, such as "{changed[0]}", had no symmetric int8 weights, and were rounded again.'
