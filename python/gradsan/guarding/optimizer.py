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
    return property(
        lambda self: getattr(self.inner, name),
        lambda self, new: setattr(self.inner, name, new),
        doc=f"The wrapped optimizer's `{name}`.",
    )


def _inner_hook(register: str) -> Any:
    def method(self: "Guard", *args: Any, **kwargs: Any) -> RemovableHandle:
        return _Handles([getattr(inner, register)(*args, **kwargs) for inner in self._runner.optimizers])

    method.__doc__ = f"Call `{register}` of each wrapped optimizer, and return one handle."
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
    """An optimizer that checks each step before the wrapped one takes it. Make it with `gradsan.guard`.

    It works wherever the wrapped optimizer does, whose parameter groups, state, hooks and other attributes it
    shares. It can be copied or pickled together with its model.

    Attributes:
        inner: The wrapped optimizer, or the list of them.

    With a GradScaler:
        Give the guard to `scaler.unscale_` and `scaler.step`. Overflows are not logged and do not count
        towards `patience`, but the 50th in a row raises. The scale is not lowered if a watched loss was
        non-finite. Without `watch`, it falls until it is 1 or the scaled norm is, and below that only on
        overflows in a row. With a fused optimizer and a scale that is not a power of two, the last bits may
        differ from those of an unguarded run.

    Buffers:
        - The running statistics of torch's normalisation layers are restored after a skipped step. After a
          GradScaler overflow, they are restored only if a buffer turned non-finite.
        - Any other buffer is restored if it turned NaN, or if it gained Inf or grew a thousandfold in a
          skipped step. An overflow counts as such a step, unless a watched loss was finite or no step has
          been taken yet.
        - A buffer that turns NaN is restored and named even if the step is taken. After 10 * patience such
          steps in a row, the run stops.
        - A buffer over 1 MiB is copied to host memory when the weights are checked. Only its bad values are
          replaced from that copy, and a healthy step does not touch it.
        - A frozen parameter that the forward pass writes, as in Keras's BatchNorm, is treated as a buffer if
          it is among the smallest 64 MiB of frozen parameters.
        - A buffer that already holds NaN when the guard is made gets one warning, and that value is never
          restored. Guards that share a module share its copies.

    Rare cases:
        - Inf that a weight held when it was wrapped or loaded, as a mask does, is no fault. Nor is the same
          Inf in its optimizer state, or Inf in state that belongs to no weight.
        - Nor is a frozen weight whose bits spelled NaN then, as packed 4-bit weights do. It is named as a
          suspect if steps go bad.
        - A weight or buffer of a dtype that `gradsan.scan` refuses is not checked.
        - A sparse gradient's norm is that of its coalesced values. A skipped step sets it to None.
        - If Ctrl-C interrupts a step, a fused optimizer has taken all of it or none.
    """

    __module__ = "gradsan"  # the one name of gradsan's that a pickle holds
    _step_supports_amp_scaling = True  # or GradScaler would hide overflowed steps

    # Optimizer.__init__ would make groups and state of its own. All that changes is in the runner,
    # since trainers make shallow copies of an optimizer.
    def __init__(self, inner: Any, runner: StepRunner) -> None:
        self.inner = inner
        self._runner = runner

    @compiles_only_callees
    def step(self, closure: Callable[[], Any] | None = None, **kwargs: Any) -> Any:
        """Check the gradients and the watched loss terms, and then update the weights or skip the step.

        A skipped step clears the gradients and restores spoiled buffers. `last` says what happened.

        Args:
            closure: Is called once, first, and its result is watched as the term "loss". If it raises, its
                gradients are dropped and the buffers repaired.
            **kwargs: Are passed on to the wrapped optimizer's `step`.

        Returns:
            The closure's result, or else that of the wrapped optimizer's `step`, if it ran.

        Raises:
            NonFiniteError: If the run cannot go on.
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
        """Keep the latest backward pass if it is good, and drop it if not. Returns whether it was kept.

        Under gradient accumulation, call it after each backward pass, and on every rank. A pass is bad if its
        gradient is non-finite or a spike. The step then equals the one that never ran it, normalisation
        statistics included. Other buffers keep what that pass wrote, unless it looks bad. The other passes
        are not rescaled, and if none is left the step is skipped. Under a GradScaler, an overflow still
        lowers the scale. It holds one more copy of the gradients, and waits for the GPU in each call.
        """
        return self._runner.accumulate()

    def skip(self) -> None:
        """Give up this step. Call it in place of `step()` when your own code has raised on a NaN.

        It counts as a bad step, with the reason "caller": the gradients are cleared, the buffers repaired and
        the weights checked. Like `step()`, it raises NonFiniteError if the run cannot go on. Under a
        GradScaler, it replaces both `scaler.step` and `scaler.update`.
        """
        self._runner.step(lambda: None, self._begin_step(), given_up=True)
        self._pass_over()

    def watch(self, /, **terms: Any) -> None:
        """Have the next step check these loss terms, as in `watch(loss=loss, kl=kl)`.

        Each is a number or a tensor, which counts as its sum. Anything else but None is a TypeError. The step
        is skipped if every value given for one name since the last step, on all ranks, is non-finite. If only
        some are and the gradient is finite, it is taken with a warning. The first term is the one that the
        guard follows to detect divergence.
        """
        self._runner.watch(terms)

    @never_compiled
    def note(self, /, **values: Any) -> None:
        """Attach plain values, such as a batch's index, to the next step's warning and incident."""
        self._runner.notes.update(to_plain(values))

    @property
    def last(self) -> StepReport:
        """A `StepReport` of what the latest step found and did. Before the first step, its `step` is 0.

        With `wait=False`, reading it waits for the GPU, and may raise a pending NonFiniteError.
        """
        return StepReport(self._runner.catch_up(may_raise=True).last)

    @property
    def counts(self) -> Counts:
        """The `Counts` of steps so far: all of them, and those that were skipped, clipped and so on.

        With `wait=False`, reading it waits for the GPU, and may raise a pending NonFiniteError.
        """
        return Counts.of(self._runner.catch_up(may_raise=True).host.record.counts)

    @property
    def history(self) -> History:
        """The run's `History` of losses, norms and learning rates. `history.plot(path)` draws it."""
        return self._runner.catch_up().reporter.history

    @property
    def incident(self) -> Incident | None:
        """The `Incident` of the latest bad step, rollback or stop, or None if there has been none."""
        return self._runner.catch_up().reporter.incident

    def guard_state_dict(self) -> dict[str, Any]:
        """The guard's counters, learned limits and caps on the learning rate, as a dict of JSON values.

        `state_dict()` does not hold these, so save both. The dict's "version" is that of its format.
        """
        return self._runner.save_state()

    def load_guard_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Resume from what `guard_state_dict()` returned, in this release or an earlier one.

        It starts a new history. A state that is damaged or from a newer format is a ValueError.
        """
        self._runner.load_state(state_dict)

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        """The wrapped optimizer's state dict, which loads without gradsan.

        First it repairs non-finite buffers in place, and warns if the weights or the state are broken.
        """
        self._runner.state.check_before_saving()
        return self.inner.state_dict(*args, **kwargs)

    def load_state_dict(self, state_dict: Any, *args: Any, **kwargs: Any) -> None:
        """Load the wrapped optimizer's state dict. The weights and the state are checked at the next step."""
        self._load_each([state_dict], *args, **kwargs)

    def _load_each(self, states: Sequence[Any], /, *args: Any, **kwargs: Any) -> None:
        optimizers = self._runner.optimizers
        load_all_or_none(optimizers, states, *args, **kwargs)
        self._runner.loaded(optimizers[0])  # not every optimizer runs its hooks

    def zero_grad(self, set_to_none: bool | None = None, **kwargs: Any) -> None:
        """Clear the gradients as the wrapped optimizer does, with any passes that `accumulate()` kept.

        `set_to_none` is named in the signature because Accelerate looks for it there.
        """
        # Drops the scale of these gradients, if Ctrl-C came just before their step.
        grad_scaler.scaling_of(self)
        if self._runner.accumulator.passes:
            self._runner.accumulator.abandon()
        for inner in self._runner.optimizers:
            given = set_to_none is not None and _takes_set_to_none(type(inner).zero_grad)
            arguments: dict[str, Any] = {"set_to_none": set_to_none} if given else {}
            inner.zero_grad(**arguments, **kwargs)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add a parameter group to the wrapped optimizer. It is guarded from the next step on."""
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
        """The hook that torch's `Join` asks for, when the guard is listed in it after its DDP model."""
        self._runner.ranks.prepare_to_join()
        return GuardJoinHook(self._runner, **kwargs)

    join_device = property(
        lambda self: self._runner.ranks.join.ddp.join_device,
        doc="The DDP model's device, for torch's `Join`.",
    )
    join_process_group = property(
        lambda self: self._runner.ranks.join.ddp.join_process_group,
        doc="The DDP model's process group, for torch's `Join`.",
    )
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
        # The scaler deletes both after a step, though they were never shown.
        if name in grad_scaler.ATTRIBUTES:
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
