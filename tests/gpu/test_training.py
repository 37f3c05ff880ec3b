import pytest
import torch
from support.models import random_images, random_targets, take_every_box, tiny_mask_detector, to_device

import roihead


@pytest.mark.not_emulated
@pytest.mark.may_skip
@pytest.mark.parametrize("autocast", [False, True])
def test_a_scripted_detector_trains_as_torchvisions_does_on_a_cpu(autocast, device):
    pytest.importorskip("torchvision", reason="needs torchvision")
    original = take_every_box(tiny_mask_detector()).train()
    images = random_images((128, 160), (128, 160))
    targets = random_targets()
    expected = original(images, targets)
    scripted = torch.jit.script(roihead.convert(original).to(device))
    for _ in range(4):  # TorchScript fuses a graph after its first calls
        with torch.autocast(device.type, torch.float16, enabled=autocast):
            losses, _ = scripted([image.to(device) for image in images], to_device(targets, device))
        grads = torch.autograd.grad(sum(losses.values()), list(scripted.parameters()))
        torch.testing.assert_close(losses, expected, rtol=0.2 if autocast else 0.01, atol=0, check_device=False)
        assert all(grad.isfinite().all() for grad in grads)
