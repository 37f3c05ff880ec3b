"""The flags that several commands share, and how their values are read."""

import argparse
import math
import re
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ..data.labels import LabelOptions

# Help texts for the arguments that several commands share.
SOURCE = (
    "a checkpoint of `train` or of roihead.save (a file, or hf://owner/name), a torchvision name, a config of "
    "detectron2 or MMDetection, module:factory or file.py:factory"
)
WEIGHTS = "a checkpoint to load into MODEL, `DEFAULT` for torchvision's published weights, or `none` for random ones"
DATA = "a folder of labelled images, or one file that describes them, such as a COCO file or a data.yaml"
EXPORTED = "the exported model: an ONNX file, a TensorRT engine, an AOTInductor package, or hf://owner/name"


def size(text: str) -> tuple[int, int]:
    """Reads HEIGHTxWIDTH, or one number for a square."""
    sides = [side.strip() for side in re.split(r"[xX\N{MULTIPLICATION SIGN},]", text)]
    if len(sides) > 2 or not all(side.isdecimal() and int(side) > 0 for side in sides):
        raise argparse.ArgumentTypeError(f"{text!r} is not HEIGHTxWIDTH, such as 800x1344")
    return int(sides[0]), int(sides[-1])


def count(text: str) -> int:
    """Reads a whole number of 1 or more."""
    if not text.strip().isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of 1 or more")
    return int(text)


def fraction(text: str) -> float:
    """Reads a number from 0 to 1."""
    if not re.fullmatch(r"\s*(\d+\.?\d*|\.\d+)(e-\d+)?\s*", text) or float(text) > 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number from 0 to 1, such as 0.5")
    return float(text)


def score_thresholds(text: str) -> float | dict[str, float] | str:
    """Reads one threshold, pairs such as `cat=0.7,dog=0.4`, or the word `best`."""
    if text.strip() == "best":
        return "best"
    if "=" not in text:
        return fraction(text)
    pairs = re.findall(r"([^=]+)=([^=,]+)(?:,|$)", text)  # a name may hold a comma
    if len(pairs) != text.count("=") or "=" not in text.rstrip(", ").rpartition(",")[2]:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number, `best`, or pairs such as cat=0.7,dog=0.4")
    return {name.strip(): fraction(score) for name, score in pairs}


def name_list(text: str) -> list[str]:
    """Reads a list such as cat,dog."""
    words = [word.strip() for word in text.split(",") if word.strip()]
    if not words:
        raise argparse.ArgumentTypeError(f"{text!r} is not a list of names, such as cat,dog")
    return words


class _ExtendByLists(argparse.Action):
    """Gathers values that are lists themselves into one list, also from a flag that is repeated."""

    def __call__(self, parser: Any, namespace: argparse.Namespace, values: Any, option_string: Any = None) -> None:
        earlier = getattr(namespace, self.dest) or []
        setattr(namespace, self.dest, earlier + [item for value in values for item in value])


def non_negative(text: str) -> float:
    """Reads a number of 0 or more."""
    try:
        number = float(text)
    except ValueError:
        number = math.nan
    if math.isnan(number) or number < 0:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number of 0 or more")
    return number


def value_range(text: str) -> list[float]:
    """Reads BLACK,WHITE. A colon or a space may separate the two numbers too."""
    values = [float(word) for word in re.split(r"\s*[,:\s]\s*", text.strip())]
    if len(values) != 2:
        raise argparse.ArgumentTypeError(f"{text!r} is not BLACK,WHITE, such as 0,4095")
    return values


def bands(text: str) -> list[int]:
    """Reads band numbers that count from 1, such as 4,3,2."""
    return [count(word) for word in text.split(",")]


def overlap(text: str) -> float:
    """Reads the overlap of tiles: a whole number of pixels, or a share of the tile's side such as 0.2."""
    return int(text) if text.strip().isdecimal() else fraction(text)


def class_map(text: str) -> dict[str, str] | str:
    """Reads pairs such as `RBC=red cell,WBC=`, or the word `order`."""
    if text.strip() == "order":
        return "order"
    pairs = [pair.partition("=") for pair in text.split(",") if pair.strip()]
    if not pairs or not all(old.strip() and equals for old, equals, _ in pairs):
        raise argparse.ArgumentTypeError(f"{text!r} is not `order`, or pairs such as RBC=red,WBC=white")
    return {old.strip(): new.strip() for old, _, new in pairs}


def add_class_map(parser: argparse._ActionsContainer) -> None:
    parser.add_argument(
        "--class-map",
        type=class_map,
        metavar="MODEL=DATA,...",
        help="the labels' name for each class that the model calls otherwise, or `order` to pair them in order",
    )


def add_label_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("labels that leave a doubt")
    add_format_and_angles(group)
    group.add_argument(
        "--classes",
        metavar="NAMES",
        help="the class names for labels that have none: a list such as cat,dog, or a file of names",
    )


