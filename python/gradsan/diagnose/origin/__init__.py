"""Replays a step to find the operation, or the samples, that made a NaN or Inf."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from gradsan.diagnose.origin.result import Origin
from gradsan.diagnose.origin.rng import RngState, rng_state

__all__ = ["Origin", "find_origin", "find_samples", "rng_state"]


def find_origin(loss_fn: Callable[[], Tensor], model: nn.Module, rng: RngState | None = None) -> Origin:
    """Replay a step, and find the first operation whose NaN or Inf reaches the loss or a gradient.

    A replay leaves weights, gradients, buffers, modes, module attributes, tensors changed in place and random
    number generators as they were, even if `loss_fn` raises. It is safe between a forward pass and its
    backward pass. It works with autocast, both kinds of activation checkpointing, torch.compile, TorchScript,
    torch.func and custom autograd functions. Under DDP one rank can replay alone, and SyncBatchNorm then uses
    that rank's batch.

    The step runs in the caller's grad mode: up to three times eagerly, with every operation watched, and also
    as given, compiled or scripted. If only the eager replays fail, the result is not `found`, and its text
    shows the eager fault. If nothing fails under `no_grad` or `inference_mode`, all this is repeated with a
    backward pass. To tell the cause, the step is then replayed in float64, and a GPU's step on the CPU too.

    Args:
        loss_fn: Takes no argument, runs the whole forward pass on the batch that failed, autocast included,
            and returns the loss. With a GradScaler it returns `scaler.scale(loss)`. It is called several
            times, and must not call `backward` or step an optimizer. If it raises because of a NaN, a warning
            shows the NaN's source and the error is raised again.
        model: The module that `loss_fn` runs. It gives modules and weights their names.
        rng: What `rng_state()` returned just before the step that failed. Without it the replays start
            from the present state, and may draw other dropout masks than that step did.

    Returns:
        An `Origin`. Print it. Its text shows source lines and the range of a few tensors.

    Raises:
        TypeError: If an argument, or the result of `loss_fn`, has the wrong type.
        ValueError: If `loss_fn` steps the optimizer, runs the backward pass or starts a collective, or if
            the model is lazy, sharded, or a DataParallel over several GPUs.

    Limits:
        - Any tensor that was computed before `loss_fn` ran, or on another thread, counts as an input.
        - A NaN that a module carries in a plain attribute is reported under that name. But the step that
          failed has usually written it there, so it is also replayed from a finite copy of that state. If it
          still fails, that fault is reported instead.
        - Code that torch cannot see, such as a Triton kernel or NumPy, is traced only as far as the memory
          that it wrote, and the cause is None. So is a value that leaves torch through `tolist()` or
          `numpy()` and comes back. The line that may have made it is shown as the suspect.
        - Compiled code that has not yet run in this grad mode is compiled for it. Inductor draws other
          dropout masks than eager code, so a fault that needs one particular mask gets no line and no cause.
          Torch cannot run the backward pass of `torch.cond` eagerly.
        - Python's side effects happen on every replay. Only the model's attributes are put back, with the
          contents of those that are lists, deques, dicts or sets.
        - The float64 replay keeps a float64 copy of each activation, and uses unfused attention. If that does
          not fit in memory, the cause is None. Numbers that Python derives from a dtype, such as
          `torch.finfo(x.dtype).min`, stay as they were.
    """
    # Most runs never get here, so `import gradsan` does not pay for it.
    from gradsan.diagnose.origin.search import search

    return search(loss_fn, model, rng)


def find_samples(
    loss_of: Callable[[Any], Tensor], batch: Any, model: nn.Module, rng: RngState | None = None
) -> list[int]:
    """Find the rows of `batch` that make `loss_of(batch)` or its gradient non-finite.

    It bisects the batch, and runs the suspect rows among rows that are known to be good. So it is not misled
    when BatchNorm spreads one row's NaN, or when a row without labels would fail alone. It leaves the model
    and the random number generators as they were.

    Args:
        loss_of: Runs the forward pass on the batch that it is given, and returns the loss. It must take all
            per-sample data from that argument. It gets batches in which some rows are repeated in place of
            others or, if it fails on repeated rows, smaller ones. It is called about 1.5 * log2(rows) times
            for each bad row, or about twice for each row if all are bad.
        batch: A tensor, or tuples, lists and mappings of them, with the samples in the first dimension.
            NumPy arrays and lists that have an item for each row are rearranged with the rows. A scalar, or
            a tensor with one row, is shared by all rows.
        model: The module that `loss_of` runs.
        rng: What `rng_state()` returned just before the step that failed.

    Returns:
        The sorted row numbers, without which the step is finite. If `loss_of` raises because of a NaN, these
        are the rows that make it raise. If rows fail only together, enough of them are listed that the rest
        is finite. The list is empty if the step does not fail. It is also empty, after a warning, if broken
        weights make every part of the batch fail.

    Raises:
        TypeError: If an argument has the wrong type, or the batch holds no tensor.
        ValueError: If the tensors differ in their number of rows, as in a packed or graph batch, or for a
            setup that `find_origin` refuses.
    """
    from gradsan.diagnose.origin.samples import search_samples

    return search_samples(loss_of, batch, model, rng)
