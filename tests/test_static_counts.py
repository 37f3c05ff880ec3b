"""`make bench-static`: its simulator against a case worked by hand, and against the ops' references."""

import os
import re
import shutil
import struct
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from benchmarks.static.binaries import Binary
from benchmarks.static.gpu import Gpu

ROOT = Path(__file__).parents[1]
BUILD = ROOT / "build" / "dev" / "static"

pytestmark = pytest.mark.skipif(
    not (BUILD / "lib" / "libsass_simulator.so").is_file() or not shutil.which("nvcc"),
    reason="needs nvcc, and the libraries of `make static-build`",
)

KERNELS = """
extern "C" __global__ void gather(const float* from, float* to, int stride) {
  to[threadIdx.x] = from[threadIdx.x * stride];
}
extern "C" __global__ void grow(float* values, const int* rounds) {
  float value = values[threadIdx.x];
  #pragma unroll 1
  for (int round = rounds[threadIdx.x]; round > 0; --round) value = value * 2 + 1;
  values[threadIdx.x] = value;
}
"""


@pytest.fixture(scope="module")
def binary(tmp_path_factory):
    folder = tmp_path_factory.mktemp("kernels")
    (folder / "kernels.cu").write_text(KERNELS)
    subprocess.run(["nvcc", "-arch=sm_90", "--fatbin", "kernels.cu"], cwd=folder, check=True)
    return Binary(folder / "kernels.fatbin", folder / "cubins")


def launch(kernel, threads, *arguments):
    gpu = Gpu(BUILD / "lib" / "libsass_simulator.so")
    packed = [
        struct.pack("<Q", value.data_ptr()) if torch.is_tensor(value) else struct.pack("<i", value)
        for value in arguments
    ]
    gpu.launch(kernel, (1, 1), (threads, 1), packed)
    return gpu.launches[0]


@pytest.mark.parametrize(("stride", "sectors_read"), [(0, 2), (1, 8), (2, 16), (8, 64), (9, 64)])
def test_sectors_and_instructions_of_a_gather_are_those_worked_by_hand(binary, stride, sectors_read):
    """Two warps each read 32 floats, and write 128 adjacent bytes, which are four sectors."""
    kernel = binary.kernel("gather")
    source = torch.randn(64 * 9)
    target = torch.empty(64)
    counts = launch(kernel, 64, source, target, stride)
    assert torch.equal(target, source[torch.arange(64) * stride])
    assert counts.sectors == sectors_read + 8
    lines_to_the_exit = kernel.listing.partition("EXIT")[0].count(";") + 1
    assert counts.instructions == 64 * lines_to_the_exit


def test_a_warp_pays_for_its_longest_loop(binary):
    def instructions(rounds):
        values = torch.zeros(32)
        counts = launch(binary.kernel("grow"), 32, values, rounds.int())
        assert torch.equal(values, 2.0**rounds - 1)
        return counts.instructions

    together = instructions(torch.full([32], 10))
    assert together > instructions(torch.full([32], 9))
    # Nine groups of lanes leave early, and each issues the one instruction that waits for the others.
    assert instructions(torch.arange(32) % 10 + 1) == together + 9 * 32


def run_module(*arguments):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT), str(ROOT / "tests")])}
    result = subprocess.run([sys.executable, "-m", *arguments], env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.mark.full_size
def test_both_libraries_kernels_run_and_agree_with_the_cpu():
    [row] = run_module("benchmarks.static", BUILD, "--small", "--only", "batched_nms").splitlines()[2:]
    assert re.fullmatch(r"\| `batched_nms`( \| [\d,.]+ \([\d,.]+\)){4} \|", row)


@pytest.mark.full_size
def test_the_table_has_each_op_of_torchvision_beside_ours():
    """The benchmark itself fails unless each simulated kernel of both libraries agrees with its CPU kernel."""
    rows = [
        line.strip("| ").split(" | ") for line in run_module("benchmarks.static", BUILD, "--small").splitlines()[2:]
    ]
    with_a_peer = " ".join(name for name, *figures in rows if all("(" in figure for figure in figures))
    for op in (
        "roi_align",
        "roi_pool",
        "ps_roi_align",
        "ps_roi_pool",
        "deform_conv2d",
        "batched_nms",
        "box_iou_rotated",
    ):
        assert f"`{op}`" in with_a_peer


@pytest.mark.full_size
def test_the_machine_code_of_every_op_equals_its_reference():
    assert run_module("support.simulated_ops", BUILD).endswith(" 0 failures\n")
