"""A GPU on the host: the real backend, runtime and kernel sources, over a stand-in for the driver.

g++ compiles the same text that NVRTC gets. Each thread of a block is a fiber. A warp runs until the next
barrier before another starts, first to last or last to first, so a missing barrier shows in one of the two
orders. Shared memory and scratch start as bytes of 0x7f. driver.py lists the rules of the stand-in.

It shows nothing of speed, memory ordering, the device's struct layout, or what a real driver does beyond its
documentation. A pass here is not a run on hardware.

To test a kernel of your own, take the `emulator` fixture. It sends CPU tensors to the CUDA backend, builds
whatever is launched, and gives a device with `kernels()`, `reads` and `forget()`. The check at a kernel's
first use counts among those launches and reads. `with emulator.capture() as graph:` records launches for
`graph.replay()`. A new CUDA built-in needs a line in device.h.

To put any test's emulated kernels under the sanitizers, preload their runtime:

    export LD_PRELOAD="$(g++ -print-file-name=libasan.so) $(g++ -print-file-name=libstdc++.so)"
    ASAN_OPTIONS=detect_leaks=0 pytest -s -k emulator tests/cuda/test_launches.py
"""

import contextlib
import ctypes
import functools
import threading

import pytest
import torch

from emulator.driver import POISON, Driver
from emulator.kernels import Kernel, KernelFault, build_kernel, plant
from gradsan.backends import chosen
from gradsan.backends.cuda import CudaBackend, compiler
from gradsan.backends.cuda.device import TorchDevice

__all__ = ["EmulatedDevice", "KernelFault", "backend_of", "plant", "serving"]

CAPTURE_STREAM = 0xCA9


class CurrentStream(threading.local):
    handle = 0


class EmulatedDevice(TorchDevice):
    """Its memory is that of CPU tensors. `sources` may be an altered copy of csrc."""

    def __init__(self, reverse=False, tuning=None, sources=compiler.SOURCES):
        super().__init__(0, tuning)
        self.reverse, self.sources = reverse, sources
        self._device = torch.device("cpu")
        self._current = CurrentStream()
        self._built = {}
        self._kept = []
        self.driver = Driver(self._built.__getitem__)
        self.forget()

    # For tests.

    def forget(self):
        self.driver.launches.clear()
        self.driver.calls.clear()
        self.allocations = 0

    @property
    def launches(self):
        """The names of the kernels that were launched or captured."""
        return list(self.driver.launches)

    def kernels(self):
        """The launches, without their template arguments."""
        return [name.partition("<")[0] for name in self.launches]

    @property
    def reads(self):
        """How often the host has waited."""
        return self.driver.calls["cuStreamSynchronize"] + self.driver.calls["cuCtxSynchronize"]

    @contextlib.contextmanager
    def on_stream(self, handle):
        before, self._current.handle = self._current.handle, handle
        try:
            yield self.driver.stream(handle)
        finally:
            self._current.handle = before

    @contextlib.contextmanager
    def capture(self):
        """Gives a graph, which keeps the launches made inside for its `replay()`. Torch's own run at once."""
        with self.on_stream(CAPTURE_STREAM), self.driver.capture(CAPTURE_STREAM) as graph:
            yield graph

    # In place of torch's CUDA side, NVRTC and libcuda.

    def stream(self):
        return self._current.handle

    def empty(self, *shape):
        array, address = super().empty(*shape)
        ctypes.memset(address, POISON, array.nbytes)
        self.allocations += 1
        if self.driver.lazy:  # the host's allocator knows nothing of work that is still queued
            self._kept.append(array)
        return array, address

    def keep_for_graph(self, array):
        self.driver.stream(self.stream()).graph.arrays.append(array)

    def before_wait(self):
        pass

    def compile(self, source, kernel):
        return compiler.Compiled(b"\x7fELF", self.build(source, kernel, kernel.encode()))

    def build(self, source, kernel, symbol):
        address = build_kernel(source, kernel, self.tuning, self.sources)
        self._built[symbol] = Kernel(kernel, address, self.reverse)
        return symbol

    def find_driver(self):
        return self.driver.entry


@functools.cache
def backend_of(device, checks_itself):
    return CudaBackend(device, checks_itself)


@contextlib.contextmanager
def serving(device, checks_itself=True, may_fall_back=False):
    """Sends CPU tensors to the CUDA backend of an emulated device."""
    backend = backend_of(device, checks_itself)
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(chosen, "cpu", backend)
        try:
            yield device
        finally:
            errors, device.driver.errors = device.driver.errors, []
            if errors:
                raise errors[0]
    assert may_fall_back or backend.name == "cuda", "the emulated backend fell back"
