"""Every family trains on a device that is not the CPU, where a tensor made on the wrong device fails."""

import json
from pathlib import Path

import pytest
import torch
from families import FAMILIES
from support import python

pytestmark = pytest.mark.skipif(
    not hasattr(torch.utils.backend_registration, "_setup_privateuseone_for_python_backend"),
    reason="this PyTorch cannot define a device in Python",
)


@pytest.fixture(scope="module")
def results():
    """For each family and case, its error against the CPU's plain step, or its traceback."""
    done = python(Path(__file__).with_name("second_device_scenarios.py"), *FAMILIES)
    assert done.status == 0, done.err
    return json.loads(done.out.splitlines()[-1])


@pytest.mark.parametrize("case", ["uncut", "checkpointed and rebuilt", "in micro-batches", "update and prediction"])
@pytest.mark.parametrize("family", FAMILIES)
def test_it_computes_what_the_cpu_does(results, family, case):
    error = results[family][case]
    assert isinstance(error, float), error
    assert error <= 1e-9


@pytest.mark.parametrize("family", FAMILIES)
def test_a_tensor_left_on_the_host_fails(results, family):
    assert "Expected all tensors to be on the same device" in results[family]["forgetting an upload"]
