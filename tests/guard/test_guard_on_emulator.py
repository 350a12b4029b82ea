"""Launches and waits, counted on the emulator, and the journal under replays."""

import functools

import pytest
import torch
from emulator import EmulatedDevice, plant, serving
from samples import REAL
from torch import nn
from training import NAN, assert_same_bits, backward, bare_run, guarded, snapshot, train_step, warnings_in

import gradsan
from gradsan._native import CudaError
from gradsan.backends.cuda.compiler import SOURCES
from gradsan.guarding.device_judge import DeviceJudge


def gpt2_in_miniature():
    """GPT-2's 148 tensors. Launches go by their number, and not by their size."""
    block = [(8,), (8,), (8, 24), (24,), (8, 8), (8,), (8,), (8,), (8, 32), (32,), (32, 8), (8,)]
    model = nn.ParameterList(torch.zeros(shape) for shape in [(64, 8), (16, 8), *block * 12, (8,), (8,)])
    for parameter in model:
        parameter.grad = torch.full_like(parameter, 0.01)
    return model


@pytest.mark.parametrize("options", [{}, {"max_norm": 1.0, "skip_norm": "auto", "on_nonfinite": "zero"}])
def test_clean_step_over_148_gradients_takes_three_launches_and_reads_nothing_back(emulator, options):
    model, guard = guarded(gpt2_in_miniature(), wait=False, **options)
    assert len(model) == 148
    for _ in range(3):
        emulator.forget()
        guard.watch(loss=torch.tensor(1.0))
        guard.step()
    assert (emulator.kernels(), emulator.reads) == (["scan", "judge_step", "scale"], 0)


def with_buffers(model):
    """Of every kind and of several dtypes."""
    model = nn.ModuleList([model, *(nn.BatchNorm1d(3).requires_grad_(False) for _ in range(5))])
    for dtype in (torch.bfloat16, torch.float64, torch.complex64, torch.float8_e4m3fn):
        model.register_buffer(str(dtype).replace(".", "_"), torch.ones(5000).to(dtype))
    model.register_buffer("large", torch.ones(2**19))
    return model


@pytest.mark.parametrize(("dtypes", "more"), [([], 0), ([torch.bfloat16], 1)])
def test_buffers_add_no_launch_and_each_further_dtype_of_gradients_adds_two(dtypes, more):
    weights = gpt2_in_miniature()
    for weight, dtype in zip(weights, dtypes, strict=False):
        weight.data, weight.grad = weight.data.to(dtype), None
        weight.grad = torch.ones_like(weight)
    with serving(EmulatedDevice()) as device:
        model = with_buffers(weights)
        guard = gradsan.guard(torch.optim.AdamW(weights, fused=True), model, wait=False, max_norm=1.0)
        for _ in range(3):
            device.forget()
            guard.step()
        assert device.kernels() == ["scan"] * (1 + more) + ["judge_step"] + ["scale"] * (1 + more)
        assert device.reads == 0


@pytest.mark.parametrize("dtype", [*REAL, torch.complex64], ids=str)
def test_a_buffer_of_any_dtype_is_measured_and_restored_by_the_device(emulator, dtype):
    model = nn.Linear(1, 1)
    good = torch.linspace(-3, 5, 5001).to(dtype)
    model.register_buffer("kept", good.clone())
    _, guard = guarded(model, wait=False)
    guard.step()
    bad = torch.linspace(-3, 5, 5001).index_fill(0, torch.tensor([7, 5000]), NAN).to(dtype)
    model.kept.copy_(bad)
    guard.step()  # without gradients, so that no launch of `scale` can serve
    (found,), exact = guard.incident.broken, bad.to(torch.complex128).nan_to_num(0).abs()
    assert (found.name, found.nan, found.max_abs) == ("kept", 2, pytest.approx(exact.max().item(), 1e-3))
    assert found.norm == pytest.approx(exact.norm().item(), rel=1e-12)
    assert "settle_buffers" in emulator.kernels()
    assert_same_bits(model.kept, good)


def assert_falls_back_to_waiting(device, cause):
    with serving(device):
        model, guard = guarded(wait=False)
        with pytest.warns(RuntimeWarning, match=f"every step will wait.*{cause}") as caught:
            for index, fault in enumerate([None, None, "input", None]):
                device.forget()
                train_step(model, guard, index, fault)
        assert len(caught) == 1 and set(device.kernels()) == {"scan"}
        assert_same_bits(snapshot(model, guard), snapshot(*bare_run([0, 1, 3])))


def test_kernels_that_do_not_compile_leave_every_step_to_the_host():
    class WithoutGuardKernels(EmulatedDevice):
        def compile(self, source, kernel):
            if source == "guard.cu":
                raise CudaError("no such luck")
            return super().compile(source, kernel)

    assert_falls_back_to_waiting(WithoutGuardKernels(), "no such luck")


