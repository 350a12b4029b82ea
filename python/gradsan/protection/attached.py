"""A guard that hangs on its optimizer, where `guard()` returns one that holds it."""

import contextlib
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict
from typing import Any

import torch
from torch.optim import Optimizer

from gradsan.compat import grad_scaler
from gradsan.compat.dynamo import compiles_only_callees, never_compiled
from gradsan.compat.frames import is_running
from gradsan.compat.global_patches import Function
from gradsan.compat.optimizers import is_making_state
from gradsan.compat.torch_patches import is_in_backward
from gradsan.distributed.collectives import has_ranks
from gradsan.guarding import Counts, Guard
from gradsan.guarding.options import Options
from gradsan.guarding.step import StepRunner
from gradsan.guarding.unsupported import answer_once, check_optimizers
from gradsan.protection.losses import Losses


class Shared:
    """What the guards of one `protect()` have in common."""

    def __init__(self, options: Options, process_group: Any, warn: Callable[[str], None]) -> None:
        self.options, self.process_group, self.warn = options, process_group, warn
        self.losses = Losses()
        self.totals: Counter[str] = Counter()  # of guards that are gone, and of optimizers that got none
        self.leads = True  # whether this rank tells what all ranks know


class _Weakly(Sequence[Optimizer]):
    """A runner's one optimizer. In a cycle, a sweep's dead models would wait for the garbage collector."""

    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer = weakref.ref(optimizer)

    def __iter__(self) -> Iterator[Optimizer]:
        return iter(() if (optimizer := self._optimizer()) is None else (optimizer,))

    def __len__(self) -> int:
        return int(self._optimizer() is not None)

    def __getitem__(self, index: Any) -> Any:
        return (() if (optimizer := self._optimizer()) is None else (optimizer,))[index]

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (list(self),)


