"""What only a GPU can show: waits, streams, graphs, and several devices."""

import warnings

import pytest
import torch
from samples import gpu_waits
from torch import nn, optim
from training import NAN, assert_same_bits, batch, both_ways, exact_norm, network, snapshot, warnings_in

import gradsan

pytestmark = pytest.mark.gpu


class Run:
    def __init__(self, capturable=False, scaled=False, **options):
        self.model = network(device="cuda")
        inner = optim.AdamW(self.model.parameters(), 0.01, fused=True, capturable=capturable)
        self.guard = gradsan.guard(inner, self.model, **options)
        self.scaler = torch.amp.GradScaler("cuda", enabled=scaled)

    def step(self, inputs):
        self.guard.zero_grad()
        loss = (self.model(inputs) - 1).square().mean()
        self.scaler.scale(loss).backward()
        self.guard.watch(loss=loss, weight=0.5)
        self.scaler.step(self.guard)
        self.scaler.update()

    def outcome(self):
        return snapshot(self.model, self.guard), self.guard.guard_state_dict(), self.guard.last.bad


def batches(count, bad=(), surges=()):
    made = [batch(index, "cuda") for index in range(count)]
    return [x * (NAN if i in bad else 1e-6 if i in surges else 1) for i, x in enumerate(made)]


def waiting_outcome(inputs, **options):
    run = Run(**options)
    for x in inputs:
        run.step(x)
    return run.outcome()


@pytest.mark.parametrize("scaled", [False, True])
def test_good_and_bad_steps_never_wait_and_end_like_a_guard_that_does(scaled, caplog):
    options = {"scaled": scaled, "max_norm": "auto", "skip_norm": "auto", "check_weights_every": 20}
    inputs, run = batches(130, bad=(5, 60, 61), surges=(50, 90)), Run(wait=False, **options)
    for x in inputs[:2]:
        run.step(x)
    with gpu_waits("error"):
        for x in inputs[2:]:
            run.step(x)
    assert "step 6 skipped" in warnings_in(caplog)[0] and "fc.weight" in warnings_in(caplog)[0]
    assert run.guard.last.stats.backend == "cuda"
    assert_same_bits(run.outcome(), waiting_outcome(inputs, **options))


def test_host_runs_ahead_of_a_busy_gpu():
    inputs, run = batches(6, bad=(4,)), Run(wait=False)
    for x in inputs[:3]:
        run.step(x)
    torch.cuda.synchronize()
    torch.cuda._sleep(2_000_000_000)
    busy = torch.cuda.Event()
    busy.record()
    for x in inputs[3:]:
        run.step(x)
    assert not busy.query()
    assert (run.guard.counts.steps, run.guard.counts.skipped) == (6, 1)


@pytest.mark.parametrize("scaled", [False, True])
def test_clean_step_that_waits_does_so_once(scaled):
    inputs, run = batches(3), Run(scaled=scaled, max_norm=1e6)
    for x in inputs[:2]:
        run.step(x)
    with gpu_waits("warn"), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        run.step(inputs[2])
    assert sum("called a synchronizing" in str(warning.message) for warning in caught) == 1


def on_side_stream(run, inputs):
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for x in inputs:
            run.step(x)
    torch.cuda.current_stream().wait_stream(stream)


@both_ways
def test_steps_on_a_side_stream_are_right(wait):
    inputs, run = batches(12, bad=(3, 11)), Run(wait=wait, max_norm=0.5)
    on_side_stream(run, inputs)
    assert_same_bits(run.outcome(), waiting_outcome(inputs, max_norm=0.5))


def captured(inputs, **options):
    """A run that has taken these steps, and a function that replays a whole training step."""
    run, static, graph = (
        Run(capturable=True, wait=False, **options),
        inputs[0].clone(),
        torch.cuda.CUDAGraph(),
    )
    on_side_stream(run, inputs)
    run.guard.zero_grad()
    with torch.cuda.graph(graph):
        run.step(static)

    def replay(x):
        static.copy_(x)
        graph.replay()

    return run, replay


