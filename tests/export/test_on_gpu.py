"""Predictor's steps on a GPU, under the null CUDA runtime. Each test runs in a process of its own, without torch.

The provider's own kernels compute nothing there, so ONNX Runtime gets a detector of our ops alone.
"""

import ctypes
import gc
import os
from pathlib import Path

import numpy as np
import onnx
import pytest
from support.gpu_predictors import (
    FIRST_FORMAT,
    ONE_GRAPH,
    assert_same,
    each_runtime,
    fetched,
    files_for,
    frames_of,
    on_the_gpu,
)
from support.null_cuda import count, counting, under_null_cuda
from support.stand_in_engine import COMPILED_KERNELS, stand_in_engine

from roihead.export import Predictor
from roihead.inference.cuda import Gpu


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
    assert_same(results, Predictor(toy, provider="cpu")([frame]))

    def bytes_downloaded(predictor):
        before = count("bytes downloaded")
        predictor(frames_of((90, 132)))
        return count("bytes downloaded") - before

    pasted, unpasted = bytes_downloaded(predictor), bytes_downloaded(Predictor(toy, masks="unpasted"))
    assert pasted == unpasted, (pasted, unpasted)
    assert calls == ONE_GRAPH, calls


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

    def broken_camera():
        yield from frames[:3]
        raise KeyboardInterrupt

    # The third frame's upload is still pending when its buffer is freed.
    with pytest.raises(KeyboardInterrupt):
        list(predictor.stream(broken_camera(), 4))


@under_null_cuda
def test_an_engine_names_an_image_outside_its_profile(tmp_path):
    with stand_in_engine(FIRST_FORMAT / "detector.onnx", tmp_path, profile=[(1, 3, 96, 96)] * 3) as engine:
        predictor = Predictor(engine)
    with pytest.raises(ValueError, match=r"is 96x160, but the model takes 96x96\. Build the engine again"):
        predictor(frames_of((100, 300)))
    assert len(predictor(frames_of((9, 9), (9, 9)))) == 2


@under_null_cuda
def test_a_runtime_cache_spares_tensorrt_rtx_a_second_compilation(tmp_path):
    os.environ["XDG_CACHE_HOME"] = f"{tmp_path}/cache"
    frames = frames_of((30, 40))

    def compilations_in_a_run():
        before = len(COMPILED_KERNELS)
        Predictor(engine)(frames)
        gc.collect()
        return COMPILED_KERNELS[before:]

    with stand_in_engine(FIRST_FORMAT / "detector.onnx", tmp_path, "tensorrt_rtx") as engine:
        everything = compilations_in_a_run()
        assert len(everything) == 2  # the kernels for any shape, and those for this one
        assert compilations_in_a_run() == []

        [cache] = Path(tmp_path, "cache/roihead").iterdir()
        cache.write_bytes(b"damaged")
        still_running = Predictor(engine)  # a process that is killed later has saved the first kernels
        assert compilations_in_a_run() == everything[1:]
        del still_running

        os.environ["XDG_CACHE_HOME"] = str(cache)  # nothing can be written below a file
        assert compilations_in_a_run() == everything


@under_null_cuda
def test_each_call_has_its_own_threshold_also_in_a_replayed_graph(toy):
    model = onnx.load(toy)
    [node] = [node for node in model.graph.node if node.op_type == "detections"]
    node.input[5] = "score_threshold"
    model.graph.input.append(onnx.helper.make_tensor_value_info("score_threshold", onnx.TensorProto.FLOAT, [1]))
    path = Path(toy).with_name("threshold_input.onnx")
    onnx.save(model, path)

    frames = frames_of((30, 44))
    on_cpu = Predictor(path, provider="cpu", masks="bool")
    [everything] = on_cpu(frames)
    middle = float(np.median(everything.scores))
    assert 0 < len(on_cpu(frames[0], score_thresh=middle)) < len(everything)
    on_gpu = Predictor(path, masks="bool", on_device=True)
    for threshold in (middle, middle, middle, 0, middle):
        with counting() as calls:
            [detections] = on_gpu(frames, score_thresh=threshold)
        columns = {name: fetched(Gpu(0), column) for name, column in detections.items()}
        assert_same([columns], on_cpu(frames, score_thresh=threshold))
    assert calls["replays"] == 1, calls
