"""guard(wait=False): the device decides each step, and the host hears later.

A step that the device cannot judge alone, such as the first, goes to the host. Between such steps the device
holds the true record, and the host's is out of date.
"""

import math
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from gradsan import _native
from gradsan._native import Batch
from gradsan.backends import chosen
from gradsan.backends.portable import PortableBackend
from gradsan.compat.optimizers import can_skip_on_device
from gradsan.guarding.device_kernels import DeviceKernels, Pair, Voters
from gradsan.guarding.findings import NOTHING, Findings, NamedRows
from gradsan.guarding.judge import HostJudge
from gradsan.guarding.known_answer import has_kernels
from gradsan.guarding.options import Options
from gradsan.guarding.report.log import GuardLog
from gradsan.guarding.report.queue import lockstep_delay
from gradsan.guarding.state.buffer_copy import BufferCopy
from gradsan.guarding.state.model_state import ModelState
from gradsan.guarding.state.tensors import is_readable
from gradsan.guarding.state.weights import WeightScan
from gradsan.stats import Stats
from gradsan.text import printable

_MUST_WAIT = (
    "this step has to wait for the GPU, which a capture forbids. Take a few good steps just like it before "
    "the capture, and again after loading a checkpoint or changing the model."
)


class DeviceJudge:
    def __init__(self, host: HostJudge, state: ModelState, options: Options, log: GuardLog) -> None:
        self._host, self._state, self._options, self._log = host, state, options, log
        self._kernels: DeviceKernels | None = None
        self._has_record = False
        self._has_queued = False  # whether there may be steps that the host has not heard of
        self._weight_scans: dict[int, WeightScan] = {}  # by the step whose report shows that they are done
        self._setup: object = None  # what `_read_setup` gave when the device took over
        # A fused optimizer makes a parameter's state even in a step that it skips, and SGD leaves that
        # uninitialised. So the host judges the first update of each parameter.
        self._updated: set[Tensor] = set()
        self._optimizer_setup: object = None

    # Who judges

    def check_setup(self) -> None:
        tensors, buffers = self._state.tensors, self._state.buffers
        for optimizer in tensors.optimizers:
            if not can_skip_on_device(optimizer):
                raise ValueError(
                    f"wait=False needs a fused optimizer, which can skip a step on the device, and this "
                    f"{type(optimizer).__name__} is not one. Use Adam, AdamW, SGD or Adagrad with fused=True "
                    "in every group; loading an unfused checkpoint clears that."
                )
        # For modules that the guard found by itself, the host steps in where the device cannot serve.
        entries = {} if tensors.model is None else buffers.name_of
        lives = [live for entry in entries if (live := entry.live) is not None]
        devices = sorted({str(tensor.device) for tensor in (*tensors.parameters, *lives)})
        if len(devices) > 1:
            raise ValueError(f"wait=False needs all parameters and buffers on one device, not on {devices}")
        if devices and isinstance(chosen[devices[0]], PortableBackend):
            raise ValueError(f"wait=False needs gradsan's own kernels, and there are none for {devices[0]}")
        for entry, name in entries.items():
            old, new = entry.tensor, entry.live
            moved = old is None or new is None or (old.device, old.dtype) != (new.device, new.dtype)
            if new is not old and not moved:
                raise ValueError(
                    f"buffer {printable(name)} was rebound to a new tensor, which wait=False cannot undo on "
                    "the device. Update it in place, or use wait=True."
                )

    def is_capturing(self) -> bool:
        parameters = self._state.tensors.parameters
        return bool(parameters) and parameters[0].is_cuda and torch.cuda.is_current_stream_capturing()

    def refuse_changes_in_capture(self) -> None:
        if self.is_capturing() and not self._state.is_current():
            raise ValueError(_MUST_WAIT)

    def can_judge(self, findings: Findings) -> bool:
        """Whether all is as it was when the device took over."""
        rates = (group["lr"] for group in self._state.tensors.groups())
        return (
            self._kernels is not None
            and self._has_record
            and not (self._state.weights.unproven or findings.given_up or findings.passes)
            and self._setup == self._read_setup()
            and all(parameter.grad is None for parameter in self._never_updated)
            and not any(entry.was_written() for entry in self._left_to_host)
            and all(math.isfinite(rate) for rate in rates if not isinstance(rate, Tensor) or rate.is_cpu)
            and self._kernels.queue.has_room(len(findings.terms), *self._sizes())
            and (self._host.ranks.topology is None or len(findings.terms) <= _native.MOST_TERMS_IN_VOTE)
            and not self._host.held.has_news()  # if every rank has read it early, all wait and can tell it
            and has_kernels(self._kernels.device)
        )

    def _sizes(self) -> tuple[int, int]:
        return len(self._state.tensors.names), len(self._state.buffers.names)

    def _read_optimizer_setup(self) -> object:
        """What changes when state must be made anew, as after it was removed or emptied."""
        tensors = self._state.tensors
        return (
            [parameter.device for parameter in tensors.parameters[:1]],
            [(len(o.state), list(o.state.values()).count({})) for o in tensors.optimizers],
            [(group.get("fused"), bool(group.get("momentum"))) for group in tensors.groups()],
        )

    def _read_setup(self) -> object:
        buffers = self._state.buffers
        addresses = list(map(Tensor.data_ptr, self._copied))
        return self._read_optimizer_setup(), id(self._state.tensors.parameters), buffers.identities, addresses

    def has_replays(self) -> bool:
        return self._kernels is not None and self._kernels.queue.captured and not self.is_capturing()

    def prepare_to_wait(self) -> None:
        if self.is_capturing():
            raise ValueError(_MUST_WAIT)
        self.check_setup()

    def hand_back(self) -> None:
        """After `finish`."""
        self._has_record = False

    def take_over(self, findings: Findings | None = None) -> None:
        """After a step that the host judged."""
        state, parameters = self._state, self._state.tensors.parameters
        if (setup := self._read_optimizer_setup()) != self._optimizer_setup:
            self._optimizer_setup, self._updated = setup, set()
        if findings is not None and not findings.verdict.skipped:
            self._updated.update(parameter for parameter in parameters if parameter.grad is not None)
        if not parameters or not has_kernels(device := parameters[0].device):
            return  # the kernels have failed, a warning has said so, and the host judges every step
        self._never_updated = [parameter for parameter in parameters if parameter not in self._updated]
        copied = {entry: pair for entry in state.buffers.name_of if (pair := _pair_of(entry, device))}
        self._copied = [tensor for pair in copied.values() for tensor in pair]
        self._left_to_host = [entry for entry in state.buffers.name_of if entry not in copied]
        if any(entry.is_statistic and entry.live is not None for entry in self._left_to_host):
            return  # BatchNorm's writes do not show in `was_written`

        if self._kernels is None or self._kernels.device != device:
            self._kernels = DeviceKernels(device, self._options.check_interval, self._log.warn)
        self._kernels.queue.make_room(len(findings.terms) if findings else 0, *self._sizes())
        small = list(map(copied.get, state.buffers.small))
        large = [copied[entry] for entry in state.buffers.large if entry in copied]
        voters = None
        if (topology := self._host.ranks.topology) is not None:
            voters = Voters(topology.team.size, topology.sharding.shares, topology.team.sum_in_place)
        self._kernels.upload(self._host.record, state.buffers.kinds, small, large, voters)
        self._setup, self._has_record = self._read_setup(), True

    def loaded(self) -> None:
        self._optimizer_setup = None
        # A graph may be replayed before the next step.
        if self._kernels is not None and self._kernels.queue.captured:
            self.take_over()

    def abandon(self) -> None:
        self._setup = None  # the queue may have been left halfway, so the next step hears all

    # One step

    def scan_buffers(self) -> Stats:
        return NOTHING  # the judging kernel reads them itself

    def decide(self, gradients: Batch, findings: Findings) -> bool:
        kernels, capturing = self._kernels, self.is_capturing()
        assert kernels is not None
        fused, votes = self._host.fused, self._host.ranks.must_vote()
        if votes and capturing:
            raise ValueError("these ranks must agree on each step, which a CUDA graph's replays would hide")
        if votes:
            findings.consensus = _native.Consensus()  # the report brings the true one
        divides = fused.can_divide(gradients, findings.scaling)

        self._has_queued = True  # before the launch, so that an interrupt cannot hide that from the host
        ticket = kernels.queue.issue_ticket(findings, self._state.buffers.names, capturing)
        kernels.judge(ticket, gradients, findings, votes, divides)
        if findings.gradients.backend == "cpu":  # whose answer is there already
            divides = divides and kernels.divisor.item() != 1
        fused.give(kernels.divisor if divides else None, kernels.found_inf)
        if not capturing:
            if kernels.queue.next_step in self._weight_scans:  # like that scan, it arrives with the report
                rows = findings.gradients.tensor.to("cpu", non_blocking=True)
                findings.copied_gradients = NamedRows(self._state.tensors.names, rows)
            kernels.queue.expect(ticket)
        return True

    def commit(self, findings: Findings) -> Iterator[Findings]:
        assert self._kernels is not None
        self._host.fused.take_back()
        if self.is_capturing():
            return
        queue, weights = self._kernels.queue, self._state.weights
        yield from map(self._conclude, queue.finished(in_lockstep=self._host.ranks.topology is not None))
        if weights.due:
            self._weight_scans[queue.next_step] = self._state.scan_weights(waits=False)
            weights.scanned()

    def release(self) -> Iterator[Findings]:
        """After each step, whoever judged it: the steps that all ranks now report together."""
        if (topology := self._host.ranks.topology) is not None:
            unheard = 0 if self._kernels is None else self._kernels.queue.unheard
            yield from self._host.release(max(lockstep_delay(topology.sharding.device) - unheard, 0))

    def finish(self) -> Iterator[Findings]:
        """Waits for the device, and gives the unreported steps. The last has all its figures."""
        kernels = self._kernels
        if kernels is None or not self._has_record or not (self._has_queued or kernels.queue.captured):
            return
        self._host.record, evidence_count = kernels.download()
        heard, self._has_queued = kernels.queue.all(self._host.record.counts.steps, evidence_count), False
        for findings in heard:
            if findings is heard[-1]:
                findings.fetch()
            yield self._conclude(findings, is_last=findings is heard[-1])

    def _conclude(self, findings: Findings, is_last: bool = False) -> Findings:
        state, verdict = self._state, findings.verdict
        is_due, stops = state.weights.count(verdict), verdict.is_news and verdict.stop is not None
        scanned = self._weight_scans.pop(verdict.step, None)
        findings.weights = scanned.of_weights() if scanned else None
        if scanned and state.weights.judge(scanned):  # the run is about to stop, so a closer look may wait
            stops = True
            state.weights.recount(scanned)
        if stops or (is_last and (is_due or self._weight_scans)):
            while self._weight_scans:
                state.weights.recount(self._weight_scans.popitem()[1])
            state.check_weights(findings)
        self._host.conclude(findings, may_wait=stops)
        return findings


def _pair_of(entry: BufferCopy, device: torch.device) -> Pair | None:
    """The buffer and its copy, if they are the same run of readable bytes on this device."""
    live, copy = entry.live, entry.copy
    if live is None or copy is None or type(live) not in (Tensor, nn.Parameter) or not entry.fits():
        return None
    if live.device != device or live is not entry.tensor or live.is_conj() or live.is_neg():
        return None
    strides = zip(live.shape, live.stride(), copy.stride(), strict=True)
    alike = all(size == 1 or ours == theirs for size, ours, theirs in strides)
    return (live, copy) if alike and is_readable(live) else None
