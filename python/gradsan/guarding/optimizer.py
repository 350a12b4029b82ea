"""The optimizer that `guard` returns."""

import copyreg
import functools
import inspect
from collections import ChainMap
from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType
from typing import Any

from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from gradsan.compat import grad_scaler
from gradsan.compat.dynamo import compiles_only_callees, never_compiled
from gradsan.compat.optimizers import mark_stepped
from gradsan.diagnose.incident import Incident
from gradsan.diagnose.records import to_plain
from gradsan.guarding import pickling
from gradsan.guarding.findings import Counts
from gradsan.guarding.join_hook import GuardJoinHook
from gradsan.guarding.report import bypass
from gradsan.guarding.report.history import History
from gradsan.guarding.report.step_report import StepReport
from gradsan.guarding.state import saving
from gradsan.guarding.state.loading import load_all_or_none
from gradsan.guarding.step import StepRunner
from gradsan.guarding.unsupported import answer_once
from gradsan.migrations import upgrade_pickled_guard


def _inner_attribute(name: str) -> Any:
    # Live, since load_state_dict replaces these objects.
    return property(lambda self: getattr(self.inner, name), lambda self, new: setattr(self.inner, name, new))


def _inner_hook(register: str) -> Any:
    def method(self: "Guard", *args: Any, **kwargs: Any) -> RemovableHandle:
        return _Handles([getattr(inner, register)(*args, **kwargs) for inner in self._runner.optimizers])

    return method


@functools.cache
def _takes_set_to_none(zero_grad: Callable[..., None]) -> bool:
    parameters = inspect.signature(zero_grad).parameters.values()
    return any(each.name == "set_to_none" or each.kind is each.VAR_KEYWORD for each in parameters)


class _Handles(RemovableHandle):
    def __init__(self, handles: list[RemovableHandle]) -> None:
        self.handles, self.id = handles, handles[0].id

    def remove(self) -> None:
        for handle in self.handles:
            handle.remove()


