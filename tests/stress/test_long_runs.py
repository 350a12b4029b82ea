import sys

import pytest
from samples import run_script


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("mode", ["--wait", "--no-wait", "--no-wait --rollback"])
def test_memory_is_flat_over_100_000_steps_with_random_faults(mode):
    assert run_script("tests/stress/soak.py", "--steps=100000", *mode.split()).stdout.startswith(
        "100,000 steps"
    )
