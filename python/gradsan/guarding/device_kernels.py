"""The guard's record in a device's memory, and the two kernels of csrc/guard/deferred.h that work on it."""

from collections.abc import Collection, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from gradsan import _native
from gradsan._native import Batch
from gradsan.arrays import bytes_of
from gradsan.backends import chosen
from gradsan.backends.cuda import CudaBackend, CudaLedger
from gradsan.guarding.findings import Findings
from gradsan.guarding.report.log import GuardLog
from gradsan.guarding.report.queue import ReportQueue
from gradsan.guarding.state.buffer_copy import BufferCopy
from gradsan.guarding.state.buffers import Buffers
from gradsan.ops import scale
from gradsan.stats import Stats

_THREADS = 256
_PIECE_BYTES = 2**16  # for one block
_LARGE_PIECE_BYTES = 2**22  # most steps start these blocks only to see that there is nothing to do
_INFINITY_BITS = {
    torch.float16: 0x1F << 10,
    torch.bfloat16: 0xFF << 7,
    torch.float32: 0xFF << 23,
    torch.float64: 0x7FF << 52,
}


def has_kernels(device: torch.device) -> bool:
    return chosen[str(device)].name in ("cpu", "cuda")


def can_copy(entry: BufferCopy, device: torch.device) -> bool:
    """Whether the buffer and its copy are the same run of bytes on this device."""
    live, copy = entry.live, entry.copy
    if live is None or copy is None or type(live) not in (Tensor, nn.Parameter) or not entry.fits():
        return False
    if live.device != device or (entry.is_large and live.dtype not in _INFINITY_BITS):
        return False
    strides = zip(live.shape, live.stride(), copy.stride(), strict=True)
    alike = all(size == 1 or ours == theirs for size, ours, theirs in strides)
    return alike and live is entry.tensor and not (live.is_conj() or live.is_neg())


