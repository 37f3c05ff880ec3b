"""The optimiser of the designed models."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

_MOMENTUM = 0.9
_MIN_SIDE = 28  # a thinner matrix is a predictor, a depthwise convolution or the first layer, which AdamW suits better
# The odd polynomial of Muon's authors. Each iteration of it pushes all singular values towards 1.
_COEFFICIENTS = (3.4445, -4.775, 2.0315)
_ITERATIONS = 5
_ADAMW_RMS = 0.2  # of a typical update. Scaling ours to it lets both methods share a learning rate (Liu et al., 2025)


class Muon(torch.optim.AdamW):
    """Muon (Jordan et al., 2024) for the weight matrices of hidden layers, and fused AdamW for all other parameters.

    Muon makes a layer's momentum orthogonal, so that a step moves it equally far in every direction that the gradient
    has. torch's own `Muon` takes no convolutions, and would be a second optimiser that a `GradScaler` skips separately.

    Args:
        groups: the parameter groups.
        dtype: the precision in which updates are made orthogonal.
    """

    def __init__(self, groups: list[dict[str, Any]], dtype: torch.dtype) -> None:
        super().__init__(groups, fused=True)
        self.dtype = dtype

    @torch.no_grad()
    def step(self, closure: Callable[[], float] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        for group in self.param_groups:
            for weight in group["params"]:
                if weight.grad is not None and _is_hidden_matrix(weight):
                    self._step_matrix(weight, weight.grad, group["lr"], group["weight_decay"])
                    weight.grad = None  # so that AdamW passes over it
        super().step()
        return loss

    def _step_matrix(self, weight: Tensor, gradient: Tensor, lr: float | Tensor, weight_decay: float) -> None:
        state = self.state[weight]
        if not state:  # AdamW loads only a state that has a "step"
            state.update(step=torch.zeros(()), momentum=torch.zeros_like(weight))
        momentum = state["momentum"]
        # A `GradScaler` sets this tensor. Reading it would cost a sync, so a step that overflowed changes nothing.
        overflowed = getattr(self, "found_inf", None)
        if overflowed is not None:
            gradient = torch.where(overflowed > 0, momentum, gradient)
            lr = lr * (overflowed == 0).squeeze()

        momentum.lerp_(gradient, 1 - _MOMENTUM)
        matrix = gradient.lerp(momentum, _MOMENTUM).to(self.dtype).flatten(1)  # Nesterov's look ahead
        update = orthogonalise(matrix).reshape(weight.shape).to(weight.dtype)
        update *= _ADAMW_RMS * math.sqrt(max(matrix.shape))
        weight.sub_(update.add_(weight, alpha=weight_decay).mul_(lr))


def orthogonalise(matrix: Tensor) -> Tensor:
    """Returns the matrix with its singular values brought near 1, by a Newton-Schulz iteration."""
    if matrix.size(0) > matrix.size(1):  # the products below are smaller for a wide matrix
        return orthogonalise(matrix.T).T
    linear, cubic, quintic = _COEFFICIENTS
    x: Tensor = matrix / matrix.norm().clamp(min=1e-7)
    for _ in range(_ITERATIONS):
        gram = x @ x.T
        higher_terms = torch.addmm(gram, gram, gram, beta=cubic, alpha=quintic)
        x = torch.addmm(x, higher_terms, x, beta=linear)
    return x


def _is_hidden_matrix(weight: Tensor) -> bool:
    return weight.dim() > 1 and min(weight.size(0), math.prod(weight.shape[1:])) >= _MIN_SIDE
