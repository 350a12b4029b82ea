"""`protect()`: which patches it makes, and which guard each optimizer gets."""

import itertools
import json
import os
import weakref
from collections import Counter
from collections.abc import Sequence
from numbers import Integral
from typing import Any

import torch
from torch.optim import Optimizer

from gradsan.compat import children, torch_patches
from gradsan.compat.dynamo import compiles_only_callees, never_compiled
from gradsan.compat.global_patches import Function, GlobalPatches
from gradsan.guarding import Guard
from gradsan.guarding.create import checked_options
from gradsan.guarding.report.log import logger
from gradsan.protection.attached import AttachedGuard, Shared
from gradsan.protection.clipping import clip
from gradsan.protection.trainers import Trainers
from gradsan.text import counted, printable

_numbers = itertools.count()


def protect(**options: Any) -> "Protection":
    """Guard every torch optimizer that steps inside a `with gradsan.protect():` block, whoever made it.

    `gradsan run` runs a whole script in such a block. Leaving the block undoes every patch. Where blocks are
    nested, the innermost applies.

    Args:
        **options: The keyword options of `gradsan.guard`.

    Returns:
        A `Protection`, to be used in a `with` statement.

    Raises:
        TypeError, ValueError: For an unknown option, or a bad value.

    Inside the block:
        - An optimizer keeps its type and identity, and its guard is freed with it. A `gradsan.guard` that the
          program makes itself is left alone, with its own options.
        - The loss that is sent backward is watched by each optimizer that steps before the next backward
          pass. With a GradScaler it is watched before scaling, and `unscale_` is optional.
        - torch's `clip_grad_norm_` becomes gradsan's, however it was imported, except on FSDP1's shards. The
          guard sees the gradients after it, so a finite spike is clipped and not skipped. It breaks a
          compiled graph, as `backward()` and `step()` do.
        - A Lightning, transformers or TRL trainer gets a GuardCallback while it trains, unless it has one.
        - Checkpoints load without gradsan. Except under transformers, a resumed guard starts its counts and
          its limits on the norm anew, and has forgotten a rollback's cap on the learning rate.
        - Processes of `multiprocessing`, `torch.multiprocessing.spawn` and `os.fork` are guarded with the
          same options, and log their own warnings. So are ranks that are started as `python script`.

    Limits:
        - An optimizer that cannot be guarded, or whose step is captured in a CUDA graph, runs as before,
          after one warning.
        - An optimizer that never calls `torch.optim.Optimizer.__init__` is not seen, but one that it wraps
          is. One that is stepped inside another's guarded step, as by ZeroRedundancyOptimizer, gets no guard
          of its own.
        - Ranks that average their gradients by hand, without DDP or FSDP, do not have their loss watched.
        - A rank that is started by any other command must run `gradsan run` itself. There is a warning if its
          environment shows it to be a rank.
    """
    return Protection(options)


