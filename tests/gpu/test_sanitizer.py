import functools
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = [pytest.mark.may_skip, pytest.mark.not_emulated]

PARTS = 3  # the ops are shared out among several tests, so that a run with a time limit can go on after any of them
EVERY_CASE = """
import sys, torch
from support import cases, op_inputs
device, part, parts = sys.argv[1:]
for op, (_, options) in list(op_inputs.CASES.items())[int(part) :: int(parts)]:
    for case in options:
        cases.run(op, cases.arguments(op, case), torch.device(device))
print("ran every case")
"""


def under_sanitizer(tool, script, device, *arguments):
    # Without torch's cache each tensor is an allocation of its own, so an overrun lands outside it.
    path = os.pathsep.join([str(Path(__file__).parents[1]), *sys.path])
    environment = os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1", "PYTHONPATH": path}
    sanitizer = ["compute-sanitizer", "--tool", tool, "--error-exitcode", "9", "--kernel-name", "kns=roihead"]
    command = [sys.executable, "-c", script, str(device), *map(str, arguments)]
    if device.type == "cuda":
        command = [*sanitizer, *command]
    return subprocess.run(command, env=environment, capture_output=True, text=True)


@functools.cache
def why_the_sanitizer_fails(device):
    try:
        probe = under_sanitizer("memcheck", "import sys, torch; torch.ones(1, device=sys.argv[1]).item()", device)
    except FileNotFoundError:
        return "compute-sanitizer is not on the PATH"
    return f"compute-sanitizer does not run on this machine: {probe.stdout[:200]!r}" if probe.returncode else None


@pytest.mark.parametrize("part", range(PARTS))
@pytest.mark.parametrize("tool", ["memcheck", "racecheck"])
def test_compute_sanitizer_finds_nothing(tool, part, device):
    if device.type != "cuda" and (tool, part) != ("memcheck", 0):
        pytest.skip("without a GPU, memcheck's first part is rehearsal enough")
    if why_the_sanitizer_fails(device):
        pytest.skip(why_the_sanitizer_fails(device))
    result = under_sanitizer(tool, EVERY_CASE, device, part, PARTS)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "ran every case" in result.stdout, result.stdout + result.stderr
