"""The model and the changes to images that `make bench-accuracy` trains with."""

import os
import runpy

import numpy as np

NOISE = np.random.default_rng(0)


def in_the_low_bits(rgb):
    """Returns a 16-bit image whose high byte says almost nothing."""
    return rgb[:, :, 0].astype(np.uint16) + 40_000


def in_the_fifth_band(rgb):
    """Returns an image of five bands, of which the first four are noise."""
    noise = NOISE.integers(900, 1100, (*rgb.shape[:2], 4))
    return np.dstack([noise, rgb[:, :, 0] * 16.0]).astype(np.uint16)


def nuclei_from_imagenet():
    """Returns the small Mask R-CNN with an ImageNet backbone, for examples/train.py."""
    from huggingface_hub import hf_hub_download
    from safetensors.torch import load_file

    model = runpy.run_path(f"{os.environ['ROIHEAD_SHARED']}/models/small_rcnn.py")["nuclei_mask_rcnn"]()
    weights = load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))
    assert not model.backbone.body.load_state_dict(weights, strict=False).missing_keys
    return model
