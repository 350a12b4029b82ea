"""What the callbacks of all trainers have in common."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import fields
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from gradsan.compat.dynamo import never_compiled
from gradsan.compat.patches import Patches
from gradsan.diagnose.origin import Origin
from gradsan.distributed.collectives import has_peers
from gradsan.guarding import Guard, NonFiniteError, guard
from gradsan.guarding.options import Options
from gradsan.integrations.explaining import Explainer


class BaseCallback:
    """Guards a trainer's optimizers from `_attach` to `_detach`.

    The trainer keeps its own optimizers, so checkpoints, schedulers and other callbacks see no difference.
    Only their steps are sent through the guards.
    """

    def __init__(self, explain: bool = False, **options: Any) -> None:
        _check_options(explain, options)
        self.explain, self.options, self._waits = explain, options, options.get("wait", True)
        self.guards: list[Guard] = []  # one for each optimizer of the present or latest run
        self.origin: Origin | None = None  # what explain=True found
        self._patches = Patches()
        self._explainer: Explainer | None = None
        self._losses: list[Tensor] = []
        self._stepped: set[Guard] = set()  # on those losses
        self._in_step = False

    @property
    def guard(self) -> Guard | None:
        """The guard of the first optimizer. None until training starts."""
        return self.guards[0] if self.guards else None

    def _attach(self, optimizers: Sequence[Optimizer], model: nn.Module, trainer_limit: float | None) -> None:
        self._detach()
        options = dict(self.options)
        if options.get("max_norm") is None and trainer_limit is not None and trainer_limit > 0:
            options["max_norm"] = trainer_limit
        if not self._waits and has_peers():
            raise ValueError(
                "wait=False cannot serve several ranks, which must agree on whether a loss was bad"
            )
        self._explainer = Explainer(model) if self.explain else None
        self.guards, self.origin = [guard(optimizer, model, **options) for optimizer in optimizers], None
        for each in self.guards:
            self._patches.wrap(each, "step", partial(self._step, each))
            self._patches.wrap(each.inner, "step", partial(self._divert, each))

    def _detach(self) -> None:
        self._patches.close()
        self._explainer, self._losses, self._stepped = None, [], set()

    def _finish(self) -> None:
        self._detach()
        for each in self.guards:
            _ = each.last  # with wait=False, a stop may have yet to be raised

    def _watch(self, loss: Tensor) -> None:
        """The next step checks this loss. So do other optimizers that step before the next backward pass."""
        if self._stepped:
            self._losses, self._stepped = [], set()
        self._losses.append(loss.detach())

    def _divert(self, guard: Guard, step: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Code that steps the bare optimizer is guarded too."""
        return (step if self._in_step else guard.step)(*args, **kwargs)

    def _step(
        self, guard: Guard, step: Callable[..., Any], closure: Callable[[], Any] | None = None, **kwargs: Any
    ) -> Any:
        loss = None if closure is None else closure()  # first, since it brings losses to watch
        if guard not in self._stepped:
            self._stepped.add(guard)
            for watched in self._losses:
                guard.watch(loss=watched)
        hands_on = closure is not None and self._waits  # an inner optimizer may want the loss
        self._in_step = True
        try:
            result = step((lambda: loss) if hands_on else None, **kwargs)
        except NonFiniteError:
            self._explain(guard, stopped=True)
            raise
        finally:
            self._in_step = False
        self._explain(guard, stopped=False)
        return result if closure is None else loss

    @never_compiled  # a compiled training_step may hold the optimizer's step
    def _explain(self, guard: Guard, stopped: bool) -> None:
        explainer = self._explainer
        if explainer is None or not explainer.waiting:
            return
        # A spike has no NaN to trace, and overflows are routine until they stop the run.
        reason = guard.last.reason
        if reason in ("loss", "gradient") or (stopped and reason == "overflow"):
            with Patches() as quiet:
                for each in self.guards:
                    quiet.mute(each, "watch", "note")  # or the replay would spoil the next step
                explainer.explain(guard.last.step)
            self.origin = explainer.origin
        explainer.stepped()

    def _metrics(self) -> dict[str, float]:
        """With several optimizers, "gradsan/norm" becomes "gradsan/0/norm" and so on."""
        return {
            name.replace("/", f"/{index}/", 1) if len(self.guards) > 1 else name: value
            for index, each in enumerate(self.guards)
            if each.last.step
            for name, value in each.last.metrics().items()
        }

    def _save(self) -> dict[str, Any]:
        for each in self.guards:  # the trainer saves its own optimizer, past the guard's state_dict()
            each._runner.state.check_before_saving()
        return {"guards": [each.guard_state_dict() for each in self.guards]}

    def _load(self, state: Mapping[str, Any]) -> None:
        saved = state["guards"]
        if len(saved) != len(self.guards):
            raise ValueError(f"the checkpoint has {len(saved)} guards, for {len(self.guards)} optimizers")
        for each, its_state in zip(self.guards, saved, strict=True):
            each.load_guard_state_dict(its_state)


def _check_options(explain: object, options: dict[str, Any]) -> None:
    """Now, and not once the model and the data have loaded."""
    arguments = inspect.signature(guard).bind(None, None, **options)
    arguments.apply_defaults()
    checked = Options(**{field.name: arguments.arguments[field.name] for field in fields(Options)})
    if not isinstance(explain, bool):
        raise ValueError(f"explain must be True or False, not {explain!r}")
    if explain and not checked.wait:
        raise ValueError("explain=True needs wait=True: it must replay a bad step before the weights move on")
