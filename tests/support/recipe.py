"""The nuclei detector as its training recipe starts it, as a factory for examples/train.py."""

import os
import runpy


def nuclei_from_imagenet():
    from huggingface_hub import hf_hub_download
    from safetensors.torch import load_file

    model = runpy.run_path(f"{os.environ['ROIHEAD_SHARED']}/models/small_rcnn.py")["nuclei_mask_rcnn"]()
    weights = load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))
    assert not model.backbone.body.load_state_dict(weights, strict=False).missing_keys
    return model
