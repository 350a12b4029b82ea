"""Gives every rank the same verdict, by one small all-reduce, or by none where DDP has seen to that."""

import math
import weakref
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch.distributed as dist
from torch import Tensor

from gradsan import _native
from gradsan.arrays import collect_grads
from gradsan.compat.dynamo import never_compiled
from gradsan.compat.join import HOW_TO_JOIN, JoinStatus
from gradsan.compat.modules import version_of
from gradsan.compat.optimizers import is_making_state
from gradsan.distributed.averaging import average_gradients
from gradsan.distributed.collectives import Group, has_ranks
from gradsan.distributed.rank_hook import Passes, rank_hooks, take_passes
from gradsan.distributed.sharding import Shard
from gradsan.distributed.topology import Topology
from gradsan.guarding.findings import Blame, Damage, Findings
from gradsan.guarding.options import Options
from gradsan.guarding.pooling import pool_evidence, pool_terms
from gradsan.guarding.report import messages
from gradsan.guarding.report.log import GuardLog
from gradsan.guarding.state.tensors import GuardedTensors
from gradsan.ops import measure

_NEEDS_WAITING = "so the ranks must agree on each step, which they do on the host. Use wait=True."


class Votes(NamedTuple):
    """What a rank adds to its tally. After the all-reduce, how many ranks said so."""

    idle: float = 0
    failed: float = 0  # the guard has refused the step, or the caller has given it up
    overflow: float = 0
    square_overflows: float = 0
    bad_buffers: float = 0
    damage: float = 0
    nonfinite_terms: float = 0
    finite_loss: float = 0
    loss: float = 0  # the sum of those