class Protection:
    """The context manager that `protect` returns. Printing it says in one line what its guards have done.

    That line counts the guards of this process, including those whose optimizers have been freed. Entering a
    block that is already open raises a RuntimeError.
    """

    def __init__(self, options: dict[str, Any]) -> None:
        checked = checked_options(options)
        self._options = options
        self._shared = Shared(checked, options.get("process_group"), _WarnOnce())
        # A guard is an attribute of its optimizer, since it holds the model, which may hold the optimizer.
        self._attribute = f"_gradsan_{next(_numbers)}"
        self._attached: weakref.WeakValueDictionary[int, AttachedGuard] = weakref.WeakValueDictionary()
        self._detached: dict[weakref.ref[Optimizer], AttachedGuard] = {}  # once the block has ended
        self._patches: GlobalPatches | None = None

    @property
    def guards(self) -> list[Guard]:
        """A `Guard` for each living optimizer that has stepped in the block, also after it has ended."""
        guards = (attached.as_guard() for attached in list(self._attached.values()))
        return [each for each in guards if each is not None]

    def __str__(self) -> str:
        """What the guards have done, in one line. Those that are gone count too."""
        live = list(self._attached.values())
        return _summary(sum((attached.counts() for attached in live), self._shared.totals.copy()))

    @property
    def _leads(self) -> bool:
        return self._shared.leads

    def __enter__(self) -> "Protection":
        if self._patches is not None:
            raise RuntimeError("this protect() block is open already")
        self._detached.clear()
        self._patches = patches = GlobalPatches()
        try:
            self._patch(patches)
        except BaseException:
            self.__exit__()
            raise
        return self

    def _patch(self, patches: GlobalPatches) -> None:
        trainers, losses = Trainers(patches, self._options, self._adopt), self._shared.losses

        def made(optimizer: Optimizer) -> None:
            self._guard_of(optimizer)
            trainers.patch_imported()

        torch_patches.track_modules(patches)
        torch_patches.wrap_optimizers(patches, made, self._step)
        torch_patches.wrap_grad_scalers(patches, losses.scale, self._step_with_scaler)
        torch_patches.wrap_clipping(patches, clip)
        patches.wrap(torch.autograd, "backward", losses.backward)
        patches.wrap(Optimizer, "state_dict", self._state_dict)

        shareable = {name: value for name, value in self._options.items() if name != "process_group"}
        children.call_in_spawned(patches, _protect_process, shareable)
        as_text = json.dumps(shareable, default=_as_plain)
        children.launch_ranks_through(
            patches, ["-m", "gradsan", "run", "--options", as_text], self._shared.warn
        )

    def __exit__(self, *exception: object) -> None:
        patches, self._patches = self._patches, None
        if patches is not None:
            patches.close()
        for attached in list(self._attached.values()):
            optimizer = attached.optimizer()
            if optimizer is not None and vars(optimizer).pop(self._attribute, None) and attached.has_stepped:
                self._detached[_Key(optimizer, self._detached.pop)] = attached
                attached.stop_following()

    @never_compiled
    def _guard_of(self, optimizer: Optimizer) -> AttachedGuard:
        attached = vars(optimizer).get(self._attribute)
        # A copy of an optimizer may have come with the attribute.
        if not (isinstance(attached, AttachedGuard) and attached.optimizer() is optimizer):
            attached = vars(optimizer)[self._attribute] = AttachedGuard(optimizer, self._shared)
            self._attached[next(_numbers)] = attached
        return attached

    def _adopt(self, guards: Sequence[Guard]) -> None:
        for each in guards:
            self._guard_of(each.inner).adopt(each._runner)

    @compiles_only_callees
    def _step(self, original: Function, optimizer: Optimizer, /, *args: Any, **kwargs: Any) -> Any:
        return self._guard_of(optimizer).step(original, optimizer, *args, **kwargs)

    @compiles_only_callees
    def _step_with_scaler(
        self, original: Function, scaler: Any, optimizer: Any, *args: Any, **kwargs: Any
    ) -> Any:
        attached = vars(optimizer).get(self._attribute)
        if isinstance(attached, AttachedGuard) and scaler.is_enabled():
            return attached.step_with_scaler(original, scaler, optimizer, *args, **kwargs)
        return original(scaler, optimizer, *args, **kwargs)

    @never_compiled
    def _state_dict(self, original: Function, optimizer: Optimizer, /, *args: Any, **kwargs: Any) -> Any:
        """Saving a checkpoint is a check."""
        attached = vars(optimizer).get(self._attribute)
        if isinstance(attached, AttachedGuard) and attached.runner and attached.has_stepped:
            attached.runner.state.check_before_saving()
        return original(optimizer, *args, **kwargs)


class _Key(weakref.ref[Optimizer]):
    """An optimizer need not be hashable."""

    __hash__, __eq__ = object.__hash__, object.__eq__


class _WarnOnce:
    def __init__(self) -> None:
        self._said: set[str] = set()

    def __call__(self, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            logger.warning("%s", printable(message))


def _protect_process(options: dict[str, Any]) -> object:
    protect(**options).__enter__()
    return children.pass_on_to_spawned()


def _as_plain(value: Any) -> Any:
    """A path, or one of NumPy's numbers."""
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return int(value) if isinstance(value, Integral) else float(value)


def _summary(totals: Counter[str]) -> str:
    guards, steps, unguarded = (totals.pop(name, 0) for name in ("guards", "steps", "unguarded"))
    if guards:
        kinds = [f"{totals.pop('skipped', 0):,} skipped"]
        kinds += [
            counted(n, kind[:-1]) if kind.endswith("s") else f"{n:,} {kind}"
            for kind, n in totals.items()
            if n
        ]
        told = f"guarded {counted(steps, 'step')} of {counted(guards, 'optimizer')}: {', '.join(kinds)}"
    else:
        told = "no step was guarded in this process"
    return f"gradsan: {told}" + f"; {counted(unguarded, 'optimizer')} ran without a guard" * bool(unguarded)
