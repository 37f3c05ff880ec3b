"""RoIAlign over a pyramid: by hand, and against torchvision."""

import pytest
import torch
from support.op_inputs.tensors import in_layout, random_boxes

from roihead.ops import MultiScaleRoIAlign, Preset, PyramidRoIAlign, pyramid_roi_align


def pool_one_map(image, boxes, size, device, index=None, **options):
    boxes = torch.as_tensor(boxes, dtype=torch.float32, device=device)
    index = torch.tensor(index or [0] * len(boxes), device=device)
    return pyramid_roi_align([image.to(device)], boxes, index, size, [1.0], [], **options).cpu()


@pytest.mark.parametrize(("aligned", "expected"), [(False, [3.0, 5.0]), (True, [2.5, 4.5])])
def test_a_ramp_pools_to_the_centres_of_the_bins(aligned, expected, device):
    ramp = torch.arange(8.0).expand(1, 1, 8, 8)
    assert pool_one_map(ramp, [[2, 2, 6, 6]], [1, 2], device, aligned=aligned).flatten().tolist() == expected


def test_half_features_are_summed_in_fp32(device):
    ones = torch.ones(1, 1, 64, 64, dtype=torch.float16)
    assert pool_one_map(ones, [[0, 0, 64, 64]], [1, 1], device, sampling_ratio=0).item() == 1


def test_a_huge_box_costs_no_more_than_the_map_and_keeps_its_average(device):
    pooled = pool_one_map(
        torch.ones(1, 1, 9, 9), [[-5e3, -5e3, 5e3, 5e3], [-1e30, -1e30, 1e30, 1e30]], [1, 1], device, sampling_ratio=0
    )
    assert pooled.flatten().tolist() == pytest.approx([10 * 10 / 1e8, 0], rel=1e-4)


@pytest.mark.parametrize("index", [1, -1, 2**40])
def test_an_image_index_out_of_range(index, device, on_gpu):
    def pool():
        return pool_one_map(torch.ones(1, 1, 4, 4), [[0, 0, 2, 2]] * 2, [1, 1], device, index=[0, index])

    if on_gpu:
        assert pool().flatten().tolist() == [1, 0]
    else:
        with pytest.raises(RuntimeError, match=f"box 1 has image index {index}, but the batch size is 1"):
            pool()


def test_an_expanded_image_sums_its_gradients_into_the_base(device):
    image = torch.randn(3, 9, 11, device=device, requires_grad=True)
    boxes = random_boxes(6, 9, 11)
    batch = image.expand(6, -1, -1, -1)
    results = [pool_one_map(maps, boxes, [2, 2], device, index=list(range(6))) for maps in (batch, batch.clone())]
    torch.testing.assert_close(*results)
    torch.testing.assert_close(*(torch.autograd.grad(result.square().sum(), image) for result in results))


def test_limits_are_refused_by_name(device):
    with pytest.raises(RuntimeError, match=r"output_height is 5000, outside its limits of 1 to 4096"):
        pool_one_map(torch.ones(1, 1, 4, 4), [[0, 0, 2, 2]], [5000, 1], device)
    maps = [torch.ones(1, 1, 2, 2, device=device)] * 9
    boxes = torch.zeros(1, 4, device=device)
    with pytest.raises(RuntimeError, match="got 9 feature maps, and the limit is 8"):
        pyramid_roi_align(maps, boxes, boxes[:, 0].int(), [1, 1], [1.0] * 9, [])


def test_maps_that_are_not_an_octave_apart_leave_no_box_out(device):
    maps = [torch.full((1, 1, 2048 // stride, 8), float(stride), device=device) for stride in (4, 16)]
    boxes = torch.tensor([[0, 0, 8, side * side / 8] for side in (50.0, 111.0, 113.0)], device=device)
    assert PyramidRoIAlign(1, (4, 16))(maps, boxes, boxes[:, 0].int()).flatten().tolist() == [4, 4, 16]


@pytest.mark.may_skip
@pytest.mark.not_emulated
class TestAgainstTorchvision:
    @pytest.fixture
    def torchvision_ops(self):
        return pytest.importorskip("torchvision.ops", reason="needs torchvision")

    @pytest.mark.parametrize("layout", ["contiguous", "channels_last"])
    @pytest.mark.parametrize(
        ("names", "size", "ratio"), [("0123", 7, 2), ("3210", (3, 5), -1), ("1", 4, 1), ("02", 2, 2), ("12x", 14, 0)]
    )
    @pytest.mark.parametrize("script", [False, True])
    def test_results_and_gradients(self, torchvision_ops, names, size, ratio, layout, script, device):
        maps = {str(i): in_layout(torch.randn(2, 8, 64 >> i, 80 >> i), layout).requires_grad_() for i in range(4)}
        boxes = [random_boxes(count, 256, 320, 8, 0.1) for count in (30, 11)]
        shapes = [(250, 300), (230, 320)]
        options = {"featmap_names": list(names), "output_size": size, "sampling_ratio": ratio, "canonical_scale": 100}
        ours = MultiScaleRoIAlign(**options)
        if script:
            ours = torch.jit.script(ours)
        pooled = ours(
            {name: level.to(device) for name, level in maps.items()},
            [image_boxes.to(device) for image_boxes in boxes],
            shapes,
        ).cpu()
        expected = torchvision_ops.MultiScaleRoIAlign(**options)(maps, boxes, shapes)
        torch.testing.assert_close(pooled, expected, rtol=1e-5, atol=2e-5)
        grad = torch.randn_like(expected)
        our_grads = torch.autograd.grad(pooled, list(maps.values()), grad, materialize_grads=True)
        their_grads = torch.autograd.grad(expected, list(maps.values()), grad, materialize_grads=True)
        torch.testing.assert_close(our_grads, their_grads, rtol=1e-5, atol=1e-4)

    @pytest.mark.parametrize("scale", [224, 64, 100])
    def test_levels_change_at_the_same_float(self, torchvision_ops, scale):
        mapper = torchvision_ops.poolers.LevelMapper(0, 9, canonical_scale=scale)
        for level in range(1, 9):
            area = torch.tensor(Preset(canonical_scale=scale).level_area(level))
            boxes = torch.tensor([[0, 0, 1, area.nextafter(torch.tensor(0.0))], [0, 0, 1, area]])
            assert mapper([boxes]).tolist() == [level - 1, level]


@pytest.mark.not_emulated
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize(("dtype", "channels"), [(torch.float32, 300), (torch.bfloat16, 259)])
def test_an_output_too_large_for_the_caches_equals_its_parts(layout, dtype, channels, device):
    image = torch.randn(1, channels, 9, 11).to(dtype, memory_format=layout)
    boxes = random_boxes(700, 9, 11, smallest=1)
    parts = [pool_one_map(image.contiguous(), part, [7, 7], device) for part in boxes.split(100)]
    assert torch.equal(pool_one_map(image, boxes, [7, 7], device), torch.cat(parts))
