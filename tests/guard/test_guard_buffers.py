"""A bad step puts back what it spoiled, and every other value in a buffer stays."""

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
from gradsan.guarding.state.buffer_copy import BufferCopy

LARGE = 2**19


def holding(value, wait=True, persistent=True):
    """A model with the buffer `extra`, one good step in."""
    model = network()
    model.register_buffer("extra", value, persistent)
    model, guard = guarded(model, wait=wait)
    train_step(model, guard)
    return model, guard


@both_ways
def test_buffer_that_turns_nan_is_restored_and_named_though_the_step_is_taken(wait, caplog):
    model, guard = holding(torch.ones(3), wait)
    before = snapshot(model, guard)[0]
    model.extra[1] = NAN
    train_step(model, guard)
    assert not guard.last.skipped and model.extra.tolist() == [1, 1, 1]
    assert model.bn.num_batches_tracked == 2 and not torch.equal(model.fc.weight, before["fc.weight"])
    (warning,) = warnings_in(caplog)
    assert "1 NaN in extra" in warning
    assert (guard.incident.reason, guard.incident.bad) == ("buffer", ["extra"])


@both_ways
@pytest.mark.parametrize(
    ("written", "fault", "stays"),
    [
        *((value, fault, True) for value in (0, -7, 1999) for fault in (None, "nan")),
        *((value, None, True) for value in (INF, -INF, 1e30)),
        *((value, "nan", False) for value in (INF, -INF, 2000, NAN)),
        (NAN, None, False),
    ],
)
def test_written_value_stays_unless_it_is_nan_or_blew_up_in_a_bad_step(wait, written, fault, stays, caplog):
    model, guard = holding(torch.tensor([2, -INF]), wait)
    model.extra[0] = written
    train_step(model, guard, fault=fault)
    train_step(model, guard)
    assert guard.counts.skipped == bool(fault)
    assert torch.equal(model.extra, torch.tensor([written if stays else 2, -INF]))
    assert ("extra" in "".join(warnings_in(caplog))) != stays


@both_ways
@pytest.mark.parametrize("dtype", [torch.float32, torch.int64, torch.bool])
def test_buffer_that_is_filled_from_zero_in_a_bad_step_stays(wait, dtype):
    model, guard = holding(torch.zeros(2, dtype=dtype), wait)
    model.extra.copy_(torch.full((2,), 1e6))
    train_step(model, guard, fault="input")
    assert torch.equal(model.extra, torch.full((2,), 1e6).to(dtype))


@both_ways
def test_mask_that_a_cast_turns_to_inf_is_no_fault(wait, caplog):
    model = network().double()
    model.register_buffer("extra", torch.tensor([0, -1e300], dtype=torch.float64))
    model, guard = guarded(model, wait=wait)
    model.float()
    for fault in ("nan", None, None):
        train_step(model, guard, fault=fault)
    assert model.extra.tolist() == [0, -INF] and "extra" not in "".join(warnings_in(caplog))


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
    model.extra = users = torch.full((5,), NAN)
    train_step(model, guard, fault="nan")
    assert model.extra.tolist() == [1, 1] and users.isnan().all()


@both_ways
@pytest.mark.parametrize("size", [0, 1, 5])
def test_buffer_resized_in_place_is_restored(wait, size):
    model, guard = holding(torch.ones(3), wait)
    same = model.extra
    model.extra.resize_(size).fill_(2)
    train_step(model, guard)
    model.extra.resize_(4).fill_(NAN)
    train_step(model, guard, fault="nan")
    assert model.extra is same and model.extra.tolist() == [2] * size


@pytest.mark.parametrize("value", [1e9, NAN])
def test_buffer_that_a_bad_step_created_is_taken_away_only_if_it_holds_nan(value):
    model, guard = holding(None)
    model.extra = torch.full((2,), value)
    train_step(model, guard, fault="nan")
    assert (model.extra is None) == (value != 1e9)


def test_table_that_grows_in_a_bad_step_stays():
    model, guard = holding(torch.arange(2.0))
    model.extra = torch.arange(5000.0)
    train_step(model, guard, fault="input")
    assert len(model.extra) == 5000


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
def test_large_buffer_is_neither_read_nor_copied_in_a_clean_step(wait, caplog):
    model, guard = holding(torch.ones(LARGE), wait)
    model.extra[:2] = torch.tensor([NAN, 5])
    for index in range(3):
        train_step(model, guard, index)
    assert guard.counts.steps == 4 and model.extra[0].isnan() and not warnings_in(caplog)


