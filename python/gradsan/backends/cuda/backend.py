"""Hands each call to the native runtime, or to torch operations where the kernels cannot serve."""

from __future__ import annotations

import warnings

import torch

from gradsan._native import Batch, CudaError, CudaKernel, SettleArgs
from gradsan.backends.base import Backend, DeviceClip, DeviceLedger, Repair
from gradsan.backends.cuda.device import CupyDevice, Device, TorchDevice
from gradsan.backends.cuda.known_answer import check_known_answer
from gradsan.backends.portable import PortableBackend

_DECLINED = 0


class CudaBackend(Backend):
    name = "cuda"  # until it falls back

    def __init__(self, device: Device, checks_itself: bool = True) -> None:
        self.device = device
        self._runtime = device.runtime
        self._checks_itself = checks_itself

    @classmethod
    def for_device(cls, library: str, index: int) -> CudaBackend:
        return cls(CupyDevice(index) if library == "cupy" else TorchDevice(index))

    def scan(self, batch: Batch, place: int, detail: bool, repair: Repair | None) -> bytes | DeviceLedger:
        ledger = self._runtime.scan(batch, place, detail, repair, self._admit)
        return PortableBackend().scan(batch, place, detail, repair) if ledger is None else ledger

    def scale(self, batch: Batch, place: int, factor: float | torch.Tensor) -> None:
        on_host, address = (1.0, factor.data_ptr()) if isinstance(factor, torch.Tensor) else (factor, 0)
        if not self._runtime.scale(batch, place, on_host, address, self._admit):
            PortableBackend().scale(batch, place, factor)

    def scale_and_settle(self, batch: Batch, factor: torch.Tensor, buffers: SettleArgs) -> bool:
        """Scales, and on the way saves or restores a guard's buffers. Returns False if it did neither."""
        if len(batch.places) != 1 or batch.tangled():
            return False
        served = self._runtime.scale_and_settle(batch, factor.data_ptr(), buffers, self._admit)
        batch.commit()
        return served

    def plan_clip(self, batch: Batch, max_norm: float, order: float, dtype: torch.dtype) -> DeviceClip | None:
        norm = torch.empty((), dtype=dtype, device=batch.places[0])
        is_double = dtype == torch.float64
        ledger = self._runtime.scan_for_clip(batch, max_norm, order, norm.data_ptr(), is_double, self._admit)
        return None if ledger is None else DeviceClip(norm, ledger.clip_factor(), ledger)

    def launch(self, source: str, kernel: str, blocks: int, threads: int, argument: bytes) -> bool:
        """Runs any kernel of csrc/cuda on the current stream. Returns whether a graph captured it instead."""
        return self._runtime.launch(self.device.load(source, kernel), blocks, threads, argument)

    def fall_back(self, cause: Exception) -> None:
        """From now on torch operations serve this device."""
        self.name = PortableBackend.name
        self._runtime.distrust_all()
        hint = " Install gradsan's `cuda` extra." if isinstance(cause, ImportError) else ""
        message = f"gradsan's CUDA kernels cannot serve {self.device}, so slower torch operations will"
        warnings.warn(f"{message}: {cause}.{hint}", RuntimeWarning, stacklevel=2)

    def _admit(self, kernel: CudaKernel) -> int:
        """Compiles and checks a kernel that is new, before it runs on the user's memory.

        A lack of memory is no CudaError: it reaches the user, and the next call tries again.
        """
        if self.name != "cuda":
            return _DECLINED
        try:
            function = self.device.load(kernel.source, kernel.name)
            if self._checks_itself:
                if self._runtime.is_capturing():  # the check has to wait, which a capture forbids
                    return function
                check_known_answer(self.device, kernel)
        except (ImportError, CudaError) as error:
            self.fall_back(error)
            return _DECLINED
        self._runtime.trust(kernel, function)
        return function
