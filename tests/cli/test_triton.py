"""`roihead bundle --encoded`, on the real tritonserver."""

import contextlib
import http.client
import io
import json
import re
import struct
import subprocess
import sys
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import onnx.parser
import pytest
import tifffile
from PIL import Image
from support import triton_server
from support.commands import run
from support.encoding import encode_image
from support.onnx_models import watch_batches
from support.skips import leave_out
from support.triton_server import detect
from tritonclient.utils import InferenceServerException

from roihead.export import Predictor
from roihead.export.triton.service import Request, Service
from roihead.structures.metadata import ONNX_KEY, Metadata, Resize

CLIENTS = 8
NAMES = ["nothing", 'say "hi"', "\N{SNOWMAN}"]
# Two detections whose numbers follow the mean of the padded image, so that any mix-up of images or padding shows.
GRAPH = """
<ir_version: 9, opset_import: ["": 18]>
detector (float[batch, 3, height, width] images, int32[batch, 2] image_sizes) => (
    float[batch, 2, {box}] boxes, float[batch, 2] scores, int32[batch, 2] labels, int32[batch] count, {outputs}
) <
    int64[3] axes = {{1, 2, 3}}, int64[1] one = {{1}}, int64[2] two = {{1, 2}}, float[2] weights = {{1.0, 0.6}},
    float[2, {box}] corners = {{{corners}}}, float[2] classes = {{1, 2}}, float zero = {{0}}, float rows = {{2}},
    float[2, 2, 2] cells = {{2, 0, 2, 2, 0, 2, 2, 0}}, float[2, 1, 3] points = {{4, 6, 1, 8, 2, 1}}
> {{
    mean = ReduceMean<keepdims = 0>(images, axes)
    mean2 = Unsqueeze(mean, one)
    mean3 = Unsqueeze(mean, two)
    mean4 = Unsqueeze(mean, axes)
    boxes = Add(mean3, corners)
    scores = Mul(mean2, weights)
    zeros = Mul(mean2, zero)
    float_labels = Add(zeros, classes)
    labels = Cast<to = 6>(float_labels)
    is_lit = Sign(mean)
    float_count = Mul(is_lit, rows)
    count = Cast<to = 6>(float_count)
    {nodes}
}}
"""


def write_detector(path, oriented=False, custom="weight"):
    """Writes an oriented detector, or one with masks and keypoints. Both have a custom output."""
    outputs = [f"float[batch, 2] {custom}"]
    nodes = [f"{custom} = Add(mean2, classes)"]
    corners = "20, 20, 10, 6, 0, 12, 12, 8, 4, 0"
    if not oriented:
        corners = "1, 2, 20, 22, 5, 6, 30, 28"
        outputs += ["float[batch, 2, 2, 2] masks", "float[batch, 2, 1, 3] keypoints"]
        nodes += ["masks = Mul(mean4, cells)", "keypoints = Add(mean4, points)"]
    text = GRAPH.format(box=5 if oriented else 4, corners=corners, outputs=", ".join(outputs), nodes="\n".join(nodes))
    model = onnx.parser.parse_model(text)
    paste = None if oriented else "torchvision"
    metadata = Metadata("detector", 3, 8, Resize(32, 64, None), class_names=NAMES, paste=paste, oriented=oriented)
    onnx.helper.set_model_props(model, {ONNX_KEY: metadata.to_json()})
    onnx.save(model, path)
    return path


def photo(seed, size=(48, 64), format="PNG"):
    return encode_image(np.random.default_rng(seed).integers(seed % 100, 256, (*size, 3), np.uint8), format)


def tiff(pixels, **options):
    file = io.BytesIO()
    tifffile.imwrite(file, pixels, **options)
    return file.getvalue()


