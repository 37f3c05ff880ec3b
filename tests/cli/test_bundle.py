import dataclasses
import json
import os
import subprocess

import onnx
import pytest
from google.protobuf import text_format
from support.commands import assert_builds, run
from support.models import tiny_mask_detector
from support.onnx_models import session
from tritonclient.grpc import model_config_pb2 as schema

from roihead.export import export_onnx
from roihead.structures.metadata import Metadata, read_sidecar, sidecar_path

NAMES = ["nothing", 'say "hi" } name: "x', "back\\slash\n", "\N{SNOWMAN}"]
TYPES = {"tensor(float)": schema.TYPE_FP32, "tensor(int32)": schema.TYPE_INT32, "tensor(uint8)": schema.TYPE_UINT8}


@pytest.fixture(scope="module")
def frames_onnx(tmp_path_factory):
    path = tmp_path_factory.mktemp("bundle") / "cells.onnx"
    export_onnx(tiny_mask_detector(), path, input="frames", class_names=NAMES)
    return path


def read_config(folder, name, onnx_path):
    """Parses the config with Triton's own schema, and checks it against what ONNX Runtime sees in the file."""
    config = text_format.Parse((folder / name / "config.pbtxt").read_text(), schema.ModelConfig())
    loaded = session(onnx_path, library=True)
    for entry, value in zip([*config.input, *config.output], loaded.get_inputs() + loaded.get_outputs(), strict=True):
        dims = list(entry.reshape.shape if entry.HasField("reshape") else entry.dims)
        if config.max_batch_size:
            dims.insert(0, "batch")
        assert entry.name == value.name
        assert entry.data_type == TYPES[value.type]
        for config_size, file_size in zip(dims, value.shape, strict=True):
            assert isinstance(file_size, str) or config_size == file_size
        assert entry.dims
    assert config.name == name
    return config


def serve(folder, *arguments):
    """Runs serve.sh on a tritonserver that prints what it gets."""
    (folder.parent / "tritonserver").write_text('#!/bin/sh\nprintf "%s\\n" "${LD_LIBRARY_PATH%%:*}" "$@"')
    (folder.parent / "tritonserver").chmod(0o755)
    environment = os.environ | {"PATH": f"{folder.parent}:{os.environ['PATH']}"}
    command = [folder / "serve.sh", *arguments, "--log-verbose=1"]
    return subprocess.check_output(command, env=environment, text=True).splitlines()


def address_flags(address):
    return [f"--{protocol}-address={address}" for protocol in ("http", "grpc", "metrics")]


def test_an_onnx_file(tiny_onnx, frames_onnx, tmp_path):
    folder = tmp_path / "my models"
    assert "images of shape [batch, 3, 160, 160]" in run("bundle", tiny_onnx, "-o", folder)[1]
    assert run("bundle", frames_onnx, "--size", "480x640", "--max-batch", 3, "-o", folder)[0] == 0
    assert read_config(folder, "tiny", tiny_onnx).input[0].dims == [3, 160, 160]
    config = read_config(folder, "cells", frames_onnx)
    assert config.platform == "onnxruntime_onnx"
    assert config.max_batch_size == 3
    assert config.input[0].dims == [480, 640, 3]
    assert config.HasField("dynamic_batching")
    assert json.loads(config.parameters["roihead"].string_value)["class_names"] == NAMES
    assert (folder / "cells/1/model.onnx").read_bytes() == frames_onnx.read_bytes()
    assert (folder / config.model_operations.op_library_filename[0]).is_file()
    assert serve(folder) == [
        str(folder),
        f"--model-repository={folder}",
        *address_flags("127.0.0.1"),
        "--log-verbose=1",
    ]


def test_clients_are_told_to_shrink_images_to_the_bundled_size(tiny_onnx, tmp_path):
    assert run("bundle", tiny_onnx, "--size", "64x96", "-o", tmp_path)[0] == 0
    client_metadata = read_config(tmp_path, "tiny", tiny_onnx).parameters["roihead"].string_value
    assert Metadata.from_json(client_metadata, "config").resize.size_for(400, 400) == (64, 64)


def test_an_input_with_no_batch_axis_turns_batching_off(tiny_onnx, tmp_path):
    model = onnx.load(tiny_onnx)
    model.graph.input.append(onnx.helper.make_tensor_value_info("score_threshold", onnx.TensorProto.FLOAT, [1]))
    onnx.save(model, tmp_path / "m.onnx")
    assert "rule out dynamic batching" in run("bundle", tmp_path / "m.onnx", "-o", tmp_path)[1]
    config = read_config(tmp_path, "m", tmp_path / "m.onnx")
    assert config.max_batch_size == 0
    assert not config.HasField("dynamic_batching")
    assert config.input[1].dims == [-1, 2]


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("my model", "only ASCII letters, digits, '_', '-' and '.'"),
        ("caf\N{LATIN SMALL LETTER E WITH ACUTE}", "only ASCII letters"),
        (".hidden", "does not start with '-' or '.'"),
        ("-model", "does not start with '-' or '.'"),
        ("serve.sh", "one of its own files"),
        ("libroihead_onnxruntime.so", "one of its own files"),
        ("libroihead_tensorrt.so", "one of its own files"),
    ],
)
def test_a_bad_name_is_refused_before_anything_is_written(tiny_onnx, tmp_path, name, message):
    status, _, errors = run("bundle", tiny_onnx, f"--name={name}", "-o", tmp_path / "models")
    assert status == 1
    assert message in errors
    assert not (tmp_path / "models").exists()


