"""Compile a firmware kit for a Cortex-M55, and run it on QEMU's model of Arm's MPS3 AN547 board, which has no NPU.

That needs TensorFlow Lite Micro's source, which no package registry has: TFLITE_MICRO_SOURCE names a checkout in which
its `third_party_downloads` have been made. Without one, a stand-in for its headers lets the kit be compiled. That shows
that the kit is sound C++ for the core, and not that it fits the library. Arm's driver always has a stand-in.
"""

import os
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

SOURCE = Path(os.environ.get("TFLITE_MICRO_SOURCE", "/nowhere"))
MICRO = SOURCE / "tensorflow/lite/micro"
RESOLVER_HEADER = MICRO / "micro_mutable_op_resolver.h"
needs_arm_gcc = pytest.mark.skipif(not shutil.which("arm-none-eabi-g++"), reason="needs gcc-arm-none-eabi")
needs_source = pytest.mark.skipif(not MICRO.is_dir(), reason="TFLITE_MICRO_SOURCE names no checkout of tflite-micro")
needs_qemu = pytest.mark.skipif(not shutil.which("qemu-system-arm"), reason="needs qemu-system-arm")

_FLAGS = ["-mcpu=cortex-m55", "-mfloat-abi=hard", "-O1", "-ffunction-sections", "-fdata-sections"]
_FOR_CXX = ["-std=c++17", "-fno-rtti", "-fno-exceptions", "-DTF_LITE_STATIC_MEMORY"]
_STRICT = ["-Wall", "-Wextra", "-Werror"]
_START = """
extern void _start(void);
static void reset(void) {
  *(volatile unsigned*)0xE000ED88 |= 0xFu << 20;  /* Turn the floating point unit on. */
  __asm volatile("dsb; isb");
  _start();
}
__attribute__((used, section(".vectors"))) void* const vectors[] = {(void*)0x20080000, (void*)reset};
"""
_STAND_IN = """
#pragma once
#include <stddef.h>
#include <stdint.h>
enum TfLiteStatus { kTfLiteOk, kTfLiteError };
struct TfLiteTensor { union { void* data; uint8_t* uint8; } data; size_t bytes; };
void MicroPrintf(const char* format, ...) __attribute__((format(printf, 1, 2)));
namespace tflite {
void InitializeTarget();
const void* GetModel(const void*);
template <int kOperators> struct MicroMutableOpResolver { METHODS };
struct MicroAllocator { static MicroAllocator* Create(uint8_t*, size_t); };
struct MicroResourceVariables { static MicroResourceVariables* Create(MicroAllocator*, int); };
struct MicroInterpreter {
  template <typename Resolver> MicroInterpreter(const void*, Resolver&, MicroAllocator*, MicroResourceVariables*) {}
  TfLiteStatus AllocateTensors(), Invoke();
  TfLiteTensor *input(size_t), *output(size_t);
  size_t arena_used_bytes();
};
}
"""
_DRIVER_STAND_IN = """
#pragma once
#include <stddef.h>
#include <stdint.h>
struct ethosu_driver { uint64_t fast_memory; size_t fast_memory_size; };
ethosu_driver* ethosu_reserve_driver();
void ethosu_release_driver(ethosu_driver*);
"""
# With this the kit's test runs on this machine, as far as the allocation. The arguments are those of ethosu_init().
_UP_TO_THE_ALLOCATION = """
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include "ethosu_driver.h"
#include "tensorflow/lite/micro/micro_interpreter.h"
static ethosu_driver driver;
ethosu_driver* ethosu_reserve_driver() { return &driver; }
void ethosu_release_driver(ethosu_driver*) {}
void MicroPrintf(const char* format, ...) { va_list values; va_start(values, format); vprintf(format, values); }
namespace tflite {
const void* GetModel(const void* model) { return model; }
MicroAllocator* MicroAllocator::Create(uint8_t*, size_t) { return nullptr; }
TfLiteStatus MicroInterpreter::AllocateTensors() { return kTfLiteError; }
TfLiteStatus MicroInterpreter::Invoke() { abort(); }
TfLiteTensor* MicroInterpreter::input(size_t) { abort(); }
TfLiteTensor* MicroInterpreter::output(size_t) { abort(); }
size_t MicroInterpreter::arena_used_bytes() { abort(); }
}
extern "C" int model_model_test();
int main(int, char** arguments) {
  driver = {strtoul(arguments[1], nullptr, 0), strtoul(arguments[2], nullptr, 0)};
  return model_model_test();
}
"""


