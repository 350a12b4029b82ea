"""Ctrl-C in the middle of a step: the weights are those of before or after it, and training goes on.

The optimizer is fused. An unfused one updates a tensor at a time, and can be interrupted between two.
"""

import contextlib
import copy
import itertools
import os
import random
import signal
import sys
import threading
from pathlib import Path

import pytest
import torch
from guard.training import (
    NAN,
    assert_same_bits,
    backward,
    bare_run,
    both_ways,
    guarded,
    snapshot,
    train_step,
)

import gradsan

PACKAGE = str(Path(gradsan.__file__).parent)


@contextlib.contextmanager
def interrupt_at(number, files):
    """Raises KeyboardInterrupt at a line of these files that is the `number`th new one, from 0."""
    seen = set()

    def trace(frame, event, _):
        if not frame.f_code.co_filename.startswith(files):
            return None
        if event == "line":
            seen.add((frame.f_code, frame.f_lineno))
            if len(seen) > number:
                raise KeyboardInterrupt  # which also ends the tracing
        return trace

    earlier = sys.gettrace()
    sys.settrace(trace)
    try:
        yield
    finally:
        sys.settrace(earlier)


def interrupted_runs(start, files=PACKAGE):
    """Interrupts a step at each of its lines in turn. `start()` gives a model, its guard and the step."""
    for number in itertools.count():
        model, optimizer, step = start()
        try:
            with interrupt_at(number, files):
                step()
        except KeyboardInterrupt:
            yield model, optimizer
        else:
            assert number > 50, "the tracing missed the step"
            return
        finally:
            torch.set_grad_enabled(True)  # tracing can raise where no signal can: as a `with` block ends


def same_weights(model, other):
    return all(map(torch.equal, model.parameters(), other.parameters()))


@both_ways
@pytest.mark.parametrize(("earlier", "fault"), [(0, None), (2, None), (2, "input"), (2, "spike")])
def test_step_interrupted_at_any_line_is_taken_whole_or_not_at_all(earlier, fault, wait):
    def start():
        model, optimizer = guarded(wait=wait)
        for index in range(earlier):
            train_step(model, optimizer, index)
        optimizer.zero_grad()
        backward(model, earlier, fault)
        return model, optimizer, optimizer.step

    histories = [range(earlier)] if fault else [range(earlier), range(earlier + 1)]
    outcomes = [(bare_run(batches), bare_run([*batches, 7, 8])) for batches in histories]
    for model, optimizer in interrupted_runs(start):
        (twin, later), *_ = (runs for runs in outcomes if same_weights(model, runs[0][0]))
        # A fused optimizer makes its state even on a first step that it skips.
        assert_same_bits(optimizer.state_dict(), twin[1].state_dict())

        train_step(model, optimizer, fault="input")  # brings back the guard's copies of the buffers
        assert optimizer.last.skipped
        for name, buffer in model.named_buffers():
            assert any(torch.equal(buffer, runs[0][0].get_buffer(name)) for runs in outcomes), name

        for index in (7, 8):
            train_step(model, optimizer, index)
        assert same_weights(model, later[0])
        assert optimizer.last.step == optimizer.counts.steps


@both_ways
@pytest.mark.parametrize("then_scaled", [True, False])
def test_interrupted_step_leaves_no_loss_scale_behind(wait, then_scaled):
    def start():
        (model, optimizer), scaler = guarded(wait=wait), torch.amp.GradScaler("cpu")
        for index in range(2):
            train_step(model, optimizer, index)
        scaler.scale(model.out.bias.sum()).backward()
        return model, optimizer, lambda: scaler.step(optimizer)

    for model, optimizer in interrupted_runs(start, (PACKAGE, torch.amp.grad_scaler.__file__)):
        (model if then_scaled else optimizer).zero_grad()
        scaler = torch.amp.GradScaler("cpu", enabled=then_scaled)
        scaler.scale(model.out.bias @ torch.tensor([3.0, 4.0])).backward()
        scaler.step(optimizer)
        assert (optimizer.last.norm, optimizer.last.skipped) == (5, False)


@both_ways
def test_interrupt_does_not_hide_broken_weights(wait):
    def start():
        model, optimizer = guarded(wait=wait, check_weights_every=3, patience=None)
        for index in range(2):
            train_step(model, optimizer, index)
        model.fc.weight.data[0, 0] = NAN

        def step():
            with contextlib.suppress(gradsan.NonFiniteError):
                optimizer.step()

        return model, optimizer, step

    for model, optimizer in interrupted_runs(start):
        with pytest.raises(gradsan.NonFiniteError, match=r"fc\.weight"):
            for index in range(10):
                train_step(model, optimizer, index)


@both_ways
def test_real_ctrl_c_leaves_the_weights_of_before_or_after_and_good_buffers(wait, monkeypatch):
    # Python drops an interrupt that lands in a finalizer. pytest's hook for that could itself be interrupted.
    dropped = []
    monkeypatch.setattr(sys, "unraisablehook", dropped.append)
    chance, hits = random.Random(0), 0
    model, optimizer = guarded(wait=wait, patience=None)
    for index in range(2):
        train_step(model, optimizer, index)

    def interrupt(_, frame):  # only inside step(), so that the test's own bookkeeping stays whole
        while frame and not frame.f_code.co_filename.startswith(PACKAGE):
            frame = frame.f_back
        if frame and stepping:
            raise KeyboardInterrupt

    def keep_pressing():
        while not done.wait(1e-4):
            os.kill(os.getpid(), signal.SIGINT)

    done, stepping = threading.Event(), False
    presser = threading.Thread(target=keep_pressing)
    earlier = signal.signal(signal.SIGINT, interrupt)
    presser.start()
    try:
        for index in range(20_000):
            fault = chance.choice([None, None, "input"])
            optimizer.zero_grad()
            backward(model, index, fault)
            before = copy.deepcopy(list(model.parameters()))
            twin = copy.deepcopy(optimizer.inner)
            after = twin.param_groups[0]["params"]
            for weight, copied in zip(model.parameters(), after, strict=True):
                copied.grad = None if fault else weight.grad.clone()
            twin.step()
            try:
                stepping = True
                optimizer.step()
            except KeyboardInterrupt:
                hits += 1
            finally:
                stepping = False
                torch.set_grad_enabled(True)
            assert any(all(map(torch.equal, model.parameters(), side)) for side in (before, after))
            if hits == 100:
                break
    finally:
        done.set()
        presser.join()
        signal.signal(signal.SIGINT, earlier)
    assert all(error.exc_type is KeyboardInterrupt for error in dropped)
    assert hits == 100
    train_step(model, optimizer, fault="input")
    assert all(buffer.isfinite().all() for buffer in model.buffers())
    before = snapshot(model, optimizer)[0]
    train_step(model, optimizer)
    assert not optimizer.last.skipped and not torch.equal(model.fc.weight, before["fc.weight"])
