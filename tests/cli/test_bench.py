"""`roihead bench`."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest
from PIL import Image
from support.commands import assert_succeeded, roihead, run
from support.null_cuda import under_null_cuda
from support.output_files import with_metadata
from support.stand_in_engine import stand_in_engine

from roihead.evaluation.bench import time_by_part, time_shares
from roihead.export import Predictor
from roihead.export.graph.fallbacks import inline_fallbacks
from roihead.export.trt.graph import adapt_for_tensorrt
from roihead.inference.parts import find_parts, name_nodes, trace_parts
from roihead.inference.runners.protocol import LayerTime
from roihead.structures.metadata import read_onnx

RELEASE = Path(__file__).parents[1] / "release"
MODEL = RELEASE / "format_1/detector.onnx"
STAGES = ("Backbone", "Neck", "RPN", "Box head", "Branches")


def test_reports_without_torch(tmp_path):
    Image.effect_noise((60, 40), 60).save(tmp_path / "a.png")
    result = roihead("bench", MODEL, tmp_path, "--seconds", 1, "--json", without=["torch"])
    assert_succeeded(result)
    report = json.loads(result.stdout)
    assert 0 < report["latency_ms"] <= report["latency_95_ms"]
    assert report["images_per_second"] > 0
    assert report["detections"] > 0
    assert {*STAGES, "roihead's detections", "Outside the runtime"} <= report["shares"].keys()
    assert min(report["shares"].values()) > 0
    assert sum(report["shares"].values()) == pytest.approx(1)


def test_says_that_it_ran_on_noise():
    status, output, errors = run("bench", MODEL, "--size", "40x60", "--seconds", 1)
    assert status == 0
    assert "Latency" in output
    assert "noise" in errors


def test_a_profile_that_is_cut_short_gives_no_shares(monkeypatch):
    monkeypatch.setattr("roihead.inference.runners.onnx._MAX_PROFILE_EVENTS", 100)
    report = json.loads(run("bench", MODEL, "--size", "64x96", "--seconds", 1, "--json")[1])
    assert report["shares"] == {}
    assert "more nodes than" in report["why_no_shares"]


def test_a_layer_that_the_runtime_added_counts_only_for_a_part_that_surrounds_it():
    parts = [[], ["backbone"], [], [], ["backbone"], ["backbone", "neck"], ["rpn"], [], ["proposals"], []]
    assert time_by_part([LayerTime(names, 2**index) for index, names in enumerate(parts)]) == {
        "Backbone": 2 + 4 + 8 + 16,
        "Backbone + Neck": 32,
        "RPN": 64,
        "roihead's proposals": 256,
        "No known part": 1 + 128 + 512,
    }


@pytest.mark.parametrize("standard", [False, True])
@pytest.mark.parametrize("path", sorted(RELEASE.glob("format_*/*.onnx")), ids=lambda path: path.parent.name + path.stem)
def test_the_nodes_of_earlier_releases_get_their_parts_in_any_order(path, standard):
    model = onnx.load(path)
    graph = (inline_fallbacks(model) if standard else model).graph
    name_nodes(graph)
    parts = find_parts(graph)
    modules = {"body": "backbone", "fpn": "neck", "rpn": "rpn", "box_head": "box_head", "mask_head": "branches"}
    layers = [node for node in graph.node if node.op_type in ("Conv", "Gemm")]
    found = {(module, parts[node.name]) for node in layers for module in modules if f".{module}." in node.input[1]}
    assert len(found) >= 4
    assert found <= set(modules.items())
    graph.node.reverse()
    assert find_parts(graph) == parts


def test_a_renamed_node_is_traced_to_the_longest_name_that_it_starts_with():
    parts = {"relu": "backbone", "relu_1": "neck", "relu_12": "rpn", "node_linear": "box_head"}
    names = ["relu_nchwc", "relu_12_nchwc", "relu_1_token_7", "fused node_linear", "node_linear/GemmActivationFusion"]
    assert [trace_parts(name, parts) for name in names] == [["backbone"], ["rpn"], ["neck"], ["box_head"], ["box_head"]]
    assert trace_parts("ReorderOutput_token_3", parts) == []


@under_null_cuda
def test_an_engine_reports_the_parts_that_its_build_named(tmp_path):
    model, metadata = read_onnx(MODEL)
    adapt_for_tensorrt(model, metadata)
    onnx.save(model, f"{tmp_path}/adapted.onnx")
    ops = [node.op_type for node in model.graph.node]
    for runtime in ("tensorrt", "tensorrt_rtx"):
        with stand_in_engine(f"{tmp_path}/adapted.onnx", tmp_path, runtime) as engine:
            shares = time_shares(Predictor(engine), [np.zeros((40, 60, 3), np.uint8)], calls=2)
        assert {*STAGES, "Outside the runtime"} <= shares.keys()
        # The stand-in gives every node the same time.
        assert shares["roihead's valid_rows"] == pytest.approx(ops.count("valid_rows") * shares["roihead's proposals"])

    with stand_in_engine(MODEL, tmp_path) as earlier_engine:
        status, output, _ = run("bench", earlier_engine, "--size", "40x60", "--seconds", 1)
    assert status == 0
    assert "do not name their parts. Build it again" in output
    assert "%  " not in output


def test_times_an_image_far_larger_than_those_in_training(tiny_onnx, tmp_path):
    path = with_metadata(tiny_onnx, tmp_path / "m.onnx", trained_on={"images": 1, "max_side": 20, "dtypes": ["uint8"]})
    assert run("bench", path, "--size", "100x120", "--seconds", 1)[0] == 0
