"""State that modules carry from step to step in plain attributes, such as a recurrent memory."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from torch import Tensor, nn

from gradsan.diagnose.nesting import rebuilt
from gradsan.diagnose.origin.calls import FLOATS, is_plain, stored
from gradsan.diagnose.origin.undo import Attributes
from gradsan.names import join, module_names, plain_tensors
from gradsan.ops import scan

# Stands in for a bad value, since it is valid in a logarithm, a root, a divisor or a probability.
_HARMLESS = 0.5


def carried_state(model: nn.Module) -> dict[str, Tensor]:
    """The plain tensor attributes that can hold a NaN, by name."""
    return {
        name: tensor
        for name, tensor in plain_tensors(module_names(model)).items()
        if tensor.dtype in FLOATS
        and is_plain(tensor)
        and stored([tensor])
        and tensor.untyped_storage().size()
    }


@contextlib.contextmanager
def healed_state(model: nn.Module) -> Iterator[list[str]]:
    """Give the model finite copies of the state that holds NaN or +Inf, and tell its names.

    The step that failed has usually written its NaN there already, and then every replay fails for that.
    """
    state = carried_state(model)
    stats = scan(state)
    broken = [name for name in stats.bad if stats[name].nan or stats[name].posinf]  # -Inf alone is a mask
    healed = {id(state[name]): state[name].detach().nan_to_num(*[_HARMLESS] * 3) for name in broken}
    with Attributes(model):
        for module, prefix in module_names(model).items():
            for key, value in vars(module).items():
                if any(f"{name}.".startswith(f"{join(prefix, key)}.") for name in broken):
                    vars(module)[key] = rebuilt(value, lambda leaf: healed.get(id(leaf), leaf))
        yield broken
