"""Inputs that break other libraries, through the drop-in ops. Other files test these further ones:

export, a frozen batch, no proposals: export/test_onnx_file.py and export/test_predictor.py
no objects on one rank: examples/test_train.py
paste memory: test_instances.py
strides and slivers: test_sampling.py
"""

import math

import pytest
import torch
from support.cases import arguments, run
from support.commands import assert_succeeded, python

from roihead import ops

POOLERS = [ops.roi_align, ops.roi_pool, ops.ps_roi_align, ops.ps_roi_pool, ops.roi_crop]
each_pooler = pytest.mark.parametrize("pool", POOLERS)


@each_pooler
def test_a_bad_index_is_named(pool):
    with pytest.raises(RuntimeError, match="box 0 has image index 1, but the batch size is 1"):
        pool(torch.ones(1, 4, 6, 6), torch.tensor([[1.0, 0, 0, 4, 4]]), 2)


@pytest.mark.parametrize("op", ["roi_pool_backward", "pyramid_roi_align_backward", "affine_crop_theta_backward"])
def test_a_gradient_must_have_the_pooled_size(op):
    inputs = arguments(op)
    with pytest.raises(RuntimeError, match="pooled_grad must have shape"):
        run(op, inputs | {"pooled_grad": inputs["pooled_grad"][..., :0]}, torch.device("cpu"))


@each_pooler
def test_boxes_without_an_index_are_named(pool):
    with pytest.raises(ValueError, match=r"boxes must be \[K, 5\] with the image's index first"):
        pool(torch.ones(1, 4, 6, 6), torch.zeros(3, 4), 2)


@each_pooler
def test_a_nan_box_pools_to_zeros_and_leaves_the_others(pool, device):
    maps = torch.rand(1, 4, 6, 6, device=device)
    boxes = torch.tensor([[0, 0, 4, 4], [0, math.nan, 4, 4]], device=device)
    alone = pool(maps, [boxes[:1]], 2)
    torch.testing.assert_close(pool(maps, [boxes], 2), torch.cat([alone, torch.zeros_like(alone)]))


@each_pooler
def test_a_map_of_no_width_pools_to_zeros_and_gets_an_empty_gradient(pool, device):
    maps = torch.ones(2, 4, 6, 0, device=device, requires_grad=True)  # null data, and strides that are not zero
    pooled = pool(maps, torch.tensor([[1.0, 0, 0, 4, 4]], device=device), 2)
    assert not pooled.any()
    assert torch.autograd.grad(pooled.sum(), maps)[0].shape == maps.shape


@pytest.mark.not_emulated
@each_pooler
def test_offsets_pass_two_billion(pool, device):
    maps = torch.empty(2049, 1, 1024, 1024, dtype=torch.float16, device=device)  # of which only the last is touched
    maps[-1].uniform_()
    box = torch.tensor([[2048.0, 900, 900, 1000, 1000]], device=device)
    torch.testing.assert_close(pool(maps, box, 1), pool(maps[-1:].clone(), [box[:, 1:]], 1), rtol=0, atol=0)


@each_pooler
def test_half_features_are_summed_in_fp32(pool, device):
    ones = torch.ones(1, 1, 64, 64, dtype=torch.float16, device=device)
    box = torch.tensor([[0.0, 0, 0, 64, 64]], device=device)
    assert pool(ones, box, 1).item() == 1


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize(("pool", "expected"), [(ops.roi_align, 2.3), (ops.ps_roi_align, 1.8), (ops.roi_crop, 1.8)])
def test_fp32_boxes_keep_their_precision_beside_half_features(pool, expected, dtype, device):
    ramp = (torch.arange(1100.0, device=device) - 1000).to(dtype).expand(1, 1, 4, 1100)
    box = torch.tensor([[0, 1001.3, 1, 1003.3, 3]], device=device)
    assert pool(ramp, box, 1).item() == pytest.approx(expected, abs=0.01)


def test_the_same_box_twice_in_a_high_class_under_bfloat16(device):
    boxes = torch.tensor([[10, 10, 42, 42]] * 2, dtype=torch.bfloat16, device=device)
    with torch.autocast(device.type, torch.bfloat16):
        assert ops.batched_nms(boxes, boxes[:, 0], torch.tensor([30, 30], device=device), 0.5).tolist() == [0]


def test_max_mode_interpolates_first(device):
    box = torch.tensor([[0.0, 0, 0, 1, 1]], device=device)  # one sample, midway between four pixels
    assert ops.roi_align(torch.ones(1, 1, 2, 2, device=device), box, 1, sampling_ratio=1, mode="max").item() == 1


@pytest.mark.not_emulated
def test_nms_has_no_hidden_cap(device):
    axis = torch.arange(80.0, device=device) * 2
    corners = torch.cartesian_prod(axis, axis)
    assert len(ops.nms(torch.cat([corners, corners + 1], dim=1), torch.rand(6400, device=device), 0.1)) == 6400


def test_a_scripted_file_loads_after_one_step(tmp_path):
    """Opening the library is all that a C++ program has to do, and all that this one does."""
    torch.jit.script(ops.RoIPool(1, 1.0)).save(tmp_path / "pool.pt")
    load = "import torch; {}; assert torch.jit.load(sys.argv[1])(torch.ones(1, 1, 2, 2), torch.zeros(1, 5)).item() == 1"
    assert "Unknown builtin op" in python(load.format("pass"), tmp_path / "pool.pt").stderr
    for step in ("import roihead.ops", "import ctypes, roihead; ctypes.CDLL(roihead.library_path('torch'))"):
        assert_succeeded(python(load.format(step), tmp_path / "pool.pt"))
