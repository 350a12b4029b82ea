"""Gives every rank the same verdict, by one small all-reduce, or by none where DDP has seen to that."""

import weakref
from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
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
from gradsan.guarding.findings import NOTHING, Blame, Damage, Findings
from gradsan.guarding.loss_terms import name_hash
from gradsan.guarding.options import Options
from gradsan.guarding.pooling import pool_evidence, pool_refusals_and_terms
from gradsan.guarding.report import messages
from gradsan.guarding.report.log import GuardLog
from gradsan.guarding.state.tensors import GuardedTensors
from gradsan.ops import measure

_NEEDS_WAITING = "for which the ranks must hear of each step at once. Use wait=True."


class Ranks:
    """`agree` comes before the verdict, and `confer` before a report. In one process they change nothing."""

    def __init__(self, tensors: GuardedTensors, options: Options, group: Group | None, log: GuardLog) -> None:
        if group is not None and not (has_ranks() and isinstance(group, dist.ProcessGroup)):
            raise ValueError(f"process_group must be a ProcessGroup that holds this rank, not {group!r}")
        self._tensors, self._options, self.process_group, self._log = tensors, options, group, log
        self.topology: Topology | None = None
        self.join = JoinStatus()
        self._rank = 0
        self.is_idle = False  # whether this rank has run out of data, under Join
        self._any_unaveraged: bool | None = None  # None until the ranks have compared their parameters
        self._watches = self._has_watched = False  # whether `watch` was called in this step, and ever
        self._passes: Passes = []
        self._untold: Damage | None = None  # broken weights that the next all-reduce must carry to the others
        self._faults: Counter[int] = Counter()  # by rank
        # The first parameter's gradient at the last step, and its version. A backward pass changes one.
        self._last_gradient: tuple[weakref.ref[Tensor], int] | None = None

    def survey(self, may_communicate: bool = True) -> None:
        """Finds out anew how the ranks share the model."""
        tensors, topology = self._tensors, None
        if has_ranks():
            self._rank = dist.get_rank()  # a last report may come after the process group has ended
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
        if self.is_idle:
            return [Shard(None)] * len(self._tensors.parameters)
        return self.topology.sharding.shards()

    def has_copies(self) -> bool:
        """Whether other ranks hold some of the very values that this one does."""
        return self.topology is not None and any(share < 1 for share in self.topology.sharding.shares)

    # Whether to agree. The answer must be the same on every rank, or some would wait for ever.

    def expect_terms(self) -> None:
        """`watch` was called, if only with nothing. From now on a rank may leave it out in some steps."""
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
        if reason := self._why_wait(topology):
            return reason
        if topology.has_unaveraged or self._any_unaveraged:
            return "DDP does not average every gradient"
        if self.join.holds_guard():
            return "the guard is in a Join"
        has_watched = self._has_watched and topology.team.size > 1
        if has_watched and (self._watches or not self.join.leaves_guard_out(topology.ddps)):
            return "watch() was called"
        return None

    def _why_wait(self, topology: Topology) -> str | None:
        """The feature in use, if any, for which the ranks must agree on a step before they take the next."""
        if self._options.rollback and topology.team.size > 1:
            return "rollback=True is given"
        if any(ddp in rank_hooks for ddp in topology.ddps):
            return "name_ranks is in use"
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
        if not self._options.wait and self.topology and (reason := self._why_wait(self.topology)):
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
        """Whether this is the dummy step by which torch.distributed.checkpoint fills an empty optimizer.

        It must make no collective: only ranks without state take it, such as those whose shards are frozen.
        """
        optimizers = self._tensors.optimizers
        return not all(optimizer.state for optimizer in optimizers) and is_making_state(optimizers)

    # One step

    def must_vote(self) -> bool:
        """Whether this step needs the all-reduce. Ask once a step: it uses up the hook's scans."""
        if (topology := self.topology) is None:
            return False
        self._passes = take_passes(topology.ddps)
        try:
            return self._must_agree(topology)
        finally:
            self._watches = False

    def agree(self, totals: _native.Totals, findings: Findings) -> None:
        """Turns this rank's totals into those of the whole team."""
        if self.topology is not None and self.must_vote():
            self.add_up(self.topology, totals, findings)

    def add_up(self, topology: Topology, totals: _native.Totals, findings: Findings) -> None:
        """The all-reduce, by the rules of csrc/guard/votes.h. Other ranks may bring their devices' votes."""
        team, sharding = topology.team, topology.sharding
        votes = _native.votes_of(totals, findings.gradients._ledger(), sharding.shares, self.is_idle)
        if self._options.wait:
            summed = team.sum(votes)
        else:
            votes += _native.late_votes_of([(name_hash(name), t.mean) for name, t in findings.terms.items()])
            ballot = torch.tensor(votes, dtype=torch.float64, device=sharding.device)
            team.sum_in_place(ballot)
            summed = ballot.tolist()
        findings.consensus = consensus = _native.count_votes(totals, summed, team.size)
        if consensus.all_wait:
            pool_refusals_and_terms(topology.team, findings, consensus)
            for term in findings.terms.values() if consensus.hangs_on_terms else ():
                totals.add_term(*term)

    def highest(self, number: float) -> float:
        """The highest of the ranks' numbers. A collective."""
        return number if self.topology is None else self.topology.team.max([number])[0]

    def on_any(self, holds: bool) -> bool:
        """Whether it holds on any rank. A collective."""
        return self.highest(holds) > 0

    def share_failure(self, error: Exception) -> None:
        """Sends the others an error that keeps this rank from `agree`, where they are waiting for it."""
        topology = self.topology
        if topology is not None and self._options.wait and self._must_agree(topology):
            totals = _native.totals_of(NOTHING._ledger(), False, 1.0)
            totals.given_up = True
            topology.team.sum(_native.votes_of(totals, NOTHING._ledger(), (), False))
            topology.team.gather(str(error))

    def hear_late(self) -> bool:
        """Whether there are ranks that vote on this step, and may not learn its outcome until later."""
        topology = self.topology
        if topology is None or self._options.wait or topology.team.size == 1:
            return False
        return self._must_agree(topology)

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
        is_of_last_step = last is not None and last[0]() is gradient and last[1] == version_of(gradient)
        if gradient is None or is_of_last_step:
            return False
        found = measure(collect_grads(self.shards()))
        return found.norm > 0 or not found.finite

    def _first_gradient(self) -> Tensor | None:
        """That of the first trained parameter, which a backward pass reaches last."""
        return next((p.grad for p in self._tensors.parameters if p.requires_grad and p.numel()), None)

    # One backward pass of a step, for accumulate()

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
        topology, verdict, consensus = self.topology, findings.verdict, findings.consensus
        if topology is None:
            return
        gradient = self._first_gradient()
        self._last_gradient = None if gradient is None else (weakref.ref(gradient), version_of(gradient))
        if findings.damage and self._untold:  # the earlier check could tell which update broke them
            findings.damage = self._untold
        was_warned = self._untold is not None
        if self._options.wait or verdict.stop:  # without waiting, the step that carries it may come later
            self._untold = None

        if consensus is not None:
            pools = verdict.skipped or verdict.repaired or consensus.bad_buffers
            if not consensus.all_wait and (pools or consensus.hangs_on_terms):
                findings.fetch()
                pool_refusals_and_terms(topology.team, findings, consensus)
            if pools:
                self._pool(topology, findings, self._passes)
                return
            if findings.damage:  # the others do not know, and this step has had its collective
                if not was_warned:
                    found, rank = messages.bad_values(findings.damage.tensors), self._rank
                    which = "The next" if self._options.wait else "A later step"
                    self._log.warn(f"step {verdict.step} left {found} on rank {rank}. {which} will stop.")
                self._untold, findings.damage = findings.damage, None
        self.speak_alone(findings)

    def forget_damage(self) -> None:
        """A load replaces the weights that the other ranks had yet to hear of."""
        self._untold = None

    def speak_alone(self, findings: Findings) -> None:
        """Says whether this rank logs findings that were not pooled."""
        assert self.topology is not None
        verdict = findings.verdict
        is_own = bool(findings.damage or (findings.restored and not verdict.skipped))
        # Under a Join that leaves the guard out, the rank that usually logs may have stopped stepping.
        is_bad = bool(verdict.skipped or verdict.repaired)
        is_alone = is_bad and self.join.leaves_guard_out(self.topology.ddps)
        findings.blame = Blame(self._rank, self._log.leads or is_own or is_alone)
