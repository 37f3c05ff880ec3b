"""Stands in for the RPN of a Fast R-CNN, whose proposals are precomputed."""

import torch
from torch import Tensor, nn

from .transform import stretch_factors


class GivenProposals(nn.Module):
    """Takes each image's proposals from its target.

    Args:
        max_proposals: the number of slots for each image's proposals in an exported file.
    """

    __constants__ = ("takes_proposals",)  # see "Note: conditions in TorchScript" in head/box/stage.py

    def __init__(self, max_proposals: int) -> None:
        super().__init__()
        # Other code reads these two limits from any RPN. Each is a pair: the limit in training, and in inference.
        self.max_proposals = (max_proposals, max_proposals)
        self.top_per_level = (max_proposals, max_proposals)
        self.takes_proposals = True

    def forward(
        self, images: Tensor, image_sizes: Tensor, features: list[Tensor]
    ) -> tuple[Tensor, Tensor, dict[str, Tensor]]:
        raise ValueError("this model has no RPN, so call `detect_given` with the proposals")

    def pad(
        self, images: list[Tensor], image_sizes: Tensor, targets: list[dict[str, Tensor]] | None
    ) -> tuple[Tensor, Tensor]:
        """Returns the targets' proposals [B, R, 4] on the resized images, and their count [B]."""
        message = "this model has no RPN, so each image needs a target with its `proposals` [R, 4]"
        if targets is None or len(targets) != len(images):
            raise ValueError(message)
        counts: list[int] = []
        for target in targets:
            if "proposals" not in target:
                raise ValueError(message)
            counts.append(target["proposals"].numel() // 4)

        sizes: list[list[int]] = image_sizes.long().tolist()
        padded = torch.zeros(len(images), max(max(counts), 1), 4, dtype=torch.float32, device=image_sizes.device)
        for index, image in enumerate(images):
            boxes = targets[index]["proposals"]
            if boxes.numel() > 0:
                if boxes.dim() != 2 or boxes.size(1) != 4:
                    raise ValueError(f"the proposals of image {index} must be [R, 4], but are {list(boxes.shape)}")
                height, width = sizes[index]
                scale_x, scale_y = stretch_factors((image.size(1), image.size(2)), (height, width))
                factors = torch.tensor([scale_x, scale_y, scale_x, scale_y], dtype=torch.float32, device=boxes.device)
                padded[index, : counts[index]] = boxes.float() * factors
        return padded, torch.tensor(counts, dtype=torch.int32, device=padded.device)


def clip_proposals(proposals: Tensor, image_sizes: Tensor) -> Tensor:
    """Clips `proposals` [B, R, 4] to their images."""
    height = image_sizes[:, None, :1].float()
    width = image_sizes[:, None, 1:].float()
    return torch.minimum(proposals.clamp(min=0.0), torch.cat([width, height, width, height], dim=2))