class AttachedGuard:
    """The same runner as a `Guard` has, under the optimizer's own `step`."""

    def __init__(self, optimizer: Optimizer, shared: Shared) -> None:
        self.optimizer, self._shared = weakref.ref(optimizer), shared
        self.runner: StepRunner | None = None
        self.has_stepped = self._is_refused = False
        self._scaler: Callable[[], grad_scaler.Scaling] | None = None  # while one is stepping the optimizer
        # Now, to copy the buffers before the first forward pass. The first step tells of any failure.
        with contextlib.suppress(Exception):
            runner = self._new_runner(optimizer)
            runner.start(may_communicate=False)
            self.runner = runner

    def _new_runner(self, optimizer: Optimizer) -> StepRunner:
        return StepRunner(_Weakly(optimizer), None, self._shared.options, self._shared.process_group)

    @compiles_only_callees
    def step(self, original: Function, optimizer: Optimizer, /, *args: Any, **kwargs: Any) -> Any:
        runner = self._runner_for_step(optimizer, "grad_scaler" in kwargs)
        if runner is None:
            return original(optimizer, *args, **kwargs)
        result, has_updated = None, False
        if args and callable(args[0]):
            result, answer = self._run_closure(runner, optimizer, args[0])
            args = (answer, *args[1:])
        elif callable(kwargs.get("closure")):
            result, kwargs["closure"] = self._run_closure(runner, optimizer, kwargs["closure"])

        def update() -> None:
            nonlocal result, has_updated
            has_updated = True
            result = original(optimizer, *args, **kwargs)

        scaling, hidden = self._take_scaling(optimizer)
        try:
            self._watch(runner)
            runner.step(update, scaling)
            return result
        except (TypeError, ValueError) as error:
            if has_updated:
                raise
            self.refuse(error)
        finally:
            vars(optimizer).update(hidden)
        return original(optimizer, *args, **kwargs)

    @compiles_only_callees
    def step_with_scaler(
        self, original: Function, scaler: Any, given: Optimizer, /, *args: Any, **kwargs: Any
    ) -> Any:
        """The scaler works as ever. After an overflow it takes no step, and the guard must still hear."""
        self._scaler = lambda: grad_scaler.scaling_in(scaler, given)
        try:
            result = original(scaler, given, *args, **kwargs)
            if self._scaler is not None and (optimizer := self.optimizer()) is not None:
                self.step(lambda _: None, optimizer)
            return result
        finally:
            self._scaler = None

    @never_compiled
    def _runner_for_step(self, optimizer: Optimizer, takes_scaler: bool) -> StepRunner | None:
        """None if this step is to run as it would without gradsan."""
        if is_running(StepRunner.step):  # the script's own guard, or that of an optimizer round this one
            self._shared.losses.take(self)
            self.runner = self.runner if self.has_stepped else None
            self._scaler = None
            return None
        if self._is_refused or (has_ranks() and not optimizer.state and is_making_state([optimizer])):
            return None
        try:
            _check_step(takes_scaler)
            if not self.has_stepped:
                self._begin(optimizer)
        except (TypeError, ValueError) as error:
            self.refuse(error)
        return self.runner

    def _begin(self, optimizer: Optimizer) -> None:
        check_optimizers([optimizer])
        runner = self.runner or self._new_runner(optimizer)
        runner.state.tensors.search_again()  # the model may have been put together since
        runner.start()
        self.adopt(runner)

    def adopt(self, runner: StepRunner) -> None:
        self.retire()
        self.runner, self.has_stepped = runner, True
        self._shared.leads = runner.log.leads

    @compiles_only_callees
    def _run_closure(
        self, runner: StepRunner, optimizer: Optimizer, closure: Function
    ) -> tuple[Any, Function]:
        """Gives its result, and the closure for the optimizer."""

        def watched() -> Any:
            loss = closure()
            self._watch(runner)
            return loss

        def answer() -> Any:
            try:
                return first_answer()
            except ValueError as error:
                self.refuse(error)
            return closure()

        loss = runner.run_closure(watched)
        first_answer = answer_once(loss, optimizer)
        return loss, answer

    @never_compiled
    def _watch(self, runner: StepRunner) -> None:
        losses, topology = self._shared.losses.take(self), runner.ranks.topology
        # Ranks must agree on a loss, which takes a wait, and ranks that are sure to step together.
        if topology is not None and topology.team.size > 1:
            can_agree = runner.options.wait and not topology.is_guessed and runner.ranks.expect_closure()
            losses = losses if can_agree else ()
        for loss in losses:
            runner.watch({"loss": loss})

    @never_compiled
    def _take_scaling(self, optimizer: Optimizer) -> tuple[grad_scaler.Scaling, dict[str, Any]]:
        """Also takes away what a fused optimizer was handed, since the guard does the unscaling."""
        scaler, self._scaler = self._scaler, None
        scaling = grad_scaler.NO_SCALER if scaler is None else scaler()
        attributes = vars(optimizer)
        if attributes.get("found_inf") is None:
            return scaling, {}
        hidden = {name: attributes.pop(name) for name in grad_scaler.ATTRIBUTES if name in attributes}
        return scaling._replace(**hidden), hidden

    def refuse(self, error: Exception) -> None:
        if not self._is_refused:
            self.retire()
            self._is_refused = True
            self._shared.totals["unguarded"] += 1
            self._shared.warn(f"{type(self.optimizer()).__name__} runs without a guard: {error}")

    def stop_following(self) -> None:
        """Takes its hooks off the model and the optimizer."""
        if self.runner is not None:
            self.runner.close()
            self.runner._load_hooks.follow((), ())

    def as_guard(self) -> Guard | None:
        optimizer, runner = self.optimizer(), self.runner
        return Guard(optimizer, runner) if optimizer is not None and runner and self.has_stepped else None

    def counts(self) -> Counter[str]:
        if self.runner is None or not self.has_stepped:
            return Counter()
        return Counter(guards=1, **asdict(Counts.of(self.runner.catch_up().host.record.counts)))

    def retire(self) -> None:
        """Hands in its counts, and lets go of the model."""
        self._shared.totals.update(self.counts())
        self.runner, self.has_stepped = None, False

    def __del__(self) -> None:
        try:  # noqa: SIM105, at shutdown any module may be gone, contextlib too
            self.retire()
        except Exception:
            pass

    def __reduce__(self) -> tuple[Any, ...]:
        # An optimizer that pickles all its attributes must still load without gradsan.
        return tuple, ()


def _check_step(takes_scaler: bool) -> None:
    if is_in_backward():
        raise ValueError("it steps during the backward pass, before all gradients can be checked")
    if takes_scaler:
        raise ValueError("its step() takes the GradScaler, so the guard would see scaled gradients")
    if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
        raise ValueError("its step is captured in a CUDA graph. Use gradsan.guard(..., wait=False) there")
