"""As a server and a data loader use it: from many threads, for a long time, and in forked processes."""

import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support.commands import assert_succeeded, python
from support.models import random_images
from support.stored import RELEASE

from roihead.export import Predictor

DETECTOR = RELEASE / "format_1" / "detector"


def predictor():
    loaded = Predictor(DETECTOR.with_suffix(".onnx"))
    return lambda images: [
        {key: torch.tensor(value) for key, value in detections.items()} for detections in loaded(images)
    ]


def scripted():
    loaded = torch.jit.load(DETECTOR.with_suffix(".pt"))
    return torch.no_grad()(lambda images: loaded(images)[1])


@pytest.mark.parametrize("load", [predictor, scripted])
def test_eight_threads_get_the_serial_results(load):
    batches = [random_images(*[(40 + 3 * n, 120 - n)] * (1 + n % 3)) for n in range(16)] * 6
    expected, shared = list(map(load(), batches[:16])) * 6, load()  # shared from its first call
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(8) as pool:
            results = list(pool.map(shared, batches))
    finally:
        sys.setswitchinterval(interval)
    assert all(len(detections["boxes"]) for batch in expected for detections in batch)
    torch.testing.assert_close(results, expected, rtol=0, atol=0)


MEMORY = """
import ctypes, gc, pathlib, numpy, roihead

def resident():
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    return int(pathlib.Path("/proc/self/statm").read_text().split()[1]) * 4096

if sys.argv[1].endswith(".pt"):
    import torch, roihead.ops
    torch.set_grad_enabled(False)
    model = torch.jit.load(sys.argv[1])
    detect = lambda images: model([torch.from_numpy(image) for image in images])
else:
    detect = roihead.export.Predictor(sys.argv[1])
random = numpy.random.default_rng(0)
for calls in (500, int(sys.argv[2])):
    for call in range(calls):
        detect([random.random((3, *random.integers(16, 130, 2)), "float32") for _ in range(1 + (call % 16 == 0))])
    print(resident())
"""


@pytest.mark.parametrize("calls", [500, pytest.param(5000, marks=pytest.mark.full_size)])
@pytest.mark.parametrize("suffix", [".onnx", pytest.param(".pt", marks=pytest.mark.full_size)])
def test_memory_stays_flat_over_calls_of_changing_size(suffix, calls):
    result = python(MEMORY, DETECTOR.with_suffix(suffix), calls)
    assert_succeeded(result)
    warm, last = map(int, result.stdout.split())
    print(f"{suffix}: {warm / 1e6:.1f} MB once warm, and {last / 1e6:.1f} MB after {calls} more calls")
    assert last - warm < 5e6


def test_the_ops_work_in_forked_workers_after_the_parent_used_its_threads():
    script = """
import torch
from support.cases import arguments, run
from roihead._table import op_table

class Results(torch.utils.data.Dataset):
    def __getitem__(self, op):
        return run(op, arguments(op), torch.device("cpu"))

torch.set_num_threads(2)
torch.rand(1000, 1000).exp()
ops = list(op_table())
expected = [Results()[op] for op in ops]
loader = torch.utils.data.DataLoader(
    Results(), None, sampler=ops, num_workers=2, multiprocessing_context="fork", timeout=120
)
torch.testing.assert_close(list(loader), expected, rtol=0, atol=0)
"""
    assert_succeeded(python(script))
