"""Random square crops of large images, with the objects that they show."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from .. import rotated
from ..structures.annotation import Annotation
from ..structures.dataset import Sample
from ..structures.masks import CroppedMask, Rle, decode_rle, encode_rle
from .fields import FieldTargets

# If a crop holds less than this share of an object's box, that piece becomes a region to ignore.
_MIN_VISIBLE_SHARE = 0.1
# This share of the crops is placed around an object. The other crops lie anywhere.
_SHARE_AROUND_OBJECTS = 0.75


class Cropper:
    def __init__(self, side: int, oriented: bool = False) -> None:
        self.side = side
        self.oriented = oriented
        self._boxes_by_path: dict[str, NDArray[Any]] = {}

    def random_corner(self, sample: Sample) -> tuple[int, int]:
        """Draws a crop's top and left from torch's generator. A crop at the image's edge is as likely as any other."""
        height, width = sample.size
        # A point of the image is chosen, and where in the crop it lies.
        y_in_crop, x_in_crop = torch.rand(2).tolist()
        y_in_image, x_in_image = torch.rand(2).tolist()
        y = y_in_image * height
        x = x_in_image * width
        if sample.annotations and torch.rand(1) < _SHARE_AROUND_OBJECTS:
            index = int(torch.randint(len(sample.annotations), []))
            x1, y1, x2, y2 = sample.annotations[index].box
            y = (y1 + y2) / 2
            x = (x1 + x2) / 2
        top = max(min(y - self.side * y_in_crop, height - self.side), 0)
        left = max(min(x - self.side * x_in_crop, width - self.side), 0)
        return int(top), int(left)

    def crop(self, sample: Sample, top: int, left: int, fields: FieldTargets | None = None) -> Sample:
        """Returns the annotations that the crop shows, in its pixels. `fields` moves their further fields."""
        if sample.path not in self._boxes_by_path:
            self._boxes_by_path[sample.path] = np.reshape([item.box for item in sample.annotations], (-1, 4))
        boxes = self._boxes_by_path[sample.path]
        corner = np.array([left, top])
        is_visible = ((boxes[:, 2:] > corner) & (boxes[:, :2] < corner + self.side)).all(1)
        crop_one = self._crop_oriented if self.oriented else self._crop_upright
        annotations = []
        for index in np.flatnonzero(is_visible):
            whole = sample.annotations[index]
            cropped = crop_one(whole, top, left)
            if fields and whole.attributes:
                box = boxes[index] - [left, top, left, top]
                is_cut = bool(box.min() < -1 or box.max() > self.side + 1)
                cropped = cropped._replace(attributes=fields.in_crop(whole.attributes, top, left, is_cut))
            annotations.append(cropped)
        return Sample(sample.path, (self.side, self.side), annotations)

    def _crop_oriented(self, annotation: Annotation, top: int, left: int) -> Annotation:
        whole = np.array(annotation.oriented_box) - [left, top, 0, 0, 0]
        upright = np.subtract(annotation.box, [left, top, left, top])
        is_inside = upright.min() >= 0 and upright.max() <= self.side
        visible = whole if is_inside else rotated.clip_to_image(whole, self.side, self.side)
        is_ignored = annotation.is_crowd or self._is_too_small(np.prod(visible[2:4]), np.prod(whole[2:4]))
        return annotation.with_oriented_box(visible)._replace(is_crowd=is_ignored)

    def _crop_upright(self, annotation: Annotation, top: int, left: int) -> Annotation:
        whole = np.subtract(annotation.box, [left, top, left, top])
        visible = whole.clip(0, self.side)
        rle = self._crop_mask(annotation, top, left)
        if rle and (visible != whole).any():  # what is left of the mask may be narrower than what is left of the box
            mask = decode_rle(rle)
            height, width = mask.pixels.shape
            visible = np.array([mask.left, mask.top, mask.left + width, mask.top + height])
        keypoints = None
        if annotation.keypoints:
            keypoints = (np.reshape(annotation.keypoints, (-1, 3)) - [left, top, 0]).ravel().tolist()
        is_too_small = self._is_too_small(np.prod(visible[2:] - visible[:2]), np.prod(whole[2:] - whole[:2]))
        return Annotation(annotation.class_name, visible.tolist(), rle, keypoints, annotation.is_crowd or is_too_small)

    def _crop_mask(self, annotation: Annotation, top: int, left: int) -> Rle | None:
        size = self.side, self.side
        if not annotation.segmentation:
            return None
        if isinstance(annotation.segmentation, dict):
            mask = decode_rle(annotation.segmentation)
            _, pixels = mask.overlapping_views(np.broadcast_to(False, size), top, left)
            return encode_rle(CroppedMask(pixels, max(mask.top - top, 0), max(mask.left - left, 0)), size)
        polygons = [(np.reshape(points, (-1, 2)) - [left, top]).ravel().tolist() for points in annotation.segmentation]
        return annotation._replace(segmentation=polygons).to_rle(size)

    def _is_too_small(self, visible_area: Any, whole_area: Any) -> bool:
        return bool(visible_area < _MIN_VISIBLE_SHARE * min(whole_area, self.side**2))