class DeviceKernels:
    def __init__(self, device: torch.device, check_every: int, log: GuardLog) -> None:
        self.device = device
        self.queue = ReportQueue(device, log)
        self.found_inf = torch.zeros((), dtype=torch.float32, device=device)
        self._factor = torch.ones((), dtype=torch.float64, device=device)
        self._evidence_count = torch.zeros((), dtype=torch.int64, device=device)
        self._memory: dict[str, Tensor] = {}
        self._piece_count = 0

        self._judge_args, self._settle_args = _native.JudgeArgs(), _native.SettleArgs()
        args = self._judge_args
        args.factor, args.found_inf = self._factor.data_ptr(), self.found_inf.data_ptr()
        args.evidence_count, args.check_every = self._evidence_count.data_ptr(), check_every
        self._backend = backend = chosen[str(device)]
        if isinstance(backend, CudaBackend):  # now, since a capture may come next
            for kernel in ("judge_step", "settle_buffers"):
                backend.device.load("guard.cu", kernel)

    def upload(self, record: _native.GuardRecord, buffers: Buffers, copied: Collection[BufferCopy]) -> None:
        count = len(buffers.small)
        actions = [*enumerate(buffers.small), *((count, entry) for entry in buffers.large)]
        pieces = [piece for action, entry in actions if entry in copied for piece in _pieces(entry, action)]
        self._piece_count = len(pieces)
        self._settle_args.pieces = self._store("pieces", b"".join(pieces))

        args, queue = self._judge_args, self.queue
        args.actions = self._settle_args.actions = self._store(
            "actions", bytes(_native.ACTION_BYTES * (count + 1))
        )
        args.buffer_kinds, args.buffer_count = self._store("kinds", buffers.kinds), count
        args.record = self._store("record", bytes(record))
        args.reports, args.evidence = queue.reports.data_ptr(), queue.evidence.data_ptr()
        args.evidence_bytes = queue.evidence_bytes
        queue.heard_step = record.counts.steps

    def _store(self, name: str, data: bytes) -> int:
        """Returns the address. That stays the same where it can, since a graph holds it."""
        host = torch.frombuffer(bytearray(data or b"\0"), dtype=torch.uint8)
        if name in self._memory and len(self._memory[name]) == len(host):
            self._memory[name].copy_(host)
        elif self.queue.captured:
            raise ValueError("the model's buffers are not those that a CUDA graph captured with the step")
        else:
            self._memory[name] = host.to(self.device, copy=True)
        return self._memory[name].data_ptr()

    def download(self) -> tuple[_native.GuardRecord, int]:
        """Waits for the device. Returns the record, and how many steps have left evidence."""
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)  # a graph may have been replayed on any stream
        return _native.GuardRecord.from_bytes(bytes_of(self._memory["record"])), int(self._evidence_count)

    def judge(self, ticket: int, gradients: Batch, findings: Findings) -> None:
        """Queues the verdict, which sets `found_inf`, and then its work on the buffers and the gradients."""
        args, scaling = self._judge_args, findings.scaling
        held: list[Tensor] = []  # until the launch; after it the allocator keeps them in the stream's order

        def address(tensor: Tensor | None) -> int:
            held.extend(() if tensor is None else (tensor,))
            return 0 if tensor is None else tensor.data_ptr()

        def ledger(stats: Stats) -> int:
            source = stats._source
            if isinstance(source, CudaLedger):
                return source.address
            data = bytearray(stats._ledger()) if stats.numel else None
            return address(data and torch.frombuffer(data, dtype=torch.uint8).to(self.device))  # type: ignore[arg-type]

        args.ticket, args.has_float64 = ticket, gradients.has_float64
        args.gradients, args.gradient_count = ledger(findings.gradients), len(gradients)
        args.buffers = ledger(findings.buffers)

        terms = list(findings.terms.values())
        args.term_count, args.term_sums = len(terms), address(self._stacked([term.sum for term in terms]))
        are_single = all(term.sum is term.mean for term in terms)
        args.term_means = (
            args.term_sums if are_single else address(self._stacked([term.mean for term in terms]))
        )

        scalars = [None if value is None else self._scalar(value, torch.float32) for value in scaling[:3]]
        args.grad_scale, args.overflow, args.loss_scale = map(address, scalars)
        args.backs_off = address(
            next((flag for flag in scaling.backs_off if flag.device == self.device), None)
        )

        if isinstance(self._backend, CudaBackend):
            self._backend.launch("guard.cu", "judge_step", 1, _THREADS, bytes(args))
            if self._piece_count:
                self._backend.launch(
                    "guard.cu", "settle_buffers", self._piece_count, _THREADS, bytes(self._settle_args)
                )
        else:
            _native.judge_step(args)
            _native.settle_buffers(self._settle_args, self._piece_count)
        scale(gradients, self._factor)

    def _scalar(self, value: Any, dtype: torch.dtype) -> Tensor:
        if isinstance(value, Tensor) and (value.device == self.device or not value.is_cpu):
            return value.to(self.device, dtype)
        return torch.full((), float(value), dtype=dtype, device=self.device)  # a copy would wait

    def _stacked(self, values: Sequence[Any]) -> Tensor | None:
        scalars = [self._scalar(value, torch.float64) for value in values]
        return torch.stack(scalars) if len(scalars) > 1 else next(iter(scalars), None)


def _pieces(entry: BufferCopy, action: int) -> Iterator[bytes]:
    live, copy, piece = entry.live, entry.copy, _native.Piece()
    assert live is not None and copy is not None
    piece.action, piece.value_bytes = action, live.element_size()
    piece.infinity_bits = _INFINITY_BITS.get(live.dtype, 0)
    most = _LARGE_PIECE_BYTES if entry.is_large else _PIECE_BYTES
    for start in range(0, copy.nbytes, most):
        piece.live, piece.copy = live.data_ptr() + start, copy.data_ptr() + start
        piece.bytes = min(most, copy.nbytes - start)
        yield bytes(piece)
