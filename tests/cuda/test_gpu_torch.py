"""What only a GPU can show of torch tensors: no waits, streams, graphs, threads and devices."""

import concurrent.futures

import pytest
import torch
from oracle import assert_matches, assert_same_bits, assert_scaled, figures, repaired
from samples import INF, NAN, gpu_waits, run_python, values, with_grad

import gradsan
from gradsan.stats import read_together

pytestmark = pytest.mark.gpu

SIZES = (300_001, 5, 70_000)
NAN_COLUMN, NORM_COLUMN = 0, 4


def sources(seed=0, bad=0.01, scale=1.0):
    formats = (torch.float32, torch.bfloat16, torch.float32)
    return [
        values(n, dtype, bad=bad, seed=seed, scale=scale) for n, dtype in zip(SIZES, formats, strict=True)
    ]


def all_calls(tensors, parameters):
    return (
        gradsan.scan(tensors, detail=True),
        gradsan.sanitize(tensors),
        gradsan.clip_grad_norm_(parameters, 1.0),
    )


def check_all_calls(results, tensors, before):
    scanned, sanitized, norm = results
    expected = figures(*before)
    assert scanned.backend == sanitized.backend == "cuda"
    assert_matches(scanned, expected, detail=True)
    assert_matches(sanitized, expected)
    assert norm.item() == pytest.approx(expected.norm, rel=1e-6)
    for tensor, source in zip(tensors, before, strict=True):
        assert_scaled(tensor, repaired(source), 1 / (expected.norm + 1e-6))


def on_gpu(before, device="cuda"):
    tensors = [source.to(device) for source in before]
    return tensors, [with_grad(tensor) for tensor in tensors]


@pytest.fixture(autouse=True, scope="module")
def compiled():
    """First use compiles and checks the kernels, which waits."""
    all_calls(*on_gpu(sources()))
    torch.cuda.synchronize()


def keep_busy():
    """Occupies the current stream for about 0.2 s, so that work on any other stream would overtake it."""
    torch.cuda._sleep(400_000_000)


@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
def test_no_call_waits_until_a_python_number_is_read():
    before = sources()
    tensors, parameters = on_gpu(before)
    with gpu_waits("error"):
        with pytest.raises(RuntimeError, match="synchroniz"):
            tensors[0][0].item()
        results = all_calls(tensors, parameters)
        table = results[0].tensor
        gradsan.scan([None, tensors[0][::2], torch.arange(3, device="cuda")]).tensor.sum()
        for norm_type in (1, INF):
            gradsan.clip_grad_norm_(parameters, 1e9, norm_type)
    assert table.is_cuda
    check_all_calls(results, tensors, before)


@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
def test_torchs_sync_debug_mode_sees_the_read_of_a_number():
    stats = gradsan.scan(torch.tensor([3.0, 4.0], device="cuda"))
    with gpu_waits("error"), pytest.raises(RuntimeError, match="synchroniz"):
        _ = stats.norm
    assert stats.norm == 5


def test_stats_stay_snapshots_whether_the_kernel_or_a_copy_brings_them():
    rows = torch.arange(300.0, device="cuda").view(300, 1).unbind()
    kept = [(n, gradsan.scan(rows[: n + 1])) for n in range(0, 300, 3)]  # more than there are mailboxes
    assert [(stats.max_abs, stats[-1].norm) for _, stats in kept] == [(n, n) for n, _ in kept]


def test_stats_and_tensors_are_read_together():
    x = torch.tensor([3.0, 4.0], device="cuda")
    keep_busy()
    stats, total, doubled = read_together([gradsan.scan(x * 2), x.sum(), (x * 2).double()])
    assert (stats.norm, total, doubled) == (10, 7, [6, 8])


def test_the_calls_return_while_the_gpu_is_still_busy():
    # Unlike the debug mode, this would also notice a wait made through the driver.
    before = sources()
    tensors, parameters = on_gpu(before)
    keep_busy()
    reached = torch.cuda.current_stream().record_event()
    results = all_calls(tensors, parameters)
    assert len(results[0].tensor) == 3
    assert not reached.query()
    check_all_calls(results, tensors, before)


