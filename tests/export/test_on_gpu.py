"""Predictor's steps on a GPU, under the null CUDA runtime. Each test runs in a process of its own, without torch.

The provider's own kernels compute nothing there, so ONNX Runtime gets a detector of our ops alone.
"""

import contextlib
import ctypes
import gc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from support.null_cuda import count, counting, under_null_cuda
from support.stand_in_engine import stand_in_engine

from roihead.export import Predictor
from roihead.inference.cuda import Gpu
from roihead.structures.arrays import DeviceArray, dense_strides, host_view

FIRST_FORMAT = Path(__file__).parents[1] / "release/format_1"
ONE_GRAPH = {"uploads": 1, "replays": 1, "downloads": 1, "syncs": 1}

each_runtime = pytest.mark.parametrize("runtime", ["onnxruntime", "tensorrt"])


@pytest.fixture(scope="module")
def toy(tmp_path_factory):
    from support.onnx_models import write_detector_of_our_ops

    path = tmp_path_factory.mktemp("toy") / "m.onnx"
    write_detector_of_our_ops(path)
    return path


@contextlib.contextmanager
def files_for(runtime, toy):
    """A file to run on the GPU, and one that must give the same on the CPU."""
    if runtime == "onnxruntime":
        yield toy, toy
    else:
        with stand_in_engine(FIRST_FORMAT / "detector.onnx", Path(toy).parent, runtime) as engine:
            yield engine, FIRST_FORMAT / "detector.onnx"


