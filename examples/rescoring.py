"""Adds a branch that learns how well each box fits, trains it scripted, and exports it to rescoring.onnx."""

import torch
from torch import Tensor, nn

import roihead
from roihead.head import Branch, RoIs, Samples


class Fit(Branch):
    def __init__(self) -> None:
        super().__init__(outputs={"fit": "values", "scores": "values"})
        self.pool = roihead.ops.PyramidRoIAlign(3, (4, 8, 16, 32))
        self.linear = nn.Linear(32 * 3 * 3, 1)

    def forward(self, features: list[Tensor], rois: RoIs, earlier: dict[str, Tensor]) -> dict[str, Tensor]:
        fit = self.linear(self.pool(features, rois.boxes, rois.image_index).flatten(1))[:, 0].sigmoid()
        return {"fit": fit, "scores": rois.scores * fit}

    def losses(self, outputs: dict[str, Tensor], targets: dict[str, Tensor], samples: Samples) -> dict[str, Tensor]:
        gt_fit = torch.exp(-(samples.boxes - samples.gt_boxes).abs().mean(1) / 8)  # 1 for a perfect box
        return {"loss_fit": ((outputs["fit"] - gt_fit).square() * samples.weights).mean()}


torch.manual_seed(0)
model = roihead.build_detector("resnet10t", 2, width=32, min_size=96, proposals=(64, 32), branches={"fit": Fit()})
image = torch.rand(3, 96, 128) / 4
image[:, 20:60, 30:80] += 0.7
target = {"boxes": torch.tensor([[30.0, 20, 80, 60]]), "labels": torch.tensor([1])}

scripted = torch.jit.script(model)
optimiser = torch.optim.Adam(model.parameters(), 5e-4)
for _step in range(60):
    optimiser.zero_grad()
    losses, _ = scripted([image], [target])
    torch.stack(list(losses.values())).sum().backward()
    optimiser.step()

roihead.export.export_onnx(model, "rescoring.onnx")
expected = model.eval()([image])[0]
detections = roihead.export.Predictor("rescoring.onnx")([image])[0]
as_tensors = {name: torch.tensor(values) for name, values in detections.items()}
torch.testing.assert_close(as_tensors, expected, rtol=0, atol=0.01)
box = detections["boxes"][0].round()
print(f"ONNX Runtime finds {box}, as torch does, with a fit of {detections['fit'][0]:.2f}")
