"""One small data set of shapes, written in each format and layout by code that shares nothing with the readers."""

import json
from typing import NamedTuple

import numpy as np
import yaml
from PIL import Image

from roihead.structures.detections import Detections

NAMES = ["ell", "square"]
HEIGHT, WIDTH = 64, 128  # powers of two, so that YOLO's shares are exact


class Shape(NamedTuple):
    label: int
    outline: list

    @property
    def box(self):
        return [*map(int, np.min(self.outline, 0)), *map(int, np.max(self.outline, 0))]

    @property
    def keypoints(self):
        """Its top corners."""
        x1, y1, x2, _ = self.box
        return [x1, y1, 2, x2, y1, 2]


def _shapes(number):
    """Every fourth image has none."""
    random = np.random.default_rng(number)
    for side in range(2 if number % 4 != 3 else 0):
        x, y, w, h = map(int, random.integers([0, 0, 10, 10], [20, 20, 20, 20]) + np.array([64 * side, 0, 0, 0]))
        ell = [[x, y], [x + w, y], [x + w, y + h], [x + 2 * w, y + h], [x + 2 * w, y + 2 * h], [x, y + 2 * h]]
        square = [[x, y], [x + 2 * w, y], [x + 2 * w, y + 2 * h], [x, y + 2 * h]]
        label = (number + side) % 2
        yield Shape(label, square if label else ell)


SPLITS = {
    "train": {f"a{i}": list(_shapes(i)) for i in range(8)},
    "val": {f"b{i}": list(_shapes(8 + i)) for i in range(4)},
}