@pytest.mark.filterwarnings("ignore:This instance was constructed with capturable")
def test_replayed_steps_skip_clip_restore_and_name_the_tensor(caplog):
    options = {"max_norm": 0.5, "skip_norm": "auto"}
    inputs = batches(330, bad=(7, 329), surges=(70,))
    run, replay = captured(inputs[:3], **options)
    for x in inputs[3:-1]:
        replay(x)
    assert not warnings_in(caplog)
    assert (run.guard.last.step, run.guard.last.bad) == (329, [])
    assert all(word in warnings_in(caplog)[0] for word in ("step 8 skipped", '"loss"', "fc.weight"))
    replay(inputs[-1])
    assert_same_bits(run.outcome(), waiting_outcome(inputs, capturable=True, **options))


@pytest.mark.filterwarnings("ignore:This instance was constructed with capturable")
def test_replays_after_a_stop_change_nothing_and_reading_raises():
    inputs = batches(12, bad=(3, 4, 5))
    run, replay = captured(inputs[:3], patience=3)
    before = snapshot(run.model, run.guard)
    for x in inputs[3:]:
        replay(x)
    with pytest.raises(gradsan.NonFiniteError, match="step 6 stopped after 3 bad steps"):
        _ = run.guard.counts
    assert_same_bits(snapshot(run.model, run.guard), before)


def test_parameters_on_the_cpu_and_the_gpu_share_one_verdict():
    weights = [nn.Parameter(torch.zeros(3, device=device)) for device in ("cpu", "cuda")]
    guard = gradsan.guard(optim.SGD(weights, 1.0), max_norm=1.0)
    for values in ((3.0, 4.0), (NAN, 1.0), (1.0, NAN)):
        for weight, value in zip(weights, values, strict=True):
            weight.grad = torch.full_like(weight, value)
        norm = exact_norm(weights)
        guard.watch(loss=weights[1].sum(), other=weights[0].sum())
        guard.step()
        assert guard.last.skipped or guard.last.norm == pytest.approx(norm)
        assert [weight[0].item() for weight in weights] == pytest.approx([-3 / 75**0.5, -4 / 75**0.5], 1e-5)
    assert (guard.counts.skipped, guard.last.stats.backend) == (2, "mixed")
    with pytest.raises(ValueError, match="on one device"):
        gradsan.guard(optim.SGD(weights, fused=True), wait=False)


@both_ways
def test_model_that_moves_to_the_gpu_after_wrapping_is_protected(wait):
    model = network()
    guard = gradsan.guard(optim.AdamW(model.parameters(), fused=True), model, wait=wait)
    model.cuda()
    for index, x in enumerate(batches(4, bad=(0, 3))):
        before = snapshot(model, guard)
        guard.zero_grad()
        model(x).square().mean().backward()
        guard.step()
        if index in (0, 3):
            assert_same_bits(snapshot(model, guard), before)
    assert guard.counts.skipped == 2


@both_ways
def test_large_buffer_has_its_nan_replaced_and_takes_gpu_memory_only_without_waiting(wait):
    run = Run(wait=wait)
    run.model.register_buffer("table", torch.ones(2**24, device="cuda"))
    run.model.register_buffer("packed", torch.ones(2**24, dtype=torch.int32, device="cuda"))
    inputs = batches(4, bad=(3,))
    waiting_outcome(inputs[:1])  # cuBLAS takes its workspace
    before = torch.cuda.memory_allocated()
    for x in inputs[:3]:
        run.step(x)
    assert torch.cuda.memory_allocated() - before < 2**24 + (0 if wait else run.model.table.nbytes)
    run.model.table[:2] = torch.tensor([NAN, 2])
    run.model.packed += 1
    run.step(inputs[3])
    assert (run.model.table[:3].tolist(), run.model.packed.min().item()) == ([1, 2, 1], 2)


def test_rollback_returns_to_the_bits_of_a_state_that_was_copied_beside_the_training():
    run, past = Run(rollback=True), {}
    for step, x in enumerate(batches(40), 1):
        if step == 26:
            run.model.out.bias.data[0] = NAN
        run.step(x)
        if run.guard.last.rolled_back is not None:
            break
        past[step] = snapshot(run.model, run.guard)
    assert_same_bits(snapshot(run.model, run.guard), past[run.guard.last.rolled_back])
