"""The emulator notices what a GPU would refuse, or get wrong."""

import os
import subprocess

import pytest

from roihead._table import build_info

pytestmark = pytest.mark.emulated_only


def test_the_libraries_under_test_are_the_emulated_ones():
    assert build_info()["cuda_architectures"] == "emulated"


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("none", "right result"),
        ("no-barrier", "wrong result"),
        ("early-exit", "a barrier that only some threads reach"),
        ("split-barrier", "a barrier that only some threads reach"),
        ("partial-ballot", "only some lanes of its mask reach"),
        ("outside-mask", "a lane outside its mask"),
        ("overrun", "heap-buffer-overflow"),
        ("shared-overrun", "heap-buffer-overflow"),
        ("misaligned", "misaligned address"),
        ("empty-grid", "an empty grid"),
        ("big-grid", "an oversized grid"),
        ("big-block", "an oversized block"),
        ("big-shared", "oversized shared memory"),
        ("default-stream", "a stream other than the host's"),
    ],
)
def test_a_fault_is_reported(fault, message, device, pytestconfig):
    program = pytestconfig.getoption("emulated") / "bin" / "faults"
    environment = os.environ | {"ASAN_OPTIONS": "detect_leaks=0:symbolize=0"}
    result = subprocess.run([program, fault], capture_output=True, text=True, env=environment)
    assert message in result.stdout + result.stderr
