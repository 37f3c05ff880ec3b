"""Large, deep and stretched copies of a COCO folder of images that are 256 pixels square."""

import json

import numpy as np
import tifffile
from PIL import Image
from pycocotools import mask

SIDE = 256


def mosaic(data, path, rows, columns):
    """Of the validation images, repeated as needed. Returns those of its first round, and a COCO file of just them."""
    stored = json.loads((data / "val.json").read_text())
    records = stored["images"][: rows * columns]
    images = [np.asarray(Image.open(data / "images" / row["file_name"]).convert("RGB")) for row in records]
    size = (rows * SIDE, columns * SIDE)
    tiles = (images[i % len(images)] for i in range(rows * columns))
    tifffile.imwrite(path, tiles, shape=(*size, 3), dtype="uint8", tile=(SIDE, SIDE), compression="zlib")
    image_ids = {record["id"] for record in records}
    annotations = [row for row in stored["annotations"] if row["image_id"] in image_ids]
    moved = []
    for place in range(rows * columns):
        top, left = (SIDE * number for number in divmod(place, columns))
        for row in annotations:
            if row["image_id"] != records[place % len(records)]["id"]:
                continue
            xs, ys = mask.decode(row["segmentation"]).T.nonzero()
            lit = (xs + left) * size[0] + ys + top
            edges = np.setxor1d(lit, lit + 1)
            counts = np.diff(edges, prepend=0, append=size[0] * size[1]).tolist()
            box = np.add(row["bbox"], [left, top, 0, 0]).tolist()
            shape = {"size": size, "counts": counts}
            moved.append(row | {"id": len(moved) + 1, "image_id": 1, "bbox": box, "segmentation": shape})
    image = {"id": 1, "file_name": path.name, "height": size[0], "width": size[1]}
    path.with_suffix(".json").write_text(json.dumps(stored | {"images": [image], "annotations": moved}))
    apart = [row | {"file_name": str(data / "images" / row["file_name"])} for row in records]
    alone = path.with_name("alone.json")
    alone.write_text(json.dumps(stored | {"images": apart, "annotations": annotations}))
    return images, alone


def deep_copy(data, folder, change):
    """`change` makes each image's samples from its RGB bytes."""
    for split in ("train", "val"):
        stored = json.loads((data / f"{split}.json").read_text())
        for row in stored["images"]:
            samples = change(np.asarray(Image.open(data / "images" / row["file_name"]).convert("RGB")))
            row["file_name"] = f"{row['id']}-{split[0]}.tif"
            layout = {"photometric": "minisblack", "planarconfig": "contig"} if samples.ndim == 3 else {}
            tifffile.imwrite(folder / row["file_name"], samples, **layout)
        (folder / f"{split}.json").write_text(json.dumps(stored))


def stretched_copy(data, folder, factor=2):
    """Each image and its masks, stretched about the centre along a random direction."""
    random = np.random.default_rng(0)
    folder.mkdir()
    for split in ("train", "val"):
        stored = json.loads((data / f"{split}.json").read_text())
        annotations = []
        for row in stored["images"]:
            angle = random.uniform(0, np.pi)
            along = np.array([np.cos(angle), np.sin(angle)])
            back = np.eye(2) + (1 / factor - 1) * np.outer(along, along)
            warp = (SIDE, SIDE), Image.AFFINE, np.c_[back, (np.eye(2) - back).sum(1) * SIDE / 2].ravel(), Image.BILINEAR
            image = Image.open(data / "images" / row["file_name"]).convert("RGB")
            image.transform(*warp).save(folder / row["file_name"])
            for item in stored["annotations"]:
                if item["image_id"] != row["id"]:
                    continue
                inside = np.asarray(Image.fromarray(mask.decode(item["segmentation"]) * 255).transform(*warp)) > 127
                if inside.any():
                    runs = mask.encode(np.asfortranarray(inside))
                    new_mask = {"segmentation": runs | {"counts": runs["counts"].decode()}, "area": int(inside.sum())}
                    annotations.append(item | new_mask | {"bbox": mask.toBbox(runs).tolist()})
        (folder / f"{split}.json").write_text(json.dumps(stored | {"annotations": annotations}))
    return folder
