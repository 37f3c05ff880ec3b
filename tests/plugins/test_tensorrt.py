"""Takes each plugin through its life in TensorRT, with the emulated kernels behind it."""

import itertools

import numpy as np
import pytest
import torch
from support import cases, op_inputs
from support.cases import arguments, as_deployed, assert_agree, each_op, run_reference, split
from support.plugins import DTYPES, FORMATS, TYPES, CppPlugin, Desc, PythonPlugin, describe, fields_of

from roihead._table import op_table

pytestmark = pytest.mark.emulated_only

FEATURE_FORMATS = [
    ("FLOAT", "LINEAR"),
    ("FLOAT", "HWC"),
    ("HALF", "LINEAR"),
    ("HALF", "HWC8"),
    ("BF16", "LINEAR"),
    ("BF16", "HWC8"),
]
each_plugin_class = pytest.mark.parametrize("plugin_class", [CppPlugin, PythonPlugin])


def accepted_formats(plugin, shapes, input_count, chosen=()):
    """Yields every combination that the plugin accepts, choosing one tensor at a time as the builder does."""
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


def enqueue(plugin, op, op_arguments, formats, workspace_bytes):
    op_arguments = as_deployed(op, op_arguments, features=())
    features_index = op_table()[op].features_index()
    if features_index is not None:
        names = [port.name for port in op_table()[op].inputs if port.role == "features"]
        features = {name: op_arguments[name] for name in names}
        dtype = DTYPES[formats[features_index].type]
        op_arguments |= cases.map_tensors(lambda tensor: tensor.to(dtype), features)
    tensors = split(op, op_arguments)[0]
    inputs = [desc._replace(shape=tuple(tensor.shape)) for desc, tensor in zip(formats, tensors, strict=False)]
    outputs = plugin.describe_outputs(inputs)
    assert [(desc.type, desc.format) for desc in outputs] == [
        (desc.type, desc.format) for desc in formats[len(inputs) :]
    ]
    buffers = [in_format(tensor, desc) for tensor, desc in zip(tensors, inputs, strict=True)]
    results = [torch.full(desc.shape, 77).to(DTYPES[desc.type]) for desc in outputs]
    workspace = torch.full([workspace_bytes], 0xFF, dtype=torch.uint8)
    plugin.enqueue(inputs, outputs, [tensor.data_ptr() for tensor in buffers + results], workspace.data_ptr())
    assert_agree(results, run_reference(op, op_arguments, on_gpu=True))


@each_op(deployable=True)
@pytest.mark.parametrize(("builder", "loader"), list(itertools.product([CppPlugin, PythonPlugin], repeat=2)))
def test_build_serialise_load_and_enqueue_in_every_format(op, builder, loader):
    make, _ = op_inputs.CASES[op]
    calls = [make(**options) for options in op_inputs.CHANGING_SHAPES[op]]
    built = builder.create(op, fields_of(op, calls[0])).clone()
    inputs = describe(split(op, as_deployed(op, calls[0]))[0])
    shapes = [desc.shape for desc in inputs + built.describe_outputs(inputs)]
    combinations = list(accepted_formats(built, shapes, len(inputs)))
    features_index = op_table()[op].features_index()
    if features_index is None:
        assert len(combinations) == 1
    else:
        expected = [("INT8", "LINEAR")] if op_table()[op].quantised else FEATURE_FORMATS
        feature_descs = [formats[features_index] for formats in combinations]
        assert sorted((desc.type, desc.format) for desc in feature_descs) == sorted(expected)

    stored = built.fields()
    np.testing.assert_equal(stored, fields_of(op, calls[0]))
    for formats in combinations:
        workspace_bytes = built.configure(formats[: len(inputs)], formats[len(inputs) :])
        plugin = loader.create(op, stored, at_runtime=True).attach()
        for op_arguments in calls:
            enqueue(plugin, op, op_arguments, formats, workspace_bytes)


@each_op(deployable=True)
def test_both_kinds_declare_the_same_fields(op):
    expected = {field.name: "float32" if field.is_float else "int64" for field in op_table()[op].attributes}
    assert CppPlugin.field_types(op) == PythonPlugin.field_types(op) == expected


@each_plugin_class
@pytest.mark.parametrize(
    "change", [{"output_height": []}, {"output_height": [0]}, {"aligned": [1, 1]}, {"aligned": [0.5]}]
)
def test_bad_fields_are_refused(plugin_class, change):
    fields = fields_of("pyramid_roi_align", arguments("pyramid_roi_align"))
    fields |= {name: np.array(values, np.float32 if values == [0.5] else np.int64) for name, values in change.items()}
    with pytest.raises(ValueError, match=r"not created|output_height|aligned"):
        plugin_class.create("pyramid_roi_align", fields)


@each_plugin_class
def test_mismatched_shapes_are_refused_when_configured(plugin_class):
    op_arguments = arguments("detections")
    plugin = plugin_class.create("detections", fields_of("detections", op_arguments))
    inputs = describe(split("detections", op_arguments)[0])
    outputs = plugin.describe_outputs(inputs)
    inputs[4] = inputs[4]._replace(shape=(2, 111, 7))
    with pytest.raises(ValueError, match=r"configure failed|deltas must have"):
        plugin.configure(inputs, outputs)


@each_plugin_class
def test_shapes_whose_strides_would_overflow_are_refused(plugin_class):
    op_arguments = arguments("roi_pool")
    plugin = plugin_class.create("roi_pool", fields_of("roi_pool", op_arguments))
    inputs = describe(split("roi_pool", op_arguments)[0])
    outputs = plugin.describe_outputs(inputs)
    inputs[-1] = inputs[-1]._replace(shape=(2**31 - 1,) * 4)
    with pytest.raises(ValueError, match=r"configure failed|limit"):
        plugin.configure(inputs, outputs)


@each_plugin_class
def test_a_field_that_is_left_out_gets_its_default(plugin_class):
    inputs = describe(split("multiclass_nms", arguments("multiclass_nms"))[0])
    assert plugin_class.create("multiclass_nms", {}).describe_outputs(inputs)[0].shape[1:] == (100, 4)