@both_ways
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize("write", [lambda buffer: buffer, lambda buffer: buffer.data])
def test_large_buffer_has_only_its_nan_replaced_from_the_copy_of_the_last_check(wait, dtype, write):
    model = network()
    model.register_buffer("extra", torch.zeros(2 * LARGE, dtype=dtype))
    model, guard = guarded(model, wait=wait, check_weights_every=4)
    for step in range(1, 8):
        write(model.extra).fill_(-step)
        if step == 7:
            write(model.extra)[[3, -1]] = NAN
        train_step(model, guard, fault="input" if step == 7 else None)
    expected = torch.full_like(model.extra, -7)
    expected[[3, -1]] = -4
    assert torch.equal(model.extra, expected)


@pytest.mark.parametrize("bad_value", [-INF, 1e7])
@pytest.mark.parametrize("in_the_bad_step", [False, True])
def test_large_buffer_keeps_what_it_gained_in_a_good_step(bad_value, in_the_bad_step):
    model, guard = holding(torch.ones(LARGE))
    model.extra[:2] = torch.tensor([bad_value, 2])
    for fault in ("nan",) if in_the_bad_step else (None, "nan"):
        train_step(model, guard, fault=fault)
    assert model.extra[:3].tolist() == [1 if in_the_bad_step else bad_value, 2, 1]


@pytest.mark.parametrize(("written", "stays"), [(INF, False), (1e20, False), (-INF, True), (50, True)])
def test_large_buffer_that_is_written_past_its_version_counter_loses_only_what_exploded(written, stays):
    model, guard = holding(torch.full((LARGE,), 2.0**-14))
    model.extra.data[:2] = torch.tensor([written, 1])
    train_step(model, guard, fault="nan")
    assert model.extra[:2].tolist() == [written if stays else 2.0**-14, 1]


def test_large_buffer_that_started_tiny_keeps_its_healthy_rows():
    model, guard = holding(torch.full((LARGE,), 1e-4))
    for index, fault in enumerate([None, None, "nan"]):
        model.extra[index] = 1
        train_step(model, guard, fault=fault)
    assert model.extra[:3].tolist() == [1, 1, 1]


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
    whole += INF
    train_step(model, guard, fault="nan")
    assert whole.tolist() == [0, INF] * 3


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
    assert not any(entry.copy.requires_grad for entry in guard._runner.state.buffers.small)


@both_ways
def test_buffer_whose_data_is_swapped_is_restored(wait):
    model, guard = holding(torch.zeros(2), wait)
    for fault in (None, "nan", None, "nan"):
        model.extra.data = model.extra + (NAN if fault else 1)
        train_step(model, guard, fault=fault)
    assert model.extra.tolist() == [2, 2]


@pytest.mark.parametrize("register", ["register_step_pre_hook", "register_step_post_hook"])
def test_bad_step_keeps_what_the_hooks_of_the_last_good_step_wrote(register):
    """As a mixture of experts moves its routing bias."""
    model, guard = holding(torch.zeros(2))

    def move(*_):
        model.extra.data += 1
        model.bn.running_mean.data = model.extra.repeat(3)

    getattr(guard, register)(move)
    for fault in (None, None, "input"):
        train_step(model, guard, fault=fault)
    assert model.extra.tolist() == [2, 2] and model.bn.running_mean.tolist() == [2] * 6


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
    memory[:2] = memory[4:] = NAN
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
        model.extra += NAN if fault else 1 + 2**-20
        train_step(model, guard, fault=fault)
    assert model.extra.tolist() == [1 + 2**-20] * 2


@both_ways
def test_guards_that_share_a_module_share_its_copies(wait):
    model = network()
    first, second = (
        gradsan.guard(torch.optim.SGD(layer.parameters(), 0.1, fused=True), model, wait=wait)
        for layer in (model.fc, model.out)
    )
    for guard in (second, second, first, first, first):
        train_step(model, guard)
    before = copy.deepcopy(model.state_dict())
    train_step(model, second, fault="input")
    assert_same_bits(model.state_dict(), before)