def test_a_name_may_have_dots_and_dashes(tiny_onnx, tmp_path):
    assert run("bundle", tiny_onnx, "--name", "_cells-v1.2", "-o", tmp_path)[0] == 0
    read_config(tmp_path, "_cells-v1.2", tiny_onnx)


def test_an_engine_must_not_be_from_rtx(frames_onnx, tmp_path):
    engine = assert_builds(frames_onnx, "cpp")
    folder = tmp_path / "models"
    assert "Triton's TensorRT cannot load that" in run("bundle", engine, "--size", 640, "-o", folder)[2]
    assert run("bundle", engine, "--encoded", "--name", "cells", "-o", tmp_path / "encoded")[0] == 0  # runs its own
    assert read_sidecar(tmp_path / "encoded/cells/1/model.plan") == read_sidecar(engine)
    relabelled = dataclasses.replace(read_sidecar(engine), builder={"name": "tensorrt", "version": "10.3"})
    sidecar_path(engine).write_text(relabelled.to_json())
    refusals = {
        "": "Give the frames' with --size",
        "--size 4000": "frame_height of 32 to 1920, not 4000",
        "--size 640 --max-batch 5": "batches of up to 4",
        "--size 640 --name ../up": "letters, digits",
    }
    for flags, message in refusals.items():
        assert message in run("bundle", engine, *flags.split(), "-o", folder)[2]
    assert not folder.exists()
    assert run("bundle", engine, "--size", 640, "--name", "cells", "-o", folder)[0] == 0
    config = read_config(folder, "cells", frames_onnx)
    assert config.platform == "tensorrt_plan"
    assert config.max_batch_size == 4
    assert (folder / "cells/1/model.plan").read_bytes() == engine.read_bytes()
    assert f"--backend-config=tensorrt,plugins={folder}/libroihead_tensorrt.so" in serve(folder)
    assert (folder / "libroihead_tensorrt.so").is_file()


def test_serve_finds_its_folder_through_a_link_and_past_cdpath(tiny_onnx, tmp_path, monkeypatch):
    assert run("bundle", tiny_onnx, "-o", tmp_path / "models")[0] == 0
    expected = serve(tmp_path / "models")
    (tmp_path / "elsewhere/models").mkdir(parents=True)
    (tmp_path / "elsewhere/serve.sh").symlink_to("../models/serve.sh")
    assert serve(tmp_path / "elsewhere") == expected
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CDPATH", str(tmp_path / "elsewhere"))
    assert serve((tmp_path / "models").relative_to(tmp_path)) == expected


@pytest.mark.parametrize("kind", [[], ["--encoded"]])
def test_serve_listens_on_loopback_unless_it_is_given_an_address(tiny_onnx, tmp_path, kind):
    folder = tmp_path / "models"
    assert run("bundle", tiny_onnx, *kind, "-o", folder)[0] == 0
    assert serve(folder)[2:] == [*address_flags("127.0.0.1"), "--log-verbose=1"]
    assert serve(folder, "127.0.0.2")[2:] == [*address_flags("127.0.0.2"), "--log-verbose=1"]


def test_a_script_without_an_address_is_replaced_unless_it_was_edited(tiny_onnx, tmp_path):
    assert run("bundle", tiny_onnx, "-o", tmp_path)[0] == 0
    script = tmp_path / "serve.sh"
    lines = script.read_text().splitlines(keepends=True)
    (tmp_path / ".roihead.jsonl").unlink()
    script.write_text("".join([*lines[:4], "ulimit -n 4096\n", lines[-1]]))
    assert "would be replaced" in run("bundle", tiny_onnx, "-o", tmp_path)[2]
    script.write_text("".join([*lines[:4], lines[-1]]))
    assert run("bundle", tiny_onnx, "-o", tmp_path)[0] == 0
    assert script.read_text() == "".join(lines)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--encoded --size 64", "Leave out --size"),
        ("--tile 64", "need --encoded"),
        ("--max-pixels 100", "need --encoded"),
        ("--encoded --tile 1", "--tile needs a side of"),
        ("--encoded --tile 64 --overlap 64", "overlap"),
        ("--encoded --bands 1,2", "bands"),
    ],
)
def test_flags_that_do_not_fit_are_refused(tiny_onnx, tmp_path, flags, message):
    status, _, errors = run("bundle", tiny_onnx, *flags.split(), "-o", tmp_path / "models")
    assert status == 1
    assert message in errors
    assert not (tmp_path / "models").exists()
