"""These tests train tiny models through the real trainers on the CPU, and in float16 with a real GradScaler.

NaN inputs, NaN gradients, infinite losses and spikes go into single batches. The weights must match those of
the unguarded trainer, or of a plain loop that never ran the bad steps. Runs on two gloo ranks have their
fault on one rank, and are compared with one process. Accelerate shards only on accelerators, so its FSDP
tests and those of transformers switch that on for the CPU, and save no checkpoint.

The tests also pass with transformers 5.17 and Accelerate 1.15, except for resuming on two CPU ranks, where
that transformers fails to load its own optimizer file.
"""

import warnings

import pytest
from trainer_runs import Lightning, Transformers, own_process_settings


@pytest.fixture(autouse=True)
def clean_trainers():
    with own_process_settings(), warnings.catch_warnings():
        # What a scheduler says when it thinks that its optimizer's step was replaced or passed by.
        warnings.filterwarnings("error", r".*`optimizer\.step\(\)` has been overridden")
        yield


@pytest.fixture(params=[Lightning, Transformers])
def trainer(request):
    return request.param
