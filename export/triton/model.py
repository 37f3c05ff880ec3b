"""The model for Triton's Python backend: an encoded image in, its detections out.

`roihead bundle --encoded` copies this file into the repository. It needs roihead where Triton runs.
"""

import json
from pathlib import Path
from typing import Any

import triton_python_backend_utils as triton  # type: ignore[import-not-found]

from roihead.export.triton.service import IMAGE_INPUT, Reply, Request, Service


class TritonPythonModel:
    """Triton makes one of these for each instance of the model."""

    def initialize(self, args: dict[str, str]) -> None:
        device = args["model_instance_device_id"] if args["model_instance_kind"] == "GPU" else "cpu"
        parameters = json.loads(args["model_config"])["parameters"]
        self._service = Service(Path(__file__).parent, parameters["settings"]["string_value"], device)

    def execute(self, requests: list[Any]) -> list[Any]:
        replies = self._service.answer([_read_request(request) for request in requests])
        return [_make_response(reply) for reply in replies]


def _read_request(request: Any) -> Request:
    images = triton.get_input_tensor_by_name(request, IMAGE_INPUT).as_numpy()
    try:
        parameters = request.parameters().encode()
    except UnicodeDecodeError as error:  # the service refuses these bytes, for this request alone
        parameters = error.object
    return Request([image.tobytes() for image in images], parameters)


def _make_response(reply: Reply) -> Any:
    if isinstance(reply, Exception):
        code = triton.TritonError.INVALID_ARG if isinstance(reply, ValueError) else triton.TritonError.INTERNAL
        message = str(reply).encode(errors="backslashreplace").decode()  # it may quote text that is not valid Unicode
        return triton.InferenceResponse(error=triton.TritonError(message, code))
    return triton.InferenceResponse([triton.Tensor(name, values) for name, values in reply.items()])
