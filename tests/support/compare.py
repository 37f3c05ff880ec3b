"""Compares detections, losses and gradients with torchvision's."""

import torch


def assert_same_detections(actual, expected, pixels=0.01):
    assert len(actual) == len(expected)
    for ours, theirs in zip(actual, expected, strict=True):
        assert list(ours) == list(theirs)
        for name, value in theirs.items():
            tolerance = pixels if name in ("boxes", "keypoints") else 2e-4
            torch.testing.assert_close(torch.as_tensor(ours[name]), torch.as_tensor(value), rtol=0, atol=tolerance)


def share_matched(boxes, expected, pixels, labels=None, expected_labels=None):
    """Returns the share of boxes that have a partner within `pixels`, in whichever of the two lists is worse."""
    close = torch.cdist(torch.as_tensor(boxes), expected, p=torch.inf) <= pixels
    if labels is not None:
        close &= torch.as_tensor(labels)[:, None] == expected_labels
    return min(close.any(0).float().mean(), close.any(1).float().mean()).item()


def assert_same_training_step(ours, theirs, images, targets):
    """Checks that losses and gradients agree to 1e-3, each gradient relative to its largest element."""
    expected = theirs.train()(images, targets)
    losses = ours.train()(images, targets)
    if isinstance(losses, tuple):  # a scripted model also returns detections
        losses = losses[0]
    torch.testing.assert_close(losses, expected, rtol=1e-3, atol=1e-6, check_dtype=False)
    sum(losses.values()).backward()
    sum(expected.values()).backward()
    grads = {name: parameter.grad for name, parameter in ours.named_parameters()}
    for name, parameter in theirs.named_parameters():
        if parameter.requires_grad:
            torch.testing.assert_close(
                grads[name],
                parameter.grad,
                rtol=0,
                atol=1e-3 * parameter.grad.abs().max() + 1e-6,
                msg=lambda text, name=name: f"{name}: {text}",
            )
