"""Streams, threads, contexts and graphs, over a stand-in driver that runs no work until it is waited for."""

import concurrent.futures
import ctypes
import threading
import types

import pytest
import torch
from emulator import EmulatedDevice, serving
from emulator.driver import CONTEXT, GREEN_CONTEXT, OTHER_DEVICES_CONTEXT, PER_THREAD_STREAM, POISON
from samples import NAN, with_grad

import gradsan
from gradsan.stats import read_together

A, B = 0xA0, 0xB0
NORM_COLUMN = 4
CHUNKS = 3 * 2**15  # values in three chunks, so that a scan needs its scratch


def of_norm(norm, size=1):
    x = torch.zeros(size)
    x[-1] = norm
    return x


@pytest.fixture
def device():
    with serving(EmulatedDevice()) as device:
        for count in (1, 20):  # first use, of both tables
            gradsan.clip_grad_norm_([with_grad(torch.ones(1)) for _ in range(count)], 1.0)
        device.driver.lazy = True
        device.forget()
        yield device


def in_a_thread(call):
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        return pool.submit(call).result()


def test_nothing_runs_until_a_number_is_read_and_then_only_that_stream(device):
    first, second = torch.tensor([3.0, NAN]), torch.tensor([4.0, NAN])
    with device.on_stream(A):
        on_a = gradsan.sanitize(first)
    with device.on_stream(B):
        on_b = gradsan.sanitize(second)
        assert first[1].isnan()
        assert (on_a.norm, first[1]) == (3, 0)
    assert second[1].isnan()
    assert (on_b.norm, second[1], device.reads) == (4, 0, 2)


@pytest.mark.parametrize("handle", [B, A], ids=["another-stream", "the-handle-of-a-destroyed-stream"])
def test_memory_that_a_stream_has_yet_to_write_goes_to_no_other(device, handle):
    late, x = of_norm(1, CHUNKS), of_norm(2, CHUNKS)
    with device.on_stream(A) as slow:
        gradsan.scan(late)  # dropped unread
    device.driver.destroy_stream(A)
    device.forget()
    with device.on_stream(handle) as fast:
        stats = gradsan.scan(x)
    fast.drain()
    slow.drain()
    assert (stats.norm, stats.tensor[0, NORM_COLUMN]) == (2, 2)
    assert device.allocations == 2  # results, and scratch


def test_a_threads_own_default_stream_is_read_from_another_thread(device):
    x = of_norm(5)

    def scan():
        with device.on_stream(PER_THREAD_STREAM):
            return gradsan.scan(x)

    assert (scan().norm, device.driver.calls["cuCtxSynchronize"]) == (5, 0)
    assert in_a_thread(scan).norm == 5


def test_a_stream_object_is_used_by_its_ptr_and_kept_alive(device, monkeypatch):
    destroyed, x = [], of_norm(5)

    class CupyStream(types.SimpleNamespace):
        def __del__(self):
            destroyed.append(self.ptr)

    monkeypatch.setattr(device, "stream", lambda: CupyStream(ptr=A))
    stats = gradsan.scan(x)
    assert device.driver.stream(A).queue
    assert (stats.norm, destroyed) == (5, [])
    del stats
    assert destroyed == [A]


@pytest.mark.parametrize(("count", "calls"), [(1, 40), (256, 3)], ids=["more-than-mailboxes", "copied"])
def test_stats_stay_snapshots_however_many_are_kept_unread(device, count, calls):
    inputs = [[*[None] * (count - 1), of_norm(norm)] for norm in range(calls)]
    kept = [gradsan.scan(tensors) for tensors in inputs]
    assert [(stats.norm, stats[-1].norm) for stats in reversed(kept)] == [(n, n) for n in range(calls)][::-1]
    assert device.reads == calls * (1 if count == 1 else 2)


def test_stats_tensor_outlives_its_stats_and_later_calls(device):
    first, second = of_norm(1), of_norm(2)
    with torch.inference_mode():
        assert gradsan.scan(second).norm == 2
    table = gradsan.scan(first).tensor
    assert gradsan.scan(second).norm == 2
    assert (table[0, NORM_COLUMN], table.is_inference()) == (1, False)


def test_the_ledger_stays_at_its_address_for_later_kernels(device):
    tensors = [of_norm(3), of_norm(4)]
    stats = gradsan.scan(tensors)
    ledger = stats._ledger()
    assert gradsan.scan(tensors[::-1]).norm == 5
    assert ctypes.string_at(stats._source.address, len(ledger)) == ledger


@pytest.mark.parametrize("current", [[], [OTHER_DEVICES_CONTEXT], [CONTEXT]], ids=["none", "another", "ours"])
def test_the_context_is_pushed_only_if_it_is_not_current_and_is_left_as_it_was(device, current):
    x = of_norm(5)
    device.driver.thread.contexts = list(current)
    assert gradsan.scan(x).norm == 5
    assert device.driver.thread.contexts == current
    assert (device.driver.calls["cuCtxPushCurrent"] == 0) == (current == [CONTEXT])


