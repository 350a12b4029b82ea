"""Buffers go back to their last good values."""

import copy

import pytest
import torch
from torch import nn
from training import (
    INF,
    NAN,
    assert_same_bits,
    backward,
    both_ways,
    guarded,
    network,
    snapshot,
    train_step,
    warnings_in,
)

import gradsan

LARGE = 2**19


def holding(value, wait=True, persistent=True):
    """A model with the buffer `extra`, one good step in."""
    model = network()
    model.register_buffer("extra", value, persistent)
    model, guard = guarded(model, wait=wait)
    train_step(model, guard)
    return model, guard


@both_ways
def test_buffer_that_turns_non_finite_is_restored_and_named_though_the_step_is_taken(wait, caplog):
    model, guard = holding(torch.ones(3), wait)
    before = snapshot(model, guard)[0]
    model.extra[1] = INF
    train_step(model, guard)
    assert not guard.last.skipped and model.extra.tolist() == [1, 1, 1]
    assert model.bn.num_batches_tracked == 2 and not torch.equal(model.fc.weight, before["fc.weight"])
    (warning,) = warnings_in(caplog)
    assert "1 Inf in extra" in warning
    assert (guard.incident.reason, guard.incident.bad) == ("buffer", ["extra"])


@both_ways
def test_mask_is_no_fault_until_it_gains_a_bad_value(wait, caplog):
    model, guard = holding(torch.tensor([0, -INF]), wait)
    train_step(model, guard)
    assert guard.counts.steps == 2 and not warnings_in(caplog)
    for bad in (NAN, INF, -INF):
        model.extra[0] = bad
        train_step(model, guard)
        assert model.extra.tolist() == [0, -INF]


@both_ways
@pytest.mark.parametrize("part", ["model", "submodule", "assigned", "in place"])
def test_bad_step_after_a_load_returns_to_the_checkpoint(wait, part):
    model, guard = guarded(wait=wait)
    train_step(model, guard)
    checkpoint = snapshot(model, guard)
    train_step(model, guard, 1)
    statistics = {key[3:]: value for key, value in checkpoint[0].items() if "running" in key or "num" in key}
    if part == "model":
        model.load_state_dict(checkpoint[0])
    elif part == "in place":  # as torch.distributed.checkpoint does
        for key, value in statistics.items():
            getattr(model.bn, key).copy_(value)
        guard.inner.load_state_dict(checkpoint[1])
    else:
        model.bn.load_state_dict(copy.deepcopy(statistics), strict=False, assign=part == "assigned")
    train_step(model, guard, fault="input")
    assert_same_bits(dict(model.bn.named_buffers()), statistics)


def test_nan_in_a_checkpoint_does_not_replace_the_good_copy(caplog):
    model, guard = holding(torch.ones(2))
    model.load_state_dict({"extra": torch.full((2,), NAN)}, strict=False)
    train_step(model, guard)
    assert model.extra.tolist() == [1, 1] and "extra" in warnings_in(caplog)[0]


@both_ways
def test_nan_held_at_the_start_is_reported_and_never_put_back(wait, caplog):
    model, guard = holding(torch.full((2,), NAN), wait)
    assert "extra holds NaN" in warnings_in(caplog)[0]
    model.extra.fill_(3)
    train_step(model, guard, fault="nan")
    assert model.extra.tolist() == [3, 3]


def test_rebound_buffer_is_restored_without_writing_into_the_new_tensor():
    model, guard = holding(torch.zeros(2))
    model.extra = torch.ones(2)
    train_step(model, guard)
    model.extra = users = torch.full((5,), 7.0)
    train_step(model, guard, fault="nan")
    assert model.extra.tolist() == [1, 1] and users.tolist() == [7] * 5


@both_ways
@pytest.mark.parametrize("size", [0, 1, 5])
def test_buffer_resized_in_place_is_restored(wait, size):
    model, guard = holding(torch.ones(3), wait)
    same = model.extra
    model.extra.resize_(size).fill_(2)
    train_step(model, guard)
    model.extra.resize_(4).fill_(9)
    train_step(model, guard, fault="nan")
    assert model.extra is same and model.extra.tolist() == [2] * size


def test_buffer_that_a_bad_step_created_is_taken_away():
    model, guard = holding(None)
    model.extra = torch.ones(2)
    train_step(model, guard, fault="nan")
    assert model.extra is None