@both_ways
@pytest.mark.parametrize("part", ["", "out"])
def test_without_a_model_the_guard_finds_the_one_that_holds_its_parameters(wait, part):
    model, bystander = network(), network()
    guard = gradsan.guard(torch.optim.SGD(model.get_submodule(part).parameters(), 0.1, fused=True), wait=wait)
    train_step(model, guard)
    before = snapshot(model, guard)
    bystander.bn.running_mean.fill_(NAN)
    train_step(model, guard, fault="input")
    assert_same_bits(snapshot(model, guard), before)
    assert "out.weight" in guard.last.bad and bystander.bn.running_mean.isnan().all()


def test_model_that_was_found_and_not_given_is_never_a_reason_to_refuse_or_stop():
    model = nn.ModuleDict({"net": network(), "lazy": nn.LazyBatchNorm1d(), "unused": nn.Linear(1, 1)})
    model.unused.bias.data[0] = NAN
    guard = gradsan.guard(torch.optim.SGD(model.net.parameters(), 0.1, fused=True), wait=False)
    for _ in range(3):
        model.net.bn.running_mean = model.net.bn.running_mean.clone()
        train_step(model.net, guard)
    assert (guard.counts.steps, guard.counts.skipped) == (3, 0)


class FrozenMean(nn.Module):
    """Keeps a statistic in a frozen parameter, as Keras's BatchNorm does."""

    def __init__(self):
        super().__init__()
        self.mean = nn.Parameter(torch.zeros(2), requires_grad=False)

    def forward(self, x):
        self.mean.lerp_(x.detach().mean(0), 0.5)
        return x - self.mean


@both_ways
@pytest.mark.parametrize("good_steps", [0, 3])
def test_frozen_parameter_that_the_forward_pass_writes_is_a_buffer(wait, good_steps):
    model, guard = guarded(network().append(FrozenMean()), wait=wait)
    for index in range(good_steps):
        train_step(model, guard, index)
    before = snapshot(model, guard)[0]
    train_step(model, guard, fault="input")
    assert_same_bits(model.state_dict(), before)
    train_step(model, guard)
    assert guard.counts.skipped == 1


def test_frozen_parameter_whose_writes_keep_its_norm_is_a_buffer():
    model = network()
    model.out.direction = nn.Parameter(torch.tensor([1.0, 0]), requires_grad=False)
    model, guard = guarded(model)
    for value, fault in [([0.6, 0.8], None), ([0, 1], None), ([NAN, NAN], "input")]:
        model.out.direction.data.copy_(torch.tensor(value))
        train_step(model, guard, fault=fault)
    assert model.out.direction.tolist() == [0, 1]


def test_carried_state_that_is_no_buffer_is_named_in_the_warning_and_the_error(caplog):
    model = network()
    model.mask, model.fc.memory = torch.tensor([-INF]), (torch.zeros(2), torch.zeros(3))
    model, guard = guarded(model, patience=2)
    model.fc.memory[1].fill_(NAN)
    with pytest.raises(gradsan.NonFiniteError, match=r"plain attributes hold 3 NaN in fc\.memory\.1\. "):
        for _ in range(2):
            train_step(model, guard, fault="nan")
    assert "3 NaN in fc.memory.1. " in warnings_in(caplog)[0] and "mask" not in warnings_in(caplog)[0]


@both_ways
@pytest.mark.parametrize("size", [2, LARGE])
def test_saving_mends_buffers_in_place_and_says_so(wait, size, caplog):
    model, guard = holding(torch.ones(size), wait)
    before = snapshot(model, guard)[0]
    with torch.no_grad():
        model(torch.full((8, 4), NAN))
    model.extra[:2] = torch.tensor([NAN, 1])
    saved = model.state_dict()
    guard.state_dict()
    assert_same_bits(saved, before | {"bn.num_batches_tracked": torch.tensor(2)})
    (warning,) = warnings_in(caplog)
    assert "1 NaN in extra" in warning and "bn.running_mean" in warning


def test_load_visits_each_buffer_once(monkeypatch):
    model, guard = guarded(nn.Sequential(*(nn.BatchNorm1d(1) for _ in range(50))))
    hashed = []
    monkeypatch.setattr(BufferCopy, "__hash__", lambda entry: hashed.append(entry) or id(entry) >> 4)
    guard._runner.state.buffers.follow()
    hashed.clear()
    model.load_state_dict(model.state_dict())
    assert 150 <= len(hashed) <= 3 * 150
