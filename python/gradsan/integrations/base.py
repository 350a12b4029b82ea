"""What the callbacks of all trainers have in common."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, Literal

from torch import OutOfMemoryError, Tensor, nn
from torch.amp.grad_scaler import GradScaler
from torch.optim import Optimizer

from gradsan.compat.dynamo import never_compiled
from gradsan.compat.patches import Patches
from gradsan.diagnose.origin import Origin
from gradsan.guarding import Guard, NonFiniteError, guard
from gradsan.guarding.create import checked_options
from gradsan.integrations.explaining import Explainer
from gradsan.integrations.memory import has_room_for_gradients


class BaseCallback:
    """Guards a trainer's optimizers from `_attach` to `_detach`.

    The trainer keeps its own optimizers, so checkpoints, schedulers and other callbacks see no difference.
    Only their steps are sent through the guards.
    """

    def __init__(
        self,
        explain: bool = False,
        *,
        accumulate: bool | Literal["auto"] = "auto",
        per_tensor: bool = False,
        **options: Any,
    ) -> None:
        """The class lists the arguments. What follows holds for every trainer.

        Logs, checkpoints and hooks:
            `guard.last.metrics()` goes to the trainer's logger at its logging steps. The guard's state is
            saved and resumed with the trainer's checkpoints, which also load without the callback. Before a
            save, non-finite buffers are repaired and broken weights get a warning. Schedulers move on after a
            skipped step or a rollback. Hooks get the trainer's own optimizer, and see the gradients before
            clipping.

        With `explain=True`:
            Until the first fault, the callback keeps a copy of the current step's batches and random states.
            Each rank replays its own batches. Spikes and repaired steps are not replayed, and overflows only
            when they stop the run. A forward pass that raises is replayed too, unless it ran out of memory.
            The log then gives the NaN behind the error, `origin` stays None, and the error is raised. If the
            batch's tensors differ in their number of rows, no rows are named. If a replay raises, training
            goes on. A batch never goes into an incident.
        """
        _check_options(explain, accumulate, per_tensor, options)
        self.explain, self.accumulate, self.per_tensor = explain, accumulate, per_tensor
        self.options = options
        self.guards: list[Guard] = []  # one for each optimizer of the present or latest run
        self.origin: Origin | None = None  # what explain=True found
        self.batch: Any = None  # the batch that it found it in
        self.rows: list[int] | None = None  # the bad ones of that batch
        self._patches = Patches()
        self._explainer: Explainer | None = None  # until it has explained
        self._losses: list[Tensor] = []
        self._stepped: set[Guard] = set()  # on those losses
        self._in_step = False
        self._has_room: bool | None = None  # for accumulate="auto", once the ranks have been asked

    def __setstate__(self, state: dict[str, Any]) -> None:
        # Private attributes serve one run, and a pickle of another release has other ones.
        BaseCallback.__init__(self)
        vars(self).update({name: value for name, value in state.items() if not name.startswith("_")})

    @property
    def guard(self) -> Guard | None:
        """The guard of the first optimizer. None until training starts."""
        return self.guards[0] if self.guards else None

    @property
    def _waits(self) -> bool:
        return bool(self.options.get("wait", True))

    def _attach(
        self,
        optimizers: Sequence[Optimizer],
        model: nn.Module,
        trainer_limit: float | None,
        scaler: GradScaler | None,
    ) -> None:
        self._detach()
        options = dict(self.options)
        if options.get("max_norm") is None and trainer_limit is not None and trainer_limit > 0:
            options["max_norm"] = trainer_limit
        self._explainer = Explainer(model) if self.explain else None
        self.origin = self.batch = self.rows = None
        self.guards = [guard(optimizer, model, **options) for optimizer in optimizers]
        for each in self.guards:
            each._runner.accumulator.expect_scaler(scaler if scaler and scaler.is_enabled() else None)
            self._patches.wrap(each, "step", partial(self._step, each))
            self._patches.wrap(each.inner, "step", partial(self._divert, each))

    def _detach(self) -> None:
        self._patches.close()
        self._explainer, self._losses, self._stepped, self._has_room = None, [], set(), None

    def _finish(self) -> None:
        self._detach()
        for each in self.guards:
            each._runner.finish_together()  # with wait=False, a stop may have yet to be raised

    # One batch

    def _begin_batch(self, epoch: int, batch: int) -> None:
        for each in self.guards:
            each.note(epoch=epoch, batch=batch)
        if self._explainer is not None:
            self._explainer.begin_batch(epoch, batch)

    def _watch(self, loss: Tensor, passes: int) -> None:
        """The next step checks this loss. So do other optimizers that step before the next backward pass.

        The trainer has divided it by the step's number of `passes`, whose changes must not look like a rise.
        """
        if self._stepped:
            self._losses, self._stepped = [], set()
        self._losses.append(loss.detach() if passes == 1 else loss.detach() * passes)

    def _accumulates(self, passes: int) -> bool:
        """Whether to judge each of a step's backward passes by itself. All ranks ask, and get one answer."""
        if isinstance(self.accumulate, bool):
            return self.accumulate
        if passes == 1 or not self._waits or self.options.get("on_nonfinite", "skip") != "skip":
            return False
        if self._has_room is None:
            runner = self.guards[0]._runner
            self._has_room = not runner.ranks.on_any(
                not has_room_for_gradients(runner.state.tensors.parameters)
            )
        return self._has_room

    def _judge_pass(self) -> bool:
        """Returns whether the latest backward pass was kept."""
        [only], losses, self._losses = self.guards, self._losses, []
        for loss in () if self._stepped else losses:
            only.watch(loss=loss)
        # A routine overflow costs its whole step, as without a guard. Or healthy runs would differ.
        is_kept = only._runner.accumulate(keeps_overflows=True)
        if not is_kept and only._runner.accumulator.last_fault != "spike":
            self._explain(only.counts.steps + 1, only_this_batch=True)
        return is_kept

    # One step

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
            self._explain_step(guard, stopped=True)
            raise
        finally:
            self._in_step = False
        self._explain_step(guard, stopped=False)
        return result if closure is None else loss

    # explain=True

    @never_compiled  # a compiled training_step may hold the optimizer's step
    def _explain_step(self, guard: Guard, stopped: bool) -> None:
        if (explainer := self._explainer) is None:
            return
        # A spike has no NaN to trace, and overflows are routine until they stop the run.
        reason = guard.last.reason
        if reason in ("loss", "gradient") or (stopped and reason == "overflow"):
            self._explain(guard.last.step, only_this_batch=False)
        explainer.stepped()

    @contextmanager
    def _explaining_errors(self) -> Iterator[None]:
        """Round a forward pass, which may raise on a NaN before the guard can see it."""
        try:
            yield
        except (NonFiniteError, OutOfMemoryError, MemoryError):
            raise
        except Exception:
            if self._explainer is not None:
                with suppress(Exception):  # the pass's own error is the one to tell, whatever it broke
                    # First, or the buffers that the pass has spoiled would get the blame.
                    self.guards[0]._runner.state.undo_forward()
                    self._explain(self.guards[0].counts.steps + 1, only_this_batch=True)
            raise

    def _explain(self, step: int, only_this_batch: bool) -> None:
        explainer, self._explainer = self._explainer, None
        if explainer is not None:
            with Patches() as quiet:
                for each in self.guards:
                    quiet.mute(each, "watch", "note")  # or the replay would spoil the next step
                self.origin, self.batch, self.rows = explainer.explain(step, only_this_batch)

    # Logs and checkpoints

    def _metrics(self) -> dict[str, float]:
        """With several optimizers, "gradsan/norm" becomes "gradsan/0/norm" and so on."""
        return {
            name.replace("/", f"/{index}/", 1) if len(self.guards) > 1 else name: value
            for index, each in enumerate(self.guards)
            if each.last.step
            for name, value in each.last.metrics(self.per_tensor).items()
        }

    def _check_before_saving(self) -> None:
        """The trainer saves its own optimizer, past the guard's state_dict()."""
        for each in self.guards:
            each._runner.state.check_before_saving()

    def _saving_model(self, save: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self._check_before_saving()
        return save(*args, **kwargs)

    def _save(self) -> dict[str, Any]:
        return {"guards": [each.guard_state_dict() for each in self.guards]}

    def _load(self, state: Mapping[str, Any]) -> None:
        saved = state["guards"]
        if len(saved) != len(self.guards):
            raise ValueError(f"the checkpoint has {len(saved)} guards, for {len(self.guards)} optimizers")
        for each, its_state in zip(self.guards, saved, strict=True):
            each.load_guard_state_dict(its_state)


def _check_options(explain: object, accumulate: object, per_tensor: object, options: dict[str, Any]) -> None:
    """Now, and not once the model and the data have loaded."""
    checked = checked_options(options)
    for name, value in {"explain": explain, "per_tensor": per_tensor}.items():
        if not isinstance(value, bool):
            raise ValueError(f"{name} must be True or False, not {value!r}")
    if not isinstance(accumulate, bool) and accumulate != "auto":
        raise ValueError(f'accumulate must be "auto", True or False, not {accumulate!r}')
    if explain and not checked.wait:
        raise ValueError("explain=True needs wait=True: it must replay a bad step before the weights move on")
