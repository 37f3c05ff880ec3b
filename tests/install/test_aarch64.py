"""For Jetson: the CPU kernels and the ONNX Runtime library, cross-compiled, and every case under qemu."""

import shutil
import struct
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch
from support.cases import arguments, assert_agree, each_case, run_reference, split
from support.libraries import assert_self_contained

from roihead._table import Tensor
from roihead.ops._library import dtype_name

ROOT = Path(__file__).parents[2]
BUILD = ROOT / "build" / "aarch64"
COMPILER = "aarch64-linux-gnu-g++"

pytestmark = [
    pytest.mark.full_size,
    pytest.mark.skipif(
        not (shutil.which(COMPILER) and shutil.which("qemu-aarch64")),
        reason="needs Debian's g++-aarch64-linux-gnu and qemu-user",
    ),
]


@pytest.fixture(scope="module")
def built():
    options = "CMAKE_SYSTEM_NAME=Linux CMAKE_SYSTEM_PROCESSOR=aarch64 ROIHEAD_CUDA=OFF ROIHEAD_ONNXRUNTIME=ON"
    defines = [f"-D{option}" for option in (*options.split(), f"CMAKE_CXX_COMPILER={COMPILER}", "ROIHEAD_WERROR=ON")]
    subprocess.run(["cmake", "-S", ROOT, "-B", BUILD, "-G", "Ninja", *defines], check=True)
    subprocess.run(["cmake", "--build", BUILD], check=True)
    source = Path(__file__).with_name("replay.cpp")
    library = BUILD / "libroihead.so"
    flags = "-I", ROOT / "roihead/csrc", "-Wl,-rpath,$ORIGIN", "-o", BUILD / "replay"
    subprocess.run([COMPILER, source, library, *flags], check=True)
    return BUILD


def with_count(items):
    return struct.pack("q", len(items)) + b"".join(items)


def pack_layouts(tensors):
    return with_count([bytes(Tensor.of(0, dtype_name(item.dtype), item.shape, item.stride())) for item in tensors])


def pack_memory(tensor):
    """Returns the bytes from the tensor's first element to the end of its storage."""
    storage = torch.empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())
    data = storage[tensor.storage_offset() * tensor.element_size() :].numpy().tobytes()
    return struct.pack("q", len(data)) + data


@each_case()
def test_the_kernels_agree_with_their_reference_implementations(op, case, built):
    op_arguments = arguments(op, case)
    inputs, values = split(op, op_arguments)
    expected = run_reference(op, op_arguments)
    outputs = [torch.ones(tensor.shape, dtype=tensor.dtype) for tensor in expected]
    call = [
        pack_layouts(inputs),
        pack_layouts(outputs),
        with_count([bytes(16)] * len(values)),
        *map(pack_memory, inputs + outputs),
    ]
    call += [with_count([struct.pack("d", number) for number in np.ravel(value)]) for value in values]
    command = ["qemu-aarch64", "-L", "/usr/aarch64-linux-gnu", built / "replay", op]
    results = torch.tensor(np.frombuffer(subprocess.check_output(command, input=b"".join(call)), np.uint8))
    for output, result in zip(outputs, results.split([output.nbytes for output in outputs]), strict=True):
        torch.empty(0, dtype=torch.uint8).set_(output.untyped_storage()).copy_(result)
    assert_agree(outputs, expected)


def test_the_onnxruntime_library_is_for_arm_and_self_contained(built):
    library = built / "libroihead_onnxruntime.so"
    assert "AArch64" in subprocess.check_output(["readelf", "--file-header", library], text=True)
    assert_self_contained(library)
