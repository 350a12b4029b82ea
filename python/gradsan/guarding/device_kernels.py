"""The guard's record in a device's memory, and the kernels of csrc/guard/deferred.h that work on it."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradsan import _native
from gradsan._native import Batch
from gradsan.arrays import bytes_of, format_of
from gradsan.backends import chosen
from gradsan.backends.cuda import CudaBackend, CudaLedger
from gradsan.guarding.findings import Findings
from gradsan.guarding.loss_terms import name_hash
from gradsan.guarding.report.queue import ReportQueue
from gradsan.ops import scale
from gradsan.stats import Stats
from gradsan.text import dtype_name

PIECE_BYTES = 2**14  # of a buffer, for one thread block
_LARGE_PIECE_BYTES = 2**19  # most steps visit these only to see that there is nothing to do

Pair = tuple[Tensor, Tensor]  # a buffer and its copy, which are the same run of bytes


class Voters(NamedTuple):
    """The ranks that must agree."""

    size: int
    shares: Sequence[float]  # how much this rank's gradients weigh: their total, or each
    add_up: Callable[[Tensor], object]  # the all-reduce


class DeviceKernels:
    def __init__(self, device: torch.device, check_every: int, warn: Callable[[str], None]) -> None:
        self.device = device
        self.queue = ReportQueue(device, warn)
        self.found_inf = torch.zeros((), dtype=torch.float32, device=device)
        self.divisor = torch.ones((), dtype=torch.float32, device=device)
        self._factor = torch.ones((), dtype=torch.float64, device=device)
        self._evidence_count = torch.zeros((), dtype=torch.int64, device=device)
        self._ballot = torch.zeros(_native.BALLOT_SIZE, dtype=torch.float64, device=device)
        self._memory: dict[str, Tensor] = {}
        self._halves = 0  # a live one and a copied one for each piece of a small buffer
        self._voters: Voters | None = None

        self._judge_args, self._settle_args = _native.JudgeArgs(), _native.SettleArgs()
        args = self._judge_args
        args.factor, args.found_inf = self._factor.data_ptr(), self.found_inf.data_ptr()
        args.evidence_count, args.check_every = self._evidence_count.data_ptr(), check_every
        args.ballot = self._ballot.data_ptr()
        backend = chosen[str(device)]
        self._cuda = backend if isinstance(backend, CudaBackend) else None

    def upload(
        self,
        record: _native.GuardRecord,
        kinds: bytes,
        small: Sequence[Pair | None],
        large: Sequence[Pair],
        voters: Voters | None,
    ) -> None:
        """`kinds` are those of the small buffers. One that is None is left to the host."""
        args, settle, count = self._judge_args, self._settle_args, len(small)
        cut = [list(_pieces(*pair, action, PIECE_BYTES)) if pair else [] for action, pair in enumerate(small)]
        firsts = [0, *itertools.accumulate(map(len, cut))]
        cut += [list(_pieces(*pair, count, _LARGE_PIECE_BYTES)) for pair in large]
        pieces = [piece for of_buffer in cut for piece in of_buffer]
        self._halves, settle.piece_count = 2 * firsts[-1], len(pieces)

        args.pieces = settle.pieces = self._store("pieces", b"".join(pieces))
        args.first_pieces = self._store("first pieces", _packed(firsts, torch.int64))
        args.piece_sums = self._store("piece sums", bytes(_native.SUMS_BYTES * self._halves))
        args.buffer_sums = self._store("buffer sums", bytes(_native.SUMS_BYTES * 2 * count))
        args.arrivals = self._store("arrivals", _packed([0], torch.int32))
        args.actions = settle.actions = self._store("actions", bytes(_native.ACTION_BYTES * (count + 1)))
        args.buffer_kinds, args.buffer_count = self._store("kinds", kinds), count
        args.record = self._store("record", bytes(record))

        self._voters = voters
        if voters is not None:
            args.share_weights = self._store("shares", _packed(voters.shares, torch.float64))
            args.share_count, args.ranks = len(voters.shares), voters.size
        queue = self.queue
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
            with torch.inference_mode(False):  # a later step, in another mode, may write to it
                self._memory[name] = host.to(self.device, copy=True)
        return self._memory[name].data_ptr()

    def download(self) -> tuple[_native.GuardRecord, int]:
        """Waits for the device. Returns the record, and how many steps have left evidence."""
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)  # a graph may have been replayed on any stream
        return _native.GuardRecord.from_bytes(bytes_of(self._memory["record"])), int(self._evidence_count)

    def judge(self, ticket: int, gradients: Batch, findings: Findings, votes: bool, divides: bool) -> None:
        """Queues the verdict, which sets `found_inf`, and then its work on the buffers and the gradients.

        With `divides`, a factor that `divisor` can stand for is left to the optimizer.
        """
        args = self._judge_args
        args.ticket, args.has_float64, args.gradient_count = ticket, gradients.has_float64, len(gradients)
        args.divisor = self.divisor.data_ptr() if divides else 0
        held = self._point_to(findings)
        if votes:
            assert self._voters is not None
            args.term_hashes = list(map(name_hash, findings.terms))
            self._launch_judge("vote", self._halves)
            self._voters.add_up(self._ballot)
            self._launch_judge("count", 0)
        else:
            self._launch_judge("alone", self._halves)
        del held  # from here on, the allocator keeps them in the stream's order
        self._apply(gradients)

    def _launch_judge(self, stage: str, halves: int) -> None:
        self._judge_args.stage = stage
        if self._cuda is None:
            _native.judge_step(self._judge_args)
        else:
            self._launch("judge_step", max(halves, 1), bytes(self._judge_args))

    def _apply(self, gradients: Batch) -> None:
        settle = self._settle_args
        if self._cuda is None:
            _native.settle_buffers(settle)
        elif self._cuda.scale_and_settle(gradients, self._factor, settle):
            return
        elif settle.piece_count:
            self._launch("settle_buffers", settle.piece_count, bytes(settle))
        scale(gradients, self._factor)

    def _launch(self, kernel: str, blocks: int, argument: bytes) -> None:
        assert self._cuda is not None
        self._cuda.launch("guard.cu", kernel, blocks, self._cuda.device.tuning.threads, argument)

    def _point_to(self, findings: Findings) -> list[Tensor]:
        """Gives the kernel the addresses of this step's numbers. Returns the tensors that hold them."""
        args, scaling, held = self._judge_args, findings.scaling, list[Tensor]()

        def address(tensor: Tensor | None) -> int:
            held.extend(() if tensor is None else (tensor,))
            return 0 if tensor is None else tensor.data_ptr()

        source = findings.gradients._source
        if isinstance(source, CudaLedger):
            args.gradients = source.address
        else:
            args.gradients = address(self._ledger(findings.gradients))

        terms = list(findings.terms.values())
        args.term_count, args.term_sums = len(terms), address(self._stacked([term.sum for term in terms]))
        are_single = all(term.sum is term.mean for term in terms)
        means = [term.mean for term in terms]
        args.term_means = args.term_sums if are_single else address(self._stacked(means))

        scalars = [None if value is None else self._scalar(value, torch.float32) for value in scaling[:3]]
        args.grad_scale, args.overflow, args.loss_scale = map(address, scalars)
        flags = (flag for flag in scaling.backs_off if flag.device == self.device)
        args.backs_off = address(next(flags, None))
        return held

    def _ledger(self, stats: Stats) -> Tensor | None:
        if not stats.numel:
            return None
        return torch.frombuffer(bytearray(stats._ledger()), dtype=torch.uint8).to(self.device)

    def _scalar(self, value: Any, dtype: torch.dtype) -> Tensor:
        if isinstance(value, Tensor) and (value.device == self.device or not value.is_cpu):
            return value.to(self.device, dtype)
        return torch.full((), float(value), dtype=dtype, device=self.device)  # a copy would wait

    def _stacked(self, values: Sequence[Any]) -> Tensor | None:
        scalars = [self._scalar(value, torch.float64) for value in values]
        return torch.stack(scalars) if len(scalars) > 1 else next(iter(scalars), None)


def _packed(numbers: Sequence[float], dtype: torch.dtype) -> bytes:
    return bytes_of(torch.tensor(numbers, dtype=dtype, device="cpu"))


def _pieces(live: Tensor, copy: Tensor, action: int, most_bytes: int) -> Iterator[bytes]:
    piece, name = _native.Piece(), format_of(dtype_name(live.dtype))
    piece.action, piece.format = action, -1 if name is None else _native.FORMATS.index(name)
    for start in range(0, copy.nbytes, most_bytes):
        piece.live, piece.copy = live.data_ptr() + start, copy.data_ptr() + start
        piece.bytes = min(most_bytes, copy.nbytes - start)
        yield bytes(piece)
