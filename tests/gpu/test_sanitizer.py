import os
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = [pytest.mark.may_skip, pytest.mark.not_emulated]

EVERY_CASE = """
import sys, torch
from support import cases, op_inputs
for op, (_, options) in op_inputs.CASES.items():
    for case in options:
        cases.run(op, cases.arguments(op, case), torch.device(sys.argv[1]))
print("ran every case")
"""


def under_sanitizer(tool, script, device):
    # Without torch's cache each tensor is an allocation of its own, so an overrun lands outside it.
    path = os.pathsep.join([str(Path(__file__).parents[1]), *sys.path])
    environment = os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1", "PYTHONPATH": path}
    sanitizer = ["compute-sanitizer", "--tool", tool, "--error-exitcode", "9", "--kernel-name", "kns=roihead"]
    command = [*(sanitizer if device.type == "cuda" else []), sys.executable, "-c", script, str(device)]
    return subprocess.run(command, env=environment, capture_output=True, text=True)


@pytest.fixture
def working_sanitizer(device):
    try:
        probe = under_sanitizer("memcheck", "import sys, torch; torch.ones(1, device=sys.argv[1]).item()", device)
    except FileNotFoundError:
        pytest.skip("compute-sanitizer is not on the PATH")
    if probe.returncode:
        pytest.skip(f"compute-sanitizer does not run on this machine: {probe.stdout[:200]}")


@pytest.mark.usefixtures("working_sanitizer")
@pytest.mark.parametrize("tool", ["memcheck", "racecheck"])
def test_compute_sanitizer_finds_nothing(tool, device):
    result = under_sanitizer(tool, EVERY_CASE, device)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "ran every case" in result.stdout, result.stdout + result.stderr
