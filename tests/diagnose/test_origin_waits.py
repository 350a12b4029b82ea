"""How often a replay would wait for a GPU, counted on the emulator."""

import itertools

import pytest
import torch
from torch import nn

import gradsan

MASK = torch.full((4, 4), float("-inf")).triu(1)


def attend(model, x):
    return (model(x) * torch.tensor(2.0) + MASK).softmax(-1)[:, 0]


def deep(depth):
    return nn.Sequential(*(nn.Sequential(nn.Linear(4, 4), nn.Tanh()) for _ in range(depth)))


def counted(emulator, loss_of, model):
    """The origin, and the waits of each replay."""
    x, reads_at_start = torch.randn(4, 4), []

    def loss_fn():
        reads_at_start.append(emulator.reads)
        return loss_of(attend(model, x))

    gradsan.scan(x, detail=True), gradsan.scan(x)  # a kernel's first use has a check that waits
    origin = gradsan.find_origin(loss_fn, model)
    return origin, [after - before for before, after in itertools.pairwise([*reads_at_start, emulator.reads])]


def test_healthy_step_waits_once_a_replay_even_with_a_mask(emulator):
    origin, waits = counted(emulator, torch.sum, deep(3))
    assert not origin.found and set(waits) == {1}
    assert len(emulator.kernels()) > 15 * 3, "each traced replay still scans every operation"


def test_failing_step_does_not_wait_for_its_finite_operations(emulator):
    def loss_of(h):
        return (h.detach() - 2).log().sum() + h.sum()

    (origin, shallow), (_, deeper) = (counted(emulator, loss_of, deep(depth)) for depth in (1, 4))
    assert (origin.op, origin.lineno, origin.cause) == (
        "aten.log",
        loss_of.__code__.co_firstlineno + 1,
        "math",
    )
    assert shallow[0] == 1 and deeper[:2] == shallow[:2]


def test_fault_that_shows_once_gets_its_operation_and_not_the_masks(emulator):
    calls = itertools.count()
    origin, _ = counted(emulator, lambda h: (h / min(next(calls), 1)).sum(), deep(1))
    assert (origin.op, origin.cause) == ("aten.div", "intermittent")


def test_fault_that_moves_between_replays_is_still_followed(emulator):
    shifts = itertools.chain([(-2, 2)], itertools.repeat((2, -2)))

    def loss_of(h):
        first, second = next(shifts)
        return (h + first).log().sum() + (h + second).sqrt().sum()

    assert counted(emulator, loss_of, deep(1))[0].op == "aten.sqrt"


def test_source_of_an_error_is_logged(emulator, caplog):
    with pytest.raises(ValueError, match="Expected parameter loc"):
        counted(emulator, lambda h: torch.distributions.Normal((-h).log(), 1.0, True).mean, deep(1))
    assert "NaN was made by aten.log" in caplog.text
