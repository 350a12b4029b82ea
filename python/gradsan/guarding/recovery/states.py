"""The three states that rollback holds, and what shows one of them good."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass

from torch import Tensor

from gradsan.compat.dynamo import never_compiled
from gradsan.guarding.findings import Damage, Findings
from gradsan.guarding.judge import HostJudge
from gradsan.guarding.recovery import divergence as rules
from gradsan.guarding.report.log import GuardLog
from gradsan.guarding.state.host_memory import free_host_bytes
from gradsan.guarding.state.model_state import ModelState
from gradsan.guarding.state.snapshot import Snapshot, snapshot_bytes
from gradsan.guarding.state.tensors import is_readable, is_trained
from gradsan.ops import scan
from gradsan.stats import Stats

MOST_STATES = 3


@dataclass
class KeptState:
    snapshot: Snapshot
    step: int  # after which it was taken
    norms: bytes  # the guard's PastNorms
    loss_scale: float
    largest_weight: float
    level: float | None  # of the loss
    good_updates: int = 0  # that have followed it

    @property
    def was_loaded(self) -> bool:
        """Whether it is that of a checkpoint, whose loss the guard has not seen."""
        return self.level is None and self.step > 0


class KeptStates:
    def __init__(self, host: HostJudge, state: ModelState, log: GuardLog) -> None:
        self._host, self._state, self._log = host, state, log
        self._snapshots = [Snapshot(state) for _ in range(MOST_STATES)]
        self._latest: Snapshot | None = None  # whose copy may still be running
        self._fits = False
        self.forget()

    def forget(self) -> None:
        self.kept: list[KeptState] = []  # oldest first
        self._restoring: KeptState | None = None
        self._due_at = 0
        self._trained: set[Tensor] = set()
        self._note_parameters()

    def _note_parameters(self) -> None:
        self._parameters = self._state.tensors.parameters
        self._untrained = [weight for weight in self._parameters if not is_trained(weight)]
        self._trained |= set(filter(is_trained, self._parameters))

    def can_mend(self, damage: Damage | None) -> bool:
        """False for a fault in what no state holds, such as a frozen weight or the learning rate."""
        if damage is None or not self.kept:
            return bool(self.kept)
        named = self._state.tensors.named()
        not_held = {name for weight, name in named.items() if weight not in self._trained}
        return damage.cause != "learning rate" and not any(found.name in not_held for found in damage.tensors)

    def holds_any(self, weights: Iterable[Tensor]) -> bool:
        return not self._trained.isdisjoint(weights)

    def refuse_if_too_large(self) -> None:
        if self._fits:
            return
        needed, free = MOST_STATES * snapshot_bytes(self._state), free_host_bytes()
        if needed > free:
            raise ValueError(
                f"rollback=True needs {needed / 1e9:.3g} GB of host memory for {MOST_STATES} copies of the "
                f"weights, optimizer state and buffers, and this process can have {free / 1e9:.3g} GB more"
            )
        self._fits = True

    # Taking

    def is_due(self, steps: int) -> bool:
        return steps >= self._due_at

    def needs_host(self, steps: int) -> bool:
        return self.is_due(steps) or self._restoring is not None

    def count_good_update(self) -> bool:
        """Returns whether that has shown a state good."""
        is_proof = False
        for kept in self.kept:
            kept.good_updates += 1
            is_proof |= kept.good_updates == rules.PROOF_UPDATES
        return is_proof

    def take(
        self, findings: Findings, step: int, steps: int, keys: Collection[str], level: float | None = None
    ) -> None:
        """Keeps the present state, in place of the oldest, if a scan finds it sound."""
        self._plan_next(steps)
        if self.kept and self.kept[-1].good_updates < rules.PROOF_UPDATES:
            return  # or states that nothing has shown good would push out those that are
        if self._host.ranks.on_any(self._state.weights.judge(self._state.scan_weights()) is not None):
            return  # the next check of the weights will find it too
        del self.kept[: -(MOST_STATES - 1)]
        if kept := self._take(findings, step, keys, level):
            self.kept.append(kept)

    def take_for_trial(
        self, findings: Findings, target: KeptState, keys: Collection[str]
    ) -> KeptState | None:
        """The state that a rollback leaves. It is held apart from the good ones."""
        self._drop_after(target)
        del self.kept[: -(MOST_STATES - 1)]
        return self._take(findings, findings.verdict.step, keys, None)

    def _plan_next(self, steps: int) -> None:
        self._due_at = steps + min(max(steps // 4, rules.SHORTEST_INTERVAL), rules.LONGEST_INTERVAL)

    def _take(
        self, findings: Findings, step: int, keys: Collection[str], level: float | None
    ) -> KeptState | None:
        """Into a snapshot that is not in `kept`, so that an error or Ctrl-C here loses no good state."""
        snapshot = next(
            each for each in self._snapshots if all(each is not kept.snapshot for kept in self.kept)
        )
        self._latest, failure = snapshot, None
        try:
            snapshot.take(keys)
        except (MemoryError, RuntimeError) as error:  # torch's allocators raise the second
            failure = error
        if self._host.ranks.on_any(failure is not None):
            if failure is not None:
                self._log.warn_once(
                    "snapshot", f"step {step}: no state could be kept for a rollback: {failure!r}"
                )
            return None
        self._log.rearm("snapshot")
        self._note_parameters()
        norms, scale = bytes(self._host.record.norms), findings.verdict.loss_scale
        return KeptState(snapshot, step, norms, scale, self._largest_weight(), level)

    @never_compiled
    def protect_from_update(self) -> None:
        parameters = self._state.tensors.parameters
        if parameters is not self._parameters or any(map(is_trained, self._untrained)):
            trained = list(filter(is_trained, parameters))  # a group was added, or a weight unfrozen
            for kept in self.kept:
                kept.snapshot.add(trained)
            self._note_parameters()
        if self._latest is not None:
            self._latest.protect_from_update()
            self._latest = None

    # Judging the weights

    def _scan_weights(self) -> Stats:
        return scan([weight for weight in self._state.tensors.parameters if is_readable(weight)])

    def _largest_weight(self) -> float:
        return self._host.ranks.highest(self._scan_weights().max_abs)

    def _huge(self) -> float:
        return rules.HUGE_GROWTH * max(self.kept[-1].largest_weight, 1.0)

    def huge_weight(self) -> float | None:
        return largest if (largest := self._largest_weight()) > self._huge() else None

    def is_damage_isolated(self) -> bool:
        """Whether just one tensor is broken, in a few of its values. An update breaks many."""
        broken = [
            found
            for _, found in self._scan_weights().items()
            if found.nonfinite or found.max_abs > self._huge()
        ]
        if not broken:  # state that has caught it from a weight, as by weight decay, does not count apart
            stats = scan(self._state.scan_weights().tensors)
            broken = [stats[position] for position in stats.bad]
        is_wide = any(
            found.nonfinite > max(found.numel // 100, 1)
            if found.nonfinite
            else found.norm > 2 * found.max_abs
            for found in broken
        )
        return not self._host.ranks.on_any(len(broken) > 1 or is_wide)

    # Restoring

    def choose(self, before: int, goes_further: bool) -> KeptState:
        """The latest good state from before this step, or the one before that. At worst, the oldest."""
        good = [kept for kept in self.kept if kept.step < before and kept.good_updates >= rules.PROOF_UPDATES]
        return ((good[:-1] if goes_further else good) or self.kept[:1])[-1]

    def _drop_after(self, target: KeptState) -> None:
        self.kept = [kept for kept in self.kept if kept.step <= target.step]

    def start_from(self, left: KeptState) -> None:
        """The earlier states belong to another task."""
        left.good_updates = rules.PROOF_UPDATES
        self.kept = [left]

    def restore(self, target: KeptState, steps: int) -> None:
        self.protect_from_update()
        self._restoring = target
        self._drop_after(target)
        self._plan_next(steps)
        try:
            self.finish_restoring()
        except BaseException:  # half-restored weights must not reach a checkpoint that is saved on Ctrl-C
            self.finish_restoring()
            raise

    def finish_restoring(self) -> bool:
        """Returns whether there was anything to finish."""
        if self._restoring is None:
            return False
        self._restoring.snapshot.restore()
        self._state.buffers.renew()
        self._state.weights.start_over()
        self._restoring = None
        return True
