"""From the graph of an exported file to the graph that TensorRT is given."""

import onnx

from roihead._table import DOMAIN
from roihead.inference.parts import mark_parts
from roihead.structures.metadata import Metadata
from roihead.upgrades import adapt_frames_for_tensorrt

from ..graph.editing import sort_nodes
from ..graph.fallbacks import strip_fallbacks
from ..graph.half import has_half_layers, undo_half, use_half
from .half_scales import use_half_scales
from .placement import place_for_fusion
from .signed import use_signed


def adapt_for_tensorrt(model: onnx.ModelProto, metadata: Metadata) -> None:
    """Rewrites the model in place."""
    strip_fallbacks(model)
    adapt_frames_for_tensorrt(model.graph)
    if metadata.precision == "int8":
        _adapt_int8(model)
    mark_parts(model.graph)  # for `roihead bench`


def _adapt_int8(model: onnx.ModelProto) -> None:
    """Changes the quantisation from ONNX Runtime's form to TensorRT's.

    A file of `--half --int8` has fp16 only in its float layers, since ONNX Runtime's CPU provider computes wrong
    results from fp16 scales. The engine has fp16 around its 8-bit layers too.
    """
    graph = model.graph
    sort_nodes(graph)  # the files of earlier releases are not sorted
    # In a file of `--standard`, the nodes that compute boxes cannot be told from the others, so its types stay.
    is_half = has_half_layers(graph) and any(node.domain == DOMAIN for node in graph.node)
    if is_half:
        undo_half(graph)
    use_signed(graph)
    place_for_fusion(graph)
    if is_half:
        use_half_scales(model)
        use_half(model)