@pytest.mark.parametrize(
    ("kernel", "right", "wrong", "cause"),
    [
        ("judge_step", "blockIdx.x < halves", "blockIdx.x < 2 && blockIdx.x < halves", "the evidence"),
        ("settle_buffers", r"piece\(args, blockIdx.x", "piece(args, 0", "without gradients"),
    ],
)
def test_kernels_that_give_a_wrong_answer_leave_every_step_to_the_host(kernel, right, wrong, cause):
    sources = plant(kernel, "guard.cu", right, wrong)

    class WithFault(EmulatedDevice):
        def build(self, source, name, symbol):
            self.sources = sources if name == kernel else SOURCES
            return super().build(source, name, symbol)

    assert_falls_back_to_waiting(WithFault(), f"known-answer check.*{cause}")


def test_bad_step_is_named_without_reading_anything_back(emulator, caplog):
    model, guard = guarded(wait=False)
    for _ in range(2):  # the first use of each kernel waits for its check
        train_step(model, guard)
    emulator.forget()
    for fault in ("input", None, None, None):
        train_step(model, guard, fault=fault)
    assert "fc.weight" in warnings_in(caplog)[0] and "bn.running_mean" in warnings_in(caplog)[0]
    assert emulator.reads == 0


def test_clean_step_that_waits_reads_each_gradient_once_and_waits_once(emulator):
    model, guard = guarded(max_norm=1e6)
    for _ in range(2):
        guard.zero_grad()
        guard.watch(loss=backward(model))
        emulator.forget()
        guard.step()
    assert guard.last.stats.finite and guard.last.norm > 0
    assert (emulator.kernels(), emulator.reads) == (["scan"] * 2, 1)  # gradients, then buffers


def capture(guard, emulator):
    """Stands in for a CUDA graph: keeps the launches of one step, and returns what runs them again."""
    kept = []
    with pytest.MonkeyPatch.context() as patch, emulator.capture() as graph:
        patch.setattr(DeviceJudge, "is_capturing", lambda self: True)
        patch.setattr(
            type(guard.inner), "step", lambda inner: kept.extend((inner.grad_scale, inner.found_inf))
        )
        guard.step()

    def replay():
        graph.replay()
        guard.inner.grad_scale, guard.inner.found_inf = kept
        guard.inner.step()
        del guard.inner.grad_scale, guard.inner.found_inf

    return replay


def step_in_place(model, step, index, fault=None):
    model.zero_grad(set_to_none=False)
    backward(model, index, fault)
    step()


@pytest.fixture
def replayed(emulator):
    def make(**options):
        model, guard = guarded(wait=False, **options)
        for index in range(2):
            step_in_place(model, guard.step, index)
        return model, guard, functools.partial(step_in_place, model, capture(guard, emulator))

    return make


def test_replays_mixed_with_plain_steps_equal_a_guard_that_waits(replayed, caplog):
    model, guard, replay = replayed(max_norm=0.5)
    waiting_model, waiting = guarded(max_norm=0.5)
    for index, fault in enumerate([None, None, None, "input", None, "nan", None, "inf", None]):
        step_in_place(waiting_model, waiting.step, index, fault)
        if index == 5:
            step_in_place(model, guard.step, index, fault)
        elif index >= 2:
            replay(index, fault)
        if index >= 6:
            assert (guard.last.metrics(), guard.last.bad) == (waiting.last.metrics(), waiting.last.bad)
    assert_same_bits(snapshot(model, guard), snapshot(waiting_model, waiting))
    assert sorted(message.partition("step ")[2].split()[0] for message in warnings_in(caplog)) == list(
        "446688"
    )


def test_bad_step_is_still_named_after_hundreds_of_replays(replayed, caplog):
    _, guard, replay = replayed()
    for index in range(300):
        replay(index, "nan" if index == 3 else None)
    assert not warnings_in(caplog)
    assert (guard.counts.steps, guard.counts.skipped) == (302, 1)
    assert (guard.incident.step, guard.incident.bad) == (6, ["fc.weight"])


def test_replays_that_overrun_the_journal_keep_exact_counts_and_the_stop(replayed, caplog):
    model, guard, replay = replayed(patience=70)
    before = snapshot(model, guard)
    for index in range(150):
        replay(index, "nan" if index < 140 else None)
    with pytest.raises(gradsan.NonFiniteError, match=r"step 72 stopped after 70 bad steps.*fc\.weight"):
        _ = guard.last
    assert guard.counts.skipped == 150 and warnings_in(caplog)[0].startswith("6 bad or repaired steps")
    assert_same_bits(snapshot(model, guard), before)


def test_load_reaches_the_next_replay(replayed):
    model, guard, replay = replayed()
    weights, state = snapshot(model, guard)[0], guard.guard_state_dict()
    replay(2)
    model.load_state_dict(weights)
    guard.load_guard_state_dict(state)
    replay(3, "input")
    assert guard.last.step == 3
    assert_same_bits(model.state_dict(), weights)


def test_broken_weights_are_found_when_a_replay_is_read(replayed):
    model, guard, replay = replayed()
    model.out.bias.data[0] = NAN
    replay(2)
    with pytest.raises(gradsan.NonFiniteError, match=r"1 NaN in out\.bias"):
        _ = guard.counts


def test_capture_of_a_step_that_must_wait_is_refused(emulator):
    model, guard = guarded(wait=False)
    backward(model)
    with pytest.raises(ValueError, match="Take a few good steps"):
        capture(guard, emulator)
