"""One forward and backward pass, watched or not, which leaves no trace."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Protocol, TypeVar

import torch
from torch import Tensor, nn
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook

from gradsan.compat.autograd import backward_outside_autocast, leaf_of, next_node_number, number_of
from gradsan.compat.dispatcher import EagerDispatchMode
from gradsan.compat.single_rank import stay_local
from gradsan.compat.torchscript import unoptimized_scripts
from gradsan.diagnose.origin.calls import Call, is_wrapper
from gradsan.diagnose.origin.ranks import refuse_collective
from gradsan.diagnose.origin.rng import RngState, rng_state
from gradsan.diagnose.origin.undo import Attributes, Footprint, Undo
from gradsan.distributed.collectives import has_ranks
from gradsan.names import tensor_names
from gradsan.ops import scan

Ends = list[tuple[str | None, Tensor]]  # the loss, whose name is None, and then the gradients
Verdict = TypeVar("Verdict", covariant=True)


@dataclass(frozen=True)
class Step:
    """What to replay, from which random state, and in which grad mode."""

    loss_fn: Callable[[], Tensor]
    model: nn.Module
    rng: RngState
    grad: bool = True
    inference: bool = False
    has_own_rng: bool = True  # False: the caller gave none, and `rng` is the present state
    footprint: Footprint = field(default_factory=Footprint)


class Observer(Protocol[Verdict]):
    def run(self, call: Call) -> Any:
        """Run one operation and return its result."""

    def judge(self, ends: Ends) -> Verdict:
        """Look at what the replay ended in."""


class Check:
    """An observer that tells only whether the loss or a gradient is non-finite."""

    def run(self, call: Call) -> Any:
        return call.run()

    def judge(self, ends: Ends) -> bool:
        return bool(_nonfinite(ends))


def replay(step: Step, observer: Observer[Verdict]) -> Verdict:
    """Run eagerly, with each operation in the hands of `observer`."""
    with Undo(step.footprint) as undo:
        _set_up(step, undo, eagerly=True)
        weights = _save_weights(step.model, undo)
        loss = _forward_and_backward(step, weights, undo, _Mode(undo, observer))
        with torch.no_grad():
            return observer.judge(_ends(loss, weights, undo.leaves))


def run_unobserved(step: Step, eagerly: bool = False) -> list[str | None]:
    """Run as the caller's code does, compiled or scripted, and name the ends that are non-finite.

    Nothing sees what such a run writes, so `replay` must have run the step before, and left its footprint.
    """
    with Undo(step.footprint) as undo:
        _set_up(step, undo, eagerly)
        weights = _save_weights(step.model, undo)
        undo.save_footprint()
        leaves = dict(undo.leaves)  # those that the run adds may be its own temporaries
        return _nonfinite(_ends(_forward_and_backward(step, weights, undo, nullcontext()), weights, leaves))


def fails(step: Step, eagerly: bool = False) -> bool:
    """Whether `run_unobserved` ends in a non-finite value, or raises."""
    try:
        return bool(run_unobserved(step, eagerly))
    except Exception:
        return True


def _forward_and_backward(
    step: Step, weights: dict[str, Tensor], undo: Undo, watching: AbstractContextManager[Any]
) -> Tensor:
    step.rng.restore()
    first_node = next_node_number()
    with watching:
        with (
            register_optimizer_step_pre_hook(partial(_refuse_step, weights.values())),
            torch.inference_mode(step.inference),
            torch.set_grad_enabled(step.grad),
        ):
            loss = _checked(step.loss_fn())
        if loss.requires_grad:
            _backward(loss, undo, first_node)
    return loss.detach()


def _ends(loss: Tensor, weights: dict[str, Tensor], leaves: dict[int, Tensor]) -> Ends:
    names = {id(weight): name for name, weight in weights.items()}
    gradients = ((names.get(key, ""), leaf.grad) for key, leaf in leaves.items() if leaf.grad is not None)
    return [(None, loss), *gradients]


def _nonfinite(ends: Ends) -> list[str | None]:
    return [ends[position][0] for position in scan([end for _, end in ends]).bad]


def _save_weights(model: nn.Module, undo: Undo) -> dict[str, Tensor]:
    weights = tensor_names(model)
    for weight in weights.values():
        if weight.requires_grad and weight.is_leaf:
            undo.save_gradient(weight)
        undo.save_header(weight)
    return weights


def _set_up(step: Step, undo: Undo, eagerly: bool) -> None:
    undo.callback(rng_state().restore)
    undo.callback(Attributes(step.model).restore_tensors_and_modes)
    if eagerly:
        undo.enter_context(torch.compiler.set_stance("force_eager"))
        undo.enter_context(unoptimized_scripts())
    undo.enter_context(torch.inference_mode(False))
    undo.enter_context(torch.enable_grad())
    undo.enter_context(torch.autograd.set_detect_anomaly(False))
    # Autograd numbers its nodes by thread, and the numbers lead back to forward lines.
    undo.enter_context(torch.autograd.set_multithreading_enabled(False))
    # Within the caller's autocast block, cached casts of the weights would pass for inputs.
    torch.clear_autocast_cache()
    undo.callback(torch.clear_autocast_cache)
    if has_ranks():
        stay_local(step.model, undo)


def _refuse_step(weights: Iterable[Tensor], optimizer: Optimizer, *_: object) -> None:
    """A step would leave new state in the optimizer."""
    if not set(weights).isdisjoint(weight for group in optimizer.param_groups for weight in group["params"]):
        raise ValueError("loss_fn steps the model's optimizer: it must only compute the loss and return it")


def _checked(loss: object) -> Tensor:
    if not isinstance(loss, Tensor):
        raise TypeError(f"loss_fn must return the loss as a tensor, not {type(loss).__name__}")
    if loss.numel() != 1 or not loss.is_floating_point():
        raise ValueError(
            f"loss_fn must return one floating-point number, not {loss.dtype} of shape {tuple(loss.shape)}"
        )
    return loss


def _backward(loss: Tensor, undo: Undo, first_node: int) -> None:
    """`loss_fn` may use a tensor that was computed before. Its graph and its leaves must survive."""
    nodes: list[Any] = [loss.grad_fn] if loss.grad_fn else []
    seen = set(nodes)
    for node in nodes:
        if (leaf := leaf_of(node)) is not None:
            undo.save_gradient(leaf)
        for parent, _ in node.next_functions:
            if parent is not None and parent not in seen:
                seen.add(parent)
                nodes.append(parent)
    if loss.is_leaf:
        undo.save_gradient(loss)
    try:
        backward_outside_autocast(loss, retain_graph=any(number_of(node) < first_node for node in nodes))
    except RuntimeError as error:
        if "through the graph a second time" not in str(error):
            raise
        raise ValueError(
            "a backward pass has already used the loss's graph: loss_fn must run the whole forward pass "
            "itself, and must not call backward"
        ) from None


class _Mode(EagerDispatchMode):
    def __init__(self, undo: Undo, observer: Observer[Any]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._undo, self._observer = undo, observer

    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if any(map(is_wrapper, types)):
            return NotImplemented  # the subclass goes first, and comes back with plain tensors
        call = Call(func, args, kwargs or {})
        refuse_collective(call)
        self._undo.before(call)
        result = self._observer.run(call)
        self._undo.after(call)
        return result