def _includes():
    downloads = MICRO / "tools/make/downloads"
    folders = SOURCE, downloads / "flatbuffers/include", downloads / "gemmlowp", downloads / "ruy"
    return [f"-isystem{folder}" for folder in folders]


def _compile(source, output, *flags):
    tool, language = ("gcc", []) if source.suffix == ".c" else ("g++", _FOR_CXX)
    subprocess.run([f"arm-none-eabi-{tool}", *_FLAGS, *language, *flags, "-c", source, "-o", output], check=True)
    return output


def _stand_in_for_tflm(folder, methods):
    """Write the headers, and return the flag that finds them."""
    headers = folder / "stand_in/tensorflow/lite/micro"
    headers.mkdir(parents=True, exist_ok=True)
    defined = " ".join(f"TfLiteStatus {method}() {{ return kTfLiteOk; }}" for method in methods)
    (headers / "micro_interpreter.h").write_text(_STAND_IN.replace("METHODS", defined))
    for name in ("micro_log.h", "micro_mutable_op_resolver.h", "system_setup.h"):
        (headers / name).touch()
    return f"-I{folder / 'stand_in'}"


def compile_kit(folder, methods=(), flags=()):
    """Against the library's own headers, or if they are absent a stand-in whose resolver has those `methods`."""
    (folder / "ethosu_driver.h").write_text(_DRIVER_STAND_IN)
    includes = _includes()
    if not MICRO.is_dir():
        includes = [_stand_in_for_tflm(folder, methods)]
    sources = [*folder.glob("*_model.c"), *folder.glob("*_test.cc")]
    return [_compile(each, each.with_suffix(".o"), *_STRICT, *includes, *flags) for each in sources]


def link_with_stand_ins(folder, flags):
    """The kit's test as a program for this machine. It takes the address and the size of the driver's fast memory."""
    (folder / "ethosu_driver.h").write_text(_DRIVER_STAND_IN)
    (folder / "main.cc").write_text(_UP_TO_THE_ALLOCATION)
    sources = ["main.cc", "model_model.c", "model_model_test.cc"]
    include = _stand_in_for_tflm(folder, ["AddEthosU"])
    subprocess.run(["g++", "-DINLAY_NO_MAIN", include, *flags, *sources, "-o", "program"], cwd=folder, check=True)
    return folder / "program"


def library():
    """Its reference kernels, which take minutes to compile, and so are kept in the checkout."""
    archive = SOURCE / "gen/inlay-cortex-m55/libtflm.a"
    if not archive.exists():
        archive.parent.mkdir(parents=True, exist_ok=True)
        own = [MICRO / part for part in ("", "arena_allocator", "kernels", "memory_planner", "tflite_bridge")]
        shared = (path for path in SOURCE.glob("tensorflow/**/*.cc") if not path.is_relative_to(MICRO))
        found = [*(path for folder in own for path in folder.glob("*.cc")), *shared]
        sources = [path for path in found if "test" not in path.name and "experimental" not in path.parts]
        outputs = (archive.with_name(f"{number}.o") for number in range(len(sources)))
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            objects = list(pool.map(lambda *paths: _compile(*paths, "-w", *_includes()), sources, outputs))
        subprocess.run(["arm-none-eabi-ar", "rcs", archive, *objects], check=True)
    return archive


def run_on_the_board(folder):
    """The exit status of the kit's test, and what it printed."""
    (folder / "start.c").write_text(_START)
    objects = [_compile(folder / "start.c", folder / "start.o"), *compile_kit(folder)]
    layout = "-Wl,--gc-sections,--undefined=vectors,--section-start=.vectors=0,-Ttext-segment=0x21000000"
    image = folder / "firmware.elf"
    link = ["arm-none-eabi-g++", *_FLAGS, "--specs=rdimon.specs", layout, *objects, library(), "-o", image]
    subprocess.run(link, check=True)
    board = ["qemu-system-arm", "-machine", "mps3-an547", "-nographic", "-semihosting", "-kernel", image]
    done = subprocess.run(board, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=300)
    return done.returncode, done.stdout + done.stderr
