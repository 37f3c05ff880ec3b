"""CVAT's own XML, "for images" and "for video": one file for a job, a task or a project."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from ...structures.dataset import UNKNOWN_SIZE, UNUSED, Sample
from ...structures.metadata import Size
from .builder import DatasetBuilder
from .class_spelling import clean_name
from .cvat_shapes import Shape, read_shapes
from .folder import Folder, paths_below, stem_of
from .shapes import DrawnObject, add_objects
from .split_names import split_named
from .xml_file import Element, child_texts, read_xml

_FRAME_NAME = re.compile(r"(?i)frame[-_]?(\d+)")
_NO_SHAPES = ("tag", "attribute")  # which label the whole image


class _Image(NamedTuple):
    name: str
    subset: str
    size: Size
    shapes: list[Shape]


def read(folder: Folder, builder: DatasetBuilder) -> bool:
    """Adds the folder's CVAT files to the builder, and returns whether there were any."""
    has_files = False
    class_names: list[str] = []
    objects: list[tuple[Sample, DrawnObject]] = []
    for path in folder.files(".xml"):
        root = None if builder.is_labelled_elsewhere(path) else read_xml(path, "annotations")
        if root is None or all(root.find(pattern) is None for pattern in ("image[@name]", "track", "meta//labels")):
            continue
        has_files = True
        builder.use(path)
        class_names += [clean_name(label.findtext("name", "")) for label in root.iterfind("meta/*/labels/label")]
        try:
            objects += _read_file(root, path, folder, builder)
        except (ValueError, OverflowError) as error:
            raise ValueError(f"{path} cannot be read as CVAT's XML: {error}") from error
    if not has_files:
        return False
    builder.dataset.categories = dict(enumerate(dict.fromkeys(class_names), start=1))
    # A skeleton lists all its points in their order, the unlabelled ones too.
    builder.dataset.keypoint_names = list(dict.fromkeys(name for _, drawn in objects for name in drawn.keypoints))
    add_objects(objects, builder.dataset.keypoint_names)
    return True


def _read_file(
    root: Element, path: str, folder: Folder, builder: DatasetBuilder
) -> Iterator[tuple[Sample, DrawnObject]]:
    """Adds one file's images to the builder, and yields their objects."""
    images = [_read_image(node) for node in root.iterchildren("image")]
    if images and root.find("track") is not None:
        raise ValueError('it has both images and tracks. Export it again, as "CVAT for images"')
    task_subset = root.findtext("meta/*/subset", "")
    for image in images or _read_frames(root, path, folder, builder):
        split = split_named(image.subset or task_subset) or folder.split_of_file(path)
        name = image.name
        # A project's export has a folder for each subset, and two subsets may use one name.
        if images and image.subset and folder.find_image(f"{image.subset}/{name}", path, split):
            name = f"{image.subset}/{name}"
        sample = builder.add_listed_image(builder.find_listed_image(name, path, split), image.size)
        if sample is None:
            continue
        objects, unread = read_shapes(image.shapes, sample.size, builder.angles, path, builder.keeps_fields)
        for shape in unread:
            builder.skip_shape(sample, shape.node.tag, path)
        yield from ((sample, drawn) for drawn in objects)


def _read_image(node: Element) -> _Image:
    name = node.get("name", "").strip()
    if not name:
        raise ValueError(f"the image on line {node.sourceline} has no name")
    shapes = [Shape.of(child, child) for child in node if child.tag not in _NO_SHAPES]
    return _Image(name, node.get("subset", "").strip(), _size(node.attrib), [s for s in shapes if not s.is_outside])


def _size(sides: dict[str, str]) -> Size:
    return round(float(sides.get("height") or 0)), round(float(sides.get("width") or 0))


def _read_frames(root: Element, path: str, folder: Folder, builder: DatasetBuilder) -> Iterator[_Image]:
    """Yields the frames of each task with the shapes that its tracks have there."""
    project_tasks = root.findall("meta/project/tasks/task")
    subsets = Counter(task.findtext("subset", "").strip() for task in project_tasks)
    if max(subsets.values(), default=0) > 1:
        raise ValueError('several of its tasks share a subset, and so frame numbers. Export it as "CVAT for images"')
    if not project_tasks:
        task = next(root.iterfind("meta/*[labels]"), root)
        yield from _frames_of_task(task, root.findall("track"), "", path, folder, builder)
    for task in project_tasks:
        tracks = [track for track in root.findall("track") if track.get("task_id") == task.findtext("id")]
        subset = tracks[0].get("subset", "") if tracks else task.findtext("subset", "").strip() or "default"
        yield from _frames_of_task(task, tracks, subset, path, folder, builder)