def test_work_in_a_green_context_goes_on_that_contexts_default_stream(device):
    x = torch.tensor([3.0, 4.0])
    device.driver.thread.contexts = [CONTEXT, GREEN_CONTEXT]
    device.driver.stream(0).queue.append(lambda: x[1:].fill_(NAN))  # as torch's own operation would be
    stats = gradsan.sanitize(x)
    assert (stats.nan, x.tolist(), device.driver.calls["cuCtxSynchronize"]) == (1, [3, 0], 0)


@pytest.mark.parametrize("contexts", [(CONTEXT, GREEN_CONTEXT), (GREEN_CONTEXT, CONTEXT)], ids=["in", "out"])
def test_a_scan_is_read_after_a_move_into_or_out_of_a_green_context(device, contexts):
    x, thread = of_norm(5), device.driver.thread
    thread.contexts = [contexts[0]]
    stats = gradsan.scan(x)
    thread.contexts = [contexts[1]]
    assert (stats.norm, thread.contexts) == (5, [contexts[1]])


def test_a_capture_of_a_green_contexts_default_stream_gets_the_launch(device):
    x = torch.ones(1)
    device.driver.thread.contexts = [GREEN_CONTEXT]
    with device.driver.capture(0) as graph:
        stats = gradsan.scan(x)
    for norm in (2, 3):
        x.fill_(norm)
        graph.replay()
        assert stats.norm == norm


def test_threads_that_share_streams_and_stats_get_their_own_answers(device):
    device.driver.lazy = False
    shared, start = [gradsan.scan(of_norm(n)) for n in range(30)], threading.Barrier(4)

    def work(number):
        start.wait()
        with device.on_stream(A + number % 2):
            return [(gradsan.scan(of_norm(number)).norm, stats.norm) for stats in shared]

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, range(4))) == [[(number, n) for n in range(30)] for number in range(4)]


def test_a_graph_replays_on_new_values_whatever_runs_between(device):
    tensors, other = [torch.zeros(CHUNKS), torch.zeros(5)], of_norm(7, CHUNKS)
    with device.capture() as graph:
        stats = gradsan.sanitize(tensors)
        table = stats.tensor
        norm = gradsan.clip_grad_norm_(map(with_grad, tensors), 1.0)
    for unit in (1, 2):
        tensors[0][:2], tensors[1][0] = torch.tensor([3.0 * unit, NAN]), 4.0 * unit
        assert gradsan.scan(other).norm == 7
        for array in graph.arrays:  # as other work in the graph's pool may leave them
            ctypes.memset(array.data_ptr(), POISON, array.nbytes)
        graph.replay()
        assert (stats.nan, stats.norm, norm.item()) == (1, 5 * unit, 5 * unit)
        assert table[:, NORM_COLUMN].tolist() == [3 * unit, 4 * unit]
        assert tensors[0][:2].tolist() == pytest.approx([0.6, 0])


def test_a_read_inside_a_capture_is_refused_and_the_capture_survives(device):
    x = of_norm(5)
    with device.capture() as graph:
        stats = gradsan.scan(x)
        with pytest.raises(RuntimeError, match="captured in a CUDA graph"):
            _ = stats.norm
        with pytest.raises(ValueError, match="wait=False"):
            read_together([stats])
    graph.replay()
    assert stats.norm == 5


def test_first_use_inside_a_capture_does_not_wait_and_is_checked_afterwards():
    x = of_norm(5)
    with serving(EmulatedDevice()) as device:
        with device.capture() as graph:
            stats = gradsan.scan(x)
        assert (device.reads, device.kernels()) == (0, ["scan"])
        gradsan.scan(x)
        assert device.reads > 0
        graph.replay()
        assert stats.norm == 5


def test_the_stand_in_is_strict_enough_to_see_a_capture_ruined(device):
    x = of_norm(5)
    stats = gradsan.scan(x)
    refusal = pytest.raises(RuntimeError, match="STREAM_CAPTURE_UNSUPPORTED")
    with pytest.raises(AssertionError, match="ruined"), device.capture(), refusal:
        _ = stats.norm  # as in CUDA, no stream may be synchronized during another's capture


@pytest.mark.parametrize("entries", [2, 300])
def test_stats_and_tensors_are_read_together_with_one_wait(device, entries):
    many, one = {str(n): of_norm(n) for n in range(entries)}, of_norm(7)
    tensors = [
        torch.tensor(0.1, dtype=torch.float64),
        torch.arange(6.0, requires_grad=True)[::2],
        torch.tensor([1.5], dtype=torch.bfloat16),
        torch.empty(0),
        torch.arange(6.0).view(2, 3).t(),
        torch.arange(4000, dtype=torch.float64),
    ]
    first, second, *rest = read_together([gradsan.scan(many), gradsan.scan(one), None, 2.5, *tensors])
    assert rest == [None, 2.5, *(tensor.tolist() for tensor in tensors)]
    assert ([entry.norm for _, entry in first.items()], second.norm) == (list(range(entries)), 7)
    assert (first.keys(), device.reads) == (list(many), 1)