def test_work_on_a_side_stream_keeps_its_order_and_is_read_from_any_stream():
    before = sources()
    staged, _ = on_gpu(before)
    tensors, parameters = on_gpu([torch.zeros_like(source) for source in before])
    torch.cuda.synchronize()
    side = torch.cuda.Stream()
    with torch.cuda.stream(side):
        keep_busy()
        for tensor, source in zip(tensors, staged, strict=True):
            tensor.copy_(source)
        results = all_calls(tensors, parameters)
    assert_matches(results[1], figures(*before))  # from the default stream, with the side stream still busy
    side.synchronize()
    check_all_calls(results, tensors, before)


@pytest.mark.filterwarnings("ignore::FutureWarning")  # newer releases prefer its streams to set_context
def test_work_in_a_green_context_keeps_its_order_and_is_read_outside():
    x = torch.zeros(2, device="cuda")
    try:
        green = torch.cuda.GreenContext.create(num_sms=8, device_id=0)
    except RuntimeError as error:
        pytest.skip(f"no green context: {error}")
    green.set_context()
    try:
        keep_busy()
        stats = gradsan.sanitize(x.fill_(NAN))
    finally:
        green.pop_context()
    assert (stats.nan, stats.backend, x.tolist()) == (2, "cuda", [0, 0])


def test_streams_that_run_together_share_no_scratch():
    tensors = [torch.full((20_000_000,), float(n + 1), device="cuda") for n in range(4)]
    streams = [torch.cuda.Stream() for _ in tensors]
    torch.cuda.synchronize()
    for stream in streams:
        with torch.cuda.stream(stream):
            keep_busy()
    results = []
    for _ in range(20):
        for n, stream in enumerate(streams):
            with torch.cuda.stream(stream):
                results.append((n + 1, gradsan.scan(tensors[n].chunk(7))))
    for value, stats in results:
        assert (stats.max_abs, stats.numel, stats.backend) == (value, 20_000_000, "cuda")
        assert stats.norm == pytest.approx(value * 20_000_000**0.5, rel=1e-6)


@pytest.mark.parametrize("count", [3000, 30, 1])
def test_a_busy_gpu_gives_the_same_bits_every_time(count):
    # Blocks race to be the last of their array and of all; the emulator cannot show that ordering.
    source = values(3000 * 5001, bad=0.001)
    expected = figures(source)
    rows = source.cuda().view(count, -1).unbind()
    flipped = [row * 2 for row in rows]
    results = [gradsan.scan(tensors) for _ in range(50) for tensors in (rows, flipped)]
    assert len({(stats.norm, stats.nan) for stats in results[::2]}) == 1
    assert_matches(results[0], expected)


def test_a_graph_replays_all_three_calls_on_new_values():
    tensors, parameters = on_gpu(sources())
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        scanned, sanitized, norm = all_calls(tensors, parameters)
        tables = scanned.tensor, sanitized.tensor
    assert scanned.backend == sanitized.backend == "cuda"

    for seed, bad, scale in ((1, 0.01, 1.0), (2, 0.0, 1e-6), (3, 0.5, 1e25)):
        before = sources(seed, bad, scale)
        for tensor, source in zip(tensors, before, strict=True):
            tensor.copy_(source)
        gradsan.scan(tensors[::-1])  # a call in between must not disturb what the graph holds
        graph.replay()
        each, total = [figures(source) for source in before], figures(*before).norm
        for table in tables:
            assert table[:, NAN_COLUMN].tolist() == [entry.nan for entry in each]
            assert table[:, NORM_COLUMN].tolist() == pytest.approx([entry.norm for entry in each], rel=1e-6)
        assert norm.item() == pytest.approx(total, rel=1e-6)
        for tensor, source in zip(tensors, before, strict=True):
            assert_scaled(tensor, repaired(source), min(1 / (total + 1e-6), 1))


def test_a_graph_holds_a_table_of_more_tensors_than_one_launch_takes():
    base = torch.zeros(1500, 10, device="cuda")
    rows = base[:, ::2].unbind()
    gradsan.sanitize(rows)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        table = gradsan.sanitize(rows, nan=1.0).tensor
    base.fill_(NAN)
    graph.replay()
    assert table[:, NAN_COLUMN].tolist() == [5] * 1500
    assert base[:, ::2].eq(1).all()
    assert base[:, 1::2].isnan().all()


