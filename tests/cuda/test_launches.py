"""How many kernels a call launches, when it waits, and that no tuning changes the answer."""

import pytest
import torch
from emulator import EmulatedDevice, serving
from oracle import assert_matches, assert_scaled, figures, repaired
from samples import INF, NAN, each_call, values, with_grad

import gradsan
from gradsan.backends.cuda.compiler import Tuning

GPT2_TENSORS = 148


def launched(device, call):
    """The kernels of a call that is not the first."""
    call()
    device.forget()
    call()
    return device.kernels()


@each_call
def test_a_models_tensors_take_one_launch_and_no_wait(emulator, call):
    tensors = [values(n, bad=0.01) for n in range(GPT2_TENSORS)]
    assert launched(emulator, lambda: call(tensors).tensor) == ["scan"]
    assert emulator.reads == 0


@pytest.mark.parametrize("norm_type", [2, 1, INF])
@pytest.mark.parametrize("max_norm", [1e-3, 1e9])
def test_clipping_takes_two_launches_and_no_wait(emulator, norm_type, max_norm):
    parameters = [with_grad(values(n)) for n in range(GPT2_TENSORS)]
    kernels = launched(emulator, lambda: gradsan.clip_grad_norm_(parameters, max_norm, norm_type))
    assert (kernels, emulator.reads) == (["scan", "scale"], 0)


@pytest.mark.parametrize("sizes", [[1000], [100_000], [10] * GPT2_TENSORS, [1] * 300], ids=len)
def test_a_number_takes_one_launch_and_one_wait_with_no_copy_and_no_allocation(emulator, sizes):
    tensors = [values(size) for size in sizes]
    assert launched(emulator, lambda: gradsan.sanitize(tensors).norm) == ["scan"]
    assert (emulator.reads, emulator.allocations) == (1, 0)
    assert [name for name in emulator.driver.calls if name.startswith("cuMem")] == []


def test_a_few_tensors_are_sent_in_a_short_table(emulator):
    for count, table in ((16, "ShortTable"), (17, "LongTable")):
        launched(emulator, lambda count=count: gradsan.scan(values((count, 3)).unbind()))
        assert emulator.launches == [f"scan<Float32, Sums, {table}>"]


def test_formats_that_alternate_take_a_launch_each(emulator):
    tensors = [values(5, dtype) for dtype in (torch.float32, torch.bfloat16) * 20]
    assert launched(emulator, lambda: gradsan.scan(tensors)) == ["scan", "scan"]


def test_a_launch_covers_hundreds_of_tensors(emulator):
    tensors = values((1000, 4)).unbind()
    assert launched(emulator, lambda: gradsan.scan(tensors)).count("scan") <= 1000 // 200


def test_all_the_numbers_of_a_scan_cost_one_wait(emulator):
    stats = gradsan.scan({"a": values(10), "b": torch.tensor([NAN])}, detail=True)
    emulator.forget()
    assert (stats.nan, stats["a"].finite, list(stats.bad), stats[1].zeros) == (1, True, ["b"], 0)
    assert "b" in str(stats)
    assert (emulator.reads, emulator.launches) == (1, [])


def test_more_chunks_than_a_merge_has_threads_or_the_scaling_has_blocks_for():
    before = values(4200 * 512, bad=1e-4)
    x = before.clone()
    with serving(EmulatedDevice(tuning=Tuning(threads=32, packs=4, rounds=1))):
        assert_matches(gradsan.scan(x, detail=True), figures(before), detail=True)
        assert_matches(gradsan.sanitize(x), figures(before))
        gradsan.clip_grad_norm_(with_grad(x), 1.0)
    assert_scaled(x, repaired(before), 1 / (figures(before).norm + 1e-6))


@pytest.mark.parametrize("tuning", [Tuning(96, 4, 3), Tuning(1024, 8, 2)], ids=str)
def test_other_tunings_give_the_same_answers(tuning):
    chunk = tuning.chunk_bytes // 2
    before = [values(size, torch.bfloat16, bad=0.001) for size in (7, chunk - 1, chunk, 2 * chunk + 9)]
    tensors = [source.clone() for source in before]
    with serving(EmulatedDevice(tuning=tuning)):
        assert_matches(gradsan.sanitize(tensors), figures(*before))
        gradsan.clip_grad_norm_(map(with_grad, tensors), 1.0)
    assert_scaled(torch.cat(tensors), repaired(torch.cat(before)), 1 / (figures(*before).norm + 1e-6))
