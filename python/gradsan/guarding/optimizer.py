"""The optimizer that `guard` returns."""

import os
import sys
from collections import ChainMap
from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType
from typing import Any

from torch import nn
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from gradsan.diagnose.incident import Incident
from gradsan.guarding import scaling
from gradsan.guarding.deferring import DeferringSupervisor
from gradsan.guarding.loading import load_all_or_none
from gradsan.guarding.options import Limit, Options, Policy
from gradsan.guarding.outcome import Counts, StepReport
from gradsan.guarding.shadowing import ShadowSteps
from gradsan.guarding.supervisor import Supervisor
from gradsan.guarding.vetting import answer_once, check_optimizers


def guard(
    optimizer: Optimizer | Sequence[Optimizer],
    model: nn.Module | None = None,
    *,
    on_nonfinite: Policy = "skip",
    max_norm: Limit = None,
    skip_norm: Limit = None,
    patience: int | None = 10,
    check_weights_every: int | None = 100,
    incident_dir: str | os.PathLike[str] | None = None,
    process_group: Any = None,
    wait: bool = True,
) -> "Guard":
    """Wrap an optimizer so that a bad step leaves no trace, and a dying run stops with its cause.

    Args:
        optimizer: An optimizer, or a list of them to step all or none on their joint norm.
        model: Gives tensors their names, and has its buffers protected.
        on_nonfinite: "skip" the step, "zero" the bad values and take it, or "raise" at the first bad step.
        max_norm: Clip the global norm to this number, or to a learned limit ("auto").
        skip_norm: Skip a step whose norm is above this number, or above a learned limit ("auto").
        patience: So many bad steps in a row raise NonFiniteError. None: never.
        check_weights_every: How often weights and optimizer state are scanned. None: only when in doubt.
        incident_dir: Where incident files go.
        process_group: Ranks that hold other parts of the model, such as pipeline stages, where the
            parameters do not show it. DDP, FSDP and DTensors need none.
        wait: False never waits for the GPU, and reports late. It needs a fused optimizer.

    Raises:
        ValueError: For a bad option, or a setup that the guard cannot protect.
    """
    options = Options(on_nonfinite, max_norm, skip_norm, patience, check_weights_every, incident_dir, wait)
    if not isinstance(model, nn.Module | None):
        raise ValueError(f"model must be a torch.nn.Module (a ModuleList holds several), not {type(model)}")
    joint = isinstance(optimizer, list | tuple)
    optimizers: list[Any] = list(optimizer) if joint else [optimizer]  # type: ignore[arg-type]
    check_optimizers(optimizers)
    supervisor = (Supervisor if wait else DeferringSupervisor)(optimizers, model, options, process_group)
    return JointGuard(optimizers, supervisor) if joint else Guard(optimizer, supervisor)


def share_buffers(guards: Sequence["Guard"]) -> None:
    """For guards of one model. With a copy each, one's skip would undo what the others' good steps did."""
    for other in guards[1:]:
        other._supervisor.buffers = guards[0]._supervisor.buffers


def _inner_attribute(name: str) -> Any:
    # Live, since load_state_dict replaces these objects.
    return property(lambda self: getattr(self.inner, name), lambda self, new: setattr(self.inner, name, new))


def _inner_hook(register: str) -> Any:
    def method(self: "Guard", *args: Any, **kwargs: Any) -> RemovableHandle:
        return _Handles([getattr(inner, register)(*args, **kwargs) for inner in self._supervisor.optimizers])

    return method


class _Handles(RemovableHandle):
    def __init__(self, handles: list[RemovableHandle]) -> None:
        self.handles, self.id = handles, handles[0].id

    def remove(self) -> None:
        for handle in self.handles:
            handle.remove()


