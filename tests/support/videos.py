"""Videos of moving squares, a model that finds the squares, and a server on loopback for files and live streams."""

import contextlib
import http.server
import io
import threading

import av
import numpy as np
import onnx
from PIL import Image

from roihead.structures.metadata import ONNX_KEY, Metadata, Resize

HEIGHT, WIDTH, SIDE = 96, 160, 20
CROSSING_FRAMES = 40
SCORES = (0.9, 0.8, 0.7)  # of the red, the green and the blue square, which are all of one class

_SQUARE_FINDER = f"""
<ir_version: 9, opset_import: ["": 17]>
finder (float[batch, 3, height, width] images, int32[batch, 2] image_sizes)
    => (float[batch, 3, 4] boxes, float[batch, 3] scores, int32[batch, 3] labels, int32[batch] count)
    <float half = {{0.5}}, float[3] colour_scores = {{{str(SCORES)[1:-1]}}}, int64[1] last = {{1}},
     int64[4] ends = {{0, 0, 1, 1}}>
{{
    columns = ReduceMax<axes = [2], keepdims = 0>(images)
    rows = ReduceMax<axes = [3], keepdims = 0>(images)
    in_columns = Greater(columns, half)
    in_rows = Greater(rows, half)
    x = Cast<to = 1>(in_columns)
    y = Cast<to = 1>(in_rows)
    left = ArgMax<axis = 2>(x)
    top = ArgMax<axis = 2>(y)
    right = ArgMax<axis = 2, select_last_index = 1>(x)
    bottom = ArgMax<axis = 2, select_last_index = 1>(y)
    pixels = Concat<axis = 2>(left, top, right, bottom)
    edges = Add(pixels, ends)
    boxes = Cast<to = 1>(edges)
    is_seen = ReduceMax<axes = [2], keepdims = 0>(x)
    scores = Mul(is_seen, colour_scores)
    labels = Cast<to = 6>(is_seen)
    count = ReduceSum<keepdims = 0>(labels, last)
}}
"""


def write_square_finder(path):
    """Writes a detector that gives the box around what is bright in red, and then in green and in blue."""
    model = onnx.parser.parse_model(_SQUARE_FINDER)
    metadata = Metadata("detector", 3, 8, Resize(HEIGHT, WIDTH, None), class_names=["background", "square"])
    onnx.helper.set_model_props(model, {ONNX_KEY: metadata.to_json()})
    onnx.save(model, path)
    return path


def crossing_corners(number):
    """Returns x and y of three squares. Red and green meet head on, while blue crosses their path."""
    step = number % CROSSING_FRAMES
    return [(10 + 3 * step, 38), (130 - 3 * step, 40), (73, min(2 * step, HEIGHT - SIDE))]


def crossing_frame(number):
    pixels = np.zeros((HEIGHT, WIDTH, 3), np.uint8)
    for channel, (x, y) in enumerate(crossing_corners(number)):
        pixels[y : y + SIDE, x : x + SIDE, channel] = 255
    return pixels


def write_crossing(path, frames=CROSSING_FRAMES, padding=0):
    """Writes the crossing squares at 25 frames a second. `padding` adds that many rows of noise, for a large file."""
    noise = np.random.default_rng(0)
    with av.open(str(path), "w") as container:
        options = {"qp": "0", "preset": "veryfast"}
        stream = container.add_stream("libx264", 25, options, width=WIDTH, height=HEIGHT + padding, pix_fmt="yuv444p")
        for number in range(frames):
            pixels = np.vstack([crossing_frame(number), noise.integers(90, size=(padding, WIDTH, 3), dtype=np.uint8)])
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, "rgb24")))
        container.mux(stream.encode())
    return path


def send_jpeg(handler, pixels):
    """Sends one frame of a Motion JPEG stream, as a network camera does."""
    jpeg = io.BytesIO()
    Image.fromarray(pixels).save(jpeg, "JPEG", quality=95, subsampling=0)
    head = f"--frame\r\nContent-Type: image/jpeg\r\nContent-Length: {jpeg.tell()}\r\n\r\n"
    handler.wfile.write(head.encode() + jpeg.getvalue() + b"\r\n")


def start_response(handler, content_type="multipart/x-mixed-replace; boundary=frame", length=None):
    handler.send_response(200)
    handler.send_header("Content-Type", content_type)
    if length is not None:
        handler.send_header("Content-Length", str(length))
    handler.end_headers()


@contextlib.contextmanager
def serve(respond):
    """Answers each GET with `respond(handler)`, and yields the host and the port."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            with contextlib.suppress(ConnectionError):  # the client has gone
                respond(self)

        def log_message(self, *details):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield f"127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