def _frames_of_task(
    task: Element, tracks: list[Element], subset: str, path: str, folder: Folder, builder: DatasetBuilder
) -> Iterator[_Image]:
    fields = child_texts(task)
    files = _frame_files(fields, subset, path, folder)
    shapes_by_frame = defaultdict(list)
    for track in tracks:
        shapes = {_frame_number(node): Shape.of(node, track) for node in track if node.tag not in _NO_SHAPES}
        numbers = sorted(shapes)
        step = _frame_step(fields)
        for number, next_number in zip(numbers, [*numbers[1:], None], strict=True):
            if shapes[number].is_outside:
                continue
            # CVAT writes every frame of a track. The frames of a gap would train as background.
            if next_number is not None and next_number - number > step:
                missing = next((frame for frame in files if number < frame < next_number), None)
                if missing is not None:
                    raise ValueError(
                        f"the track on line {track.sourceline} has no shape in frame {missing}, between key frames. "
                        "Import it into CVAT and export it again, which fills them in"
                    )
            shapes_by_frame[number].append(shapes[number])
    # A job has its size beside it, and a task within it.
    size = _size(child_texts(next(task.iterfind("original_size"), task.find("../original_size"))))
    if not files and not shapes_by_frame:
        builder.skip(UNUSED, "it has no images and no tracks", path)
    for number in sorted({*files, *shapes_by_frame}):
        name = folder.relative(files[number]) if number in files else os.path.join(subset, f"frame_{number:06}.png")
        is_video = fields.get("mode") != "annotation"  # the images of another task may differ in size
        yield _Image(name, subset, size if is_video else UNKNOWN_SIZE, shapes_by_frame[number])


def _frame_number(node: Element) -> int:
    try:
        return int(node.get("frame", ""))
    except ValueError:
        raise ValueError(f"the {node.tag} on line {node.sourceline} has no frame number") from None


def _frame_step(task: dict[str, str]) -> int:
    step = re.search(r"step\s*=\s*([1-9]\d*)", task.get("frame_filter", ""))
    return int(step[1]) if step else 1


def _frame_files(task: dict[str, str], subset: str, path: str, folder: Folder) -> dict[int, str]:
    """Returns the file of each frame that was shown for labelling, by the frame's number."""
    images = _images_near(path, folder)
    if subset:
        images = [image for image in images if f"/{subset}/" in f"/{folder.relative(image)}"]
    first = int(task.get("start_frame") or 0)
    last = int(task["stop_frame"]) if task.get("stop_frame") else None
    files: dict[int, str] = {}
    for image in images:
        match = _FRAME_NAME.fullmatch(stem_of(image))
        if match and files.setdefault(int(match[1]), image) != image:
            raise ValueError(f"{files[int(match[1])]} and {image} may both be its frame. Give each video a folder")
    if not files:
        # A task of images keeps their names, and numbers them in order. CVAT may sort "10" before or after "9".
        in_natural_order = sorted(images, key=lambda image: re.sub(r"\d+", lambda run: run[0].zfill(20), image))
        if task.get("size") == str(len(images)) and first == 0 and images == in_natural_order:
            return dict(enumerate(images))
        raise ValueError(
            'its tracks need the frames as files, named as frame_000000.png. Export it with "Save images", or as '
            '"CVAT for images"'
        )
    if first == 0 and last is not None and 0 not in files and last + 1 in files:
        raise ValueError("its frames count from 0, but their files from 1. Number them from 0, as CVAT's export does")
    step = _frame_step(task)
    return {
        number: image
        for number, image in files.items()
        if number >= first and (last is None or number <= last) and (number - first) % step == 0
    }


def _images_near(path: str, folder: Folder) -> list[str]:
    """Returns the images below the nearest of the file's folders that has any, or those in a folder of its name."""
    parent = os.path.dirname(path)
    while True:
        images = list(paths_below(parent, folder.images))
        if images or len(parent) < len(folder.root):
            break
        parent = os.path.dirname(parent)
    return [image for image in images if f"/{stem_of(path)}/" in image[len(parent) :]] or images
