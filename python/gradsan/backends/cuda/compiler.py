"""Compiles one kernel with NVRTC. It needs no GPU."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any, NamedTuple

from gradsan._native import CudaError

_PACKAGE = Path(__file__).parents[2]
# Installed, the sources lie in the package; in a checkout, where they were written.
SOURCES = _PACKAGE / "csrc" if (_PACKAGE / "csrc").is_dir() else _PACKAGE.parents[1] / "csrc"


class Tuning(NamedTuple):
    """The shape of a block's work; see kernels/tile.cuh.

    benchmarks/speed/tune_cuda.py gave these shares of the read limit for the scan of 0.1.0, on an H200:

        threads  packs  rounds  resident   1e7 float32  1e8 float32  1e8 bfloat16  1e9 float32
            256      8       4         3           67%          92%           85%          97%
            256      8       1         3           64%          88%           82%          92%
            256      8      16         3           55%          93%           86%          98%
            256      4       8         3           67%          88%           83%          96%
            256      8       4         4           66%          86%           85%          90%
            128      8       8         7           65%          90%           85%          97%
            512      8       2         2           64%          86%           84%          91%
    """

    threads: int = 256
    packs: int = 8  # 16-byte loads that a thread has in flight
    rounds: int = 4
    resident: int = 3  # blocks on a multiprocessor; one more, and registers spill

    @property
    def chunk_bytes(self) -> int:
        return 16 * self.threads * self.packs * self.rounds


class Compiled(NamedTuple):
    cubin: bytes
    symbol: bytes


def checked(call: Any, *arguments: Any) -> Any:
    """Calls a function of NVRTC's bindings, all of which return a status and then their result."""
    try:
        status, *results = call(*arguments)
    except RuntimeError as error:  # the library behind the call was not found
        raise CudaError(f"{call.__name__} failed: {error}") from None
    if status:
        raise CudaError(f"{call.__name__} failed with {status.name}")
    return results[0] if results else None


def check_versions(driver: int, capability: int) -> None:
    """Says why a kernel could not load, more clearly than the driver would. `driver` is 12010 for 12.1."""
    from cuda.bindings import nvrtc

    # Both limits come from the size of the kernels' arguments.
    if capability < 70:
        raise CudaError(f"they need compute capability 7.0 or later, and this card has {capability / 10}")
    major, minor = driver // 1000, driver % 1000 // 10
    if (major, minor) < (12, 1):
        raise CudaError(f"they need a driver for CUDA 12.1 or later, and this one is for {major}.{minor}")
    if (compiler := checked(nvrtc.nvrtcVersion)) > major:
        raise CudaError(
            f"a driver for CUDA {major}.{minor} cannot load what NVRTC {compiler} makes; "
            f"install gradsan's `cuda{major}` extra"
        )


def program_text(source: str, tuning: Tuning) -> str:
    constants = ", ".join(f"k{name.title()} = {value}" for name, value in tuning._asdict().items())
    include = f'#include "cuda/kernels/{source}"'
    return f"[[maybe_unused]] constexpr int {constants};\n{include}\nusing namespace gradsan;\n"


def compile_kernel(source: str, kernel: str, capability: int, tuning: Tuning) -> Compiled:
    """Makes machine code, since a driver refuses PTX newer than itself. `capability` is 90 for 9.0."""
    from cuda.bindings import nvrtc

    # A cubin also runs on the later chips of its major version, which this NVRTC may not know.
    known = checked(nvrtc.nvrtcGetSupportedArchs)
    fitting = [arch for arch in known if arch // 10 == capability // 10 and arch <= capability]
    if not fitting:
        hint = "; install gradsan's `cuda12` extra" if capability < min(known) else ""
        raise CudaError(f"this NVRTC cannot compile for sm_{capability}{hint}")
    options = [b"--std=c++17", b"--gpu-architecture=sm_%d" % max(fitting), b"-I" + os.fsencode(SOURCES)]
    options += [b"--device-as-default-execution-space", b"--generate-line-info"]
    if source == "guard.cu":  # one rank's host and another's device must reach the same verdict, to the bit
        options.append(b"--fmad=false")

    program = checked(
        nvrtc.nvrtcCreateProgram, program_text(source, tuning).encode(), b"gradsan.cu", 0, [], []
    )
    try:
        checked(nvrtc.nvrtcAddNameExpression, program, kernel.encode())
        try:
            checked(nvrtc.nvrtcCompileProgram, program, len(options), options)
        except CudaError as error:
            log = bytes(checked(nvrtc.nvrtcGetProgramLogSize, program))
            checked(nvrtc.nvrtcGetProgramLog, program, log)
            raise CudaError(f"{error} for {kernel}: {log[:-1].decode(errors='replace')}") from None
        cubin = bytes(checked(nvrtc.nvrtcGetCUBINSize, program))
        checked(nvrtc.nvrtcGetCUBIN, program, cubin)
        return Compiled(cubin, checked(nvrtc.nvrtcGetLoweredName, program, kernel.encode()))
    finally:
        checked(nvrtc.nvrtcDestroyProgram, program)
