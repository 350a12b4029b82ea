"""The weights and buffers under guard, and the checks that span both."""

from collections.abc import Sequence

from torch import Tensor, nn
from torch.optim import Optimizer

from gradsan import _native
from gradsan.diagnose.incident import TensorFigures
from gradsan.guarding.findings import Findings
from gradsan.guarding.options import Options
from gradsan.guarding.report import messages
from gradsan.guarding.report.log import GuardLog
from gradsan.guarding.state.buffers import Buffers
from gradsan.guarding.state.tensors import GuardedTensors, is_readable
from gradsan.guarding.state.weights import Weights, WeightScan
from gradsan.names import plain_tensors
from gradsan.ops import scan


class ModelState:
    def __init__(
        self, optimizers: Sequence[Optimizer], model: nn.Module | None, options: Options, log: GuardLog
    ) -> None:
        self.tensors = GuardedTensors(optimizers, model)
        self.weights = Weights(self.tensors, options.check_interval)
        self.buffers = Buffers(self.tensors, not options.wait, log.warn)
        self._log, self._interval = log, options.check_interval
        self._is_new = self._has_new_optimizer_state = True
        self._masks: set[str] = set()  # plain attributes that held Inf when they were wrapped

    def is_current(self) -> bool:
        return (
            not (self._is_new or self.weights.unproven)
            and self.tensors.is_current()
            and self.buffers.is_current()
        )

    def follow_changes(self) -> bool:
        """Returns whether the parameters or modules may have changed, or been wrapped, as trainers do."""
        tensors = self.tensors
        if changed := self._is_new or not tensors.is_current():
            tensors.update()
            self.weights.follow()
            self.buffers.frozen.follow(tensors)
        # A wrapper may also have cast the buffers through `.data`, which `is_current` does not see.
        if changed or self.weights.unproven or not self.buffers.is_current():
            self.buffers.follow()
        if self._is_new:
            self._masks = {
                found.name for found in _nonfinite(plain_tensors(tensors.modules)) if not found.nan
            }
            self._is_new = False
        return changed or self.weights.unproven

    def loaded(self, owner: nn.Module | Optimizer) -> None:
        if isinstance(owner, nn.Module):
            self.weights.excuse(owner.parameters(recurse=False))
            self.buffers.renew(owner)
        else:  # the model may have been filled in place, past its hooks
            self.weights.excuse([*self.tensors.parameters, *self.tensors.others])
            self.buffers.renew()
            self._has_new_optimizer_state = True

    def audits(self, verdict: _native.Verdict) -> bool:
        """Whether the large buffers are checked and copied in this step."""
        return verdict.skipped or verdict.step % self._interval == 0

    def scan_weights(self, waits: bool = True) -> WeightScan:
        return self.weights.scan([entry.owner for entry in self.buffers.frozen.written], waits)

    def check_weights(self, findings: Findings) -> None:
        self.buffers.notice_written_parameters()
        scanned = self.scan_weights()
        findings.damage = damage = self.weights.judge(scanned)
        findings.weights = scanned.of_weights()
        self.weights.scanned()
        self.weights.unproven |= damage is not None  # a run that goes on is stopped again at its next step

    def check_before_saving(self) -> None:
        """A checkpoint is what a dead run returns to. This makes no collective: one rank may save alone."""
        if self.tensors.is_current() and not self.buffers.is_current():
            self.buffers.follow()
        self.buffers.notice_written_parameters()
        if restored := self.buffers.mend():
            self._log.warn(f"before saving, {messages.buffers_held(restored)}. They were restored in place.")
        if damage := self.weights.judge(self.scan_weights()):
            found = messages.bad_values(damage.tensors)
            self._log.warn(f"the state that is being saved holds {found}. {damage.explanation}")

    def undo_forward(self) -> Sequence[TensorFigures]:
        """As after a bad step, for a forward pass that no step will follow."""
        verdict = _native.Verdict()
        verdict.skipped = verdict.suspects_forward = True
        self.buffers.follow()
        self.buffers.notice_written_parameters()
        return self.buffers.settle(self.buffers.scan(), verdict, audit=True)

    def suspects(self) -> list[TensorFigures]:
        """What is non-finite and will stay so, since the guard keeps no copy of it."""
        attributes = _nonfinite(plain_tensors(self.tensors.modules))
        return [found for found in attributes if found.nan or found.name not in self._masks]

    def packed_weights(self) -> list[TensorFigures]:
        return _nonfinite(self.weights.packed())

    def warn_of_setup(self) -> None:
        """Before the first update, and the first after a load."""
        if self.tensors.seems_unrelated():
            self._log.warn_once(
                "model",
                f"the {type(self.tensors.model).__name__} given to guard() shares no parameter with the "
                "optimizer. Only its buffers are protected: unless that is meant, make the optimizer and the "
                "guard from the model that is trained.",
            )
        if self._has_new_optimizer_state and (unpaired := self.weights.unpaired_moments()):
            self._log.warn(messages.unpaired_moments(unpaired))
        self._has_new_optimizer_state = False


def _nonfinite(named: dict[str, Tensor]) -> list[TensorFigures]:
    stats = scan({name: tensor for name, tensor in named.items() if is_readable(tensor)})
    return [TensorFigures.of(name, stats[name]) for name in stats.bad]
