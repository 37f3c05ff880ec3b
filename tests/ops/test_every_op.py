"""Each op against its twin, and the rules that every op keeps."""

import copy

import pytest
import torch
from support import cases, op_inputs
from support.cases import arguments, assert_agree, each_case, each_op, map_tensors, run, tensors_of, twin
from support.op_inputs.tensors import laid_out, spoil

from roihead._table import op_table


def assert_identical(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.every_order
@each_case()
def test_equals_its_twin_and_leaves_its_inputs_alone(op, case, device, on_gpu):
    given = arguments(op, case)
    moved = map_tensors(lambda tensor: cases.move(tensor, device), given)
    before = copy.deepcopy(tensors_of(op, moved))
    outputs = run(op, moved, device)
    assert_agree(outputs, twin(op, given, on_gpu))
    assert all(output.is_contiguous() for output in outputs)
    assert_identical(tensors_of(op, moved), before)


@pytest.mark.parametrize("op", [op.name for op in op_table().values() if op.offers_channels_last])
def test_channels_last_changes_only_the_layout(op, device):
    given = arguments(op)
    outputs = run(op, given, device, channels_last=True)
    assert all(output.is_contiguous(memory_format=torch.channels_last) for output in outputs)
    assert_identical(outputs, run(op, given, device))


@each_op()
def test_reads_inputs_through_their_strides(op, device):
    given = arguments(op)
    strided = map_tensors(lambda tensor: laid_out(tensor, "strided"), given)
    assert_identical(run(op, strided, device), run(op, given, device))


@each_op()
def test_result_depends_on_neither_threads_nor_earlier_calls(op, device):
    given, threads = arguments(op), torch.get_num_threads()
    expected = run(op, given, device)
    try:
        for count, other in zip((1, 3), list(op_inputs.CASES[op][1])[1:], strict=False):
            torch.set_num_threads(count)
            run(op, arguments(op, other), device)
            assert_identical(run(op, given, device), expected)
    finally:
        torch.set_num_threads(threads)


@each_op()
@pytest.mark.parametrize("seed", range(3))
def test_any_float_gives_outputs_of_the_usual_shapes(op, seed, device):
    given = arguments(op)
    expected = [output.shape for output in run(op, given, device)]
    torch.manual_seed(seed)

    def wild(tensor):
        if not tensor.is_floating_point():
            return tensor
        extreme = torch.randn(tensor.shape) * 10 ** (40 * torch.rand(tensor.shape) ** 2)
        return spoil(torch.where(torch.rand(tensor.shape) < 0.4, extreme, tensor))

    given = map_tensors(wild, given)
    if "sampling_ratio" in given:
        given["sampling_ratio"] = seed
    assert [output.shape for output in run(op, given, device)] == expected


@each_op()
def test_wrong_ranks_and_dtypes_are_refused_by_name(op, device):
    given = arguments(op)
    for port in op_table()[op].inputs:
        one = {port.name: given[port.name]}
        with pytest.raises(RuntimeError, match=f"roihead::{op}: {port.name} must have the"):
            run(op, given | map_tensors(lambda tensor: tensor[None], one), device)
        with pytest.raises(RuntimeError, match=f"roihead::{op}: {port.name} must be"):
            run(op, given | map_tensors(lambda tensor: tensor.to(torch.int16), one), device)


@each_op()
def test_every_op_has_an_empty_case(op):
    """The twins' test then shows that it gives empty or zero outputs, and zero gradients."""
    empty = [
        case
        for case in op_inputs.CASES[op][1]
        if any(0 in tensor.shape for tensor in tensors_of(op, arguments(op, case)))
    ]
    assert empty


@each_op()
def test_a_dimension_past_the_limit_is_refused_by_name(op, device):
    moved = list(cases.schema_arguments(op, arguments(op), device))
    moved[0] = moved[0][:1].expand(2**31, *moved[0].shape[1:])
    with pytest.raises(RuntimeError, match="the limit for a dimension is 2147483647"):
        getattr(torch.ops.roihead, op)(*moved)


@pytest.mark.parametrize("op", [op.name for op in op_table().values() if op.input(1).name == "image_index"])
def test_an_image_does_not_depend_on_the_others(op, device):
    given = arguments(op)
    others = given["image_index"] != 0
    factor = 3 if op_table()[op].quantised else 1e6
    changed = given | map_tensors(lambda x: torch.cat([x[:1], x[1:] * factor]), {"features": given["features"]})
    if "pooled_grad" in given:
        changed["pooled_grad"] = torch.where(others[:, None, None, None], 1e6, given["pooled_grad"])
    own = 0 if op_table()[op].outputs[0].name.startswith("feature") else ~others
    assert_identical(*([output[own] for output in run(op, call, device)] for call in (changed, given)))
