"""Each op against its reference implementation, and the rules that every op keeps."""

import copy

import pytest
import torch
from support import cases, op_inputs
from support.cases import arguments, assert_agree, each_case, each_op, map_tensors, run, run_reference, tensors_of
from support.op_inputs.tensors import in_layout, with_non_finite

from roihead._table import op_table


def assert_identical(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.every_order
@each_case()
def test_equals_its_reference_and_leaves_its_inputs_alone(op, case, device, on_gpu):
    inputs = arguments(op, case)
    moved = map_tensors(lambda tensor: cases.move(tensor, device), inputs)
    before = copy.deepcopy(tensors_of(op, moved))
    outputs = run(op, moved, device)
    assert_agree(outputs, run_reference(op, inputs, on_gpu))
    assert all(output.is_contiguous() for output in outputs)
    assert_identical(tensors_of(op, moved), before)


@pytest.mark.parametrize("op", [op.name for op in op_table().values() if op.offers_channels_last])
def test_channels_last_changes_only_the_layout(op, device):
    inputs = arguments(op)
    outputs = run(op, inputs, device, channels_last=True)
    assert all(output.is_contiguous(memory_format=torch.channels_last) for output in outputs)
    assert_identical(outputs, run(op, inputs, device))


@each_op()
def test_reads_inputs_through_their_strides(op, device):
    inputs = arguments(op)
    strided = map_tensors(lambda tensor: in_layout(tensor, "strided"), inputs)
    assert_identical(run(op, strided, device), run(op, inputs, device))


@each_op()
def test_result_depends_on_neither_threads_nor_earlier_calls(op, device):
    inputs = arguments(op)
    threads = torch.get_num_threads()
    _, options_by_case = op_inputs.CASES[op]
    other_cases = list(options_by_case)[1:]
    expected = run(op, inputs, device)
    try:
        for count, other_case in zip((1, 3), other_cases, strict=False):
            torch.set_num_threads(count)
            run(op, arguments(op, other_case), device)
            assert_identical(run(op, inputs, device), expected)
    finally:
        torch.set_num_threads(threads)


@each_op()
@pytest.mark.parametrize("seed", range(3))
def test_any_float_gives_outputs_of_the_same_shapes(op, seed, device):
    inputs = arguments(op)
    expected = [output.shape for output in run(op, inputs, device)]
    torch.manual_seed(seed)

    def with_extreme_values(tensor):
        if not tensor.is_floating_point():
            return tensor
        extreme = torch.randn(tensor.shape) * 10 ** (40 * torch.rand(tensor.shape) ** 2)
        return with_non_finite(torch.where(torch.rand(tensor.shape) < 0.4, extreme, tensor))

    inputs = map_tensors(with_extreme_values, inputs)
    if "sampling_ratio" in inputs:
        inputs["sampling_ratio"] = seed
    assert [output.shape for output in run(op, inputs, device)] == expected


@each_op()
def test_wrong_ranks_and_dtypes_are_refused_by_name(op, device):
    inputs = arguments(op)
    for port in op_table()[op].inputs:
        port_input = {port.name: inputs[port.name]}
        with pytest.raises(RuntimeError, match=f"roihead::{op}: {port.name} must have the"):
            run(op, inputs | map_tensors(lambda tensor: tensor[None], port_input), device)
        with pytest.raises(RuntimeError, match=f"roihead::{op}: {port.name} must be"):
            run(op, inputs | map_tensors(lambda tensor: tensor.to(torch.int16), port_input), device)


@each_op()
def test_every_op_has_an_empty_case(op):
    """The comparison with the reference then shows that it gives empty or zero outputs, and zero gradients."""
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
    inputs = arguments(op)
    is_of_first_image = inputs["image_index"] == 0
    factor = 3 if op_table()[op].quantised else 1e6

    def scale_other_images(features):
        return torch.cat([features[:1], features[1:] * factor])

    changed = inputs | map_tensors(scale_other_images, {"features": inputs["features"]})
    if "pooled_grad" in inputs:
        changed["pooled_grad"] = torch.where(is_of_first_image[:, None, None, None], inputs["pooled_grad"], 1e6)

    def results_of_first_image(call):
        has_a_row_per_image = op_table()[op].outputs[0].name.startswith("feature")
        index = 0 if has_a_row_per_image else is_of_first_image
        return [output[index] for output in run(op, call, device)]

    assert_identical(results_of_first_image(changed), results_of_first_image(inputs))
