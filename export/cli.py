"""The `roihead` command. Each subcommand imports only what it needs."""

import argparse
import logging
import re
import sys
import warnings
from collections.abc import Sequence


def _export(arguments: argparse.Namespace) -> None:
    from .onnx_file import export_onnx
    from .sources import load_model

    if arguments.weights is None and ":" not in arguments.model:
        print("roihead: the weights are random. Pass --weights FILE, or --weights DEFAULT for COCO's", file=sys.stderr)
    model, class_names = load_model(arguments.model, arguments.weights)
    # The exporter's notes on its own internals are nothing that a user can act on.
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)
        export_onnx(model, arguments.output, class_names=class_names)
    print(f"wrote {arguments.output}")


def _engine(arguments: argparse.Namespace) -> None:
    from .engine import build_engine
    from .metadata import sidecar_path

    options = {name: value for name, value in vars(arguments).items() if name not in ("run", "model", "output")}
    build_engine(arguments.model, arguments.output, **options)
    print(f"wrote {arguments.output} and {sidecar_path(arguments.output)}")


def _info(arguments: argparse.Namespace) -> None:
    from .info import report

    print(report())


def _size(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"\s*(\d+)\s*(?:[xX\N{MULTIPLICATION SIGN},]\s*(\d+)\s*)?", text)
    if not match:
        raise argparse.ArgumentTypeError(f"{text!r} is not HEIGHTxWIDTH, such as 800x1344")
    return int(match[1]), int(match[2] or match[1])


def _architecture(text: str) -> int:
    match = re.fullmatch(r"(?:sm_?)?(\d+)\.?(\d)", text.lower())
    if not match:
        raise argparse.ArgumentTypeError(f"{text!r} is not a compute capability, such as 89")
    return int(match[1] + match[2])


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="roihead", description="Deploy R-CNNs to ONNX Runtime and TensorRT.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    export = commands.add_parser("export", help="write a model as one ONNX file")
    export.set_defaults(run=_export)
    export.add_argument("model", metavar="MODEL", help="a torchvision name, module:factory or file.py:factory")
    export.add_argument(
        "--weights", metavar="FILE", help="a state dict, or DEFAULT for torchvision's published weights"
    )
    export.add_argument("-o", "--output", required=True, metavar="FILE", help="the ONNX file to write")

    # A flag that is not given stays out of the namespace, so that the defaults are build_engine's.
    engine = commands.add_parser("engine", help="build a TensorRT engine", argument_default=argparse.SUPPRESS)
    engine.set_defaults(run=_engine)
    engine.add_argument("model", metavar="MODEL", help="an ONNX file from `roihead export`")
    engine.add_argument("-o", "--output", required=True, metavar="FILE", help="the engine; FILE.json is written too")
    engine.add_argument(
        "--arch", type=_architecture, help="build for this compute capability with TensorRT-RTX, with no GPU"
    )
    engine.add_argument("--runtime", choices=["tensorrt", "tensorrt_rtx"], help="default: the first that is installed")
    engine.add_argument("--plugins", choices=["cpp", "python"], help="default: cpp, if it was built")
    profile = engine.add_argument_group(
        "optimisation profile", "The sizes default to what the model's resize rule gives."
    )
    profile.add_argument("--opt-batch", type=int, metavar="N", help="the batch size to tune for (default: 1)")
    profile.add_argument("--max-batch", type=int, metavar="N", help="the largest batch (default: 4)")
    for name, meaning in (("min", "smallest"), ("opt", "usual"), ("max", "largest")):
        profile.add_argument(f"--{name}-size", type=_size, metavar="HxW", help=f"the {meaning} padded size")
    profile.add_argument("--max-proposals", type=int, metavar="N", help="per image, for a bare head (default: 1000)")

    commands.add_parser("info", help="show versions, and which libraries were built").set_defaults(run=_info)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    try:
        arguments.run(arguments)
    except (ImportError, OSError, RuntimeError, TypeError, ValueError) as error:
        print(f"roihead: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0