def painted(shapes, values):
    canvas = np.zeros((HEIGHT, WIDTH), np.uint16)
    for shape, value in zip(shapes, values, strict=True):
        x1, y1, x2, y2 = shape.box
        canvas[y1:y2, x1:x2] = value
        if shape.label == 0:
            canvas[y1 : (y1 + y2) // 2, (x1 + x2) // 2 : x2] = 0
    return canvas


def put(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, list):
        content = painted(content, [120 + 120 * shape.label for shape in content]).astype(np.uint8)
    if isinstance(content, np.ndarray):
        Image.fromarray(content).save(path)
    else:
        path.write_text(content if isinstance(content, str) else json.dumps(content), encoding="utf-8")


def coco_of(images, kind, first=1):
    categories = [
        {"id": first + i, "name": name, "keypoints": ["left_top", "right_top"]} for i, name in enumerate(NAMES)
    ]
    rows = []
    for number, shapes in enumerate(images.values()):
        for shape in shapes:
            x1, y1, x2, y2 = shape.box
            row = {"id": len(rows) + 1, "image_id": number, "category_id": first + shape.label, "iscrowd": 0}
            row |= {"bbox": [x1, y1, x2 - x1, y2 - y1], "area": (x2 - x1) * (y2 - y1)}
            row |= {"segmentation": [np.ravel(shape.outline).tolist()] if kind == "masks" else []}
            rows.append(row | ({"keypoints": shape.keypoints, "num_keypoints": 2} if kind == "keypoints" else {}))
    image_records = [
        {"id": i, "file_name": f"{name}.png", "height": HEIGHT, "width": WIDTH} for i, name in enumerate(images)
    ]
    return {"info": {}, "images": image_records, "annotations": rows, "categories": categories}


def _coco(labels, images, placeholder=False):
    def write(root, kind):
        for split, split_images in SPLITS.items():
            words = {"split": split, "long": split.replace("val", "valid")}
            stored = coco_of(split_images, kind)
            if placeholder:
                stored["categories"].insert(0, {"id": 0, "name": "shapes", "supercategory": "none"})
            put(root / labels.format(**words), stored)
            for name, shapes in split_images.items():
                put(root / images.format(**words) / f"{name}.png", shapes)

    return write


def _voc(root, kind):
    for split, split_images in SPLITS.items():
        put(root / "ImageSets" / "Main" / f"{split}.txt", "\n".join(split_images))
        for name, shapes in split_images.items():
            text = f"<annotation><filename>{name}.png</filename><size><width>128</width><height>64</height></size>"
            for shape in shapes:
                box = "<xmin>{}</xmin><ymin>{}</ymin><xmax>{}</xmax><ymax>{}</ymax>".format(*shape.box)
                part = "<part><name>top</name><bndbox><xmin>1</xmin></bndbox></part>"
                text += f"<object>{part}<name>{NAMES[shape.label]}</name><bndbox>{box}</bndbox></object>"
            put(root / "Annotations" / f"{name}.xml", text + "</annotation>")
            put(root / "JPEGImages" / f"{name}.png", shapes)
            put(root / "SegmentationClass" / f"{name}.png", shapes)


def _yolo(place, entry, config=True, **more):
    def write(root, kind):
        for split, split_images in SPLITS.items():
            for name, shapes in split_images.items():
                lines = []
                for shape in shapes:
                    x1, y1, x2, y2 = shape.box
                    points = shape.outline if kind == "masks" else [[(x1 + x2) / 2, (y1 + y2) / 2], [x2 - x1, y2 - y1]]
                    values = [*np.divide(points, [WIDTH, HEIGHT]).ravel()]
                    if kind == "keypoints":
                        values.extend(np.divide(shape.keypoints, [WIDTH, HEIGHT, 1] * 2))
                    lines.append(" ".join(map(str, [shape.label, *values])))
                put(root / place.format(role="images", split=split) / f"{name}.png", shapes)
                if lines:
                    put(root / place.format(role="labels", split=split) / f"{name}.txt", "\n".join(lines) + "\n")
            put(
                root / f"{split}.txt",
                "".join(f"./{place.format(role='images', split=split)}/{x}.png\n" for x in split_images),
            )
        settings = {split: entry.format(split=split) for split in SPLITS} | {"names": dict(enumerate(NAMES))} | more
        settings |= {"kpt_shape": [2, 3], "flip_idx": [1, 0]} if kind == "keypoints" else {}
        if config:
            put(root / "data.yaml", yaml.dump(settings))
        else:
            put(root / "classes.txt", "\n".join(NAMES))

    return write


def _labelme(root, kind):
    for split, split_images in SPLITS.items():
        for name, shapes in split_images.items():
            drawn = []
            for group, shape in enumerate(shapes):
                corners = [shape.box[2:], shape.box[:2]]  # dragged from the bottom right
                form = ("polygon", shape.outline) if kind == "masks" else ("rectangle", corners)
                drawn.append({"label": NAMES[shape.label], "shape_type": form[0], "points": form[1], "group_id": group})
                if kind == "keypoints":
                    for start, label in ((0, "left_top"), (3, "right_top")):
                        point = [shape.keypoints[start : start + 2]]
                        drawn.append({"label": label, "shape_type": "point", "points": point, "group_id": group})
            sizes = {"imageHeight": HEIGHT, "imageWidth": WIDTH}
            put(root / split / f"{name}.json", {"shapes": drawn, "imagePath": f"..\\old\\{name}.png"} | sizes)
            put(root / split / f"{name}.png", shapes)


def _label_images(images, masks):
    def write(root, kind):
        for split, split_images in SPLITS.items():
            for name, shapes in split_images.items():
                put(root / split / images.format(name), shapes)
                put(root / split / masks.format(name), painted(shapes, [300, 40000][: len(shapes)]))

    return write


ALL = ("boxes", "masks", "keypoints")
# Each layout's writer, and the kinds of labels that it can hold.
LAYOUTS = {
    "plain COCO": (_coco("{split}.json", "images"), ALL),
    "COCO's own": (_coco("annotations/instances_{split}2017.json", "{split}2017"), ALL),
    "Roboflow's COCO": (_coco("{long}/_annotations.coco.json", "{long}", placeholder=True), ALL),
    "CVAT's COCO": (_coco("annotations/instances_{split}.json", "images/{split}"), ALL),
    "VOC": (_voc, ["boxes"]),
    "YOLO": (_yolo("{role}/{split}", "images/{split}", path="C:\\datasets\\elsewhere"), ALL),
    "Roboflow's YOLO": (_yolo("{split}/{role}", "../{split}/images", names=NAMES), ALL),
    "YOLO with lists": (_yolo("{role}", "{split}.txt"), ALL),
    "labelImg's YOLO": (_yolo("{split}", "", config=False), ["boxes", "masks"]),
    "LabelMe": (_labelme, ALL),
    "label images": (_label_images("images/{}.png", "masks/{}.tif"), ["masks"]),
    "Cellpose's label images": (_label_images("{}.png", "{}_masks.png"), ["masks"]),
}


def written(root, layout="plain COCO", kind="masks"):
    LAYOUTS[layout][0](root, kind)
    return root


def detections_of(results, class_names=None):
    """Turns COCO results into Detections, whose labels are the category ids."""
    boxes = np.array([result["bbox"] for result in results], float).reshape(-1, 4)
    boxes[:, 2:] += boxes[:, :2]
    columns = {
        "boxes": boxes,
        "labels": np.array([result["category_id"] for result in results], int),
        "scores": np.array([result["score"] for result in results], float),
    }
    if all("segmentation" in result for result in results):
        columns["masks"] = [result["segmentation"] for result in results]
    if all("keypoints" in result for result in results):
        columns["keypoints"] = np.array([np.reshape(result["keypoints"], (-1, 3)) for result in results])
    return Detections(columns, class_names=class_names, mask_form="rle")
