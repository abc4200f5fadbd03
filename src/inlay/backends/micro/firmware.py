"""A TFLite file as C, for firmware to link. No name from the model goes into it."""

import re
from collections.abc import Iterator, Mapping

from inlay.bundle import layout
from inlay.bundle.draft import Draft
from inlay.bundle.manifest import Manifest
from inlay.tflite.flatbuffer import ALIGNMENT, Flatbuffer, load

# TensorFlow Lite Micro's resolver names each method after its operator, but for these.
_REGISTRATIONS = {"BATCH_MATMUL": "AddBatchMatMul()", "PADV2": "AddPadV2()"}
NOT_IN_MICRO = frozenset({"GELU", "RELU_0_TO_1", "RELU_N1_TO_1", "TILE"})
_BYTES_A_LINE = 16


def write_c_files(draft: Draft, manifest: Manifest, npu_registration: Mapping[str, str]) -> list[str]:
    """Add a .c and an .h file for each component. Returns the operators that the firmware must register."""
    taken: list[str] = []
    operators: set[str] = set()
    for name, component in manifest.components.items():
        path = draft.folder / manifest.device_file(component.stages[0])
        taken.append(layout.graph_name(_identifier(name), taken))
        symbol = taken[-1].replace("-", "_")
        file = load(path)
        draft.add(f"{symbol}.c", "firmware").write_bytes(_source(symbol, path.read_bytes()).encode())
        draft.add(f"{symbol}.h", "firmware").write_bytes(_header(symbol, file, npu_registration).encode())
        operators.update(operator.code for operator in file.operators)
    return sorted(operators)


def _identifier(name: str) -> str:
    return re.sub(r"^(?=[^A-Za-z])", "m", re.sub(r"[^A-Za-z0-9]", "_", name)) + "_model"


def _source(symbol: str, content: bytes) -> str:
    lines = (content[start : start + _BYTES_A_LINE] for start in range(0, len(content), _BYTES_A_LINE))
    rows = "".join(f"    0x{line.hex(',').replace(',', ', 0x')},\n" for line in lines)
    return (
        f'#include "{symbol}.h"\n\n'
        f"const unsigned char {symbol}[] __attribute__((aligned({ALIGNMENT}))) = {{\n{rows}}};\n"
        f"const unsigned int {symbol}_len = {len(content)};\n"
    )


def _header(symbol: str, file: Flatbuffer, npu_registration: Mapping[str, str]) -> str:
    macro = symbol.upper()
    codes = sorted({operator.code for operator in file.operators})
    calls = "".join(
        f"    (resolver).{npu_registration.get(code) or _registration(code)}; /* {_plain(code)} */ \\\n"
        for code in codes
    )
    return f"""/* Written by Inlay. */
#ifndef {macro}_H
#define {macro}_H

#ifdef __cplusplus
extern "C" {{
#endif
extern const unsigned char {symbol}[];
extern const unsigned int {symbol}_len;
#ifdef __cplusplus
}}
#endif

/* real = scale * (integer - zero point) */
{"".join(_edges(macro, file))}
/* For a tflite::MicroMutableOpResolver<{macro}_OPERATORS>. */
#define {macro}_OPERATORS {len(codes)}
#define {macro}_REGISTER(resolver) \\
  do {{ \\
{calls}  }} while (0)

#endif
"""


def _plain(code: str) -> str:
    return re.sub(r"[^A-Za-z0-9_-]", "", code)


def _registration(code: str) -> str:
    return _REGISTRATIONS.get(code) or f"Add{re.sub(r'[^A-Za-z0-9]', '', code.title())}()"


def _edges(macro: str, file: Flatbuffer) -> Iterator[str]:
    for side, tensors in (("INPUT", file.inputs), ("OUTPUT", file.outputs)):
        for index, tensor in enumerate(tensors):
            yield f"#define {macro}_{side}_{index}_BYTES {tensor.bytes} /* {tensor.dtype} {list(tensor.shape)} */\n"
            if tensor.scale is not None and tensor.zero_point is not None:
                yield f"#define {macro}_{side}_{index}_SCALE {tensor.scale.item():.8e}f\n"
                yield f"#define {macro}_{side}_{index}_ZERO_POINT ({tensor.zero_point.item()})\n"
