"""Plans a call natively, launches it, and falls back to torch operations where the kernels cannot serve."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from typing import Any

import torch

from gradsan import _native
from gradsan._native import Batch
from gradsan.backends.base import Backend, DeviceClip, DeviceLedger, Repair
from gradsan.backends.cuda.compiler import CudaError
from gradsan.backends.cuda.device import CupyDevice, Device, Launch, TorchDevice
from gradsan.backends.cuda.known_answer import check_known_answer
from gradsan.backends.portable import PortableBackend

_ROW = _native.RECORD_BYTES // 8  # doubles in a Record, and in a row of figures
_FEW_ROWS = 2048  # so few that to keep them costs less than a second allocation
_ROWS_IN_ONE_READ = 256  # more take longer to copy than to wait for


class CudaLedger(DeviceLedger):
    """The result buffer of csrc/cuda/plan.h, with `spare` rows after it."""

    def __init__(self, device: Device, entries: int, spare: int = 0) -> None:
        self.entries = entries
        self.device = device
        self.stream = device.stream()
        self.result, self.address = device.empty(2 * entries + 2 + spare, _ROW)
        self.spare_address = self.address + (2 * entries + 2) * _ROW * 8
        self.captured = False
        self._read = b""

    def records(self) -> Any:
        return self.result[: self.entries + 1]

    def figures(self) -> Any:
        return self.result[self.entries + 1 : 2 * self.entries + 1]

    def clip_factor(self) -> Any:
        return self.result[2 * self.entries + 1, 0]

    def read(self) -> bytes:
        return self._read_rows(self.entries + 1)

    def read_total(self) -> bytes:
        return self._read_rows(self.entries + 1 if self.entries < _ROWS_IN_ONE_READ else 1)

    def _read_rows(self, rows: int) -> bytes:
        if self.captured:  # each replay writes it anew, on the stream that is current then
            return self.device.read(self.result[:rows], self.device.stream())
        if len(self._read) < rows * _ROW * 8:
            self._read = self.device.read(self.result[:rows], self.stream)
        return self._read


class CudaBackend(Backend):
    name = "cuda"

    def __init__(self, device: Device, checks_itself: bool = True) -> None:
        self.device = device
        self._geometry = _native.Geometry(device.tuning.threads, device.tuning.chunk_bytes)
        self._checks_itself = checks_itself
        self._proven: set[str] = set()

    @classmethod
    def for_device(cls, library: str, index: int) -> CudaBackend:
        return cls(CupyDevice(index) if library == "cupy" else TorchDevice(index))

    def scan(self, batch: Batch, place: int, detail: bool, repair: Repair | None) -> bytes | DeviceLedger:
        return self._scan(batch, place, detail, repair) or PortableBackend().scan(
            batch, place, detail, repair
        )

    def scale(self, batch: Batch, place: int, factor: float | torch.Tensor) -> None:
        on_host, address = (1.0, factor.data_ptr()) if isinstance(factor, torch.Tensor) else (factor, 0)
        launches = _native.cuda_plan_scale(batch, place, self._geometry, on_host, address)
        if self._can_run(launches, batch, place):
            self.device.launch(launches, self.device.stream())
        else:
            PortableBackend().scale(batch, place, factor)

    def plan_clip(self, batch: Batch, max_norm: float, order: float, dtype: torch.dtype) -> DeviceClip | None:
        norm = torch.empty((), dtype=dtype, device=batch.places[0])
        request = _native.ClipRequest(max_norm, order, norm.data_ptr(), dtype == torch.float64)
        ledger = self._scan(batch, 0, order == 1, None, request)
        return None if ledger is None else DeviceClip(norm, ledger.clip_factor())

    def launch(self, source: str, kernel: str, blocks: int, threads: int, argument: bytes) -> bool:
        """Runs any kernel of csrc/cuda on the current stream. Returns whether a graph captured it instead."""
        return self.device.launch([(source, kernel, blocks, threads, argument)], self.device.stream())

    def _scan(
        self,
        batch: Batch,
        place: int,
        detail: bool,
        repair: Repair | None,
        clip: _native.ClipRequest | None = None,
    ) -> CudaLedger | None:
        device, geometry = self.device, self._geometry
        rows = _native.cuda_scratch_rows(batch, place, detail, geometry)
        ledger = CudaLedger(device, len(batch), rows if rows <= _FEW_ROWS else 0)
        # Freed on return. The allocator hands it out again only for later work on this stream.
        scratch, address = (None, ledger.spare_address) if rows <= _FEW_ROWS else device.empty(rows, _ROW)
        launches = _native.cuda_plan_scan(
            batch, place, detail, repair, geometry, ledger.address, address, clip
        )
        if not self._can_run(launches, batch, place):
            return None
        if device.launch(launches, ledger.stream):
            ledger.captured = True
            device.keep_for_graph(ledger.result, scratch)
        return ledger

    def _can_run(self, launches: Sequence[Launch], batch: Batch, place: int) -> bool:
        """Compiles and checks the kernels that are new, before any of them runs on the user's memory."""
        if self.name != "cuda":
            return False
        new = {kernel: source for source, kernel, *_ in launches if kernel not in self._proven}
        if not new or not self._checks_itself:
            return True
        try:
            for kernel, source in new.items():
                self.device.load(source, kernel)
            if self.device.is_capturing():  # the check has to wait, which a capture forbids
                return True
            unchecked = CudaBackend(self.device, checks_itself=False)
            detail, scaling = any("Record" in kernel for kernel in new), "scale.cu" in new.values()
            for name in batch.formats(place):
                check_known_answer(unchecked, self.device, name, detail, scaling)
        except (ImportError, CudaError) as error:
            self.name = PortableBackend.name
            hint = " Install gradsan's `cuda` extra." if isinstance(error, ImportError) else ""
            message = (
                f"gradsan's CUDA kernels cannot serve {batch.places[place]}, so slower torch operations will"
            )
            warnings.warn(f"{message}: {error}.{hint}", RuntimeWarning, stacklevel=2)
            return False
        self._proven.update(new)
        return True
