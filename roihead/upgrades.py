"""Brings files that an earlier release stored up to the current format. No other module knows an old format.

Checkpoints and exported files carry a format number. Format 1 is what the first release wrote.

This module imports neither torch nor onnx at the top, since deployment has no torch and training needs no onnx.
"""

import warnings
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ._files import PathLike, read_text

if TYPE_CHECKING:
    import onnx

# The newest format that this release reads and writes. A file is marked with the oldest format that has all its
# features, so that earlier releases still open it. Format 3 adds only the checkpoints of the designed models.
FORMAT_VERSION = 3
_MAX_SHOWN_LENGTH = 20  # a damaged file may hold anything as its format, so a message quotes only this many characters


class UnsupportedFormatError(ValueError):
    """Raised for a file that a later release wrote, or whose format number is damaged."""

    def __init__(self, source: PathLike, version: object) -> None:
        shown = repr(version)[:_MAX_SHOWN_LENGTH]
        if isinstance(version, int) and version > FORMAT_VERSION:
            message = f"{source} has format {shown}, and this roihead reads {FORMAT_VERSION}. Upgrade roihead"
        else:
            message = f"{source} is damaged: its format must be a whole number of 1 or more, but is {shown}"
        super().__init__(message)


def check_format(source: PathLike, version: object) -> None:
    """Refuses a file whose format this release does not know."""
    if version not in range(1, FORMAT_VERSION + 1):
        raise UnsupportedFormatError(source, version)


def lies_in_run_on(model_path: Path, dataset_digest: Callable[[], str]) -> bool:
    """Tells whether a model that records no training images lies in the folder of a run on a data set.

    A run's settings.json holds the digest of its labels, which is all that earlier releases stored of the data.
    """
    settings = model_path.with_name("settings.json")
    return settings.is_file() and dataset_digest() in read_text(settings)


def rename_overloads(model: "onnx.ModelProto") -> bool:
    """Gives each overloaded ONNX function a distinct name, and names the nodes inside every function, in place.

    An exported file defines each of roihead's ops as an ONNX function of standard nodes, called its fallback body. ONNX
    Runtime runs that function when roihead's compiled kernels (the op library) are not loaded. In format 1, one op may
    have several functions that differ only in the field `overload`, which ONNX Runtime ignores before 1.27.

    The op library does not know the new names, so use this function only for a session that lacks the op library.

    Returns:
        Whether the model had any overloaded function.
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
    """Gives a name to each node that has none, including the nodes of subgraphs.

    When ONNX Runtime 1.18 fuses unnamed nodes, it gives all the fused nodes the same name, and then refuses the graph
    for having duplicate names.
    """
    for index, node in enumerate(nodes):
        node.name = node.name or f"{prefix}_{index}"
        for attribute in node.attribute:
            if attribute.HasField("g"):
                _name_nodes(attribute.g.node, f"{node.name}_{attribute.name}")


def _all_nodes(graph: "onnx.GraphProto") -> Iterator["onnx.NodeProto"]:
    """Yields the nodes of a graph and of its subgraphs, such as the branches of an If."""
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from _all_nodes(attribute.g)


def adapt_frames_for_tensorrt(graph: "onnx.GraphProto") -> None:
    """Rewrites, in place, the standard nodes that resize frames in format 1 and that TensorRT cannot parse.

    Frames are raw uint8 images. Today's files resize them with the op resize_frames, and are left unchanged.
    """
    import onnx

    # In TensorRT only a Cast may read uint8, so the Shape nodes read a float copy of the frames instead.
    shape_nodes = [node for node in graph.node if node.op_type == "Shape" and node.input[0] == "frames"]
    for node in shape_nodes:
        node.input[0] = "frames.floats"
    if shape_nodes:
        graph.node.insert(0, onnx.helper.make_node("Cast", ["frames"], ["frames.floats"], to=onnx.TensorProto.FLOAT))
    for node in graph.node:
        # This Where(condition, corrected size, size) takes a pixel off the resized size where Python's float64 rounding
        # would. TensorRT has no float64, so the node is reduced to its last input, the uncorrected size.
        if node.name == "frames.lost_pixel":
            node.op_type = "Identity"
            del node.input[:2]
        for attribute in node.attribute:
            if attribute.name == "antialias" and attribute.i and node.output[0].startswith("frames."):
                attribute.i = 0
                warnings.warn(
                    "TensorRT cannot antialias, so this engine shrinks large frames more coarsely than detectron2 "
                    "does. For the same detections, export the model again",
                    stacklevel=3,  # points at the code that called `build_engine`
                )


# A TorchScript file holds the code and the attributes of the release that wrote the file. A RoIHead loaded from an old
# file therefore lacks newer attributes and methods, and the functions below supply them.


@dataclass(frozen=True)
class HeadSettings:
    """The attributes that a RoIHead has today, but that a RoIHead scripted by the first release lacks."""

    output_kinds: dict[str, str]
    mask_threshold: float
    oriented: bool
    box_width: int


def read_head_settings(head: Any) -> HeadSettings:
    """Reads the `HeadSettings` of an eager or scripted head.

    A missing attribute gets the value that was built into the first release.
    """
    return HeadSettings(
        output_kinds=getattr(head, "output_kinds", {}),
        mask_threshold=getattr(head, "mask_threshold", 0.5),
        oriented=getattr(head, "oriented", False),
        box_width=getattr(head.coder, "box_width", 4),
    )


def scripted_head_overrides_call(head: Any) -> bool:
    """Returns whether a scripted head's class overrode `forward` or `detect`.

    The first release did not record overrides. A head from that release is taken to have an override if its class was
    any subclass of RoIHead.
    """
    return bool(getattr(head, "overrides_call", head.original_name != "RoIHead"))


def scripted_detect_with_options(head: Any) -> Callable[..., Any] | None:
    """Returns the method of a scripted head that takes the arguments `thresholds` and `details`.

    - If the head's `detect_tensors` takes the two arguments, the result is `detect_tensors`.
    - In the first release only the private `_detect_tensors` took them. The private method is returned for a plain
      RoIHead, but not for a subclass, since calling it would bypass the subclass's `detect_tensors`.
    - Otherwise the result is None.
    """
    method: Callable[..., Any] | None = None
    if any(argument.name == "details" for argument in head.detect_tensors.schema.arguments):
        method = head.detect_tensors
    elif head.original_name == "RoIHead":
        method = getattr(head, "_detect_tensors", None)
    return method
