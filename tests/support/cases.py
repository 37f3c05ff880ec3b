"""Runs the cases of op_inputs, and compares them with the reference implementations, for every runtime's tests."""

import functools
import zlib

import pytest
import torch

from roihead import reference
from roihead._table import op_table
from roihead.ops._library import dtype_name

from .op_inputs import CASES

# For each backward op: its forward op, and the input whose gradient it gives.
FORWARDS = {backward.op: (op.name, backward.input) for op in op_table().values() for backward in op.backward}


def arguments(op, case=None):
    """Returns the arguments, by name, of one of an op's cases, by default its first."""
    make, options = CASES[op]
    case = case or next(iter(options))
    torch.manual_seed(zlib.crc32(case.encode()))
    return make(**options[case])


def _op_names(only_deployable):
    return [op.name for op in op_table().values() if op.deployable or not only_deployable]


def each_op(deployable=False):
    return pytest.mark.parametrize("op", _op_names(deployable))


def each_case(deployable=False):
    """Parametrises over the table, so that an op without cases fails at collection."""
    pairs = []
    for op in _op_names(deployable):
        _, options_by_case = CASES[op]
        pairs.extend((op, case) for case in options_by_case)
    return pytest.mark.parametrize(("op", "case"), pairs)


def map_tensors(function, inputs):
    """Returns the arguments with `function` applied to each tensor, those in lists included."""

    def convert(value):
        if isinstance(value, list):
            return [convert(item) for item in value]
        return function(value) if isinstance(value, torch.Tensor) else value

    return {name: convert(value) for name, value in inputs.items()}


def tensors_of(op, inputs):
    tensors, _ = split(op, inputs)
    return tensors


def as_list(result):
    return list(result) if isinstance(result, tuple | list) else [result]


def move(tensor, device):
    """Moves a tensor to `device` with its strides and offset, which `to` would not keep."""
    if tensor.device == device:
        return tensor
    storage = tensor.new_empty(0).set_(tensor.untyped_storage()).to(device)
    moved = storage.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
    return moved.requires_grad_(tensor.requires_grad)


def schema_arguments(op, inputs, device, channels_last=False):
    """Returns the positional arguments of the op in torch, on `device`."""
    positional = list(map_tensors(functools.partial(move, device=device), inputs).values())
    if op_table()[op].offers_channels_last:
        positional.append(channels_last)
    return tuple(positional)


def run(op, inputs, device, channels_last=False):
    """Calls the op in torch on `device`. Returns a list of its outputs, on the CPU."""
    outputs = getattr(torch.ops.roihead, op)(*schema_arguments(op, inputs, device, channels_last))
    return [output.cpu() for output in as_list(outputs)]


def run_reference(op, inputs, on_gpu=False):
    """Returns a list of the outputs of the op's reference implementation."""
    if op in FORWARDS:
        return _reference_gradients(op, inputs)
    function = getattr(reference, op)
    has_bounded_size = any(dimension.bound for port in op_table()[op].outputs for dimension in port.shape)
    if has_bounded_size:
        return as_list(function(**inputs, all_rows=on_gpu))
    return as_list(function(**inputs))


def _reference_gradients(backward_op, inputs):
    """Computes a backward op's outputs by autograd through the forward op's reference implementation."""
    forward_op, input_name = FORWARDS[backward_op]
    forward_arguments = dict(inputs)
    output_grad = forward_arguments.pop(op_table()[backward_op].inputs[-2].name)

    def as_leaf(tensor):
        # Only the features' gradient may have a half type.
        dtype = tensor.dtype if input_name == "features" else torch.promote_types(output_grad.dtype, torch.float32)
        return tensor.detach().to(dtype).requires_grad_()

    forward_arguments |= map_tensors(as_leaf, {input_name: inputs[input_name]})
    leaves = as_list(forward_arguments[input_name])
    return list(torch.autograd.grad(run_reference(forward_op, forward_arguments), leaves, output_grad))


# As (rtol, atol). The half types may differ by a unit in the last place.
TOLERANCES = {
    torch.float16: (1e-3, 1e-4),
    torch.bfloat16: (8e-3, 1e-4),
    torch.float32: (1e-5, 5e-5),
    torch.float64: (0, 1e-11),
}
BYTES = torch.int8, torch.uint8


def assert_agree(actual, expected):
    assert len(actual) == len(expected)
    for ours, theirs in zip(actual, expected, strict=True):
        rtol, atol = TOLERANCES.get(theirs.dtype, (0, 0))
        if ours.dtype == theirs.dtype and theirs.dtype in BYTES:  # a value that lies halfway may round either way
            ours = ours.int()
            theirs = theirs.int()
            atol = 1
            assert (ours != theirs).sum() <= 2 + theirs.numel() / 100
        torch.testing.assert_close(ours, theirs, rtol=rtol, atol=atol)


def as_deployed(op, inputs, features=(torch.float16, torch.float32, torch.float64)):
    """Returns the case with the dtypes that ONNX and TensorRT take. Features of a dtype not listed become float32."""
    inputs = dict(inputs)
    for port in op_table()[op].inputs:

        def cast(tensor, port=port):
            features_dtype = dtype_name(tensor.dtype if tensor.dtype in (*features, *BYTES) else torch.float32)
            return tensor.to(getattr(torch, port.deployed_dtype(features_dtype)))

        inputs |= map_tensors(cast, {port.name: inputs[port.name]})
    return inputs


def split(op, inputs):
    """Returns the op's tensors, as one flat list, and its attributes' values."""
    return op_table()[op].split(list(inputs.values()))
