"""Runs a detector in torch and returns what `Predictor` would, for validation and for `roihead verify`."""

import copy
from typing import Any

import torch
from torch import Tensor, nn

from roihead.data.images import ImageSource, Pixels
from roihead.data.images.pixels import to_floats
from roihead.detector import Detector
from roihead.inference.outputs import detections_of_image
from roihead.inference.tiles import DEFAULT_OVERLAP, Grid, detect_in_tiles
from roihead.structures.detections import Detections
from roihead.structures.mask_forms import run_lengths
from roihead.structures.metadata import Metadata

# The model may paste one image's masks itself if they have at most this many values, which are 256 MiB of floats.
_MAX_PASTED_VALUES = 1 << 26
_ASSUMED_MAX_DETECTIONS = 100  # torchvision's default, for metadata that states no limit


class TorchPredictor:
    """Calls a roihead or torchvision detector, which must be in eval mode. Masks come in the form "rle".

    If an image's full-size masks fit in memory, the model pastes them itself. Otherwise the model returns them
    unpasted, and each mask is pasted only within its box, as in `Predictor`.
    """

    def __init__(self, model: nn.Module, metadata: Metadata, device: torch.device | str = "cpu") -> None:
        self.model = model
        self.metadata = metadata
        self.device = device

    @torch.no_grad()
    def __call__(self, image: ImageSource) -> Detections:
        metadata = self.metadata
        if metadata.tile:
            grid = Grid(image.size, metadata.tile, DEFAULT_OVERLAP)
            return detect_in_tiles(image, grid, self._detect_tiles, metadata, "rle")
        height, width = image.size
        if height * width * (metadata.max_detections or _ASSUMED_MAX_DETECTIONS) > _MAX_PASTED_VALUES:
            return metadata.paste_masks(self._detect_unpasted(image.read()), image.size, "rle")
        [outputs] = self.model([self._to_tensor(image.read())])
        detections = metadata.make_detections(_to_numpy(outputs), "float")
        masks = {
            name: [run_lengths(mask[0] >= metadata.mask_threshold) for mask in detections[name]]
            for name in detections.mask_columns
        }
        return detections.with_columns(masks, "rle")

    def _detect_tiles(self, tiles: list[Pixels]) -> list[Detections]:
        return [self._detect_unpasted(tile) for tile in tiles]

    def _detect_unpasted(self, pixels: Pixels) -> Detections:
        image = self._to_tensor(pixels)
        if not isinstance(self.model, Detector):
            [outputs] = _without_pasting(self.model)([image])
            return self.metadata.make_detections(_to_numpy(outputs), "unpasted")
        batch, [size] = self.model.transform([image], normalise=False)
        outputs = _to_numpy(self.model.detect(batch, torch.tensor([size], dtype=torch.int32, device=self.device)))
        outputs.pop("source", None)  # an exported file lacks this output
        return detections_of_image(outputs, 0, self.metadata, size, (pixels.shape[0], pixels.shape[1]))

    def _to_tensor(self, pixels: Pixels) -> Tensor:
        return torch.from_numpy(to_floats(pixels)).permute(2, 0, 1).to(self.device)


def _to_numpy(outputs: dict[str, Tensor]) -> dict[str, Any]:
    return {name: tensor.cpu().numpy() for name, tensor in outputs.items()}


def _without_pasting(model: Any) -> Any:
    """Returns a shallow copy of a torchvision model that leaves masks unpasted. The original is not changed.

    The copy takes one image at a time. It normalises that image in place, to save memory on large images.
    """
    transform = copy.copy(model.transform)

    def postprocess(results: list[dict[str, Tensor]], *sizes: Any) -> list[dict[str, Tensor]]:
        [result] = results
        masks = {"masks": result.pop("masks")} if "masks" in result else {}
        [result] = model.transform.postprocess([result], *sizes)
        return [result | masks]

    def normalize(image: Tensor) -> Tensor:
        mean = image.new_tensor(transform.image_mean)[:, None, None]
        std = image.new_tensor(transform.image_std)[:, None, None]
        return image.sub_(mean).div_(std)

    transform.postprocess = postprocess
    transform.normalize = normalize
    view = copy.copy(model)
    view._modules = model._modules | {"transform": transform}  # a shallow copy would share this dict
    return view