def black_png(side):
    """Returns a valid PNG of one bit a pixel, without holding its pixels as bytes."""
    header = struct.pack(">IIBBBBB", side, side, 1, 0, 0, 0, 0)
    chunks = [b"IHDR" + header, b"IDAT" + zlib.compress(bytes(side * (side // 8 + 1)), 1), b"IEND"]
    framed = [struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks]
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)


def assert_same(outputs, detections):
    assert outputs.keys() == {*detections, "names", "image_size", "limit_reached"}
    assert [name.decode() for name in outputs["names"]] == detections.names
    for name, column in detections.items():
        if name == "masks":
            assert [json.loads(rle) for rle in outputs[name]] == column
        else:
            assert (outputs[name].dtype, outputs[name].shape) == (column.dtype, column.shape)
            np.testing.assert_allclose(outputs[name], column, atol=1e-3 if name == "boxes" else 1e-5)


@pytest.fixture(scope="module")
def repository(tiny_onnx, tmp_path_factory):
    folder = tmp_path_factory.mktemp("triton")
    repository = folder / "my models"
    for model in (tiny_onnx, write_detector(folder / "detector.onnx")):
        assert run("bundle", model, "--encoded", "--threads", 1, "-o", repository)[0] == 0
    assert run("bundle", tiny_onnx, "--name", "tensors", "-o", repository)[0] == 0
    # Triton validates a config only once it has found the backend, so a copy names the one that this server has.
    (repository / "validated/1").mkdir(parents=True)
    (repository / "validated/1/model.py").write_text("class TritonPythonModel:\n    execute = None\n")
    text = (repository / "tensors/config.pbtxt").read_text().replace('"tensors"', '"validated"')
    (repository / "validated/config.pbtxt").write_text(
        text.replace('platform: "onnxruntime_onnx"', 'backend: "python"')
    )
    # Triton waits until a batch is full or 50 ms have passed, so requests that are sent together meet on any machine.
    for config in repository.glob("*/config.pbtxt"):
        config.write_text(config.read_text().replace("microseconds: 1000 ", "microseconds: 50000 "))
    return repository


@pytest.fixture(scope="module")
def server(repository):
    if not triton_server.HAS_WHEELS:
        leave_out("the wheels of tritonserver and NumPy 1.26 need x86-64 and a Python before 3.13")
    # The wheel has no ONNX Runtime backend, so the model "tensors" cannot load.
    with triton_server.serve(repository, repository.parent / "log", "--exit-on-error=false") as server:
        yield server


def predictor_of(repository, model, **options):
    return Predictor(repository / model / "1/model.onnx", masks="rle", threads=1, **options)


def at_once(server, model, requests):
    """Sends each request from a client of its own, and returns the outputs or the error of each."""

    def send(request):
        image, parameters = request
        with server.client() as client:
            try:
                return detect(client, model, image, **parameters)
            except InferenceServerException as error:
                return error

    with ThreadPoolExecutor(CLIENTS) as pool:
        return list(pool.map(send, requests))


@pytest.mark.filterwarnings("ignore:an image fills the limit")
@pytest.mark.parametrize("model", ["tiny", "detector"])
def test_eight_clients_get_the_detections_of_their_own_images(server, repository, model):
    sizes = [(48, 64), (48, 64), (96, 128), (70, 40), (33, 90)]
    formats = ["PNG", "JPEG", "WEBP", "BMP", "TIFF", "PNG"]
    images = [photo(7 * index, sizes[index % 5], formats[index % 6]) for index in range(2 * CLIENTS)]
    before = server.counts(model)
    replies = at_once(server, model, [(image, {}) for image in images])
    requests, batches = server.counts(model) - before
    assert batches < requests == len(images)
    predictor = predictor_of(repository, model)
    for image, outputs in zip(images, replies, strict=True):
        assert len(outputs["boxes"]) > 0
        assert_same(outputs, predictor(image))
        assert tuple(outputs["image_size"]) == Image.open(io.BytesIO(image)).size[::-1]


def test_a_bad_image_fails_its_own_request_alone(server, repository, tmp_path):
    good = photo(1)
    (tmp_path / "good.png").write_bytes(good)
    grey = np.zeros((16, 16), np.uint8)
    bad = [
        (b"", "it is empty"),
        (b"hello", "it is not a JPEG"),
        (bytes(tmp_path / "good.png"), "it is not a JPEG"),
        (good[:200], "truncated"),
        (photo(1, format="JPEG")[:1000], "truncated"),
        (photo(1, format="TIFF")[:1000], "cut short"),
        (photo(1, format="EPS"), "it is not a JPEG"),
        (black_png(8200), "8200x8200 pixels pass the limit of 67,108,864"),
        (black_png(16000), "exceeds limit"),
        (good + bytes(64 * 2**20), "bytes pass the limit of 67,108,864"),
        (tiff(grey, ome=True), "may refer to other files"),
        (tiff(grey, compression="jpeg"), "must be uncompressed"),
    ]
    replies = at_once(server, "detector", [(data, {}) for image, _ in bad for data in (image, good)])
    expected = predictor_of(repository, "detector")(good)
    for (_, message), error, outputs in zip(bad, replies[::2], replies[1::2], strict=True):
        assert message in error.message()
        assert error.status() == "StatusCode.INVALID_ARGUMENT"
        assert_same(outputs, expected)
    with server.client() as client, pytest.raises(InferenceServerException, match="one image, not 2"):
        detect(client, "detector", good, good)


def test_each_request_has_its_own_thresholds(server, repository):
    image = encode_image(np.full((32, 32, 3), 204, np.uint8))  # scores 0.8 and 0.48
    cases = [
        ({}, [1, 2]),
        ({"score_thresh": 0.5}, [1]),
        ({"score_thresh": "0.9"}, []),
        ({"score_thresh": json.dumps({NAMES[1]: 0.9})}, [2]),
        ({"classes": json.dumps([NAMES[2]])}, [2]),
        ({"classes": NAMES[1]}, [1]),
        ({"score_threshold": 0.5}, "unknown field `score_threshold`"),
        ({"classes": '["unicorn"]'}, "unicorn"),
        ({"score_thresh": "high"}, "must be a number"),
        ({"score_thresh": 7}, "0..1"),
    ]
    replies = at_once(server, "detector", [(image, parameters) for parameters, _ in cases])
    for (_, expected), reply in zip(cases, replies, strict=True):
        if isinstance(expected, str):
            assert expected in reply.message()
        else:
            assert reply["labels"].tolist() == expected


def test_an_image_with_no_objects(server, repository):
    black = encode_image(np.zeros((20, 30, 3), np.uint8))
    with server.client() as client:
        outputs = detect(client, "detector", black)
    assert outputs["boxes"].shape == (0, 4)
    assert_same(outputs, predictor_of(repository, "detector")(black))


def test_the_clients_of_the_docs(server, repository, tmp_path):
    (tmp_path / "photo.jpg").write_bytes(photo(3, format="JPEG"))
    expected = predictor_of(repository, "detector")(tmp_path / "photo.jpg", score_thresh=0.5)
    page = (Path(__file__).parents[2] / "docs/triton.md").read_text()
    for protocol, port in (("http", 8000), ("grpc", 8001)):
        page = page.replace(f"localhost:{port}", server.address(protocol))
    clients = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    assert clients
    for code in clients:
        printed = subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, text=True)
        assert str(expected.boxes) in printed


def test_a_file_as_the_body_of_a_plain_http_request(server, repository):
    with contextlib.closing(http.client.HTTPConnection(server.address("http"))) as connection:
        connection.request("POST", "/v2/models/detector/infer", photo(3), {"Inference-Header-Content-Length": "0"})
        assert predictor_of(repository, "detector")(photo(3)).boxes.tobytes() in connection.getresponse().read()


def test_parameters_that_are_not_utf8_fail_their_own_request_alone(server):
    def post(name):
        image = {"name": "image", "datatype": "UINT8", "shape": [1, len(photo(0))], "data": list(photo(0))}
        body = json.dumps({"inputs": [image], "parameters": {"classes": "NAME"}}).encode().replace(b"NAME", name)
        with contextlib.closing(http.client.HTTPConnection(server.address("http"))) as connection:
            connection.request("POST", "/v2/models/detector/infer", body)
            return connection.getresponse().status

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(post, [b"caf\xe9", NAMES[2].encode()])) == [400, 200]


def test_the_server_listens_only_on_loopback(server):
    sockets = [line.split() for name in ("tcp", "tcp6") for line in Path("/proc/net", name).read_text().splitlines()]
    listening = [fields[1].split(":") for fields in sockets if fields[3] == "0A"]
    for port in server.ports.values():
        hosts = {host for host, hex_port in listening if int(hex_port, 16) == port}
        assert hosts
        assert hosts <= {"0100007F", "0000000000000000FFFF00000100007F"}  # 127.0.0.1, in IPv4 and mapped to IPv6


def test_the_config_of_tensors_is_valid_and_lacks_only_its_backend(server):
    with server.client() as client:
        reasons = {model.name: model.reason for model in client.get_model_repository_index().models}
        assert client.is_model_ready("validated"), reasons["validated"]
    assert "unable to find backend library for backend 'onnxruntime'" in reasons["tensors"]


def answer(model, images, **settings):
    """Returns the replies to one batch, without Triton and without their batch axis."""
    service = Service(model.parent, json.dumps({"file": model.name, "threads": 1, **settings}), "cpu")
    replies = service.answer([Request([image]) for image in images])
    return [reply if isinstance(reply, Exception) else {key: reply[key][0] for key in reply} for reply in replies]


def test_images_of_one_padded_size_run_together(tmp_path, monkeypatch):
    model = write_detector(tmp_path / "m.onnx", oriented=True)
    images = [photo(seed, size) for seed, size in enumerate([(32, 48), (48, 32), (64, 96), (32, 45), (48, 32)])]
    expected = [Predictor(model)(image) for image in images]
    batch_sizes = []
    watch_batches(monkeypatch, batch_sizes.append)
    for outputs, detections in zip(answer(model, images), expected, strict=True):
        assert outputs["boxes"].shape == (2, 5)
        assert_same(outputs, detections)
    assert batch_sizes == [3, 2]


def test_a_batch_that_fails_runs_again_one_image_at_a_time(tmp_path, monkeypatch):
    def run_out_of_memory(batch_size):
        if batch_size > 1:
            raise RuntimeError("out of memory")

    model = write_detector(tmp_path / "m.onnx")
    watch_batches(monkeypatch, run_out_of_memory)
    for seed, outputs in enumerate(answer(model, [photo(0), photo(1)])):
        assert_same(outputs, Predictor(model, masks="rle")(photo(seed)))


def test_the_limit_on_pixels_counts_tiles_and_bands(tmp_path):
    model = write_detector(tmp_path / "m.onnx")
    grey = np.zeros((16, 16), np.uint8)
    images = [
        photo(0, (100, 100)),
        photo(0, (100, 101)),
        photo(0, (1, 1000)),
        tiff(grey, tile=(512, 512), compression="zlib"),
        tiff(np.zeros((400, 16, 16), np.uint8), photometric="minisblack", planarconfig="separate"),
    ]
    outputs, *errors = answer(model, images, max_pixels=10_000, tile=64)
    assert_same(outputs, Predictor(model, tile=64)(images[0]))
    assert all("pass the limit" in str(error) for error in errors)


@pytest.mark.filterwarnings("ignore:::PIL.TiffImagePlugin")
def test_damage_anywhere_in_a_file_is_the_clients_error(tmp_path):
    random = np.random.default_rng(0)
    images = []
    for format in ["PNG", "JPEG", "WEBP", "BMP", "TIFF"] * 20:
        data = np.frombuffer(photo(0, (8, 8), format), np.uint8).copy()
        data[random.integers(len(data), size=3)] = random.integers(256, size=3)
        images.append(data[: random.integers(len(data) // 2, 2 * len(data))].tobytes())
    replies = answer(write_detector(tmp_path / "m.onnx"), images, max_pixels=10_000)
    assert {isinstance(reply, ValueError) for reply in replies} == {True, False}
    assert all(isinstance(reply, ValueError | dict) for reply in replies)


def test_an_output_may_not_take_the_name_of_one_that_is_added(tmp_path):
    model = write_detector(tmp_path / "m.onnx", custom="names")
    assert "adds an output 'names'" in run("bundle", model, "--encoded", "-o", tmp_path / "models")[2]
