"""Guards in many threads, one guard passed between threads, and a guard that a fork inherits."""

import math
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from guard.training import assert_same_bits, bare_run, both_ways, guarded, network, snapshot, train_step
from samples import run_python

import gradsan

THREADS = 16
SCRIPT = [None, None, "input", None, "nan", "spike", None, None, "inf", None] * 3


@pytest.fixture(autouse=True)
def restless_threads():
    before = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(before)


def at_once(work):
    barrier = threading.Barrier(THREADS)

    def start(number):
        barrier.wait()
        return work(number)

    with ThreadPoolExecutor(THREADS) as pool:
        return list(pool.map(start, range(THREADS)))


def bare_result(seed):
    return snapshot(*bare_run([index for index, fault in enumerate(SCRIPT) if not fault], seed))


@both_ways
def test_guards_in_many_threads_share_a_folder_and_nothing_else(wait, tmp_path):
    models = [network(seed) for seed in range(THREADS)]

    def train(seed):
        model, optimizer = guarded(models[seed], wait=wait, incident_dir=tmp_path)
        for index, fault in enumerate(SCRIPT):
            optimizer.note(thread=seed)
            train_step(model, optimizer, index, fault)
        return optimizer.counts.skipped, snapshot(model, optimizer)

    bad_steps = [step for step, fault in enumerate(SCRIPT, 1) if fault]
    assert_same_bits(at_once(train), [(len(bad_steps), bare_result(seed)) for seed in range(THREADS)])
    incidents = map(gradsan.Incident.load, tmp_path.iterdir())
    written = sorted((incident.notes["thread"], incident.step) for incident in incidents)
    assert written == [(seed, step) for seed in range(THREADS) for step in bad_steps]


@both_ways
def test_one_guard_may_take_each_step_in_a_new_thread(wait):
    model, optimizer = guarded(wait=wait)
    for index, fault in enumerate(SCRIPT):
        with ThreadPoolExecutor(1) as pool:
            pool.submit(train_step, model, optimizer, index, fault).result()
    assert_same_bits(snapshot(model, optimizer), bare_result(0))


@both_ways
def test_other_threads_may_read_the_reports_while_one_trains(wait):
    (model, optimizer), done = guarded(wait=wait), threading.Event()

    def train_or_read(number):
        if number == 0:
            try:
                for index, fault in enumerate(SCRIPT):
                    train_step(model, optimizer, index, fault)
            finally:
                done.set()
        while not done.wait(1e-3):
            last = optimizer.last
            assert last.step <= optimizer.counts.steps
            assert last.step == 0 or last.skipped == bool(SCRIPT[last.step - 1])

    at_once(train_or_read)
    assert_same_bits(snapshot(model, optimizer), bare_result(0))


def test_threads_scan_one_tensor_and_repair_their_own_rows(set_threads):
    set_threads(2)
    shared = torch.ones(2**20)
    rows = torch.ones(THREADS, 2**18)

    def work(number):
        found = set()
        for _ in range(10):
            rows[number, : number + 1] = math.nan
            found.add((gradsan.scan(shared).norm, gradsan.sanitize(rows[number], nan=1.0).nan))
        return found

    assert at_once(work) == [{(2**10, number + 1)} for number in range(THREADS)]
    assert rows.eq(1).all()


FORKED = """
import math, os, signal, tempfile, torch, gradsan

torch.set_num_threads(2)
folder = tempfile.TemporaryDirectory()
small, large = torch.nn.Parameter(torch.zeros(1)), torch.nn.Parameter(torch.zeros(2**21))
inner = torch.optim.SGD([small], 1.0, fused=True)
model = torch.nn.ParameterList([small, large])  # so large that its scan uses the threads
optimizer = gradsan.guard(inner, model, incident_dir=folder.name, wait={wait})

def train(*gradients):
    for gradient in gradients:
        small.grad = torch.tensor([float(gradient)])
        optimizer.step()
    return small.item(), optimizer.counts.skipped

train(1, math.nan, 1)
if (child := os.fork()) == 0:
    signal.alarm(60)
    os._exit(0 if train(math.nan, 10, math.inf, 10) == (-22, 3) else 1)
print(os.waitpid(child, 0)[1], *train(math.nan, 1), len(os.listdir(folder.name)))
"""


@both_ways
def test_parent_and_forked_child_each_go_on_with_their_own_guard_and_incident_files(wait):
    assert run_python(FORKED.format(wait=wait)).split() == ["0", "-3.0", "2", "4"]
