"""Compiles a detector with AOTInductor."""

import dataclasses
from collections.abc import Sequence

import torch
from torch import nn

from roihead._files import PathLike, atomic_write
from roihead.detector import Detector
from roihead.structures.metadata import ONNX_KEY, Port

from .inputs import describe, for_inference, make_job


def export_aoti(
    model: nn.Module, path: PathLike, *, class_names: Sequence[str] | None = None, device: str = "cpu"
) -> None:
    """Writes a `.pt2` package for any batch and image size, with the inputs and outputs of an ONNX file.

    It needs a C++ compiler, and takes a minute or more. The package suits only this torch and this kind of CPU or GPU.
    """
    if not str(path).lower().endswith(".pt2"):
        raise ValueError(f"the name of an AOTInductor package must end in .pt2, but is {path}")
    with atomic_write(path) as draft, torch.no_grad():
        own = for_inference(model)
        if not isinstance(own, Detector):
            raise TypeError("an AOTInductor package holds a whole detector, and not a bare head or a script")
        metadata = describe(own, class_names)
        # Inductor cannot choose layouts for the head, whose count of rows depends on data. It also misreads the output
        # of a 1x1 convolution there if the weights are channels-last.
        for part in (own.backbone, own.rpn):
            part.to(memory_format=torch.channels_last)
        own.roi_heads.to(memory_format=torch.contiguous_format)
        job = make_job(own.to(device), metadata, None, None, False, ())
        examples = tuple(example.to(device) for example, _ in job.inputs.values())
        shapes = tuple(dict.fromkeys(axes, torch.export.Dim.AUTO) for _, axes in job.inputs.values())
        program = torch.export.export(job.module, examples, dynamic_shapes=(shapes,))
        results = [node.meta["val"] for node in program.graph.output_node().args[0]]
        inputs = {name: _port(example, axes) for name, (example, axes) in job.inputs.items()}
        outputs = {name: _port(x, {0: "batch"}) for name, x in zip(job.module.output_names(), results, strict=True)}
        stored = dataclasses.replace(metadata, signature={"inputs": inputs, "outputs": outputs}).to_json(None)
        options = {"layout_optimization": False, "aot_inductor.metadata": {ONNX_KEY: stored.encode().hex()}}
        torch._inductor.aoti_compile_and_package(program, package_path=str(draft), inductor_configs=options)


def _port(tensor: torch.Tensor, axes: dict[int, str]) -> Port:
    shape = [axes.get(axis) or int(size) for axis, size in enumerate(tensor.shape)]
    return {"dtype": str(tensor.dtype).removeprefix("torch."), "shape": list(shape)}
