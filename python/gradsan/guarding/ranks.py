"""Gives every rank the same verdict, by one small all-reduce, or by none where DDP has seen to that."""

import logging
import sys
import traceback
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch.distributed as dist

from gradsan import _native
from gradsan.distributed.collectives import Group, has_ranks
from gradsan.distributed.sharding import Shard
from gradsan.guarding import messages
from gradsan.guarding.buffers import Buffers
from gradsan.guarding.findings import Findings, Totals
from gradsan.guarding.inquiry import inquire
from gradsan.guarding.joining import HOW_TO_JOIN, Joining
from gradsan.guarding.lookout import Passes, lookouts, take_passes
from gradsan.guarding.options import Options
from gradsan.guarding.reporting import Account, Event
from gradsan.guarding.roster import Roster
from gradsan.guarding.scaling import Scaling, report_overflow
from gradsan.guarding.topology import Topology
from gradsan.guarding.weights import Damage

_NEEDS_WAITING = "so the ranks must agree on each step, which they do on the host. Use wait=True."

logger = logging.getLogger("gradsan")


class Votes(NamedTuple):
    """What a rank adds to its tally. After the all-reduce, how many ranks said so."""

    idle: float = 0
    failed: float = 0
    overflow: float = 0
    bad_terms: float = 0
    bad_buffers: float = 0
    broken_weights: float = 0
    huge_value: float = 0
    # The sums of a number and of its square tell every rank alike whether all gave the same.
    likeness: float = 0
    likeness_squared: float = 0


