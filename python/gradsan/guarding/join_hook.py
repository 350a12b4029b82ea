"""What the guard does under torch's Join, on a rank that has run out of data."""

from typing import Any

from torch.distributed.algorithms.join import JoinHook

from gradsan.guarding.step import StepRunner


class GuardJoinHook(JoinHook):
    """Takes each step without gradients, so that this rank counts, learns and stops as the others do."""

    def __init__(self, runner: StepRunner, **kwargs: Any) -> None:
        self._runner = runner
        self._ddp = runner.ranks.join.ddp
        joinable = (optimizer for optimizer in runner.optimizers if hasattr(optimizer, "join_hook"))
        self._inner = [optimizer.join_hook(**kwargs) for optimizer in joinable]

    def main_hook(self) -> None:
        if not self._ddp.require_forward_param_sync:
            return  # DDP's own hook has just learned that the others are under no_sync
        self._runner.ranks.is_idle = True
        try:
            self._runner.step(lambda: [hook.main_hook() for hook in self._inner])
        finally:
            self._runner.ranks.is_idle = False

    def post_hook(self, is_last_joiner: bool) -> None:
        for hook in self._inner:
            hook.post_hook(is_last_joiner)
        self._runner.state.buffers.renew()  # DDP has just overwritten them with the last rank's
