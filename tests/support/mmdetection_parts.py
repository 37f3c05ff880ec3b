"""MMDetection's own results for the parts that follow it. Run it where mmcv and mmdet are installed to record them."""

from pathlib import Path

import torch

RECORDED = Path(__file__).parents[1] / "head" / "mmdetection.pth"


def recorded(name):
    return torch.load(RECORDED, weights_only=True)[name]


def _seesaw():
    from mmdet.models.losses import SeesawLoss

    seesaw = SeesawLoss(num_classes=5)
    for _ in range(3):
        logits = (torch.randn(40, 7) * 3).requires_grad_()
        labels = torch.multinomial(torch.tensor([20.0, 6, 2, 1, 0, 20]), 40, replacement=True)
        loss = sum(seesaw(logits, labels, torch.ones(40), avg_factor=40).values())
        case = {"logits": logits, "labels": labels, "loss": loss, "grad": torch.autograd.grad(loss, logits)[0]}
        yield {name: value.detach() for name, value in (case | {"scores": seesaw.get_activation(logits)}).items()}


def _soft_nms():
    from mmdet.models.layers import multiclass_nms

    for method, across in (("linear", False), ("gaussian", False), ("gaussian", True)):
        corners = torch.rand(60, 3, 2) * 50
        scores = torch.rand(60, 4) ** 3
        boxes = torch.cat([corners, corners + 20 + torch.rand(60, 3, 2) * 30], dim=2)
        settings = {"type": "soft_nms", "iou_threshold": 0.3, "method": method, "sigma": 0.4, "min_score": 0.02}
        found, labels = multiclass_nms(boxes.flatten(1), scores, 0.05, settings | {"class_agnostic": across}, 80)
        yield {"method": method, "across": across, "boxes": boxes, "scores": scores, "found": found, "labels": labels}


if __name__ == "__main__":
    torch.manual_seed(0)
    torch.save({"seesaw": list(_seesaw()), "soft_nms": list(_soft_nms())}, RECORDED)