@pytest.mark.parametrize("start", [None, torch.full((2, 2), -INF).triu(1)])
@pytest.mark.parametrize("fault", [None, "nan"])
def test_cached_mask_may_grow_at_any_step(start, fault, caplog):
    model, guard = holding(start, persistent=False)
    model.extra = torch.full((4, 4), -INF).triu(1)
    train_step(model, guard, fault=fault)
    train_step(model, guard)
    assert model.extra.shape == (4, 4) and "extra" not in "".join(warnings_in(caplog))


@pytest.mark.filterwarnings("ignore:.*(deprecated|reduce_range)")
def test_instance_norm_and_quantization_observers_are_protected():
    from torch.ao.quantization import MinMaxObserver, PerChannelMinMaxObserver

    norm = nn.Sequential(nn.InstanceNorm1d(8, track_running_stats=True))
    model = nn.Sequential(nn.Linear(4, 4), MinMaxObserver(), PerChannelMinMaxObserver(), norm)
    model, guard = guarded(model)
    for index, fault in enumerate(["input", None, "input"]):
        before = snapshot(model, guard)
        train_step(model, guard, index, fault)
        if fault:
            assert_same_bits(snapshot(model, guard), before)
    assert all(buffer.numel() and buffer.isfinite().all() for buffer in model.buffers())


@both_ways
@pytest.mark.parametrize("dtype", [torch.float32, torch.int32])
def test_large_constant_buffer_is_not_copied_at_each_step(wait, dtype):
    model, guard = holding(torch.ones(LARGE, dtype=dtype), wait)
    train_step(model, guard)
    kept = guard._supervisor.buffers.entries[0].copy
    kept.data[0] = 5  # a copy would overwrite this
    for index in range(3):
        train_step(model, guard, index)
    assert guard.counts.steps == 5 and kept[0] == 5


@both_ways
@pytest.mark.parametrize(
    ("dtype", "write"),
    [
        (torch.float32, lambda buffer: buffer.add_(1)),
        (torch.float32, lambda buffer: buffer.data.add_(1)),
        (torch.float32, lambda buffer: buffer.neg_()),
        (torch.int32, lambda buffer: buffer.add_(1)),
    ],
)
def test_large_buffer_is_protected_once_it_starts_to_change(wait, dtype, write):
    model, guard = holding(torch.ones(LARGE, dtype=dtype), wait)
    for fault in (None, None, "nan", None, "nan"):
        before = model.extra.clone()
        if guard.counts.steps > 1:
            write(model.extra)
        written = model.extra.clone()
        train_step(model, guard, fault=fault)
        assert torch.equal(model.extra, before if fault else written)


def inference_tensor():
    with torch.inference_mode():
        return torch.ones(3)


@both_ways
@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.eye(3).to_sparse(),
        lambda: torch.arange(3.0).expand(4, 3),
        lambda: torch.arange(8.0)[::2],
        lambda: torch.ones(3, dtype=torch.complex64),
        lambda: torch.ones(3, dtype=torch.bool),
        lambda: torch.ones(3).to(torch.float8_e8m0fnu),
        lambda: torch.ones(3, requires_grad=True),
        lambda: torch.ones(0),
        inference_tensor,
    ],
)
def test_unusual_constant_buffers_survive_good_and_bad_steps(wait, make):
    model, guard = holding(make(), wait)
    for fault in ("input", None, None):
        train_step(model, guard, fault=fault)
    assert guard.counts.skipped == 1
    assert_same_bits(model.extra, make())


@both_ways
def test_buffer_that_is_a_view_is_restored_and_its_neighbours_are_not(wait):
    whole = torch.zeros(6)
    model, guard = holding(whole[::2], wait)
    whole += 1
    train_step(model, guard, fault="nan")
    assert whole.tolist() == [0, 1] * 3


def test_model_converted_or_extended_after_wrapping_is_followed():
    model = network()
    guard = gradsan.guard(torch.optim.SGD(model.parameters(), 0.1), model)
    train_step(model, guard)
    model.add_module("late", nn.BatchNorm1d(2, affine=False))
    train_step(model, guard)
    before = copy.deepcopy(model.double().state_dict())
    model(torch.full((8, 4), NAN, dtype=torch.float64)).sum().backward()
    guard.step()
    assert_same_bits(model.state_dict(), before)


def test_restoring_leaves_a_pending_graph_usable():
    model, guard = holding(torch.full((1,), 3.0))
    other = torch.ones(1, requires_grad=True)
    pending = (other * model.extra).sum()
    backward(model, fault="nan")
    guard.step()
    pending.backward()
    assert other.grad.item() == 3


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_scripted_model_is_protected():
    model, guard = guarded(torch.jit.script(network()))
    train_step(model, guard)
    before = snapshot(model, guard)
    train_step(model, guard, fault="input")
    assert_same_bits(snapshot(model, guard), before)


