"""A GPU on the host: the real backend and the real kernel sources, over a driver that runs them on fibers.

It shows nothing of speed, streams, capture or memory ordering. docs/testing.md says what it does show.
"""

import contextlib
import ctypes
import functools
import os
import re
import shutil
import sys
import threading
from pathlib import Path

import native
import pytest
import torch

from gradsan.backends import chosen
from gradsan.backends.cuda import CudaBackend, compiler
from gradsan.backends.cuda.device import TorchDevice

HERE = Path(__file__).parent
POISON = 0x7F
SUCCESS = 0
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
    run_grid.argtypes = [ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint, ctypes.c_void_p, ctypes.c_bool]
    run_grid.restype = ctypes.c_char_p
    return run_grid


@functools.cache
def load_kernel(source, kernel, tuning, sources):
    """Compiles for the host the very text that NVRTC gets."""
    scheduler()
    text = f"{compiler.program_text(source, tuning)}EMULATOR_EXPORT({kernel})\n"
    options = [*LIBRARY, "-O1", "-fvisibility=hidden", *(SANITIZERS if UNDER_ASAN else [])]
    options += ["-include", HERE / "device.h", f"-I{sources}", "-xc++", "-"]
    library = native.build(
        options, [HERE, *(sources / part for part in ("core", "cuda", "guard"))], text=text
    )
    return ctypes.addressof(ctypes.c_char.in_dll(ctypes.CDLL(library), "kernel"))


def plant(name, file, right, wrong):
    """A copy of the sources with one change. Its place is fixed, so that what it compiles to is kept."""
    copy = native.BUILT / "planted" / name
    for part in ("core", "cuda", "guard"):
        shutil.copytree(compiler.SOURCES / part, copy / part, dirs_exist_ok=True)
    text, changes = re.subn(right, wrong, (copy / "cuda" / file).read_text())
    assert changes == 1, f"{file} has changed, and this fault needs planting anew"
    (copy / "cuda" / file).write_text(text)
    return copy


class Contexts(threading.local):
    depth = 0


class Driver:
    """The calls of cuda.bindings.driver that a launch makes. Each returns a status and then its results."""

    def __init__(self, reverse):
        self.reverse = reverse
        self.contexts = Contexts()
        self.capturing = False

    def cuDeviceGet(self, index):
        return SUCCESS, index

    def cuDevicePrimaryCtxRetain(self, device):
        return SUCCESS, "context"

    def cuCtxPushCurrent(self, context):
        self.contexts.depth += 1
        return (SUCCESS,)

    def cuCtxPopCurrent(self):
        assert self.contexts.depth > 0, "popped the caller's context"
        self.contexts.depth -= 1
        return SUCCESS, "context"

    def cuStreamIsCapturing(self, stream):
        return SUCCESS, self.capturing

    def cuLaunchKernel(self, kernel, blocks, gy, gz, threads, by, bz, shared, stream, parameters, extra):
        assert self.contexts.depth > 0, "launched with no context"
        assert (gy, gz, by, bz, shared, extra) == (1, 1, 1, 1, 0, 0), "not emulated"
        if fault := scheduler()(kernel, blocks, threads, parameters, self.reverse):
            raise KernelFault(fault.decode())
        return (SUCCESS,)


class EmulatedDevice(TorchDevice):
    """Its memory is that of CPU tensors. `sources` may be an altered copy of csrc."""

    def __init__(self, reverse=False, tuning=None, sources=compiler.SOURCES):
        super().__init__(0, tuning)
        self.sources = sources
        self._device = torch.device("cpu")
        self._driver = Driver(reverse)
        self._early_start = []  # kernels run one after another here
        self.forget()

    def forget(self):
        self.launches = []  # the names of the kernels
        self.reads = 0  # times that the host would have waited

    def kernels(self):
        """The launches, without their template arguments."""
        return [name.partition("<")[0] for name in self.launches]

    def stream(self):
        return 0

    def empty(self, *shape):
        array, address = super().empty(*shape)
        ctypes.memset(address, POISON, array.nbytes)
        return array, address

    def read(self, array, stream):
        self.reads += 1
        return super().read(array, stream)

    def load(self, source, kernel):
        return load_kernel(source, kernel, self.tuning, self.sources)

    def launch(self, launches, stream):
        self.launches += [kernel for _, kernel, *_ in launches]
        return super().launch(launches, stream)


@functools.cache
def backend_of(device, checks_itself):
    return CudaBackend(device, checks_itself)


@contextlib.contextmanager
def serving(device, checks_itself=True, may_fall_back=False):
    """Sends CPU tensors to the CUDA backend of an emulated device."""
    backend = backend_of(device, checks_itself)
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(chosen, "cpu", backend)
        yield device
    assert may_fall_back or backend.name == "cuda", "the emulated backend fell back"
