"""Promises about the process: what an import does, forks, and memory."""

import json
import os
import sys

import pytest
from samples import run_python

from gradsan import _native

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs fork and /proc")


def test_import_and_cpu_calls_leave_cuda_and_optional_packages_alone():
    loaded = run_python("""
import sys, torch
before = set(sys.modules)
def forbidden(*args): raise AssertionError("CUDA was initialised")
torch.cuda._lazy_init = torch.cuda.init = forbidden
import gradsan
from gradsan import *
x = torch.ones(4); x.grad = torch.ones(4)
assert gradsan.sanitize(x).norm == gradsan.scan(x).norm == gradsan.clip_grad_norm_(x, 1.0) == 2
assert not torch.cuda.is_initialized()
print(*{name.partition(".")[0] for name in set(sys.modules) - before} - sys.stdlib_module_names)
""")
    assert set(loaded.split()) <= {"gradsan", "torch"}


def test_this_torch_is_read_without_python():
    # Otherwise every answer is still right, and no other test would notice the slow way.
    assert _native.can_inspect_tensors()


def test_numpy_is_not_needed_and_the_environment_chooses_the_cpu_level():
    level = _native.cpu_levels()[-1]
    source = """
import sys
sys.modules["numpy"] = None
import torch, gradsan
stats = gradsan.sanitize({"x": torch.tensor([3.0, 4.0, torch.nan])})
print(gradsan._native.cpu_level(), stats.norm, len(stats.tensor), "x" in str(stats))
"""
    output = run_python(source, env={**os.environ, "GRADSAN_CPU_LEVEL": level})
    assert output.split() == [level, "5.0", "1", "True"]


@linux_only
def test_a_child_forked_after_threaded_use_gets_the_same_answer():
    output = run_python("""
import os, signal, torch, gradsan
torch.set_num_threads(2)
x = torch.randn(4_000_000)
norm = gradsan.scan(x).norm
if os.fork() == 0:
    signal.alarm(20)  # torch's threads do not survive a fork, and waiting for them would hang
    os._exit(0 if gradsan.sanitize(x).norm == norm else 1)
print(os.wait()[1])
""")
    assert output.strip() == "0"


@linux_only
def test_extra_memory_is_under_one_percent_plus_a_megabyte_and_does_not_grow():
    output = run_python("""
import json, re, torch, gradsan

def resident(field):
    return 1024 * int(re.search(field + r":\\s+(\\d+)", open("/proc/self/status").read())[1])

def extra(call):
    with open("/proc/self/clear_refs", "w") as file:
        file.write("5")  # resets the peak
    before = resident("VmRSS")
    call()
    return resident("VmHWM") - before

def all_calls(x):
    parameter = torch.empty(()).expand(x.shape)
    parameter.grad = x
    gradsan.scan(x, detail=True).norm, gradsan.sanitize(x).norm, gradsan.clip_grad_norm_(parameter, 1e-3)

def many_calls():
    for _ in range(5000):
        str(gradsan.sanitize({"a": small, "b": small.numpy()[:, ::2], "c": None}))
        all_calls(small)

big, small = torch.ones(250, 100, 1000), torch.ones(4, 4)
all_calls(torch.ones(1000, 1000)[:, ::2]), many_calls()
views = {"dense": big, "permuted": big.permute(2, 0, 1), "columns": big[..., :700], "stepped": big[..., ::2]}
figures = {name: extra(lambda: all_calls(view)) for name, view in views.items()}
print(json.dumps({**figures, "repeated": extra(many_calls), "one copy": extra(big.clone)}))
""")
    extra = json.loads(output)
    assert extra.pop("one copy") > 90e6
    assert extra.pop("repeated") < 200e3
    assert max(extra.values()) < 100e6 / 100 + 1e6, extra
