"""Every case of the corpus that benchmarks/studies/origin_study.py scores."""

import sys
from pathlib import Path

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import gradsan

sys.path.append(str(Path(__file__).parents[2] / "benchmarks" / "studies"))
from origin_corpus import FAULTS, HEALTHY

pytestmark = pytest.mark.filterwarnings("ignore:std\\(\\)", "ignore::FutureWarning")


def build(case):
    try:
        return case.build()
    except ModuleNotFoundError as error:
        pytest.skip(f"needs {error.name}")


@pytest.mark.parametrize("case", FAULTS, ids=lambda case: case.name)
@pytest.mark.parametrize("backend_name", ["cpu", "cuda"], ids=["read at once", "read late as on a GPU"])
def test_fault_gets_its_line_phase_and_cause(case, backend_name, monkeypatch):
    monkeypatch.setattr(gradsan.backends.cpu.CpuBackend, "name", backend_name)
    origin = gradsan.find_origin(*build(case))
    assert case.is_guilty(origin.filename, origin.lineno), str(origin)
    assert (origin.found, origin.phase, origin.cause) == (True, case.phase, case.cause), str(origin)


class NonFiniteOutputs(TorchDispatchMode):
    """Counts what the obvious method would raise an alarm about."""

    count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        outputs = [] if "empty" in func.name() else tree_leaves(result)
        self.count += sum(not t.isfinite().all() for t in outputs if isinstance(t, torch.Tensor))
        return result


@pytest.mark.parametrize("case", HEALTHY, ids=lambda case: case.name)
def test_harmless_non_finite_values_raise_no_alarm(case):
    loss_fn, model = build(case)
    origin = gradsan.find_origin(loss_fn, model)
    assert origin == gradsan.Origin(found=False), str(origin)

    with NonFiniteOutputs() as outputs:
        loss_fn().backward()
    assert outputs.count, "the case holds no non-finite value, so it proves nothing"


@pytest.mark.parametrize("case", HEALTHY, ids=lambda case: case.name)
def test_harmless_values_take_no_blame_for_an_overflow_after_them(case):
    loss_fn, model = build(case)
    origin = gradsan.find_origin(lambda: (loss_fn().tanh() * 1e-3 + 100).exp(), model)
    assert (origin.op, origin.filename, origin.cause) == ("aten.exp", __file__, "precision"), str(origin)


def test_study_reads_the_line_that_anomaly_mode_prints():
    pytest.importorskip("torchvision"), pytest.importorskip("transformers")
    from origin_study import score

    rows = {case.name: score(case) for case in FAULTS if case.name.startswith(("root_of", "distance"))}
    assert rows["root_of_a_negative_number"]["anomaly line"]
    # There the Inf from the root turns into NaN a line earlier, and anomaly mode looks only for NaN.
    distance = rows["distance_to_itself"]
    assert (distance["anomaly found"], distance["anomaly line"], distance["line"]) == (True, False, True)
