"""Pascal VOC: an XML file for each image, in any folder, and perhaps the lists in ImageSets/Main."""

import os
import re
from xml.etree import ElementTree

from ..._files import read_text
from ...structures.annotations import Object
from .folder import Folder, split_named, stem_of
from .labels import UNUSED, Labels, numbers


def read(folder: Folder, labels: Labels) -> bool:
    listed, found = None, False
    for path in folder.files(".xml"):
        try:
            root = ElementTree.parse(path).getroot()
            if root.tag != "annotation":
                continue
            stated = [round(float(root.findtext(f"size/{side}", "").strip() or 0)) for side in ("height", "width")]
            objects = list(map(_object, root.findall("object")))
        except (ElementTree.ParseError, ValueError, OverflowError, LookupError) as error:
            raise ValueError(f"{path} is not a Pascal VOC file: {error}") from error
        found, listed = True, _listed_splits(folder) if listed is None else listed
        stem = os.path.splitext(path[len(folder.root) :])[0]
        name, endings = (
            root.findtext("filename", "").strip(),
            (stem.split("/", n)[-1] for n in range(stem.count("/") + 1)),
        )
        split = next((listed[ending] for ending in endings if ending in listed), folder.split_of(path))
        stem += os.path.splitext(name)[1] if stem_of(name) == os.path.basename(stem) else ""
        if listed and not split:
            labels.leave_out(UNUSED, "no list in ImageSets/Main has it", path)
            continue
        # The file's own name comes first, since renaming both files leaves the name within as it was.
        image = folder.image(stem, path, folder.split_of(path)) or folder.image(name, path, folder.split_of(path))
        if example := labels.add(image, f"{name or stem} of {path}", split, (stated[0], stated[1])):
            example.objects.extend(objects)
    if found:
        labels.finish_files(folder)
    return found


def _object(node: ElementTree.Element) -> Object:
    name, box = node.findtext("name", "").strip(), node.find("bndbox")
    if not name or box is None:
        raise ValueError("an object lacks its name or its bndbox")
    x1, y1, x2, y2 = numbers([box.findtext(side, f"no {side}") for side in ("xmin", "ymin", "xmax", "ymax")])
    outline = numbers([point.text or "" for point in node.findall("polygon/*")])  # Roboflow's x1, y1, x2 and so on
    is_difficult = node.findtext("difficult", "").strip().lower() in ("1", "true")
    corners = min(x1, x2), min(y1, y2), max(x1, x2), max(y1, y2)
    item = Object(name, corners, [outline] if len(outline) >= 6 else None, is_crowd=is_difficult)
    rotation = node.findtext("attributes/attribute[name='rotation']/value", "").strip()  # CVAT's, or a user's own word
    clockwise = float(rotation) if re.fullmatch(r"-?\d+(\.\d*)?", rotation) else 0
    turned = [(x1 + x2) / 2, (y1 + y2) / 2, abs(x2 - x1), abs(y2 - y1), -clockwise]
    return item.with_rectangle(turned) if clockwise and not item.shape else item


def _listed_splits(folder: Folder) -> dict[str, str]:
    """Each image's split by its name. `trainval` comes first, so that `val` takes its own back."""
    lists = [path for path in folder.files(".txt") if "/imagesets/main/" in f"/{path.lower()}"]
    order = ["trainval", "train", "training", "test", "val", "valid", "validation"]
    return {
        line.strip().replace("\\", "/"): split_named(name)
        for name in order
        for path in lists
        if os.path.basename(path).lower() == f"{name}.txt"
        for line in read_text(path).splitlines()
        if line.strip()
    }
