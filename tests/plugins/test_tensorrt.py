"""Takes each plugin through its life in TensorRT, with the emulated kernels behind it."""

import itertools

import numpy as np
import pytest
import torch
from support import cases, op_inputs
from support.cases import arguments, as_deployed, assert_agree, each_op, split, twin
from support.plugins import DTYPES, FORMATS, TYPES, CppPlugin, Desc, PythonPlugin, describe, fields_of

from roihead._table import op_table

pytestmark = pytest.mark.emulated_only

FEATURE_FORMATS = {("FLOAT", "LINEAR"), ("FLOAT", "HWC"), *itertools.product(("HALF", "BF16"), ("LINEAR", "HWC8"))}
each_kind = pytest.mark.parametrize("kind", [CppPlugin, PythonPlugin])


def accepted_formats(plugin, shapes, input_count, chosen=()):
    """Every full combination that the plugin accepts, found one tensor at a time as the builder does."""
    if len(chosen) == len(shapes):
        yield list(chosen)
        return
    for type_name, format_name in itertools.product(TYPES, FORMATS):
        attempt = [*chosen, Desc(shapes[len(chosen)], type_name, format_name)]
        if plugin.supports(attempt, input_count):
            yield from accepted_formats(plugin, shapes, input_count, attempt)


def in_format(tensor, desc):
    if desc.format == "LINEAR":
        return tensor.contiguous()
    padding = -tensor.size(1) % 8 if desc.format == "HWC8" else 0
    return torch.nn.functional.pad(tensor.permute(0, 2, 3, 1), (0, padding), value=torch.nan).contiguous()


def enqueue(plugin, op, given, formats, workspace_bytes):
    given = as_deployed(op, given, features=())
    leader = op_table()[op].features_index()
    if leader is not None:
        names = [port.name for port in op_table()[op].inputs if port.role == "features"]
        given |= cases.map_tensors(lambda t: t.to(DTYPES[formats[leader].type]), {name: given[name] for name in names})
    tensors = split(op, given)[0]
    inputs = [desc._replace(shape=tuple(tensor.shape)) for desc, tensor in zip(formats, tensors, strict=False)]
    outputs = plugin.describe_outputs(inputs)
    assert [(desc.type, desc.format) for desc in outputs] == [
        (desc.type, desc.format) for desc in formats[len(inputs) :]
    ]
    buffers = [in_format(tensor, desc) for tensor, desc in zip(tensors, inputs, strict=True)]
    results = [torch.full(desc.shape, 77).to(DTYPES[desc.type]) for desc in outputs]
    workspace = torch.full([workspace_bytes], 0xFF, dtype=torch.uint8)
    plugin.enqueue(inputs, outputs, [tensor.data_ptr() for tensor in buffers + results], workspace.data_ptr())
    assert_agree(results, twin(op, given, on_gpu=True))


@each_op(deployable=True)
@pytest.mark.parametrize(("builder", "loader"), list(itertools.product([CppPlugin, PythonPlugin], repeat=2)))
def test_build_serialise_load_and_enqueue_in_every_format(op, builder, loader):
    make, _ = op_inputs.CASES[op]
    calls = [make(**options) for options in op_inputs.CHANGING_SHAPES[op]]
    built = builder.create(op, fields_of(op, calls[0])).clone()
    inputs = describe(split(op, as_deployed(op, calls[0]))[0])
    shapes = [desc.shape for desc in inputs + built.describe_outputs(inputs)]
    combinations = list(accepted_formats(built, shapes, len(inputs)))
    leader = op_table()[op].features_index()
    if leader is None:
        assert len(combinations) == 1
    else:
        expected = {("INT8", "LINEAR")} if op_table()[op].quantised else FEATURE_FORMATS
        assert sorted(formats[leader][1:] for formats in combinations) == sorted(expected)

    stored = built.fields()
    np.testing.assert_equal(stored, fields_of(op, calls[0]))
    for formats in combinations:
        workspace_bytes = built.configure(formats[: len(inputs)], formats[len(inputs) :])
        plugin = loader.create(op, stored, at_runtime=True).attach()
        for given in calls:
            enqueue(plugin, op, given, formats, workspace_bytes)


@each_op(deployable=True)
def test_both_kinds_declare_the_same_fields(op):
    expected = {a.name: "float32" if a.is_float else "int64" for a in op_table()[op].attributes}
    assert CppPlugin.field_types(op) == PythonPlugin.field_types(op) == expected


@each_kind
@pytest.mark.parametrize(
    "change", [{"output_height": []}, {"output_height": [0]}, {"aligned": [1, 1]}, {"aligned": [0.5]}]
)
def test_bad_fields_are_refused(kind, change):
    fields = fields_of("pyramid_roi_align", arguments("pyramid_roi_align"))
    fields |= {name: np.array(values, np.float32 if values == [0.5] else np.int64) for name, values in change.items()}
    with pytest.raises(ValueError, match=r"not created|output_height|aligned"):
        kind.create("pyramid_roi_align", fields)


@each_kind
def test_mismatched_shapes_are_refused_when_configured(kind):
    given = arguments("detections")
    plugin, inputs = kind.create("detections", fields_of("detections", given)), describe(split("detections", given)[0])
    outputs = plugin.describe_outputs(inputs)
    inputs[4] = inputs[4]._replace(shape=(2, 111, 7))
    with pytest.raises(ValueError, match=r"configure failed|deltas must have"):
        plugin.configure(inputs, outputs)


@each_kind
def test_shapes_whose_strides_would_overflow_are_refused(kind):
    given = arguments("roi_pool")
    plugin, inputs = kind.create("roi_pool", fields_of("roi_pool", given)), describe(split("roi_pool", given)[0])
    outputs = plugin.describe_outputs(inputs)
    inputs[-1] = inputs[-1]._replace(shape=(2**31 - 1,) * 4)
    with pytest.raises(ValueError, match=r"configure failed|limit"):
        plugin.configure(inputs, outputs)


@each_kind
def test_a_field_that_is_left_out_gets_its_default(kind):
    inputs = describe(split("multiclass_nms", arguments("multiclass_nms"))[0])
    assert kind.create("multiclass_nms", {}).describe_outputs(inputs)[0].shape[1:] == (100, 4)