def frames_of(*sizes, seed=0):
    random = np.random.default_rng(seed)
    return [
        random.integers(256, size=(5, 5, 3), dtype=np.uint8)[np.ix_(*(np.arange(n) * 5 // n for n in size))]
        for size in sizes
    ]


def assert_same(actual, expected):
    for ours, theirs in zip(actual, expected, strict=True):
        assert list(ours) == list(theirs)
        assert len(theirs["boxes"])
        for name, value in theirs.items():
            if isinstance(value, list):
                assert ours[name] == value, name
            else:
                np.testing.assert_allclose(ours[name], value, atol=2e-3, strict=True, err_msg=name)


def on_the_gpu(gpu, array):
    """As another library's array, whose values are still on their way."""
    with gpu.current():
        pinned = gpu.pinned(array.nbytes)
        memory = gpu.memory(array.nbytes)
        done = gpu.event()
        host_view(int(pinned), array.dtype.name, array.shape, pinned)[...] = array
        gpu.copy(int(memory), int(pinned), array.nbytes, gpu.stream)
        gpu.call("cuEventRecord", done, gpu.stream)
    layout = array.dtype.name, array.shape, dense_strides(array.shape)
    return DeviceArray(int(memory), *layout, gpu.index, (pinned, memory), lambda stream: gpu.wait_on(stream, done))


def fetched(gpu, array):
    """As another library would take it."""
    with gpu.current():
        taken = DeviceArray.from_dlpack(array, int(gpu.stream))
        result = np.empty(array.shape, array.dtype)
        gpu.copy(result.ctypes.data, taken.address, result.nbytes, gpu.stream)
    return result


@each_runtime
@under_null_cuda
def test_a_replay_gives_each_frame_its_own_results_and_earlier_ones_stay(runtime, toy):
    with files_for(runtime, toy) as (path, reference):
        predictor = Predictor(path, masks="rle")
        frames = frames_of(*[(30, 40)] * 5)
    results = [predictor([frame])[0] for frame in frames[:2]]
    for frame in frames[2:]:
        with counting() as calls:
            results += predictor([frame])
        assert calls == ONE_GRAPH, calls
    expected = Predictor(reference, masks="rle", provider="cpu")
    assert_same(results, [expected([frame])[0] for frame in frames])
    assert len({detections["scores"].tobytes() for detections in results}) == len(frames)

    def detect_some(seed):
        thread_frames = frames_of((30, 40), (30, 40), (40, 30), (30, 40), seed=seed)
        assert_same(
            [predictor([frame])[0] for frame in thread_frames], [expected([frame])[0] for frame in thread_frames]
        )

    replays = count("replays")
    with ThreadPoolExecutor(3) as threads:
        list(threads.map(detect_some, range(3)))
    assert count("replays") > replays


@pytest.mark.parametrize(("runtime", "max_graphs"), [("onnxruntime", 1), ("tensorrt", 8), ("tensorrt_rtx", 0)])
@under_null_cuda
def test_graphs_and_memory_are_bounded(runtime, max_graphs, toy):
    with files_for(runtime, toy) as (path, reference):
        predictor = Predictor(path, masks="unpasted")
        expected = Predictor(reference, masks="unpasted", provider="cpu")
    batches = [frames_of(*[size] * rows) for rows in (4, 3, 2, 1) for size in ((10, 15), (15, 10), (9, 9))]
    batches, held = batches[-3:] * 2 if runtime == "onnxruntime" else batches, []
    for _ in range(2):
        for batch in batches:
            predictor(batch)
            assert_same(predictor(batch), expected(batch))
            assert count("graphs held") <= int(max_graphs)
        held.append(count("bytes held"))
    assert count("graphs held") == int(max_graphs), (count("graphs held"), held)
    assert held[1] == held[0], (count("graphs held"), held)
    del predictor
    gc.collect()
    assert count("graphs held") == 0
    assert runtime == "onnxruntime" or count("bytes held") == 0, count("bytes held")


@under_null_cuda
def test_every_kind_of_host_array_and_form_of_mask(toy):
    [frame] = frames_of((30, 44))
    alpha = np.zeros((30, 44, 1), np.uint8)
    floats = frame.transpose(2, 0, 1) / 255
    kinds = [frame[::-1, ::-1], frame[3:20, 5:20], np.dstack([frame, alpha])[..., :3], frame * np.uint16(257)]
    kinds += [floats, floats.astype(np.float16), frame]
    for options in [{"bgr": True, "masks": "labels"}, {"masks": "polygons", "cuda_graphs": False}, {"masks": "bool"}]:
        assert_same(Predictor(toy, **options)(kinds), Predictor(toy, provider="cpu", **options)(kinds))

    predictor = Predictor(toy)
    for _ in range(4):
        with counting() as calls:
            results = predictor([frame])
    assert calls == ONE_GRAPH | {"uploads": 2, "downloads": 2, "pageable copies": 1, "syncs": 2}, calls
    assert_same(results, Predictor(toy, provider="cpu")([frame]))


@each_runtime
@under_null_cuda
def test_arrays_come_and_stay_on_the_gpu_that_was_asked_for(runtime, toy):
    gpu = Gpu(1)
    frames = frames_of(*[(30, 40)] * 4)
    cuda = ctypes.CDLL("libcuda.so.1")
    cuda.cudaSetDevice(0)
    with files_for(runtime, toy) as (path, reference):
        predictor = Predictor(path, device="cuda:1", on_device=True)
        results = []
        with pytest.raises(ValueError, match="there is no GPU 2"):
            Predictor(path, device=2)
    for frame in [on_the_gpu(gpu, frame) for frame in frames]:
        with counting() as calls:
            results += predictor([frame])
    assert calls == ONE_GRAPH, calls  # the upload is that of the boxes in the frame's pixels
    current = ctypes.c_int(7)
    cuda.cudaGetDevice(ctypes.byref(current))
    assert current.value == 0
    with pytest.raises(ValueError, match="image 0 is on GPU 0, but this Predictor runs on GPU 1"):
        predictor([on_the_gpu(Gpu(0), frames[0])])
    del predictor
    gc.collect()
    assert {array.__dlpack_device__() for detections in results for array in detections.values()} == {(2, 1)}
    expected = Predictor(reference, device="cpu")
    results = [{name: fetched(gpu, array) for name, array in detections.items()} for detections in results]
    assert_same(results, [expected([frame])[0] for frame in frames])
    with pytest.raises(ValueError, match="image 0 is on GPU 1, but this Predictor takes images in the host's memory"):
        expected([on_the_gpu(gpu, frames[0])])


@each_runtime
@under_null_cuda
def test_a_stream_from_one_reused_buffer(runtime, toy):
    with files_for(runtime, toy) as (path, reference):
        predictor = Predictor(path, masks="rle")
        expected = Predictor(reference, masks="rle", provider="cpu")
    frames = frames_of(*[(30, 40)] * 9)
    buffer = np.empty((30, 40, 3), np.uint8)

    def camera():
        for frame in frames:
            buffer[...] = frame
            yield buffer

    assert_same(list(predictor.stream(camera(), 2)), [expected([frame])[0] for frame in frames])
    assert count("replays") == (3 if runtime == "onnxruntime" else 2)  # whose batch of one is filled up to two


@under_null_cuda
def test_an_engine_names_an_image_outside_its_profile(tmp_path):
    with stand_in_engine(FIRST_FORMAT / "detector.onnx", tmp_path, profile=[(1, 3, 96, 96)] * 3) as engine:
        predictor = Predictor(engine)
    with pytest.raises(ValueError, match=r"is 96x160, but the model takes 96x96\. Build the engine again"):
        predictor(frames_of((100, 300)))
    assert len(predictor(frames_of((9, 9), (9, 9)))) == 2


@under_null_cuda
def test_a_file_that_needs_the_host_runs_without_a_graph(toy):
    """As those of the first release do. This one copies `count` to the CPU and back."""
    import onnx

    model = onnx.load(toy)
    make = onnx.helper.make_node
    [maker] = (node for node in model.graph.node if "count" in node.output)
    maker.output[list(maker.output).index("count")] = "early"
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.array([[0], [1]]), "rows"))
    model.graph.node.append(make("GatherND", ["early", "rows"], ["count"]))
    path = Path(toy).with_name("host.onnx")
    onnx.save(model, path)
    predictor = Predictor(path, masks="rle")
    expected = Predictor(toy, masks="rle", provider="cpu")
    for frame in frames_of(*[(30, 40)] * 4):
        assert_same(predictor([frame]), expected([frame]))
    assert count("replays") == 0
    assert count("graphs held") == 0
