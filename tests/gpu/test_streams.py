import pytest
import torch
from support import cases
from support.cases import arguments, as_list, each_op, run, schema_arguments
from support.models import full_head, head_inputs
from support.op_inputs.pyramid import pool_backward
from torch.utils._pytree import tree_leaves


def tensors(values):
    return [value for value in tree_leaves(values) if isinstance(value, torch.Tensor)]


def assert_identical(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, check_device=False)


def capture(call):
    for _ in range(3):  # libraries allocate, and TorchScript specialises, on the first calls
        call()
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        outputs = call()
    return graph, outputs


def other_values(inputs):
    """Floats are halved. Counts and indices stay, so that the shapes do on a CPU too."""
    return cases.map_tensors(lambda tensor: tensor / 2 if tensor.is_floating_point() else tensor.clone(), inputs)


@each_op()
def test_work_goes_to_the_current_stream(op, device):
    inputs = arguments(op)
    expected = run(op, inputs, device)
    ready = schema_arguments(op, inputs, device)
    late = schema_arguments(op, other_values(inputs), device)
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        torch.cuda._sleep(50_000_000)  # a kernel on any other stream would run before its inputs arrive
        for target, source in zip(tensors(late), tensors(ready), strict=True):
            target.copy_(source)
        outputs = as_list(getattr(torch.ops.roihead, op)(*late))
    side.synchronize()
    assert_identical(outputs, expected)


@each_op()
def test_a_graph_replays_on_new_values(op, device):
    inputs = arguments(op)
    static = schema_arguments(op, other_values(inputs), device)
    graph, outputs = capture(lambda: as_list(getattr(torch.ops.roihead, op)(*static)))
    for values in (inputs, other_values(inputs)):
        for target, source in zip(tensors(static), tensors(schema_arguments(op, values, device)), strict=True):
            target.copy_(source)
        graph.replay()
        assert_identical(outputs, run(op, values, device))


@pytest.mark.not_emulated
@pytest.mark.parametrize("script", [False, True])
@torch.no_grad()
def test_the_head_infers_without_a_sync(script, device):
    head = full_head().to(device)
    inputs = head_inputs(device=device)
    head = torch.jit.script(head) if script else head
    graph, outputs = capture(lambda: head(*inputs))
    inputs[0][0].neg_()
    graph.replay()
    torch.cuda.set_sync_debug_mode("error")
    try:
        expected = head(*inputs)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    torch.testing.assert_close(outputs, expected)


@pytest.mark.not_emulated
@pytest.mark.may_skip
@torch.no_grad()
def test_a_whole_detector_is_one_graph(device):
    pytest.importorskip("torchvision", reason="needs torchvision")
    from support.models import tiny_detector

    import roihead

    detector = roihead.convert(tiny_detector()).to(device)
    images = torch.rand(2, 3, 96, 128, device=device)
    sizes = torch.tensor([[96, 128], [80, 99]], device=device)
    graph, outputs = capture(lambda: detector.detect(images, sizes))
    images.uniform_()
    graph.replay()
    torch.testing.assert_close(outputs, detector.detect(images, sizes))


@pytest.mark.not_emulated
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_backward_repeats_bit_for_bit(dtype, device):
    inputs = pool_backward(boxes=2000, channels=64, dtype=dtype)
    first = run("pyramid_roi_align_backward", inputs, device)
    for _ in range(5):
        assert_identical(run("pyramid_roi_align_backward", inputs, device), first)
