"""What the native runtime needs from Python: the driver, compiled kernels, and the array library."""

from __future__ import annotations

import ctypes
from abc import ABC, abstractmethod
from typing import Any

import torch

from gradsan._native import CudaError, CudaRuntime
from gradsan.backends.cuda.compiler import Compiled, Tuning, check_versions, compile_kernel
from gradsan.compat.cuda_state import current_stream, sync_debug_mode

DRIVER_LIBRARY = "libcuda.so.1"


class Device(ABC):
    """One GPU as one array library uses it. Making one touches neither the driver nor NVRTC."""

    def __init__(self, index: int, tuning: Tuning | None = None) -> None:
        self.index = index
        self.tuning = tuning or Tuning()
        self.runtime = CudaRuntime(self, self.tuning.threads, self.tuning.chunk_bytes)
        self._functions: dict[str, int] = {}

    @abstractmethod
    def stream(self) -> Any:
        """The library's current stream: its handle, or an object that has it as `ptr`."""

    @abstractmethod
    def empty(self, *shape: int) -> tuple[Any, int]:
        """A float64 array from the library's allocator, for the current stream, and its address."""

    @abstractmethod
    def upload(self, data: bytes) -> tuple[Any, int]:
        """An array that holds these bytes, and its address."""

    @abstractmethod
    def holds(self, tensor: torch.Tensor) -> bool:
        """Whether the tensor lies here, and is in order on the stream that `stream` gives."""

    @abstractmethod
    def keep_for_graph(self, array: Any) -> None:
        """Sees that memory which a captured launch uses is not given to anyone else."""

    @abstractmethod
    def free_cache(self) -> None:
        """Returns to the driver the memory that the library holds in reserve."""

    @abstractmethod
    def before_wait(self) -> None:
        """Called whenever the host is about to wait for the device."""

    def load(self, source: str, kernel: str) -> int:
        """The driver's handle of a kernel in csrc/cuda/kernels."""
        if kernel not in self._functions:
            self.runtime.connect(self.find_driver(), self.index)
            compiled = self.compile(source, kernel)
            try:
                function = self.runtime.load(*compiled)
            except torch.OutOfMemoryError:
                if self.runtime.is_capturing():  # freeing memory would ruin the capture
                    raise
                self.free_cache()
                function = self.runtime.load(*compiled)
            self._functions[kernel] = function
        return self._functions[kernel]

    def compile(self, source: str, kernel: str) -> Compiled:
        check_versions(self.runtime.driver_version, self.runtime.capability)
        return compile_kernel(source, kernel, self.runtime.capability, self.tuning)

    def find_driver(self) -> int:
        """The address of the one function through which the runtime finds all others."""
        try:
            function = ctypes.CDLL(DRIVER_LIBRARY).cuGetProcAddress_v2
        except (OSError, AttributeError) as error:
            raise CudaError(f"there is no driver for CUDA 12.1 or later ({error})") from None
        return ctypes.cast(function, ctypes.c_void_p).value or 0


class TorchDevice(Device):
    def __init__(self, index: int, tuning: Tuning | None = None) -> None:
        super().__init__(index, tuning)
        self._device = torch.device("cuda", index)

    def __str__(self) -> str:
        return str(self._device)

    def stream(self) -> int:
        return current_stream(self.index)

    def empty(self, *shape: int) -> tuple[torch.Tensor, int]:
        with torch.inference_mode(False):  # a later call, in another mode, may hand it out as Stats.tensor
            array = torch.empty(*shape, dtype=torch.float64, device=self._device)
        return array, array.data_ptr()

    def upload(self, data: bytes) -> tuple[torch.Tensor, int]:
        array = torch.frombuffer(bytearray(data), dtype=torch.uint8).to(self._device)
        return array, array.data_ptr()

    def holds(self, tensor: torch.Tensor) -> bool:
        return tensor.device == self._device

    def keep_for_graph(self, array: Any) -> None:
        """Torch gives each graph a pool of its own."""

    def free_cache(self) -> None:
        torch.cuda.empty_cache()

    def before_wait(self) -> None:
        # Whoever hunts for waits with set_sync_debug_mode should find ours, and torch reports only its own.
        if sync_debug_mode():
            torch.cuda.current_stream(self._device).synchronize()


class CupyDevice(Device):
    def __init__(self, index: int, tuning: Tuning | None = None) -> None:
        import cupy

        super().__init__(index, tuning)
        self._cupy = cupy
        self._kept: list[Any] = []

    def __str__(self) -> str:
        return f"cupy:{self.index}"

    def stream(self) -> Any:
        return self._cupy.cuda.get_current_stream(self.index)

    def empty(self, *shape: int) -> tuple[Any, int]:
        with self._cupy.cuda.Device(self.index):
            array = self._cupy.empty(shape, "float64")
        return array, array.data.ptr

    def upload(self, data: bytes) -> tuple[Any, int]:
        with self._cupy.cuda.Device(self.index):
            array = self._cupy.frombuffer(data, "uint8")
        return array, array.data.ptr

    def holds(self, tensor: torch.Tensor) -> bool:
        return False

    def keep_for_graph(self, array: Any) -> None:
        self._kept.append(array)  # CuPy's pool knows nothing of graphs, and does not say when one is gone

    def free_cache(self) -> None:
        with self._cupy.cuda.Device(self.index):
            self._cupy.get_default_memory_pool().free_all_blocks()

    def before_wait(self) -> None:
        pass