def test_buffer_that_joins_a_graph_leaves_the_copy_out_of_it():
    model, guard = holding(torch.zeros(6))
    model.extra += model.fc.bias
    train_step(model, guard)
    assert not any(entry.copy.requires_grad for entry in guard._supervisor.buffers.entries)


@both_ways
def test_buffer_whose_data_is_swapped_is_restored(wait):
    model, guard = holding(torch.zeros(2), wait)
    for fault in (None, "nan", None, "nan"):
        model.extra.data = model.extra + 1
        train_step(model, guard, fault=fault)
    assert model.extra.tolist() == [2, 2]


def test_large_buffer_that_was_rebound_once_is_not_copied_at_each_step():
    model, guard = holding(torch.zeros(LARGE))
    model.extra = torch.ones(LARGE)
    train_step(model, guard)
    kept = guard._supervisor.buffers.entries[0].copy
    assert kept[0] == 1
    kept[0] = 5
    train_step(model, guard)
    assert kept[0] == 5


@pytest.mark.parametrize("dtype", [torch.int64, torch.float8_e4m3fn])
def test_large_buffer_that_changes_past_its_version_and_norm_is_noticed_at_the_first_step(dtype):
    model = network()
    model.register_buffer("extra", (torch.arange(4 * LARGE) == 0).to(dtype))
    model, guard = guarded(model)
    for fault in (None, None, "nan"):
        model.extra.data.copy_(model.extra.float().roll(1))
        train_step(model, guard, fault=fault)
    assert model.extra.float().argmax() == 2


@pytest.mark.parametrize("register", ["register_step_pre_hook", "register_step_post_hook"])
def test_bad_step_keeps_what_the_hooks_of_the_last_good_step_wrote(register):
    """As a mixture of experts moves its routing bias."""
    model, guard = holding(torch.zeros(2))

    def move(*_):
        model.extra.data += 1

    getattr(guard, register)(move)
    for fault in (None, None, "input"):
        train_step(model, guard, fault=fault)
    assert model.extra.tolist() == [2, 2]


def test_nan_that_a_hook_writes_into_a_buffer_is_not_kept(caplog):
    model, guard = holding(torch.zeros(2))
    with guard.register_step_post_hook(lambda *_: model.extra.fill_(NAN)):
        train_step(model, guard)
    train_step(model, guard)
    assert model.extra.tolist() == [0, 0] and "2 NaN in extra" in warnings_in(caplog)[0]


@both_ways
@pytest.mark.parametrize("view", [lambda w: w, torch.Tensor.detach, lambda w: w.data[2:].t()])
def test_bad_step_does_not_roll_a_weight_back_through_a_buffer_that_shares_its_memory(wait, view):
    model = network()
    model.register_buffer("extra", view(model.fc.weight))
    model, guard = guarded(model, wait=wait)
    for _ in range(3):
        train_step(model, guard)
    before = snapshot(model, guard)
    train_step(model, guard, fault="input")
    assert_same_bits(snapshot(model, guard), before)


def test_buffer_that_lies_next_to_a_weight_in_one_storage_is_restored():
    model, memory = network(), torch.zeros(6)
    model.out.bias = nn.Parameter(memory[2:4])
    model.register_buffer("below", memory[:2])
    model.register_buffer("above", memory[4:])
    model, guard = guarded(model)
    memory[:2] = memory[4:] = 1
    train_step(model, guard, fault="nan")
    assert memory.tolist() == [0] * 6


@both_ways
def test_buffers_that_a_new_module_takes_over_keep_their_good_values(wait):
    model, guard = guarded(wait=wait)
    train_step(model, guard)
    nn.SyncBatchNorm.convert_sync_batchnorm(model)
    before = snapshot(model, guard)
    train_step(model, guard, fault="input")
    assert_same_bits(snapshot(model, guard), before)


@both_ways
def test_buffer_that_is_widened_in_place_before_training_is_restored_to_the_bit(wait):
    model = network()
    model.register_buffer("extra", torch.zeros(2, dtype=torch.bfloat16))
    model, guard = guarded(model, wait=wait)
    model.extra.data = model.extra.float()
    for fault in (None, "nan"):
        model.extra += 1 + 2**-20
        train_step(model, guard, fault=fault)
    assert model.extra.tolist() == [1 + 2**-20] * 2
