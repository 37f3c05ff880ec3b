"""The size that a detector resizes an image to. It has no imports, so that TorchScript and Predictor share it."""


def resized_size(
    height: int, width: int, min_size: int, max_size: int, canvas: tuple[int, int] | None = None, rounding: str = "down"
) -> tuple[int, int]:
    """Scales the shorter side to `min_size`, unless the longer would pass `max_size` or either `canvas`.

    With a `min_size` of 0, only `canvas` changes the size.

    The scale is a double, as in eager torchvision. Its scripted models use fp32, which is sometimes a pixel off.
    `rounding` is "down", "nearest" or "detectron2". The last is "nearest" after scaling for each limit in turn, so
    that a side of exactly half a pixel more than a whole number may go the other way.
    """
    shorter, longer = min(height, width), max(height, width)
    scale = min(min_size / shorter, max_size / longer) if min_size > 0 else 1.0
    short, long = shorter * scale, longer * scale
    if rounding == "detectron2" and min_size > 0:
        long = longer * (min_size / shorter)
        shrink = min(max_size / long, 1.0)
        short, long = min_size * shrink, long * shrink
    sides = [short, long] if height < width else [long, short]
    if canvas is not None:
        fitting = min(canvas[0] / height, canvas[1] / width)
        sides = [height * fitting, width * fitting] if fitting < scale else sides
    half = 0.0 if rounding == "down" else 0.5
    return max(int(sides[0] + half), 1), max(int(sides[1] + half), 1)


def code_of(name: str, kind: str) -> int:
    """The number that the op resize_frames has for a "rounding" or a "filter"."""
    names = ["down", "nearest", "detectron2"] if kind == "rounding" else ["bilinear", "pillow", "opencv"]
    if name not in names:
        raise ValueError(f"{kind} must be one of {', '.join(names)}, not {name}")
    return names.index(name)
