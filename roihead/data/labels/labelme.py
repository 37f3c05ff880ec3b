"""LabelMe: a JSON file for each image. Shapes of one group are one object, and its points are its keypoints."""

import base64
import io
import json
import math
import os
from collections import defaultdict
from typing import Any

import numpy as np
from PIL import Image
from pycocotools import mask

from ..._files import read_text
from ...structures.annotations import Example, Object, outlined
from .folder import Folder
from .labels import UNUSED, Labels, numbers

_AREAS = ("polygon", "rectangle", "oriented_rectangle", "rotation", "circle", "mask")
Points = dict[str, list[float]]


def read(folder: Folder, labels: Labels) -> bool:
    posed: list[tuple[Example, int, Points]] = []
    found = False
    for path in folder.files(".json"):
        if '"shapes"' not in (text := read_text(path)):
            continue
        found, split = True, folder.split_of(path)
        try:
            stored = json.loads(text)
            name, stated = str(stored.get("imagePath", "")), [stored.get(f"image{x}") or 0 for x in ("Height", "Width")]
            image = folder.image(os.path.splitext(path[len(folder.root) :])[0], path, split)
            size = round(float(stated[0])), round(float(stated[1]))
            if example := labels.add(image or folder.image(name, path, split), f"{name} of {path}", split, size):
                for item, points in _objects(stored["shapes"], example, labels, path):
                    posed += [(example, len(example.objects), points)] * bool(points)
                    example.objects.append(item)
        except (ValueError, TypeError, LookupError, AttributeError, OverflowError, OSError) as error:
            raise ValueError(f"{path} is not a LabelMe file: {error!r}") from error
    if found:
        labels.keypoint_names = sorted({name for *_, points in posed for name in points})
        for example, index, points in posed:
            flat = [number for name in labels.keypoint_names for number in points.get(name, [0, 0, 0])]
            example.objects[index] = example.objects[index]._replace(keypoints=flat)
        labels.finish_files(folder)
    return found


def _objects(shapes: list[dict[str, Any]], example: Example, labels: Labels, path: str) -> list[tuple[Object, Points]]:
    groups, points = defaultdict(list), defaultdict[str, Points](dict)
    for index, shape in enumerate(shapes):
        kind, name = shape.get("shape_type") or "polygon", str(shape["label"]).strip()
        group = None if shape.get("group_id") in (None, "") else str(shape["group_id"])
        if kind in _AREAS and name != "_background_":
            groups[name, group, index if group is None else 0].append(_shape(kind, name, shape, example))
        elif kind == "point" and group is not None:
            points[group][name] = [*numbers(shape["points"][0]), 2]
        else:
            labels.leave_out(UNUSED, "the shape is no object and no keypoint of one", f"the {kind} {name} in {path}")
    return [(_joined(parts, example), points.get(group or "", {})) for (_, group, _), parts in groups.items()]


def _shape(kind: str, name: str, shape: dict[str, Any], example: Example) -> Object:
    flat = numbers([number for x, y in shape["points"] for number in (x, y)])
    if kind == "circle":
        x, y, radius = *flat[:2], math.dist(flat[:2], flat[2:])
        turns = (step * math.tau / 32 for step in range(32))
        flat = [number for turn in turns for number in (x + radius * math.cos(turn), y + radius * math.sin(turn))]
    item = outlined(name, [flat], is_crowd=name == "__ignore__")
    if kind == "mask":  # a picture of the box, whose second corner is its last pixel
        whole = Image.new("L", example.size[::-1])
        whole.paste(Image.open(io.BytesIO(base64.b64decode(shape["mask"]))), (int(item.box[0]), int(item.box[1])))
        runs = mask.encode(np.asfortranarray(np.asarray(whole) > 0))
        x, y, width, height = mask.toBbox(runs).tolist()
        return item._replace(box=(x, y, x + width, y + height), shape=runs)
    return item._replace(shape=None) if kind == "rectangle" else item


def _joined(parts: list[Object], example: Example) -> Object:
    box = outlined("", [list(part.box) for part in parts]).box
    drawn = [part for part in parts if part.shape]
    if any(isinstance(part.shape, dict) for part in drawn):
        return parts[0]._replace(box=box, shape=mask.merge([part.run_lengths(example.size) for part in drawn]))
    return parts[0]._replace(box=box, shape=[outline for part in drawn for outline in part.shape] or None)