class Ranks:
    """`agree` comes before the verdict, and `confer` before a report. In one process they change nothing."""

    def __init__(self, roster: Roster, options: Options, process_group: Group | None) -> None:
        if process_group is not None and not (has_ranks() and isinstance(process_group, dist.ProcessGroup)):
            raise ValueError(
                f"process_group must be a ProcessGroup that holds this rank, not {process_group!r}"
            )
        self._roster, self._options, self.process_group = roster, options, process_group
        self.topology: Topology | None = None
        self.is_idle = False  # whether this rank has run out of data, under Join
        self.saw_bad_buffers = False  # on any rank, at the latest step
        self._agreed = False  # whether the latest step made the all-reduce
        self.joining = Joining()
        self._passes: Passes = []
        self._untold: Damage | None = None  # found after an update, for the next all-reduce to carry
        self._faults: Counter[int] = Counter()

    def survey(self) -> None:
        self.topology = Topology(self._roster, self.process_group) if has_ranks() else None
        self.refuse_deferring(watched=False)

    def shards(self) -> Sequence[Any]:
        """What to read this rank's gradients from."""
        if self.topology is None:
            return self._roster.parameters
        return (
            [Shard(None)] * len(self._roster.parameters) if self.is_idle else self.topology.sharding.shards()
        )

    def agree(self, findings: Findings, scaling: Scaling, buffers: Buffers, damage: Damage | None) -> Totals:
        """The totals of the whole team, from findings that were fetched."""
        local, topology = findings.totals(damage is not None), self.topology
        if topology is None:
            return local
        self._passes = take_passes(topology.ddps)
        self._agreed, self.saw_bad_buffers = self._must_agree(topology, bool(findings.terms)), False
        if not self._agreed:
            return local

        collapsed = not local.loss_scale > _native.COLLAPSED_SCALE
        unit = 1.0 if collapsed else local.loss_scale
        own = Votes(
            idle=self.is_idle,
            overflow=local.overflow or collapsed,
            bad_terms=local.bad_terms,
            bad_buffers=buffers.would_mend(findings.buffers),
            broken_weights=local.broken_weights,
            huge_value=local.max_abs / unit >= _native.SQUARE_OVERFLOWS,
        )
        summed, votes = _vote(topology, topology.sharding.tally(findings.gradients, unit), own)
        if votes.failed:
            rank, reason = next(iter(topology.team.gather(None).items()))
            raise ValueError(f"rank {rank} cannot take this step: {reason}")
        if votes.overflow and not own.overflow:
            report_overflow(scaling)
        self.saw_bad_buffers = votes.bad_buffers > 0

        share = 1 - votes.idle / topology.team.size  # of the copies that took part
        whole = _native.ledger_of_tallies([[number / share for number in summed]], ())
        norm, _, nonfinite = _native.ledger_totals(whole)
        # A sum cannot tell the largest value, but the verdict asks only whether that is zero or huge.
        max_abs = 2 * _native.SQUARE_OVERFLOWS if votes.huge_value else float(norm > 0)
        flags = (votes.overflow > 0, votes.bad_terms > 0, votes.broken_weights > 0)
        return Totals(norm * unit, max_abs * unit, nonfinite, local.loss_scale, *flags)

    def share_failure(self, error: Exception, watched: bool) -> None:
        """This rank cannot get as far as `agree`, where the others are waiting for it."""
        topology = self.topology
        if topology is not None and self._options.wait and self._must_agree(topology, watched):
            _vote(topology, [0.0] * _native.TALLY_SIZE, Votes(failed=1))
            topology.team.gather(str(error))

    def confer(self, event: Event, damage: Damage | None) -> tuple[Event, Damage | None]:
        """What to report, and whether this rank is the one to log it."""
        topology, verdict = self.topology, event.verdict
        if topology is None:
            return event, damage
        untold, self._untold = self._untold, None
        damage = damage and (untold or damage)  # the earlier check knew which update was at fault
        rank, team = dist.get_rank(), topology.team
        if not self._agreed:
            unshared = topology.is_guessed or bool(damage or (event.mended and not verdict.skipped))
            speaks = team.leads or unshared or self._may_be_alone(topology, verdict)
            return event._replace(account=Account(rank, speaks)), damage
        if not (verdict.skipped or verdict.repaired or self.saw_bad_buffers):
            if damage:  # the others do not know, and a clean step has had its one collective
                found = messages.bad_values(damage.tensors)
                logger.warning("step %d left %s on rank %d. The next will stop.", verdict.step, found, rank)
            self._untold = damage
            return event, None

        event, damage, sources = inquire(topology, event, damage, self._passes)
        if verdict.reason != "overflow":
            self._faults.update(sources)
        faults = [self._faults[other] for other in range(dist.get_world_size())]
        return event._replace(account=Account(rank, team.leads, sources, faults)), damage

    def _may_be_alone(self, topology: Topology, verdict: _native.Verdict) -> bool:
        return bool(verdict.skipped or verdict.repaired) and self.joining.leaves_guard_out(topology.ddps)

    def _why_agree(self, topology: Topology, watched: bool) -> str | None:
        if topology.difference:
            return topology.difference
        if any(ddp in lookouts for ddp in topology.ddps):
            return "name_ranks is in use"
        if self.joining.holds_guard():
            return "the guard is in a Join"
        return "watch() was called" if watched and topology.team.size > 1 else None

    def _must_agree(self, topology: Topology, watched: bool) -> bool:
        self.refuse_deferring(watched)
        reason = self._why_agree(topology, watched)
        learns = "auto" in (self._options.max_norm, self._options.skip_norm)
        if (reason or learns) and self.joining.leaves_guard_out(topology.ddps):
            raise ValueError(
                f"{reason or 'a limit is learned'}, so every rank must take every step, "
                f"and under this Join some will not. Use {HOW_TO_JOIN}."
            )
        return reason is not None

    def refuse_deferring(self, watched: bool) -> None:
        if not self._options.wait and self.topology and (reason := self._why_agree(self.topology, watched)):
            raise ValueError(f"{reason}, {_NEEDS_WAITING}")

    def prepare_to_join(self) -> None:
        self.survey()
        if self.topology is None or not (self.topology.is_replicated and len(self.topology.ddps) == 1):
            raise ValueError("a guard can be in a Join only with one DistributedDataParallel, unsharded")
        if not self._options.wait:
            raise ValueError(f"the guard is in a Join, {_NEEDS_WAITING}")
        self.joining.ddp = self.topology.ddps[0]

    def is_making_state(self) -> bool:
        """Whether this is the step with which torch.distributed.checkpoint fills an empty optimizer.

        Only ranks without state take it, such as those whose shards are all frozen, so it must not wait for
        the others. A warm-up may start with zero gradients and a zero rate too, so only the caller can tell.
        """
        if self.topology is None or all(optimizer.state for optimizer in self._roster.optimizers):
            return False
        if any(isinstance(rate := group.get("lr"), float) and rate for group in self._roster.groups()):
            return False
        return any(
            frame.f_code.co_name == "_init_optim_state" for frame, _ in traceback.walk_stack(sys._getframe())
        )


def _vote(topology: Topology, own_tally: list[float], own: Votes) -> tuple[list[float], Votes]:
    """The one all-reduce of a step."""
    own = own._replace(likeness=topology.likeness, likeness_squared=topology.likeness**2)
    summed = topology.team.sum([*own_tally, *own])
    votes = Votes(*summed[_native.TALLY_SIZE :])
    if int(votes.likeness) ** 2 != topology.team.size * int(votes.likeness_squared):
        raise ValueError(
            "the ranks of this device mesh hold different parameters, as pipeline stages do: "
            "give guard() the stages' process_group"
        )
    return summed[: _native.TALLY_SIZE], votes
