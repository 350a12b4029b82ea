"""Ways to keep a run alive. Each takes a task and a tuned norm limit, and returns `update(loss)`."""

import copy
import functools
import math

import torch
from torch.nn.utils import clip_grad_norm_

import gradsan

SAVE_EVERY = 25  # steps


def backward(task, loss):
    task.optimizer.zero_grad()
    task.scaler.scale(loss).backward()


def step(task):
    task.scaler.step(task.optimizer)
    task.scaler.update()


def clipped_norm(task, limit):
    task.scaler.unscale_(task.optimizer)
    return clip_grad_norm_(task.model.parameters(), limit)


def unprotected(task, limit):
    def update(loss):
        backward(task, loss)
        step(task)

    return update


def clip(task, limit):
    def update(loss):
        backward(task, loss)
        clipped_norm(task, limit)
        step(task)

    return update


def skip(task, limit):
    """The careful hand-written check: it clips, and after a bad step it puts the buffers back."""
    buffers = list(task.model.buffers())
    copies = [buffer.clone() for buffer in buffers]

    def update(loss):
        backward(task, loss)
        finite = clipped_norm(task, limit).isfinite()
        if finite:
            task.scaler.step(task.optimizer)
        task.scaler.update()
        if buffers:
            torch._foreach_copy_(*((copies, buffers) if finite else (buffers, copies)))

    return update


def restore_and_halve(task, limit):
    """Goes back to the last checkpoint but one, at half the rate, when the loss is twice its average."""
    saved, average, scale, steps = [], None, 1.0, 0

    def update(loss):
        nonlocal average, scale, steps
        value = loss.item()
        average = value if average is None else average
        if saved and not (math.isfinite(value) and value <= average + abs(average)):
            del saved[1:]
            weights, state, average = saved[0]
            task.model.load_state_dict(weights)
            task.optimizer.load_state_dict(copy.deepcopy(state))
            scale /= 2
            return
        if steps % SAVE_EVERY == 0:
            saved[:] = (
                *saved[-1:],
                copy.deepcopy((task.model.state_dict(), task.optimizer.state_dict(), average)),
            )
        average, steps = 0.9 * average + 0.1 * value, steps + 1
        task.optimizer.param_groups[0]["lr"] *= scale  # the schedule sets it anew at each step
        backward(task, loss)
        step(task)

    return update


def guarded(task, limit, **options):
    task.optimizer = gradsan.guard(task.optimizer, task.model, **options)

    def update(loss):
        backward(task, loss)
        task.optimizer.watch(loss=loss)
        step(task)

    return update


PROTECTIONS = {
    "no protection": unprotected,
    "tuned clip": clip,
    "hand-written skip": skip,
    "restore and halve": restore_and_halve,
    "gradsan, defaults": guarded,
    'gradsan, max_norm="auto"': functools.partial(guarded, max_norm="auto"),
    "gradsan, rollback=True": functools.partial(guarded, rollback=True),
}
