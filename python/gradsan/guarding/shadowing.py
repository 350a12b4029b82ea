"""What the guard does under torch's Join, on a rank that has run out of data."""

from typing import Any

from torch.distributed.algorithms.join import JoinHook

from gradsan.guarding.scaling import UNSCALED
from gradsan.guarding.supervisor import Supervisor


class ShadowSteps(JoinHook):
    """Takes each step without gradients, so that this rank counts, learns and stops as the others do."""

    def __init__(self, supervisor: Supervisor, **kwargs: Any) -> None:
        self._supervisor = supervisor
        self._ddp = supervisor.ranks.joining.ddp
        joinable = (optimizer for optimizer in supervisor.optimizers if hasattr(optimizer, "join_hook"))
        self._inner = [optimizer.join_hook(**kwargs) for optimizer in joinable]

    def main_hook(self) -> None:
        if not self._ddp.require_forward_param_sync:
            return  # DDP's own hook has just learned that the others are under no_sync
        supervisor = self._supervisor
        supervisor.ranks.is_idle = True
        try:
            if supervisor.admit(UNSCALED):
                for hook in self._inner:
                    hook.main_hook()
            supervisor.review()
        except BaseException:
            supervisor.abandon()
            raise
        finally:
            supervisor.ranks.is_idle = False

    def post_hook(self, is_last_joiner: bool) -> None:
        for hook in self._inner:
            hook.post_hook(is_last_joiner)
        self._supervisor.buffers.renew()  # DDP has just overwritten them with the last rank's
