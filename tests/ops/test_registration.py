"""The fake, autograd and autocast rules."""

import os
import subprocess
import sys

import pytest
import torch
from support import op_inputs
from support.cases import arguments, each_op, map_tensors, schema_arguments
from support.op_inputs.pyramid import pool
from support.op_inputs.sampling import GRID_INPUTS

from roihead import ops
from roihead._table import build_info, op_table
from roihead.ops import pyramid_roi_align

pytestmark = pytest.mark.not_emulated


@each_op()
@pytest.mark.parametrize("case", [0, 1])
def test_opcheck(op, case, device):
    inputs = arguments(op, list(op_inputs.CASES[op][1])[case])
    if (op_table()[op].deployable and not op_table()[op].quantised) or op == "pyramid_roi_align_backward":
        candidates = {"pooled_grad"} if "backward" in op else {"features", GRID_INPUTS.get(op, "offsets")}
        differentiable = inputs.keys() & candidates
        inputs |= map_tensors(torch.Tensor.requires_grad_, {name: inputs[name] for name in differentiable})
    moved = schema_arguments(op, inputs, device, channels_last=case == 1)
    results = torch.library.opcheck(getattr(torch.ops.roihead, op).default, moved)
    assert set(results.values()) == {"SUCCESS"}


@pytest.mark.parametrize(("ratio", "aligned"), [(2, False), (0, True)])
def test_gradcheck_to_second_order(ratio, aligned, device):
    inputs = pool(boxes=5, channels=2, size=(12, 17), strides=(2, 4), output=(2, 3), dtype=torch.float64)
    boxes = inputs["boxes"].to(device)
    index = inputs["image_index"].to(device)
    features = [level.to(device).requires_grad_() for level in inputs["features"]]

    def pooled(*maps):
        return pyramid_roi_align(list(maps), boxes, index, [2, 3], inputs["scales"], [40.0], ratio, aligned)

    assert torch.autograd.gradcheck(pooled, features)
    assert torch.autograd.gradgradcheck(pooled, features)


@pytest.mark.parametrize("name", ["ps_roi_align", "ps_roi_pool"])
def test_other_linear_poolers_have_a_second_derivative(name, device):
    rois = torch.tensor([[0, 0.3, 1.2, 4.4, 3.9]], device=device)
    maps = torch.randn(1, 4, 5, 6, dtype=torch.float64, device=device, requires_grad=True)
    assert torch.autograd.gradgradcheck(lambda x: getattr(ops, name)(x, rois, 2), [maps])


def test_the_ops_work_in_a_torch_without_the_old_exporter():
    script = """
import torch, torch.onnx
del torch.onnx.register_custom_op_symbolic
from roihead import ops
assert ops.nms(torch.tensor([[0.0, 0, 9, 9]] * 2), torch.tensor([1.0, 2]), 0.5).tolist() == [1]
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def test_autocast_keeps_half_features_and_promotes_mixed_levels(device):
    boxes = torch.tensor([[1001.3, 0, 1003.3, 2]], device=device)
    index = torch.zeros(1, dtype=torch.int32, device=device)
    ramp = (torch.arange(1100.0, device=device) - 1000).expand(1, 1, 4, 1100)
    with torch.autocast(device.type, torch.bfloat16):
        half = pyramid_roi_align([ramp.bfloat16()], boxes, index, [1, 1], [1.0], [])
        mixed = pyramid_roi_align([ramp.bfloat16(), ramp], boxes, index, [1, 1], [1.0, 1.0], [1e9])
    assert (half.dtype, mixed.dtype) == (torch.bfloat16, torch.float32)
    assert half.item() == pytest.approx(2.3, abs=0.01)  # a bfloat16 box would start at 1000
    with pytest.raises(RuntimeError, match="share one dtype"):
        pyramid_roi_align([ramp.bfloat16(), ramp], boxes, index, [1, 1], [1.0, 1.0], [1e9])


@pytest.mark.parametrize("isa", ["baseline", "avx2", "avx512"])
def test_each_instruction_set_equals_the_references(isa):
    order = ["baseline", "avx2", "avx512"]
    if order.index(isa) > order.index(build_info()["cpu_isa"]):
        pytest.skip(f"this CPU cannot run {isa}")
    test = f"{os.path.dirname(__file__)}/test_every_op.py::test_equals_its_reference_and_leaves_its_inputs_alone"
    check = f"from roihead._table import build_info; assert build_info()['cpu_isa'] == {isa!r}"
    script = f"{check}; import pytest; raise SystemExit(pytest.main(['-q', '-x', {test!r}]))"
    result = subprocess.run(
        [sys.executable, "-c", script], env=os.environ | {"ROIHEAD_CPU_ISA": isa}, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout + result.stderr