class Ranks:
    """`agree` comes before the verdict, and `confer` before a report. In one process they change nothing."""

    def __init__(self, tensors: GuardedTensors, options: Options, group: Group | None, log: GuardLog) -> None:
        if group is not None and not (has_ranks() and isinstance(group, dist.ProcessGroup)):
            raise ValueError(f"process_group must be a ProcessGroup that holds this rank, not {group!r}")
        self._tensors, self._options, self.process_group, self._log = tensors, options, group, log
        self.topology: Topology | None = None
        self.join = JoinStatus()
        self.is_idle = False  # whether this rank has run out of data, under Join
        self._any_unaveraged: bool | None = None  # None until the ranks have compared their parameters
        self._watches = self._has_watched = False  # in this step, and in any
        self._agreed = False  # whether the latest step made the all-reduce
        self._is_shared_fault = False  # whether all ranks know that the latest step had one
        self._passes: Passes = []
        self._untold: Damage | None = None  # found after an update, for the next all-reduce to carry
        self._faults: Counter[int] = Counter()
        self._last_gradient: tuple[weakref.ref[Tensor], int] | None = None

    def survey(self, may_communicate: bool = True) -> None:
        tensors, topology = self._tensors, None
        if has_ranks():
            topology = Topology(tensors.optimizers, tensors.parameters, tensors.modules, self.process_group)
            compares = topology.needs_comparing and self._any_unaveraged is None and may_communicate
            if compares and not self.join.leaves_guard_out(topology.ddps):
                self._any_unaveraged = topology.compare(tensors.names)
        self.topology = topology
        self._log.leads = topology is None or topology.team.leads or topology.is_guessed
        self._refuse_not_waiting()

    def shards(self) -> Sequence[Any]:
        """What to read this rank's gradients from."""
        if self.topology is None:
            return self._tensors.parameters
        return (
            [Shard(None)] * len(self._tensors.parameters) if self.is_idle else self.topology.sharding.shards()
        )

    # Whether to agree. The answer must be the same on every rank, or some would wait for ever.

    def expect_terms(self) -> None:
        """`watch` was called, if only with nothing. From now on a rank may leave it out in some steps."""
        if self.topology is not None and not self._options.wait and self.topology.team.size > 1:
            raise ValueError(f"watch() was called, {_NEEDS_WAITING}")
        self._watches = self._has_watched = True

    @never_compiled
    def expect_closure(self) -> bool:
        """Returns whether its result can be watched, which takes ranks that are sure to step together."""
        if (
            has_ranks()
            and self._any_unaveraged is None
            and (self.topology is None or self.topology.is_guessed)
        ):
            self.survey()  # the model may have been wrapped since
        topology = self.topology
        if topology is not None and topology.team.size > 1 and not self._watches:
            is_unsure = topology.is_guessed and not self._has_watched
            if is_unsure or self.join.leaves_guard_out(topology.ddps):
                return False
        self.expect_terms()
        return True

    def _why_agree(self, topology: Topology) -> str | None:
        if topology.difference:
            return topology.difference
        if self._options.rollback and topology.team.size > 1:
            return "rollback=True"
        if topology.has_unaveraged or self._any_unaveraged:
            return "DDP does not average every gradient"
        if any(ddp in rank_hooks for ddp in topology.ddps):
            return "name_ranks is in use"
        if self.join.holds_guard():
            return "the guard is in a Join"
        if self._has_watched and topology.team.size > 1:
            return (
                "watch() was called"
                if self._watches or not self.join.leaves_guard_out(topology.ddps)
                else None
            )
        return None

    def _must_agree(self, topology: Topology) -> bool:
        self._refuse_not_waiting()
        reason = self._why_agree(topology)
        learns = "auto" in (self._options.max_norm, self._options.skip_norm)
        if (reason or learns) and self.join.leaves_guard_out(topology.ddps):
            raise ValueError(
                f"{reason or 'a limit is learned'}, so every rank must take every step, "
                f"and under this Join some will not. Use {HOW_TO_JOIN}."
            )
        return reason is not None

    def _refuse_not_waiting(self) -> None:
        if not self._options.wait and self.topology and (reason := self._why_agree(self.topology)):
            raise ValueError(f"{reason}, {_NEEDS_WAITING}")

    def prepare_to_join(self) -> None:
        self.survey()
        if self.topology is None or not (self.topology.is_replicated and len(self.topology.ddps) == 1):
            raise ValueError("a guard can be in a Join only with one DistributedDataParallel, unsharded")
        if not self._options.wait:
            raise ValueError(f"the guard is in a Join, {_NEEDS_WAITING}")
        self.join.ddp = self.topology.ddps[0]

    @never_compiled
    def is_making_state(self) -> bool:
        """Only ranks without state take that step, such as those whose shards are all frozen."""
        optimizers = self._tensors.optimizers
        return not all(optimizer.state for optimizer in optimizers) and is_making_state(optimizers)

    # One step

    def agree(self, totals: _native.Totals, findings: Findings) -> None:
        """Turns this rank's totals into those of the whole team."""
        if (topology := self.topology) is None:
            return
        self._passes = take_passes(topology.ddps)
        try:
            self._agreed = self._must_agree(topology)
        finally:
            self._watches = False
        if self._agreed:
            self.add_up(topology, totals, findings)

    def add_up(self, topology: Topology, totals: _native.Totals, findings: Findings) -> None:
        """The all-reduce."""
        collapsed = not totals.grad_scale > _native.COLLAPSED_SCALE
        unit = 1.0 if collapsed else totals.grad_scale
        has_loss = math.isfinite(totals.loss)
        own = Votes(
            idle=self.is_idle,
            failed=totals.given_up,
            overflow=totals.overflow or collapsed,
            square_overflows=totals.square_overflows,
            bad_buffers=totals.bad_buffers,
            damage=totals.damage,
            nonfinite_terms=totals.terms in ("partly finite", "bad"),
            finite_loss=has_loss,
            loss=totals.loss if has_loss else 0,
        )
        tally, votes = _vote(topology, topology.sharding.tally(findings.gradients, unit), own)
        for rank, refusal in topology.team.gather(None).items() if votes.failed else ():
            raise ValueError(f"rank {rank} cannot take this step: {refusal}")

        share = 1 - votes.idle / topology.team.size  # of the copies that took part
        whole = _native.totals_of(_native.ledger_of_tallies([[n / share for n in tally]], ()), False, 1.0)
        totals.norm, totals.nonfinite = whole.norm * unit, whole.nonfinite
        for flag in ("overflow", "square_overflows", "bad_buffers", "damage"):
            setattr(totals, flag, getattr(votes, flag) > 0)
        totals.given_up = votes.failed > 0
        self._agree_on_terms(totals, findings, votes)
        self._is_shared_fault = totals.bad_buffers

    def _agree_on_terms(self, totals: _native.Totals, findings: Findings, votes: Votes) -> None:
        assert self.topology is not None
        totals.terms = "finite" if votes.finite_loss else "unwatched"
        if votes.nonfinite_terms and (totals.nonfinite or totals.overflow):  # skipped, whichever they are
            totals.terms = "partly finite" if votes.finite_loss else "bad"
        elif votes.nonfinite_terms:
            findings.own_terms, findings.terms = (
                findings.terms,
                pool_terms(self.topology.team, findings.terms),
            )
            for term in findings.terms.values():
                totals.add_term(*term)
        totals.loss = votes.loss / votes.finite_loss if votes.finite_loss else math.nan

    def highest(self, number: float) -> float:
        """A collective."""
        return number if self.topology is None else self.topology.team.max([number])[0]

    def on_any(self, holds: bool) -> bool:
        """A collective."""
        return self.highest(holds) > 0

    def share_failure(self, error: Exception) -> None:
        """This rank cannot get as far as `agree`, where the others are waiting for it."""
        topology = self.topology
        if topology is not None and self._options.wait and self._must_agree(topology):
            _vote(topology, [0.0] * _native.TALLY_SIZE, Votes(failed=1))
            topology.team.gather(str(error))

    def others_await_verdict(self) -> bool:
        """After this rank's closure has raised: whether it got through the backward pass, as they then did.

        If it did not, they are in one of that pass's collectives, and a vote would only hide the error.
        """
        topology = self.topology
        if topology is None or topology.team.size == 1 or not self._must_agree(topology):
            return False
        if not self.are_gradients_reduced():
            return False
        gradient, last = self._first_gradient(), self._last_gradient
        if gradient is None or (
            last is not None and last[0]() is gradient and last[1] == version_of(gradient)
        ):
            return False
        found = measure(collect_grads(self.shards()))
        return found.norm > 0 or not found.finite

    def _first_gradient(self) -> Tensor | None:
        """A backward pass comes to it last."""
        return next((p.grad for p in self._tensors.parameters if p.requires_grad and p.numel()), None)

    # One backward pass of a step

    def refuse_joined(self, call: str) -> None:
        if self.topology and (self.join.holds_guard() or self.join.leaves_guard_out(self.topology.ddps)):
            raise ValueError(f"{call} needs every rank in every backward pass, and under a Join some are not")

    def are_gradients_reduced(self) -> bool:
        """False after a pass under DDP's no_sync."""
        return self.topology is None or all(ddp.require_forward_param_sync for ddp in self.topology.ddps)

    def average_gradients(self) -> None:
        for ddp in self.topology.ddps if self.topology else ():
            average_gradients(ddp, self._tensors.parameters)

    def confer_on_pass(self, findings: Findings) -> None:
        if self.topology is not None:
            self._pool(self.topology, findings, [], is_unreduced=not self.are_gradients_reduced())

    # After the verdict

    def _pool(
        self, topology: Topology, findings: Findings, passes: Passes, is_unreduced: bool = False
    ) -> None:
        sources = pool_evidence(topology, findings, passes, is_unreduced)
        if findings.verdict.reason != "overflow":
            self._faults.update(sources)
        faults = [self._faults[other] for other in range(dist.get_world_size())]
        findings.blame = Blame(dist.get_rank(), topology.team.leads, sources, faults)

    def confer(self, findings: Findings) -> None:
        """Completes the findings with those of the other ranks, and says whether this one logs them."""
        topology, verdict = self.topology, findings.verdict
        if topology is None:
            return
        gradient = self._first_gradient()
        self._last_gradient = None if gradient is None else (weakref.ref(gradient), version_of(gradient))
        untold, self._untold = self._untold, None
        findings.damage = findings.damage and (untold or findings.damage)  # the earlier check knew its update
        rank = dist.get_rank()

        is_fault = bool(verdict.skipped or verdict.repaired)
        if self._agreed and (is_fault or self._is_shared_fault):
            self._pool(topology, findings, self._passes)
            return
        if self._agreed and findings.damage:  # the others do not know, and this step has had its collective
            found = messages.bad_values(findings.damage.tensors)
            self._log.warn(f"step {verdict.step} left {found} on rank {rank}. The next will stop.")
            self._untold, findings.damage = findings.damage, None
        is_own = bool(findings.damage or (findings.restored and not verdict.skipped))
        is_alone = is_fault and self.join.leaves_guard_out(topology.ddps)
        findings.blame = Blame(rank, self._log.leads or is_own or is_alone)


def _vote(topology: Topology, own_tally: list[float], own: Votes) -> tuple[list[float], Votes]:
    """The one all-reduce of a step."""
    summed = topology.team.sum([*own_tally, *own])
    return summed[: _native.TALLY_SIZE], Votes(*summed[_native.TALLY_SIZE :])
