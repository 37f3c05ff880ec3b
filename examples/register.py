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
TRUTH = torch.tensor([[0.5, 0.8, 0.15, -0.1]])  # angle in radians, scale, tx, ty


def scene() -> Tensor:
    """[1, 3, SIDE, SIDE]: soft blobs of colour, so that the loss slopes towards the answer from far away."""
    generator = torch.Generator().manual_seed(3)
    centres, colours = torch.rand(12, 2, generator=generator) * 1.4 - 0.7, torch.rand(12, 3, generator=generator)
    points = torch.cartesian_prod(*[torch.linspace(-1, 1, SIDE)] * 2)
    return (colours.T @ torch.exp(-torch.cdist(centres, points).square() / 0.05)).view(1, 3, SIDE, SIDE).clamp(max=1)


def warp(image: Tensor, parameters: Tensor) -> Tensor:
    return affine_crop(
        image, similarity_matrix(parameters), torch.zeros(1, dtype=torch.int64), [image.size(2), image.size(3)]
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("picture", nargs="?", type=Path, default="register.png")
    picture = parser.parse_args().picture
    warnings.simplefilter("ignore", FutureWarning)  # torch calls TorchScript deprecated
    scripted, image = torch.jit.script(warp), scene()
    target = scripted(image, TRUTH)

    parameters = torch.tensor([[0.0, 1.0, 0.0, 0.0]], requires_grad=True)
    optimiser = torch.optim.Adam([parameters], 0.02)
    for _ in range(300):
        optimiser.zero_grad()
        (scripted(image, parameters) - target).square().mean().backward()
        optimiser.step()
    for name, true, found in zip(("angle", "scale", "tx", "ty"), TRUTH[0], parameters.detach()[0], strict=True):
        print(f"{name}: found {found:.4f}, true {true:.4f}")

    panels = torch.cat([image, target, scripted(image, parameters.detach())], dim=3)[0]
    Image.fromarray((panels * 255).byte().permute(1, 2, 0).numpy()).save(picture)
    print(f"Saved {picture}: the image, the target, and the image as registered")


if __name__ == "__main__":
    main()
