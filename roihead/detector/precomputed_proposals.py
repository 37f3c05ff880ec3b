"""Stands for the RPN of a Fast R-CNN, whose proposals are precomputed."""

import torch
from torch import Tensor, nn

from .transform import rescale


class GivenProposals(nn.Module):
    def __init__(self, most: int) -> None:
        super().__init__()
        self.max_proposals = self.top_per_level = most, most
        self.is_given = True  # see "Note: markers" in head/box/stage.py

    def forward(
        self, images: Tensor, image_sizes: Tensor, features: list[Tensor]
    ) -> tuple[Tensor, Tensor, dict[str, Tensor]]:
        raise ValueError("this model has no RPN, so call `detect_given` with the proposals")

    def pad(
        self, images: list[Tensor], image_sizes: Tensor, targets: list[dict[str, Tensor]] | None
    ) -> tuple[Tensor, Tensor]:
        """The targets' proposals on the resized images, and their count."""
        if targets is None or len(targets) != len(images) or not all(["proposals" in own for own in targets]):  # noqa: C419
            raise ValueError("this model has no RPN, so each image needs a target with its `proposals` [R, 4]")
        sizes: list[list[int]] = image_sizes.long().tolist()
        counts = [own["proposals"].numel() // 4 for own in targets]
        padded = torch.zeros(len(images), max(max(counts), 1), 4, dtype=torch.float32, device=image_sizes.device)
        for index, image in enumerate(images):
            boxes = targets[index]["proposals"]
            if boxes.numel() > 0:
                if boxes.dim() != 2 or boxes.size(1) != 4:
                    raise ValueError(f"the proposals of image {index} must be [R, 4], but are {list(boxes.shape)}")
                size, own = (sizes[index][0], sizes[index][1]), (image.size(1), image.size(2))
                padded[index, : counts[index]] = rescale(boxes.float(), "boxes", own, size)
        return padded, torch.tensor(counts, dtype=torch.int32, device=padded.device)


def clipped(proposals: Tensor, image_sizes: Tensor) -> Tensor:
    height, width = image_sizes[:, None, :1].float(), image_sizes[:, None, 1:].float()
    return torch.minimum(proposals.clamp(min=0.0), torch.cat([width, height, width, height], dim=2))