def add_format_and_angles(group: argparse._ActionsContainer) -> None:
    group.add_argument(
        "--format",
        type=str.lower,
        metavar="NAME",
        help="read only the labels of this format: coco, yolo, voc, labelme, dota, cvat, geojson, csv or masks",
    )
    group.add_argument("--angles", choices=["degrees", "radians"], help="the unit of the angles of rotated boxes")


def label_options(arguments: argparse.Namespace) -> "LabelOptions":
    """Returns the values of the flags that `add_label_flags` adds."""
    from ..data.class_names import parse_label_classes
    from ..data.labels import LabelOptions

    classes = None if arguments.classes is None else parse_label_classes(arguments.classes)
    return LabelOptions(arguments.format, arguments.angles, classes)


def add_attributes(parser: argparse._ActionsContainer) -> None:
    parser.add_argument(
        "--attributes",
        nargs="+",
        metavar="NAME",
        help="fields of the labelled objects to learn, which `roihead inspect` lists. Flipped images teach only those "
        "with a mark: ripeness:fixed for one that a flip leaves as it is, or side:left=right for one that it swaps",
    )


def add_split(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--split",
        metavar="NAME",
        help="the split to score: train, val, test or all (default: val, or all images if the data has no splits). "
        "Images that the model was trained on are scored only for train and all",
    )


def add_threads(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--threads",
        type=count,
        metavar="N",
        help="how many CPU threads to use (default: OMP_NUM_THREADS, or else one for each core)",
    )


def add_bands(parser: argparse.ArgumentParser, description: str = "The defaults are stored in the model.") -> None:
    """Adds --bands and --range, in a group whose `description` says what their defaults are."""
    group = parser.add_argument_group("deep and multi-band images", description)
    group.add_argument("--bands", type=bands, metavar="1,2,3", help="the bands of each image to use, counted from 1")
    group.add_argument(
        "--range",
        dest="value_range",
        type=value_range,
        metavar="BLACK,WHITE",
        help="the pixel values that stand for black and for white, such as 0,4095",
    )


def add_tiles(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("large images")
    group.add_argument(
        "--tile",
        type=int,
        metavar="N",
        help="run on square tiles with a side of N image pixels, or 0 to run on whole images",
    )
    group.add_argument(
        "--overlap",
        type=overlap,
        metavar="N",
        help="how much neighbouring tiles overlap, in pixels or as a share of the side (default: 0.2)",
    )


def add_thresholds(group: "argparse._ArgumentGroup") -> None:
    group.add_argument(
        "--score-thresh", type=fraction, metavar="P", help="keep only the detections whose score is above P"
    )
    group.add_argument(
        "--nms-thresh",
        type=fraction,
        metavar="IOU",
        help="suppress a detection that overlaps a better one by more than this IoU",
    )


def add_selection(parser: argparse.ArgumentParser) -> None:
    """Adds the flags that choose among an exported model's detections."""
    group = parser.add_argument_group("which detections to keep")
    group.add_argument(
        "--score-thresh",
        type=score_thresholds,
        metavar="P",
        help="keep only those that score above P: a number, pairs such as cat=0.7,dog=0.4, or `best` for the "
        "thresholds that train stored",
    )
    group.add_argument(
        "--classes", nargs="+", type=name_list, action=_ExtendByLists, metavar="NAME", help="keep only these classes"
    )
    group.add_argument(
        "--nms-thresh",
        type=fraction,
        metavar="IOU",
        help="suppress one that overlaps a better one by more than this IoU, in a file of --threshold-inputs",
    )


def add_nms_across_classes(group: "argparse._ActionsContainer") -> None:
    group.add_argument(
        "--nms-across-classes",
        action=argparse.BooleanOptionalAction,
        help="let a detection suppress those of other classes too, so that an object gets only one class",
    )


def add_provider(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--provider",
        choices=["cuda", "cpu"],
        help="where to run the model (default: cuda if it is installed, and otherwise cpu)",
    )


def given(arguments: argparse.Namespace, *names: str) -> dict[str, Any]:
    """Returns the named flags whose value is not None, as keyword arguments.

    A flag that the user left out is None, so the function that gets these arguments applies its own default.
    """
    values = vars(arguments)
    return {name: values[name] for name in names if values[name] is not None}


def add_checkpoint_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("a checkpoint that leaves a doubt")
    group.add_argument(
        "--prefix",
        metavar="NAME",
        help="which of its models to load: how the keys begin, or the entry that holds it, such as ema",
    )
    group.add_argument(
        "--bn-eps",
        type=non_negative,
        metavar="EPS",
        help="for a torchvision name, the eps of BatchNorm in training: 0 if it started from COCO's weights, and "
        "otherwise 1e-5",
    )


def add_config_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("a config of detectron2 or MMDetection")
    group.add_argument(
        "--ignore",
        action="append",
        metavar="KEY",
        help="skip this key of the config, if you know that it cannot change a detection. May be repeated",
    )
    group.add_argument(
        "--detectron2",
        metavar="FOLDER",
        help="a checkout of detectron2, for a config that reads files from that checkout",
    )
