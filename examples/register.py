"""Recovers a known rotation, scale and shift between two images, by gradient descent under torch.jit.script.

Usage: python examples/register.py [PICTURE]
"""

import argparse
import warnings
from pathlib import Path

import torch
from PIL import Image
from torch import Tensor

from roihead.ops import affine_crop, similarity_matrix

SIDE = 128
NUM_BLOBS = 12
STEPS = 300
TRUE_PARAMETERS = torch.tensor([[0.5, 0.8, 0.15, -0.1]])  # angle in radians, scale, tx, ty


def make_scene() -> Tensor:
    """Returns an image [1, 3, SIDE, SIDE] of soft blobs, on which the loss slopes towards the answer from far away."""
    generator = torch.Generator().manual_seed(3)
    centres = torch.rand(NUM_BLOBS, 2, generator=generator) * 1.4 - 0.7
    colours = torch.rand(NUM_BLOBS, 3, generator=generator)
    axis = torch.linspace(-1, 1, SIDE)
    pixels = torch.cartesian_prod(axis, axis)
    blobs = torch.exp(-torch.cdist(centres, pixels).square() / 0.05)  # [NUM_BLOBS, SIDE * SIDE]
    return (colours.T @ blobs).view(1, 3, SIDE, SIDE).clamp(max=1)


def warp(image: Tensor, parameters: Tensor) -> Tensor:
    """Rotates, scales and shifts the image."""
    image_index = torch.zeros(1, dtype=torch.int64)
    return affine_crop(image, similarity_matrix(parameters), image_index, [image.size(2), image.size(3)])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("picture", nargs="?", type=Path, default="register.png")
    picture = parser.parse_args().picture
    warnings.simplefilter("ignore", FutureWarning)  # torch calls TorchScript deprecated
    scripted_warp = torch.jit.script(warp)
    image = make_scene()
    target = scripted_warp(image, TRUE_PARAMETERS)

    parameters = torch.tensor([[0.0, 1.0, 0.0, 0.0]], requires_grad=True)
    optimiser = torch.optim.Adam([parameters], lr=0.02)
    for _ in range(STEPS):
        optimiser.zero_grad()
        loss = (scripted_warp(image, parameters) - target).square().mean()
        loss.backward()
        optimiser.step()
    names = ("angle", "scale", "tx", "ty")
    for name, true_value, estimate in zip(names, TRUE_PARAMETERS[0], parameters.detach()[0], strict=True):
        print(f"{name}: found {estimate:.4f}, true {true_value:.4f}")

    panels = torch.cat([image, target, scripted_warp(image, parameters.detach())], dim=3)[0]
    Image.fromarray((panels * 255).byte().permute(1, 2, 0).numpy()).save(picture)
    print(f"Saved {picture}: the image, the target, and the image as registered")


if __name__ == "__main__":
    main()
