"""Every case of every deployable op in ONNX Runtime: through the kernel, and through the fallback body."""

import onnx
import pytest
import torch
from support.cases import arguments, as_deployed, assert_agree, each_case, run_reference, split
from support.onnx_models import one_node_model, run_session, session

from roihead import ops
from roihead.export import attach_fallbacks


@each_case(deployable=True)
def test_kernel_equals_the_reference(op, case, on_gpu):
    op_arguments = as_deployed(op, arguments(op, case))
    tensors, values = split(op, op_arguments)
    loaded = session(one_node_model(op, tensors, values), library=True)
    assert_agree(run_session(loaded, tensors), run_reference(op, op_arguments, on_gpu))


@each_case(deployable=True)
def test_fallback_body_equals_the_reference(op, case):
    op_arguments = as_deployed(op, arguments(op, case), features=(torch.float16, torch.float32))
    tensors, values = split(op, op_arguments)
    model = one_node_model(op, tensors, values, fallbacks=True)
    onnx.checker.check_model(model, full_check=True)
    assert_agree(run_session(session(model, library=False), tensors), run_reference(op, op_arguments))


def test_the_kernel_wins_over_the_body():
    tensors, values = split("pyramid_roi_align", arguments("pyramid_roi_align"))
    tensors[1][3] = 7
    loaded = session(one_node_model("pyramid_roi_align", tensors, values, fallbacks=True), library=True)
    with pytest.raises(Exception, match="box 3 has image index 7, but the batch size is 2"):
        run_session(loaded, tensors)


def test_a_node_without_an_attribute_is_refused_at_load():
    model = one_node_model("detections", *split("detections", arguments("detections")))
    attributes = model.graph.node[0].attribute
    attributes.remove(next(attribute for attribute in attributes if attribute.name == "min_size"))
    with pytest.raises(Exception, match="the attribute min_size must be given"):
        session(model, library=True)


@pytest.mark.parametrize("library", [True, False])
def test_a_node_may_leave_out_the_attributes_that_have_defaults(library):
    op_arguments = as_deployed("multiclass_nms", arguments("multiclass_nms"))
    tensors, values = split("multiclass_nms", op_arguments)
    model = one_node_model("multiclass_nms", tensors, values)
    del model.graph.node[0].attribute[:]
    attach_fallbacks(model)
    assert_agree(run_session(session(model, library), tensors), list(ops.multiclass_nms(*tensors)))


def test_an_attribute_of_the_wrong_type_does_not_get_its_default():
    model = one_node_model("multiclass_nms", *split("multiclass_nms", arguments("multiclass_nms")))
    del model.graph.node[0].attribute[:]
    model.graph.node[0].attribute.append(onnx.helper.make_attribute("sigma", 2))
    with pytest.raises(Exception, match="sigma"):
        session(model, library=True)
