"""Runs the cases of op_inputs, and compares them with the twins. Every runtime's tests use these."""

import functools
import zlib

import pytest
import torch

from roihead import reference
from roihead._table import op_table
from roihead.ops._library import dtype_name

from .op_inputs import CASES

# For each backward op: its forward op, and the input whose gradient it gives.
FORWARDS = {own.op: (op.name, own.input) for op in op_table().values() for own in op.backward}


def arguments(op, case=None):
    """The arguments of one of an op's cases, by default its first."""
    make, options = CASES[op]
    case = case or next(iter(options))
    torch.manual_seed(zlib.crc32(case.encode()))
    return make(**options[case])


def each_op(deployable=False):
    return pytest.mark.parametrize("op", [op.name for op in op_table().values() if op.deployable or not deployable])


def each_case(deployable=False):
    """Parametrises over the table, so that an op without cases fails at collection."""
    ops = [op.name for op in op_table().values() if op.deployable or not deployable]
    return pytest.mark.parametrize(("op", "case"), [(op, case) for op in ops for case in CASES[op][1]])


def map_tensors(function, given):
    def convert(value):
        if isinstance(value, list):
            return [convert(item) for item in value]
        return function(value) if isinstance(value, torch.Tensor) else value

    return {name: convert(value) for name, value in given.items()}


def tensors_of(op, given):
    return split(op, given)[0]


def as_list(result):
    return list(result) if isinstance(result, tuple | list) else [result]


def move(tensor, device):
    """Keeps the strides and the offset, which `to` would tidy."""
    if tensor.device == device:
        return tensor
    storage = tensor.new_empty(0).set_(tensor.untyped_storage()).to(device)
    return storage.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset()).requires_grad_(
        tensor.requires_grad
    )


def schema_arguments(op, given, device, channels_last=False):
    extra = [channels_last] if op_table()[op].offers_channels_last else []
    return (*map_tensors(functools.partial(move, device=device), given).values(), *extra)


def run(op, given, device, channels_last=False):
    """Calls the op in torch on `device`. Returns a list of its outputs, on the CPU."""
    outputs = getattr(torch.ops.roihead, op)(*schema_arguments(op, given, device, channels_last))
    return [output.cpu() for output in as_list(outputs)]


def twin(op, given, on_gpu=False):
    if op in FORWARDS:
        given, (forward, name) = dict(given), FORWARDS[op]
        grad = given.pop(op_table()[op].inputs[-2].name)
        wide = torch.promote_types(grad.dtype, torch.float32)
        given |= map_tensors(
            lambda x: x.detach().to(x.dtype if name == "features" else wide).requires_grad_(), {name: given[name]}
        )
        return list(torch.autograd.grad(twin(forward, given), as_list(given[name]), grad))
    bounded = any(dimension.bound for port in op_table()[op].outputs for dimension in port.shape)
    return as_list(getattr(reference, op)(**given, **({"all_rows": on_gpu} if bounded else {})))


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
            ours, theirs, atol = ours.int(), theirs.int(), 1
            assert (ours != theirs).sum() <= 2 + theirs.numel() / 100
        torch.testing.assert_close(ours, theirs, rtol=rtol, atol=atol)


def as_deployed(op, given, features=(torch.float16, torch.float32, torch.float64)):
    """The case with the dtypes that ONNX and TensorRT take. Features of a dtype not listed become float32."""
    given = dict(given)
    for port in op_table()[op].inputs:

        def cast(tensor, port=port):
            own = dtype_name(tensor.dtype if tensor.dtype in (*features, *BYTES) else torch.float32)
            return tensor.to(getattr(torch, port.deployed_dtype(own)))

        given |= map_tensors(cast, {port.name: given[port.name]})
    return given


def split(op, given):
    """The op's tensors, with a list's spread out, and its attributes' values."""
    return op_table()[op].split(list(given.values()))
