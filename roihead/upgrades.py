"""Brings files that an earlier release stored up to the current format. No other module knows an old format.

Nothing here imports torch or onnx at the top, since deployment has no torch and training needs no onnx.
"""

import warnings
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from ._files import PathLike

if TYPE_CHECKING:
    import onnx

FORMAT_VERSION = 2  # the newest. A file states the oldest format whose readers would use it correctly


class UnsupportedFormatError(ValueError):
    """Raised for a file that a later release wrote."""

    def __init__(self, source: PathLike, version: object) -> None:
        super().__init__(
            f"{source} has format {version!r:.20}, and this roihead reads {FORMAT_VERSION}. Upgrade roihead"
        )


def check_format(source: PathLike, version: object) -> None:
    """Refuses a file whose format this release does not know."""
    if version not in range(1, FORMAT_VERSION + 1):
        raise UnsupportedFormatError(source, version)


def rename_overloads(model: "onnx.ModelProto") -> bool:
    """Gives each overload of a function a distinct name, in place. Returns whether there were any.

    Format 1 tells the fallback bodies of one op apart by `overload`, which ONNX Runtime ignores before 1.27. The
    renamed nodes no longer match the op library, so this is only for a session without it.
    """
    overloaded = [function for function in model.functions if function.overload]
    for function in overloaded:
        function.name = f"{function.name}_{function.overload}"
        function.ClearField("overload")
    for node in _all_nodes(model.graph):
        if node.overload:
            node.op_type = f"{node.op_type}_{node.overload}"
            node.ClearField("overload")
    for function in model.functions:
        _name_nodes(function.node, function.name)
    return bool(overloaded)


def _name_nodes(nodes: Iterable["onnx.NodeProto"], prefix: str) -> None:
    """Names each node that has no name. ONNX Runtime 1.18 fuses such nodes under one name, and then refuses that."""
    for index, node in enumerate(nodes):
        node.name = node.name or f"{prefix}_{index}"
        for attribute in node.attribute:
            if attribute.HasField("g"):
                _name_nodes(attribute.g.node, f"{node.name}_{attribute.name}")


def _all_nodes(graph: "onnx.GraphProto") -> Iterator["onnx.NodeProto"]:
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from _all_nodes(attribute.g)


def adapt_frames_for_tensorrt(graph: "onnx.GraphProto") -> None:
    """Rewrites, in place, the standard nodes that resize frames in format 1 and that TensorRT cannot parse."""
    import onnx

    # In TensorRT only a Cast may read uint8.
    shape_nodes = [node for node in graph.node if node.op_type == "Shape" and node.input[0] == "frames"]
    for node in shape_nodes:
        node.input[0] = "frames.floats"
    if shape_nodes:
        graph.node.insert(0, onnx.helper.make_node("Cast", ["frames"], ["frames.floats"], to=onnx.TensorProto.FLOAT))
    for node in graph.node:
        if node.name == "frames.lost_pixel":  # it follows the rounding of doubles, which TensorRT lacks
            node.op_type = "Identity"
            del node.input[:2]
        for attribute in node.attribute:
            if attribute.name == "antialias" and attribute.i and node.output[0].startswith("frames."):
                attribute.i = 0
                warnings.warn(
                    "TensorRT cannot antialias, so this engine shrinks large frames more coarsely than detectron2 "
                    "does. For the same detections, export the model again",
                    stacklevel=3,
                )


# A TorchScript file holds the code and the attributes of the release that wrote it. The rest of this module reads a
# RoIHead as the current release would have scripted it.


@dataclass(frozen=True)
class HeadSettings:
    """The attributes of a RoIHead that one scripted by the first release lacks."""

    output_kinds: dict[str, str]
    mask_threshold: float
    oriented: bool
    box_width: int


def read_head_settings(head: Any) -> HeadSettings:
    """Reads those attributes of any head, eager or scripted. A missing one gets the first release's only value."""
    return HeadSettings(
        output_kinds=getattr(head, "output_kinds", {}),
        mask_threshold=getattr(head, "mask_threshold", 0.5),
        oriented=getattr(head, "oriented", False),
        box_width=getattr(head.coder, "box_width", 4),
    )


def scripted_head_overrides_call(head: Any) -> bool:
    """Returns whether a scripted head's class overrode `forward` or `detect`.

    The first release did not record that, so any subclass from it counts as an override.
    """
    return bool(getattr(head, "overrides_call", head.original_name != "RoIHead"))


def scripted_detect_with_options(head: Any) -> Callable[..., Any] | None:
    """Returns a scripted head's method that takes `thresholds` and `details`, or None if an override lacks them.

    That is `detect_tensors`. In the first release only a private method took them, which is safe to call where no
    subclass can have changed the public one.
    """
    method: Callable[..., Any] | None = None
    if any(argument.name == "details" for argument in head.detect_tensors.schema.arguments):
        method = head.detect_tensors
    elif head.original_name == "RoIHead":
        method = getattr(head, "_detect_tensors", None)
    return method
