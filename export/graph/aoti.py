"""Compiles a detector with AOTInductor."""

import dataclasses
from collections.abc import Sequence

import torch
from torch import nn

from roihead._files import PathLike, atomic_write
from roihead.detector import Detector
from roihead.structures.metadata import ONNX_KEY, Port, Signature

from .inference import refuse_changed_forward
from .inputs import ExportInputs, copy_for_inference, describe, make_export_inputs


def export_aoti(
    model: nn.Module,
    path: PathLike,
    *,
    class_names: Sequence[str] | None = None,
    device: str = "cpu",
    digests: bool = True,
    ignore_forward: bool = False,
) -> None:
    """Writes a `.pt2` package for any batch and image size, with the inputs and outputs of an ONNX file.

    It needs a C++ compiler, and takes a minute or more. The package runs only with this version of torch, and on this
    kind of CPU or GPU.

    Args:
        model: an eager detector, from torchvision or from `convert`. A copy of it is exported.
        path: must end in .pt2.
        class_names: the classes' names in the order of their labels. The background's may be left out. By default
            those from `load_model`. They are stored in the metadata.
        device: the device that the package is compiled for.
        digests, ignore_forward: as in `export_onnx`.
    """
    if not str(path).lower().endswith(".pt2"):
        raise ValueError(f"the name of an AOTInductor package must end in .pt2, but is {path}")
    if not ignore_forward:
        refuse_changed_forward(model)
    with atomic_write(path) as draft, torch.no_grad():
        detector = copy_for_inference(model)
        if not isinstance(detector, Detector):
            raise TypeError("an AOTInductor package holds a whole detector, and not a bare head or a script")
        metadata = describe(detector, class_names, digests)
        _choose_layouts(detector)
        export_inputs = make_export_inputs(
            detector.to(device), metadata, batch=None, size=None, thresholds=False, details=()
        )
        examples = tuple(example.to(device) for example, _ in export_inputs.inputs.values())
        # The module's `forward` has the one parameter `*inputs`, so the inputs' dynamic axes go into one inner tuple.
        dynamic_shapes = tuple(dict.fromkeys(axes, torch.export.Dim.AUTO) for _, axes in export_inputs.inputs.values())
        program = torch.export.export(export_inputs.module, examples, dynamic_shapes=(dynamic_shapes,))

        metadata = dataclasses.replace(metadata, signature=_describe_signature(export_inputs, program))
        # The package stores the JSON as hex digits, so that no character in it needs escaping.
        hex_metadata = metadata.to_json(indent=None).encode().hex()
        options = {"layout_optimization": False, "aot_inductor.metadata": {ONNX_KEY: hex_metadata}}
        torch._inductor.aoti_compile_and_package(program, package_path=str(draft), inductor_configs=options)


def _choose_layouts(detector: Detector) -> None:
    """Makes the backbone and the RPN channels-last, and the head contiguous.

    Inductor cannot choose layouts for the head, whose number of RoIs depends on data. Inductor also misreads the output
    of a 1x1 convolution in the head if the weights are channels-last.
    """
    for part in (detector.backbone, detector.rpn):
        part.to(memory_format=torch.channels_last)
    detector.roi_heads.to(memory_format=torch.contiguous_format)


def _describe_signature(export_inputs: ExportInputs, program: torch.export.ExportedProgram) -> Signature:
    """Returns the dtype and shape of each input and output."""
    inputs = {
        name: _describe_tensor(example, axis_names) for name, (example, axis_names) in export_inputs.inputs.items()
    }
    output_nodes = program.graph.output_node().args[0]
    outputs = {}
    for name, node in zip(export_inputs.module.output_names(), output_nodes, strict=True):
        outputs[name] = _describe_tensor(node.meta["val"], {0: "batch"})
    return {"inputs": inputs, "outputs": outputs}


def _describe_tensor(tensor: torch.Tensor, axis_names: dict[int, str]) -> Port:
    shape = [axis_names.get(axis) or int(size) for axis, size in enumerate(tensor.shape)]
    return {"dtype": str(tensor.dtype).removeprefix("torch."), "shape": list(shape)}
