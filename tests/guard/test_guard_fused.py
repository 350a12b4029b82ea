"""A fused optimizer unscales and clips on its way, through `grad_scale`, unless someone could tell."""

import pytest
import torch
from torch import nn, optim
from torch.optim.optimizer import register_optimizer_step_pre_hook
from training import NAN, assert_same_bits, backward, batch, both_ways, exact_norm, network, snapshot

import gradsan
from gradsan.guarding.fused import LEAST_CPU_BYTES

KINDS = {"AdamW": {}, "Adam": {"amsgrad": True, "maximize": True}, "SGD": {"momentum": 0.9}, "Adagrad": {}}
each_kind = pytest.mark.parametrize("kind", KINDS)


@pytest.fixture(autouse=True)
def small_gradients_are_handed_over_too(monkeypatch):
    """As they are on a GPU."""
    monkeypatch.setattr("gradsan.guarding.fused.LEAST_CPU_BYTES", 0)


def fused(kind, parameters):
    return getattr(optim, kind)(parameters, 0.01, fused=True, **KINDS[kind])


def divisors_of(optimizer):
    """Gives a list that gets the `grad_scale` of each update. A hook after the step changes nothing."""
    seen = []

    def note(inner, *_):
        divisor = getattr(inner, "grad_scale", None)
        seen.append(divisor and divisor.item())

    optimizer.register_step_post_hook(note)
    return seen


def steps(guard, weights, *values):
    """One for each value, since the host judges the first in either mode."""
    for value in values:
        for weight in weights:
            weight.grad = torch.full_like(weight, value)
        guard.step()


@both_ways
@each_kind
def test_a_clip_is_left_to_the_optimizer_and_ends_as_torchs_does(kind, wait):
    model, twin = network(), network()
    inner, bare = fused(kind, model.parameters()), fused(kind, twin.parameters())
    optim.lr_scheduler.StepLR(inner, 100)  # which patches `step`
    guard, divisors = gradsan.guard(inner, model, max_norm=0.1, wait=wait), divisors_of(inner)
    for index in range(3):
        guard.zero_grad()
        backward(model, index)
        for ours, theirs in zip(model.parameters(), twin.parameters(), strict=True):
            theirs.grad = ours.grad.clone()
        norm = exact_norm(model.parameters())
        guard.step()
        nn.utils.clip_grad_norm_(twin.parameters(), 0.1)
        bare.step()
        assert divisors[index] == pytest.approx((norm + 1e-6) / 0.1)
        assert exact_norm(model.parameters()) == pytest.approx(0.1, rel=1e-5)
        assert not {"grad_scale", "found_inf"} & vars(inner).keys()
    torch.testing.assert_close(list(model.parameters()), list(twin.parameters()))