def test_a_read_inside_a_capture_is_refused_and_the_capture_survives():
    x = torch.tensor([3.0, 4.0], device="cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        stats = gradsan.scan(x)
        with pytest.raises(RuntimeError, match="captured in a CUDA graph"):
            _ = stats.norm
    for norm in (5, 10):
        graph.replay()
        assert stats.norm == norm
        x *= 2


def test_a_fresh_thread_with_no_context_is_served():
    before = sources()
    tensors, parameters = on_gpu(before)
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        results = pool.submit(all_calls, tensors, parameters).result()
    check_all_calls(results, tensors, before)


def test_first_use_may_come_from_a_fresh_thread_or_inside_a_capture():
    output = run_python("""
import concurrent.futures, warnings, torch, gradsan
assert not torch.cuda.is_initialized()
x = torch.tensor([3.0, 4.0, torch.nan], device="cuda")
y = x.half()
warnings.simplefilter("error")
with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
    captured = gradsan.scan(x)
graph.replay()
assert (captured.backend, captured.norm) == ("cuda", 5.0)
with concurrent.futures.ThreadPoolExecutor(1) as pool:
    stats = pool.submit(gradsan.scan, y).result()
print(stats.backend, stats.norm, stats.nan)
""")
    assert output.split() == ["cuda", "5.0", "1"]


def test_one_call_mixes_cpu_and_gpu_entries():
    before = sources()
    tensors = [before[0].cuda(), before[1].clone(), before[2].cuda()]
    for call, detail in ((lambda x: gradsan.scan(x, detail=True), True), (gradsan.sanitize, False)):
        stats = call([None, *tensors])
        assert stats.backend == "mixed"
        assert_matches(stats, figures(*before), detail)
        for position, source in enumerate(before, 1):
            assert_matches(stats[position], figures(source), detail)
        assert stats.tensor[:, NAN_COLUMN].tolist() == [0, *(figures(source).nan for source in before)]
    norm = figures(*before).norm
    assert gradsan.clip_grad_norm_(map(with_grad, tensors), 1.0).item() == pytest.approx(norm, rel=1e-6)
    for tensor, source in zip(tensors, before, strict=True):
        assert_scaled(tensor, repaired(source), 1 / (norm + 1e-6))


def test_a_nan_on_the_cpu_stops_the_clipping_on_the_gpu():
    gradient = torch.tensor([3.0, 4.0], device="cuda")
    assert gradsan.clip_grad_norm_([with_grad(gradient), with_grad(torch.tensor([NAN]))], 1.0).isnan()
    assert gradient.tolist() == [3.0, 4.0]


def test_a_pinned_tensor_is_a_cpu_tensor():
    before = values(1000, bad=0.1)
    pinned = before.pin_memory()
    stats = gradsan.sanitize(pinned)
    assert stats.backend == "cpu"
    assert_same_bits(pinned, repaired(before))


def test_extra_gpu_memory_is_under_one_percent_plus_a_megabyte():
    x = torch.ones(5000, 10_000, device="cuda")
    for view in (x, x.t(), x[:, :7000], x[:, ::2]):
        parameter = with_grad(view)
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        all_calls([view], [parameter])
        assert torch.cuda.max_memory_allocated() - before < x.nbytes / 100 + 1e6
        warm = torch.cuda.memory_allocated()  # with the few kilobytes that calls reuse
        all_calls([view], [parameter])
        assert torch.cuda.memory_allocated() <= warm


def test_a_call_in_steady_state_asks_nothing_of_torchs_allocator():
    x = torch.ones(100_000, device="cuda")
    allocations = []
    for _ in range(3):
        assert gradsan.sanitize(x).norm == pytest.approx(100_000**0.5)
        allocations.append(torch.cuda.memory_stats()["allocation.all.allocated"])
    assert allocations[0] == allocations[2]


def test_a_device_that_is_not_the_current_one_is_served_and_stays_so():
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    before = sources()
    tensors, parameters = on_gpu(before, "cuda:1")
    results = all_calls(tensors, parameters)
    assert torch.cuda.current_device() == 0
    assert results[2].device == results[0].tensor.device == torch.device("cuda:1")
    check_all_calls(results, tensors, before)
    assert_matches(gradsan.scan([before[0].to("cuda:1"), before[1].to("cuda:0")]), figures(*before[:2]))
