"""What each subcommand does with its flags. Each imports only what it needs, and returns the exit status."""

import contextlib
import json
import logging
import sys
import warnings
from argparse import Namespace
from pathlib import Path
from typing import Any

from .files import printable

_ONNX_OPTIONS = ("half", "input", "size", "batch", "threshold_inputs", "outputs", "fallback")


def say(*lines: str) -> None:
    for line in lines:
        print(printable(line, line_break="\\n"))


def note(text: object) -> None:
    print(printable(f"roihead: {text}"), file=sys.stderr)


def _given(arguments: Namespace, *names: str) -> dict[str, Any]:
    return {name: value for name in names if (value := getattr(arguments, name)) is not None}


def _refuse_to_replace(output: Path, *inputs: str | None) -> None:
    if any(path and output.resolve() == Path(path).resolve() for path in inputs):
        raise ValueError(f"{output} is also an input. Give another name with -o")


def export(arguments: Namespace) -> int:
    from .class_names import parse_class_names
    from .jobs import describe, head_of
    from .onnx_file import export_onnx
    from .overrides import Overrides
    from .sources import read_source
    from .torchscript import export_torchscript

    _refuse_to_replace(arguments.output, arguments.weights, arguments.model.rsplit(":", 1)[0], arguments.classes)
    options = _given(arguments, *_ONNX_OPTIONS)
    if arguments.torchscript and options:
        raise ValueError("--torchscript takes none of the flags for the ONNX file")
    if arguments.head_only and _given(arguments, "min_size", "max_size"):
        raise ValueError("a head resizes nothing, so --head-only takes neither --min-size nor --max-size")
    source, names = read_source(arguments.model, arguments.weights)
    limits = _given(arguments, "min_size", "max_size", "score_thresh", "nms_thresh", "detections_per_img")
    model = Overrides(**limits).apply(source)
    if arguments.classes is not None:
        names = parse_class_names(arguments.classes, head_of(model).num_classes, describe(model, None).background)
    if arguments.head_only:
        model = head_of(model)
    # The exporters' notes on their own internals are nothing that a user can act on.
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)
        warnings.simplefilter("ignore", DeprecationWarning)
        if arguments.torchscript:
            export_torchscript(model, arguments.output, names)
        else:
            export_onnx(model, arguments.output, class_names=names, **options)
    say(f"wrote {arguments.output}")
    return 0


def engine(arguments: Namespace) -> int:
    from .engine import build_engine
    from .metadata import sidecar_path

    _refuse_to_replace(arguments.output, arguments.model)
    options = _given(arguments, *vars(arguments).keys() - {"run", "model", "output"})
    if arguments.opt_batch:
        options.setdefault("max_batch", max(arguments.opt_batch, 4))
    build_engine(arguments.model, arguments.output, **options)
    say(f"wrote {arguments.output} and {sidecar_path(arguments.output)}")
    return 0


def detect(arguments: Namespace) -> int:
    from .coco import CocoFile
    from .detect import detect
    from .predictor import Predictor

    listed = arguments.coco and CocoFile(arguments.coco)
    predictor = Predictor(arguments.file, masks="rle", **_given(arguments, "provider", "score_thresh", "nms_thresh"))
    note(f"running on the provider {predictor.provider}")
    draw_thresh = None if arguments.no_pictures else arguments.draw_thresh
    images, results = detect(predictor, arguments.images, arguments.output, listed, draw_thresh)
    say(f"wrote {len(results)} detections in {len(images.ids) - len(images.failed)} images to {arguments.output}")
    if images.failed:
        note(f"skipped {len(images.failed)} of {len(images.ids)} files")
    return 1 if images.failed else 0


def verify(arguments: Namespace) -> int:
    from .coco import CocoFile
    from .image_files import ImageSet, find_images
    from .predictor import Predictor
    from .sources import read_source
    from .verify import as_lines, verify

    if not arguments.images and not arguments.coco:
        raise ValueError("give images or a folder to compare on, or --coco FILE")
    listed = arguments.coco and CocoFile(arguments.coco)
    predictor = Predictor(arguments.file, masks="rle", provider=arguments.provider)
    images = ImageSet(find_images(arguments.images or [arguments.coco.parent]), listed, predictor._metadata.channels)
    asked = _given(arguments, "share", "box", "score", "mask", "keypoint", "ap")
    with contextlib.redirect_stdout(sys.stderr):  # a factory or a download may print, and stdout is for the report
        report = verify(read_source(arguments.model, arguments.weights)[0], predictor, images, listed, asked)
    say(*(json.dumps(report, indent=2).splitlines() if arguments.json else as_lines(report)))
    return 0 if report["passed"] else 1


def bundle(arguments: Namespace) -> int:
    from .bundle import bundle

    name = arguments.name or arguments.file.stem
    contract = bundle(arguments.file, arguments.output, name, arguments.size, arguments.max_batch)
    say(f"wrote the model {name} to {arguments.output}. {contract}", f"Serve it with {arguments.output / 'serve.sh'}")
    return 0


def info(arguments: Namespace) -> int:
    from .info import report

    say(*report())
    return 0
