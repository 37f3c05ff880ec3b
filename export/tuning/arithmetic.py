"""Counts the arithmetic of a detector's convolutions and linear layers, as its exported file will do it."""

import contextlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from roihead.data.images import Pixels
from roihead.data.images.pixels import to_floats
from roihead.detector import Detector

_LAYERS = nn.Conv2d, nn.ConvTranspose2d, nn.Linear


def model_inputs(model: Detector, view: Pixels) -> tuple[Tensor, Tensor]:
    """Returns the arguments of `Detector.detect` for one image or tile."""
    batch, sizes = model.transform([torch.from_numpy(to_floats(view)).permute(2, 0, 1)], normalise=False)
    return batch, torch.tensor(sizes, dtype=torch.int32)


@contextlib.contextmanager
def observing(layers: Iterable[nn.Module], hook: Callable[[Any, Any, Any], Any]) -> Iterator[None]:
    """Gives these layers a forward hook for the length of the block."""
    with contextlib.ExitStack() as stack:
        for layer in layers:
            stack.enter_context(layer.register_forward_hook(hook))
        yield


def count_flops(model: Detector, view: Pixels) -> Counter[nn.Module]:
    """Returns the FLOPs of each layer for one view. The model's parameters must not require gradients.

    The exporter leaves out the layers whose results nothing reads, such as those of a pyramid level that was dropped.
    Autograd's graph tells which these are, whatever the neck.
    """
    flops: Counter[nn.Module] = Counter()
    in_backbone = set(model.backbone.modules())
    unread: dict[Any, tuple[nn.Module, int]] = {}  # by autograd's node for the layer's result
    visited = set()

    def count(layer: Any, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
        values = inputs[0] if isinstance(layer, nn.ConvTranspose2d) else output
        layer_flops = 2 * values.numel() * layer.weight[0].numel()
        if layer in in_backbone and output.grad_fn is not None:
            # A Linear may return a view, whose node an in-place activation would replace.
            output = output.clone()
            unread[output.grad_fn] = layer, layer_flops
            return output
        flops[layer] += layer_flops
        nodes: list[Any] = [output.grad_fn]
        while nodes:
            node = nodes.pop()
            if node is not None and node not in visited:
                visited.add(node)
                nodes += [earlier for earlier, _ in node.next_functions]
        return output.detach()

    batch, sizes = model_inputs(model, view)
    layers = [layer for layer in model.modules() if isinstance(layer, _LAYERS)]
    # No backward pass follows, so autograd need not keep any tensor.
    keeping_nothing = torch.autograd.graph.saved_tensors_hooks(lambda _: None, lambda _: torch.empty(0))
    with observing(layers, count), torch.enable_grad(), keeping_nothing:
        model.detect(batch.requires_grad_(), sizes)
    for node, (layer, layer_flops) in unread.items():
        if node in visited:
            flops[layer] += layer_flops
    return flops