class Guard(Optimizer):
    """Works wherever `inner` does. Made by `guard`."""

    _step_supports_amp_scaling = True  # or GradScaler would hide overflowed steps

    # Optimizer.__init__ would make groups and state of its own. All that changes is in the supervisor,
    # since trainers make shallow copies of an optimizer.
    def __init__(self, inner: Any, supervisor: Supervisor) -> None:
        self.inner = inner
        self._supervisor = supervisor

    def step(self, closure: Callable[[], Any] | None = None, **kwargs: Any) -> Any:
        """Check the gradients, then update the weights or skip. A closure is called once, first."""
        supervisor = self._supervisor
        loss = None
        try:
            scaled = scaling.scaling_of(self)
            if closure is not None:
                loss = supervisor.run_closure(closure)
            taken = supervisor.admit(scaled)
            for inner in supervisor.optimizers:
                if not taken:
                    self._pass_over(inner, scaled)
                elif closure is None:
                    loss = inner.step(**kwargs)
                else:
                    inner.step(closure=answer_once(loss, inner), **kwargs)
            supervisor.review()
        except BaseException:
            scaling.forget_scaling(self)
            supervisor.abandon()
            raise
        finally:
            scaling.drop_held(self)
        return loss

    def _pass_over(self, inner: Optimizer, scaled: scaling.Scaling) -> None:
        inner._opt_called = True  # type: ignore[attr-defined]  # or its scheduler would warn
        if self._supervisor.last.reason == "overflow" or scaled.found_inf:
            scaling.tell_accelerate(self, inner)

    def watch(self, /, **terms: Any) -> None:
        """Have the next step check these loss terms. One is bad if any value given for it was."""
        self._supervisor.watch(terms)

    def note(self, /, **values: Any) -> None:
        """Attach plain values, such as a batch's index, to the next step's warning and incident."""
        self._supervisor.note(values)

    @property
    def last(self) -> StepReport:
        """What the latest step found and did. Before the first, its `step` is 0."""
        return self._supervisor.catch_up().last

    @property
    def counts(self) -> Counts:
        return Counts.of(self._supervisor.catch_up().record.counts)

    @property
    def incident(self) -> Incident | None:
        """The evidence of the latest bad step or stop."""
        return self._supervisor.catch_up(may_raise=False).reporter.incident

    def guard_state_dict(self) -> dict[str, Any]:
        """Counters and learned limits, as JSON-ready values. `state_dict()` does not hold them."""
        return self._supervisor.save()

    def load_guard_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        self._supervisor.load(state_dict)

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self.inner.state_dict(*args, **kwargs)

    def load_state_dict(self, state_dict: Any, *args: Any, **kwargs: Any) -> None:
        self._load_each([state_dict], *args, **kwargs)

    def _load_each(self, states: Sequence[Any], /, *args: Any, **kwargs: Any) -> None:
        optimizers = self._supervisor.optimizers
        load_all_or_none(optimizers, states, *args, **kwargs)
        self._supervisor.loaded(optimizers[0])  # not every optimizer runs its hooks

    def zero_grad(self, *args: Any, **kwargs: Any) -> None:
        scaling.drop_held(self)  # the scale of these gradients, if Ctrl-C came just before their step
        for inner in self._supervisor.optimizers:
            inner.zero_grad(*args, **kwargs)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        self.inner.add_param_group(param_group)

    param_groups = _inner_attribute("param_groups")
    state = _inner_attribute("state")
    defaults = _inner_attribute("defaults")

    register_step_pre_hook = _inner_hook("register_step_pre_hook")
    register_step_post_hook = _inner_hook("register_step_post_hook")
    register_state_dict_pre_hook = _inner_hook("register_state_dict_pre_hook")
    register_state_dict_post_hook = _inner_hook("register_state_dict_post_hook")
    register_load_state_dict_pre_hook = _inner_hook("register_load_state_dict_pre_hook")
    register_load_state_dict_post_hook = _inner_hook("register_load_state_dict_post_hook")

    # What torch's Join asks of the objects that it is given.

    def join_hook(self, **kwargs: Any) -> ShadowSteps:
        self._supervisor.ranks.prepare_to_join()
        return ShadowSteps(self._supervisor, **kwargs)

    join_device = property(lambda self: self._supervisor.ranks.joining.ddp.join_device)
    join_process_group = property(lambda self: self._supervisor.ranks.joining.ddp.join_process_group)
    _join_config = property(fset=lambda self, settings: self._supervisor.ranks.joining.enlist(settings))

    def __getattr__(self, name: str) -> Any:
        # The scaler must not find the inner optimizer's scale here, nor `copy` its special methods.
        if name in (*scaling.ATTRIBUTES, "inner", "_supervisor") or name.startswith("__"):
            raise AttributeError(name)
        return self._lookup(name)

    def _lookup(self, name: str) -> Any:
        return getattr(self.inner, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in scaling.ATTRIBUTES and scaling.runs_scaler(caller := sys._getframe(1)):
            if name == "grad_scale":
                scaling.refuse_unscaling_twice(caller, self._supervisor.optimizers)
            scaling.hold(self, name, value)
        elif self._belongs_to_inner(name):
            setattr(self.inner, name, value)
        else:
            super().__setattr__(name, value)

    def __delattr__(self, name: str) -> None:
        if name in scaling.ATTRIBUTES:  # the scaler deletes both after a step, though they were never shown
            vars(self).pop(name, None)
        elif self._belongs_to_inner(name):
            delattr(self.inner, name)
        else:
            super().__delattr__(name)

    def _belongs_to_inner(self, name: str) -> bool:
        """Private names stay with the guard: schedulers and trainers keep their marks in them."""
        if name.startswith("_") or name in (*scaling.ATTRIBUTES, "inner") or hasattr(type(self), name):
            return False
        return isinstance(self.inner, Optimizer) and hasattr(self.inner, name)

    def __getstate__(self) -> dict[str, Any]:
        # Not the `step` that schedulers patch in.
        return {"inner": self.inner, "_supervisor": self._supervisor}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)

    def __repr__(self) -> str:
        return f"guard({self.inner!r})"


class JointGuard(Guard):
    """Several optimizers under one verdict. `inner` and `state_dict()` are lists."""

    @property
    def param_groups(self) -> list[dict[str, Any]]:  # type: ignore[override]
        return self._supervisor.roster.groups()

    @property
    def state(self) -> Any:  # type: ignore[override]
        # Plain copies, since a lookup in the first optimizer's defaultdict would always succeed.
        # Read-only, since a change to a copy would be lost.
        return MappingProxyType(ChainMap(*(dict(inner.state) for inner in self.inner)))

    @property
    def defaults(self) -> dict[str, Any]:  # type: ignore[override]
        """The options that all the optimizers have, which tell a scheduler what it may set."""
        shared = self.inner[0].defaults.items()
        return {key: value for key, value in shared if all(key in inner.defaults for inner in self.inner)}

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return [inner.state_dict(*args, **kwargs) for inner in self.inner]

    def load_state_dict(self, state_dict: Any, *args: Any, **kwargs: Any) -> None:
        if not isinstance(state_dict, list | tuple) or len(state_dict) != len(self.inner):
            raise ValueError(f"expected a list of {len(self.inner)} state dicts, one for each optimizer")
        self._load_each(state_dict, *args, **kwargs)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        raise ValueError("this guard holds several optimizers: add the group to one of those in `.inner`")

    def _lookup(self, name: str) -> Any:
        # Schedule-free optimizers switch between two sets of weights.
        methods = [getattr(inner, name) for inner in self.inner if hasattr(inner, name)]
        if name not in ("train", "eval") or not methods:
            raise AttributeError(f"a guard of several optimizers has no {name!r}; see `.inner`")
        return lambda: [method() for method in methods]
