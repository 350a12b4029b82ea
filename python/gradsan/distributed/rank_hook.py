"""A DDP communication hook that sees a rank's own gradients, before the all-reduce mixes them."""

import math
import weakref
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from torch import nn
from torch.nn.parallel import DistributedDataParallel

from gradsan.compat.distributed import has_comm_hook
from gradsan.ops import scan
from gradsan.stats import Stats

_MOST_PASSES = 256  # bounds the memory where no guard ever asks

rank_hooks: "weakref.WeakKeyDictionary[nn.Module, RankHook]" = weakref.WeakKeyDictionary()
Passes = list[list[Stats]]  # for each backward pass, a scan of each bucket


def name_ranks(model: nn.Module, hook: Callable[[Any, Any], Any] | None = None, state: Any = None) -> None:
    """Have the guard's warnings and incidents say which DDP rank a bad gradient came from.

    It registers a communication hook that scans each bucket before the all-reduce. Call it on every rank,
    before the first backward pass. It costs one more read of the gradients in each backward pass, and one
    small all-reduce a step. Without it, a rank is still named for a bad loss term or buffer.

    `incident.source_ranks` then lists the ranks with a non-finite value in the first backward pass that had
    one. For a spike, it lists those whose own norm was at least half the highest. `incident.faults_by_rank`
    counts how often each rank has been listed by this guard. GradScaler's overflows do not count.

    Args:
        model: A DistributedDataParallel, or a module that holds one, such as a compiled one.
        hook: A communication hook to run afterwards, since DDP takes only one. By default it is torch's
            `allreduce_hook`, in place of DDP's built-in averaging.
        state: The state for that hook. By default, the model's process group.

    Raises:
        ValueError: If the model does not hold exactly one DistributedDataParallel, or has a hook already.
    """
    from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

    modules = model.modules() if isinstance(model, nn.Module) else ()
    ddps = [module for module in modules if isinstance(module, DistributedDataParallel)]
    if len(ddps) != 1:
        raise ValueError(f"name_ranks needs one DistributedDataParallel, and the model holds {len(ddps)}")
    (ddp,) = ddps
    if has_comm_hook(ddp):
        raise ValueError("the model has a communication hook already; pass that to name_ranks instead")
    rank_hook = RankHook(hook or allreduce_hook, ddp.process_group if state is None else state)
    ddp.register_comm_hook(rank_hook, _scan_and_reduce)
    rank_hooks[ddp] = rank_hook


class RankHook:
    def __init__(self, hook: Callable[[Any, Any], Any], state: Any) -> None:
        self.hook, self.state = hook, state
        self.passes: deque[list[Stats]] = deque(maxlen=_MOST_PASSES)


# DDP refuses any annotations but its own, which a torch without the distributed package lacks.
def _scan_and_reduce(rank_hook, bucket):  # type: ignore[no-untyped-def]
    if bucket.index() == 0 or not rank_hook.passes:
        rank_hook.passes.append([])
    rank_hook.passes[-1].append(scan(bucket.buffer()))  # read only at a bad step, so a GPU is not waited for
    return rank_hook.hook(rank_hook.state, bucket)


def take_passes(ddps: Iterable[nn.Module]) -> Passes:
    """The scans of the backward passes since the last call."""
    passes: Passes = []
    for ddp in ddps:
        if rank_hook := rank_hooks.get(ddp):
            passes += rank_hook.passes
            rank_hook.passes.clear()
    return passes


class Contribution(NamedTuple):
    """What one rank put into the all-reduces of a step."""

    first_bad_pass: int | None  # under accumulation, the later passes hold it on every rank
    norms: list[float]

    @classmethod
    def of(cls, passes: Passes) -> "Contribution":
        bad = (number for number, buckets in enumerate(passes) if not all(b.finite for b in buckets))
        return cls(next(bad, None), [math.hypot(*(b.norm for b in buckets)) for buckets in passes])


def source_ranks(brought: dict[int, Contribution], spike: bool) -> list[int]:
    """The ranks that were first with a bad value or, for a spike, with a norm near the highest."""
    firsts = {rank: first for rank, (first, _) in brought.items() if first is not None}
    if spike and not firsts:
        high = max((norm for _, norms in brought.values() for norm in norms), default=0.0) / 2
        for rank, (_, norms) in brought.items():
            if reached := [number for number, norm in enumerate(norms) if norm >= high]:
                firsts[rank] = reached[0]
    earliest = min(firsts.values(), default=None)
    return [rank for rank, first in firsts.items() if first == earliest]
