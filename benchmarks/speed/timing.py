"""Times contenders in turns, so that a busy moment of the machine costs them all alike."""

import ctypes
import functools
import gc
import math
import re
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch

MIN_ROUNDS, MAX_ROUNDS = 5, 200
SHORTEST_SAMPLE = 1e-3  # seconds; shorter CPU calls are repeated within a sample


@dataclass(frozen=True)
class Contender:
    """`launch()` starts the work; `finish(what it returned)` brings the answer to the host."""

    launch: Callable
    finish: Callable = id

    def answer(self):
        return self.finish(self.launch())


@dataclass(frozen=True)
class Timing:
    """Median seconds a call."""

    wall: float  # from an idle device to the finished answer
    device: float | None  # between two CUDA events, with the host running ahead; None on the CPU
    spread: float  # the wall times' interquartile range, as a share of their median
    rounds: int


def race(contenders, device="cpu", reset=None, seconds=1.0):
    """Time a dict of Contenders or plain functions for about `seconds`; return a Timing for each.

    `reset` runs before every call, untimed. On CUDA every call starts with a cold cache.
    """
    sampler = _cuda_sampler if torch.device(device).type == "cuda" else _cpu_sampler
    samplers = {
        name: sampler(entry if isinstance(entry, Contender) else Contender(entry), reset)
        for name, entry in contenders.items()
    }
    samples = {name: [] for name in samplers}
    order = list(samplers)
    deadline = time.perf_counter() + seconds
    gc.disable()
    try:
        for done in range(MAX_ROUNDS):
            if done >= MIN_ROUNDS and time.perf_counter() > deadline:
                break
            for name in order:
                samples[name].append(samplers[name]())
            order.reverse()  # so that none always inherits the same neighbour's cache
    finally:
        gc.enable()
    return {name: _summarize(taken) for name, taken in samples.items()}


def extra_memory(call, device="cpu"):
    """Bytes by which `call()` raises the peak: torch's on CUDA, else the process's. None if unknown."""
    if torch.device(device).type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        call()
        return torch.cuda.max_memory_allocated() - before
    try:
        ctypes.CDLL(None).malloc_trim(0)  # or the call could reuse freed pages unseen
        Path("/proc/self/clear_refs").write_text("5")  # forget the peak so far
    except (AttributeError, OSError):
        return None
    before = _peak_resident_bytes()
    call()
    return max(0, _peak_resident_bytes() - before)


def _peak_resident_bytes():
    return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def _summarize(samples):
    walls, devices = zip(*samples, strict=True)
    low, median, high = statistics.quantiles(walls, n=4)
    device = None if devices[0] is None else statistics.median(devices)
    return Timing(median, device, (high - low) / median, len(walls))


def _cpu_sampler(contender, reset):
    launch, finish = contender.launch, contender.finish

    def sample(calls):
        if reset:
            reset()
        start = time.perf_counter()
        for _ in range(calls):
            finish(launch())
        return (time.perf_counter() - start) / calls, None

    once, _ = sample(1)
    if once < 10 * SHORTEST_SAMPLE:  # short enough for the warm-up to have been most of it
        once, _ = sample(1)
    return functools.partial(sample, 1 if reset else math.ceil(SHORTEST_SAMPLE / once))


def _cuda_sampler(contender, reset):
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    spin_rate = _spin_cycles_per_second()

    def prepare():
        if reset:
            reset()
        # Evict by reading: a write would leave dirty lines for the contender to pay for.
        _eviction_buffer().sum()

    def sample():
        prepare()
        torch.cuda.synchronize()
        began = time.perf_counter()
        result = contender.launch()
        launched = time.perf_counter()
        contender.finish(result)
        torch.cuda.synchronize()
        wall = time.perf_counter() - began

        # Keep the device spinning while the host queues the work. A contender that waits for the
        # device, or overfills its queue of about a thousand launches, still shows host time here.
        torch.cuda._sleep(int((1.5 * (launched - began) + 2e-4) * spin_rate))
        prepare()
        start.record()
        result = contender.launch()
        end.record()
        contender.finish(result)
        end.synchronize()
        return wall, start.elapsed_time(end) / 1e3

    prepare()
    contender.answer()  # compiles and allocates
    return sample


@functools.cache
def _eviction_buffer():
    cache_bytes = torch.cuda.get_device_properties(torch.cuda.current_device()).L2_cache_size
    return torch.ones(cache_bytes, dtype=torch.float32, device="cuda")  # four times the cache


@functools.cache
def _spin_cycles_per_second(cycles=20_000_000):
    torch.cuda._sleep(cycles)  # brings the clock up from idle
    torch.cuda.synchronize()
    began = time.perf_counter()
    torch.cuda._sleep(cycles)
    torch.cuda.synchronize()
    return cycles / (time.perf_counter() - began)