@both_ways
@pytest.mark.parametrize(
    ("dtype", "size", "is_handed_over"),
    [
        (torch.float32, LEAST_CPU_BYTES, True),
        (torch.float32, 64, False),
        (torch.bfloat16, LEAST_CPU_BYTES, False),
    ],
)
def test_on_the_cpu_only_large_float32_gradients_are_handed_over(
    dtype, size, is_handed_over, wait, monkeypatch
):
    monkeypatch.undo()
    weight = nn.Parameter(torch.zeros(size // dtype.itemsize, dtype=dtype))
    inner = fused("AdamW", [weight])
    guard, divisors = gradsan.guard(inner, max_norm=1.0, wait=wait), divisors_of(inner)
    steps(guard, [weight], 5.0, 5.0)
    assert [divisor is not None for divisor in divisors] == [is_handed_over] * 2
    assert exact_norm([weight]) == pytest.approx(1, rel=4e-3)


def scaled_run(kind, dtype, device, scale, **options):
    model = network().to(device, dtype)
    optimizer = fused(kind, model.parameters())
    divisors, scaler = divisors_of(optimizer), torch.amp.GradScaler(device, scale)
    optimizer = gradsan.guard(optimizer, model, **options) if options else optimizer
    for index in range(4):
        optimizer.zero_grad()
        scaler.scale(model(batch(index, device).to(dtype)).float().square().mean()).backward()
        scaler.step(optimizer)
        scaler.update()
    return snapshot(model, optimizer), [parameter.grad for parameter in model.parameters()], divisors


@both_ways
@pytest.mark.parametrize("scale", [1024.0, 1000.0])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@each_kind
def test_an_unclipped_step_under_a_scaler_is_the_bare_one_to_the_bit(kind, dtype, scale, wait):
    bare = scaled_run(kind, dtype, "cpu", scale)
    assert_same_bits(scaled_run(kind, dtype, "cpu", scale, max_norm=1e6, wait=wait), bare)


@both_ways
@pytest.mark.parametrize("scale", [1024.0, 1000.0])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_it_is_so_too_where_the_guard_prefers_to_unscale_by_itself(dtype, scale, wait, monkeypatch):
    monkeypatch.undo()
    *ours, divisors = scaled_run("AdamW", dtype, "cpu", scale, max_norm=1e6, wait=wait)
    assert_same_bits(ours, list(scaled_run("AdamW", dtype, "cpu", scale)[:2]))
    assert divisors == [None if scale == 1024 else 1000] * 4


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_clipped_step_under_a_scaler_has_the_same_bits_in_both_modes(dtype, fast_backend):
    device = fast_backend.device
    runs = [scaled_run("AdamW", dtype, device, 1000.0, max_norm=0.1, wait=wait) for wait in (True, False)]
    assert_same_bits(*runs)
    assert min(runs[0][2]) > 1000


def test_spikes_that_are_clipped_without_a_limit_have_the_same_bits_in_both_modes():
    def trained(wait):
        weight = nn.Parameter(torch.zeros(1000))
        guard = gradsan.guard(optim.SGD([weight], 1.0, fused=True), wait=wait)
        generator = torch.Generator().manual_seed(0)
        for step in range(1, 200):
            weight.grad = torch.randn(1000, generator=generator) * (1 if step % 10 else 1e4)
            guard.step()
        assert guard.counts.clipped > 0
        return weight

    assert_same_bits(trained(True), trained(False))


@both_ways
def test_a_factor_beyond_float32_is_applied_by_the_guard(wait):
    weight = nn.Parameter(torch.zeros(2**24))
    guard = gradsan.guard(optim.SGD([weight], 1.0, fused=True), max_norm=1.0, wait=wait)
    steps(guard, [weight], 2.5e38, 2.5e38)
    assert guard.last.norm == pytest.approx(1.024e42)
    assert [weight.min().item(), weight.max().item()] == pytest.approx([-2 / 2**12] * 2)


@both_ways
def test_a_skipped_step_clears_the_gradients(wait):
    weight = nn.Parameter(torch.zeros(4))
    guard = gradsan.guard(optim.SGD([weight], 1.0, fused=True), max_norm=1.0, wait=wait)
    steps(guard, [weight], 5.0, NAN)
    assert (weight.grad.tolist(), weight.tolist()) == ([0] * 4, pytest.approx([-0.5] * 4))


@both_ways
@pytest.mark.parametrize("reader", ["hook", "global hook", "subclass", "patch", "patch under a scheduler"])
def test_code_that_runs_before_the_kernel_sees_true_gradients(reader, wait, request):
    weight, seen = nn.Parameter(torch.zeros(4)), []

    def look(*_):
        seen.append(weight.grad[0].item())

    class Looking(optim.SGD):
        def step(self):
            look()
            super().step()

    inner = (Looking if reader == "subclass" else optim.SGD)([weight], 1.0, fused=True)
    if reader == "hook":
        inner.register_step_pre_hook(look)
    elif reader == "global hook":
        request.addfinalizer(register_optimizer_step_pre_hook(look).remove)
    elif reader.startswith("patch"):
        inner.step = (lambda self: (look(), optim.SGD.step(self))).__get__(inner)
        if reader != "patch":
            optim.lr_scheduler.StepLR(inner, 100)
    steps(gradsan.guard(inner, max_norm=1.0, wait=wait), [weight], 5.0, 5.0)
    assert len(seen) >= 2 and seen == pytest.approx([0.5] * len(seen))


@both_ways
@pytest.mark.filterwarnings("ignore:optimizer contains a parameter group with duplicate")
@pytest.mark.parametrize("sharing", ["one gradient for two weights", "one weight listed twice"])
def test_shared_memory_is_divided_once(sharing, wait):
    weights = [nn.Parameter(torch.zeros(2)) for _ in range(2)]
    listed = weights if sharing.startswith("one gradient") else [*weights, weights[0]]
    guard = gradsan.guard(optim.SGD(listed, 1.0, fused=True), max_norm=1.0, wait=wait)
    for _ in range(2):
        weights[0].grad = torch.full((2,), 5.0)
        weights[1].grad = weights[0].grad if listed is weights else weights[0].grad.clone()
        guard.step()
        assert [weight.grad[0].item() for weight in weights] == pytest.approx([0.5, 0.5])


@both_ways
def test_float64_gradients_are_clipped_with_float64s_precision(wait):
    weight = nn.Parameter(torch.zeros(1, dtype=torch.float64))
    steps(gradsan.guard(optim.SGD([weight], fused=True), max_norm=0.1, wait=wait), [weight], 7.0, 7.0)
    assert weight.grad.item() == pytest.approx(7 * 0.1 / (7 + 1e-6), rel=1e-14)


def test_an_update_that_raises_leaves_no_scale_behind():
    weight = nn.Parameter(torch.zeros(4))
    inner = optim.SGD([weight], 1.0, fused=True)
    guard = gradsan.guard(inner, max_norm=1.0)
    inner.register_step_post_hook(lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        steps(guard, [weight], 5.0)
    assert not hasattr(inner, "grad_scale")