class Guard(Optimizer):
    """Works wherever `inner` does. Made by `guard`."""

    __module__ = "gradsan"  # the one name of gradsan's that a pickle holds
    _step_supports_amp_scaling = True  # or GradScaler would hide overflowed steps

    # Optimizer.__init__ would make groups and state of its own. All that changes is in the runner,
    # since trainers make shallow copies of an optimizer.
    def __init__(self, inner: Any, runner: StepRunner) -> None:
        self.inner = inner
        self._runner = runner

    @compiles_only_callees
    def step(self, closure: Callable[[], Any] | None = None, **kwargs: Any) -> Any:
        """Check the gradients, then update the weights or skip.

        A closure is called once, first, and its result is watched as the term `loss`.
        """
        runner, scaling = self._runner, self._begin_step()
        loss = None if closure is None else runner.run_closure(closure)

        def update() -> None:
            nonlocal loss
            for inner in runner.optimizers:
                if closure is None:
                    loss = inner.step(**kwargs)
                else:
                    inner.step(closure=answer_once(loss, inner), **kwargs)

        try:
            if runner.ranks.topology is not None and runner.ranks.is_making_state():
                update()
            elif not runner.step(update, scaling):
                self._pass_over()
        except BaseException:
            grad_scaler.forget_scaling(self)
            raise
        return loss

    @never_compiled
    def _begin_step(self) -> grad_scaler.Scaling:
        if not self._runner.log.has_stepped:
            bypass.stop_watching(self._runner.optimizers)
        return grad_scaler.scaling_of(self)

    @never_compiled
    def _pass_over(self) -> None:
        last = self._runner.last
        for inner in self._runner.optimizers:
            mark_stepped(inner)
            if last.verdict.reason == "overflow" or last.scaling.found_inf:
                grad_scaler.tell_accelerate(self, inner)

    def accumulate(self) -> bool:
        """Call it after each backward pass of a step. It keeps a good pass, and takes back a bad one.

        The step then equals the one that never ran the bad passes. It holds one more copy of the gradients.
        With several ranks, all must call it. Returns whether the pass was kept.
        """
        return self._runner.accumulate()

    def skip(self) -> None:
        """Call it in place of `step()` when your own code has failed, as a forward pass may on NaN.

        It counts as a bad step: the gradients are cleared, the buffers mended and the weights checked.
        """
        self._runner.step(lambda: None, self._begin_step(), given_up=True)
        self._pass_over()

    def watch(self, /, **terms: Any) -> None:
        """Have the next step check these loss terms, each a tensor or a number.

        The step is skipped if every value given for one name since the last step is non-finite.
        """
        self._runner.watch(terms)

    @never_compiled
    def note(self, /, **values: Any) -> None:
        """Attach plain values, such as a batch's index, to the next step's warning and incident."""
        self._runner.notes.update(to_plain(values))

    @property
    def last(self) -> StepReport:
        """What the latest step found and did. Before the first, its `step` is 0."""
        return StepReport(self._runner.catch_up(may_raise=True).last)

    @property
    def counts(self) -> Counts:
        """How many steps there have been so far, of each kind."""
        return Counts.of(self._runner.catch_up(may_raise=True).host.record.counts)

    @property
    def history(self) -> History:
        """The run so far, in bounded memory."""
        return self._runner.catch_up().reporter.history

    @property
    def incident(self) -> Incident | None:
        """The evidence of the latest bad step or stop."""
        return self._runner.catch_up().reporter.incident

    def guard_state_dict(self) -> dict[str, Any]:
        """Counters and learned limits, as JSON-ready values. `state_dict()` does not hold them."""
        return self._runner.save_state()

    def load_guard_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Resume from what `guard_state_dict()` returned, in this release or an earlier one."""
        self._runner.load_state(state_dict)

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        """The inner optimizer's. First it mends non-finite buffers, and warns of broken weights or state."""
        self._runner.state.check_before_saving()
        return self.inner.state_dict(*args, **kwargs)

    def load_state_dict(self, state_dict: Any, *args: Any, **kwargs: Any) -> None:
        self._load_each([state_dict], *args, **kwargs)

    def _load_each(self, states: Sequence[Any], /, *args: Any, **kwargs: Any) -> None:
        optimizers = self._runner.optimizers
        load_all_or_none(optimizers, states, *args, **kwargs)
        self._runner.loaded(optimizers[0])  # not every optimizer runs its hooks

    def zero_grad(self, set_to_none: bool | None = None, **kwargs: Any) -> None:
        """Accelerate looks for `set_to_none` in this signature."""
        grad_scaler.scaling_of(
            self
        )  # drops the scale of these gradients, if Ctrl-C came just before their step
        if self._runner.accumulator.passes:
            self._runner.accumulator.abandon()
        for inner in self._runner.optimizers:
            given = set_to_none is not None and _takes_set_to_none(type(inner).zero_grad)
            arguments: dict[str, Any] = {"set_to_none": set_to_none} if given else {}
            inner.zero_grad(**arguments, **kwargs)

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

    def join_hook(self, **kwargs: Any) -> GuardJoinHook:
        self._runner.ranks.prepare_to_join()
        return GuardJoinHook(self._runner, **kwargs)

    join_device = property(lambda self: self._runner.ranks.join.ddp.join_device)
    join_process_group = property(lambda self: self._runner.ranks.join.ddp.join_process_group)
    _join_config = property(fset=lambda self, settings: self._runner.ranks.join.enlist(settings))

    def __getattr__(self, name: str) -> Any:
        # The scaler must not find the inner optimizer's scale here, nor `copy` its special methods.
        if name in (*grad_scaler.ATTRIBUTES, "inner", "_runner") or name.startswith("__"):
            raise AttributeError(name)
        return self._lookup(name)

    def _lookup(self, name: str) -> Any:
        return getattr(self.inner, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in grad_scaler.ATTRIBUTES and grad_scaler.take_from_scaler(
            self, name, value, self._runner.optimizers
        ):
            return
        if self._belongs_to_inner(name):
            setattr(self.inner, name, value)
        else:
            super().__setattr__(name, value)

    def __delattr__(self, name: str) -> None:
        if (
            name in grad_scaler.ATTRIBUTES
        ):  # the scaler deletes both after a step, though they were never shown
            vars(self).pop(name, None)
        elif self._belongs_to_inner(name):
            delattr(self.inner, name)
        else:
            super().__delattr__(name)

    def _belongs_to_inner(self, name: str) -> bool:
        """Private names stay with the guard: schedulers and trainers keep their marks in them."""
        if name.startswith("_") or name in (*grad_scaler.ATTRIBUTES, "inner") or hasattr(type(self), name):
            return False
        return isinstance(self.inner, Optimizer) and hasattr(self.inner, name)

    def __copy__(self) -> "Guard":
        # Not the `step` that schedulers patch in.
        return (JointGuard if isinstance(self, JointGuard) else Guard)(self.inner, self._runner)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        # Made empty and filled afterwards, since the model in its state may hold the guard.
        state = {**pickling.to_plain(self._runner), "joint": isinstance(self, JointGuard)}
        return copyreg._reconstructor, (Guard, object, None), state  # type: ignore[attr-defined]

    def __setstate__(self, state: dict[str, Any]) -> None:
        plain = upgrade_pickled_guard(state, saving.stats_to_plain)
        runner = pickling.from_plain(plain)
        self.__class__ = JointGuard if plain["joint"] else Guard
        Guard.__init__(self, runner.optimizers if plain["joint"] else runner.optimizers[0], runner)

    def __repr__(self) -> str:
        return f"guard({self.inner!r})"


class JointGuard(Guard):
    """Several optimizers under one verdict. `inner` and `state_dict()` are lists."""

    @property
    def param_groups(self) -> list[dict[str, Any]]:  # type: ignore[override]
        return list(self._runner.state.tensors.groups())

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
        self._runner.state.check_before_saving()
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
