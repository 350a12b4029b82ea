"""Compiles the kernels' sources for the host, and runs them on fibers."""

import ctypes
import dataclasses
import functools
import os
import re
import shutil
import sys
from pathlib import Path

import native
import pytest

from gradsan.backends.cuda import compiler

HERE = Path(__file__).parent
PARTS = ("core", "cuda/kernels", "guard")
LIBRARY = ["-shared", "-fPIC", "-Wall", "-Wextra", "-Werror", "-Wno-unknown-pragmas"]
SANITIZERS = ["-fsanitize=address,alignment,bounds,shift", "-fno-sanitize-recover=all", "-g1"]
UNDER_ASAN = "libasan" in os.environ.get("LD_PRELOAD", "")


class KernelFault(Exception):
    """Not a RuntimeError, which the backend might take as a reason to fall back."""


@functools.cache
def scheduler():
    if sys.platform != "linux":
        pytest.skip("the emulator needs Linux")
    # A jump between stacks is what control-flow protection exists to stop.
    path = native.build([*LIBRARY, "-O2", "-fcf-protection=none", HERE / "scheduler.cpp"], [HERE])
    # PyDLL keeps the GIL, so that Python threads take turns at the one set of fibers.
    run_grid = ctypes.PyDLL(path, mode=ctypes.RTLD_GLOBAL).run_grid
    run_grid.argtypes = [ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint, ctypes.c_char_p, ctypes.c_bool]
    run_grid.restype = ctypes.c_char_p
    return run_grid


@dataclasses.dataclass(frozen=True)
class Kernel:
    name: str
    address: int  # of an emulator::Kernel
    reverse: bool

    @property
    def argument_bytes(self):
        return ctypes.c_size_t.from_address(self.address).value

    def run(self, blocks, threads, argument):
        if fault := scheduler()(self.address, blocks, threads, argument, self.reverse):
            raise KernelFault(fault.decode())


@functools.cache
def build_kernel(source, kernel, tuning, sources):
    """Compiles for the host the very text that NVRTC gets, and returns the kernel's address."""
    scheduler()
    # The kernels for both tables share nearly all their code, so one build makes both.
    twins = sorted({kernel.replace("Short", "Long"), kernel.replace("Long", "Short")})
    text = compiler.program_text(source, tuning)
    text += "".join(f"EMULATOR_EXPORT(kernel{number}, {name})\n" for number, name in enumerate(twins))
    options = [*LIBRARY, "-O1", "-fvisibility=hidden", *(SANITIZERS if UNDER_ASAN else [])]
    options += ["-include", HERE / "device.h", f"-I{sources}", "-xc++", "-"]
    library = native.build(options, [HERE, *(sources / part for part in PARTS)], text=text)
    return ctypes.addressof(ctypes.c_char.in_dll(ctypes.CDLL(library), f"kernel{twins.index(kernel)}"))


def plant(name, file, right, wrong):
    """A copy of the sources with one change. Its place is fixed, so that what it compiles to is kept."""
    copy = native.BUILT / "planted" / name
    for part in PARTS:
        shutil.copytree(compiler.SOURCES / part, copy / part, dirs_exist_ok=True)
    text, changes = re.subn(right, wrong, (copy / "cuda/kernels" / file).read_text())
    assert changes == 1, f"{file} has changed, and this fault needs planting anew"
    (copy / "cuda/kernels" / file).write_text(text)
    return copy
