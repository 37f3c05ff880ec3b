"""Finds the part of a detector that each node of its ONNX graph belongs to, so that a profile can be summed by part.

A runtime fuses nodes and renames them, but builds the new names from the old ones. So the parts are found in the file's
own graph, and the layers of a profile are traced back to it by their names.
"""

import enum
import graphlib
import re
from collections.abc import Iterator, Mapping
from typing import Any

from .._table import DOMAIN


class Stage(enum.IntEnum):
    """The parts of a detector, in the order in which values flow through them."""

    INPUT = 0
    BACKBONE = 1
    NECK = 2
    RPN = 3
    BOX_HEAD = 4
    BRANCHES = 5


_TITLES = {
    "input": "Preparing the image",
    "backbone": "Backbone",
    "neck": "Neck",
    "rpn": "RPN",
    "box_head": "Box head",
    "branches": "Branches",
}
# A file's weights have the names of the model's state dict. The first pattern that fits counts.
_STAGES_OF_WEIGHTS = {
    re.compile(r"\broi_heads\.(mask_|keypoint_|branches\.)"): Stage.BRANCHES,
    re.compile(r"\broi_heads\."): Stage.BOX_HEAD,
    re.compile(r"\brpn\."): Stage.RPN,
    re.compile(r"\bbackbone\.(fpn|neck|later)\."): Stage.NECK,
    re.compile(r"\bbackbone\."): Stage.BACKBONE,
}
_STANDARD_POOLERS = ("RoiAlign", "GridSample")  # in a file of `--standard`
_MARK = re.compile(r"part_([a-z_]+?)__")


def title_of(part: str) -> str:
    """Returns what a report calls a part."""
    return _TITLES.get(part, f"roihead's {part}")


def name_nodes(graph: Any) -> None:
    """Gives a name to each node of a GraphProto that has none."""
    for node in graph.node:
        node.name = node.name or f"unnamed_{node.output[0]}"


def find_parts(graph: Any) -> dict[str, str]:
    """Returns the part of each node of a GraphProto, under the node's name and under those of its outputs.

    A part is a `Stage` in lower case, or the name of one of roihead's ops. A node is in the latest stage of the values
    that it reads. A stage begins at its weights, or at the boxes that it works on.
    """
    # Only the weights of layers count. The exporter stores equal constants, such as biases of zero, under one name.
    stages = {tensor.name: _stage_of_weights(tensor.name) for tensor in graph.initializer if len(tensor.dims) > 1}
    stages["proposals"] = Stage.BOX_HEAD  # the input of a model with no RPN
    parts = {}
    for node in _in_order(graph):
        stage = max((stages.get(name, Stage.INPUT) for name in _names_read_by(node)), default=Stage.INPUT)
        if stage == Stage.INPUT and node.op_type == "Conv":  # whose weights have some other name
            stage = Stage.BACKBONE
        if stage == Stage.RPN and any(inner.op_type in _STANDARD_POOLERS for inner in _with_inner_nodes(node)):
            stage = Stage.BOX_HEAD
        part = node.op_type if node.domain == DOMAIN else stage.name.lower()
        parts.update({name: part for name in (node.name, *node.output) if name})
        if part.endswith("proposals"):
            stage = Stage.BOX_HEAD
        elif part.endswith(("detections", "multiclass_nms")) or "count" in node.output:
            stage = Stage.BRANCHES
        stages.update({name: stage for name in node.output if name})
    return parts


def trace_parts(layer_name: str, parts: Mapping[str, str]) -> list[str]:
    """Returns the part of a node of ONNX Runtime's, such as `relu_3_nchwc`, or none for a node that it has added.

    Args:
        parts: the result of `find_parts`.
    """
    name = layer_name.removeprefix("fused ")
    while name and name not in parts:
        name = name[: max(name.rfind("_"), name.rfind("/"), 0)]
    return [parts[name]] if name else []


def mark_parts(graph: Any) -> None:
    """Puts each node's part in front of its name, for an engine, which keeps nothing else of the graph."""
    name_nodes(graph)
    parts = find_parts(graph)
    for node in graph.node:
        node.name = f"part_{parts[node.name]}__{node.name}"


def read_marks(layer_name: str) -> list[str]:
    """Returns the parts that `mark_parts` left in the name of an engine's layer, which may span several."""
    return list(dict.fromkeys(_MARK.findall(layer_name)))


def _stage_of_weights(name: str) -> Stage:
    return next((stage for pattern, stage in _STAGES_OF_WEIGHTS.items() if pattern.search(name)), Stage.INPUT)


def _in_order(graph: Any) -> list[Any]:
    """Returns the nodes, each after those that it reads from. The INT8 files of earlier releases are not so sorted."""
    writers = {name: index for index, node in enumerate(graph.node) for name in node.output if name}
    sources = {
        index: [writers[name] for name in _names_read_by(node) if name in writers]
        for index, node in enumerate(graph.node)
    }
    return [graph.node[index] for index in graphlib.TopologicalSorter(sources).static_order()]


def _names_read_by(node: Any) -> list[str]:
    return [name for inner in _with_inner_nodes(node) for name in inner.input]


def _with_inner_nodes(node: Any) -> Iterator[Any]:
    """Yields a node, and the nodes in its subgraphs if it is a loop or a branch."""
    yield node
    for attribute in node.attribute:
        for inner in attribute.g.node:
            yield from _with_inner_nodes(inner)
