"""The size that a detector resizes an image to. It has no imports, so that TorchScript and Predictor share it."""


def resized_size(
    height: int, width: int, min_size: int, max_size: int, canvas: tuple[int, int] | None = None, rounding: str = "down"
) -> tuple[int, int]:
    """Returns the height and width at which the shorter side is `min_size`, within `max_size` and `canvas`.

    With a `min_size` of 0, only `canvas` changes the size.

    The scale is a double, as in eager torchvision. Its scripted models use fp32, which is sometimes a pixel off.
    `rounding` is "down", "nearest" or "detectron2". The last is "nearest" after scaling for each limit in turn, so
    that a side of exactly half a pixel more than a whole number may go the other way.
    """
    short_side = min(height, width)
    long_side = max(height, width)
    scale = min(min_size / short_side, max_size / long_side) if min_size > 0 else 1.0
    if rounding == "detectron2" and min_size > 0:
        unlimited_long_side = long_side * (min_size / short_side)
        shrink = min(max_size / unlimited_long_side, 1.0)
        new_short_side = min_size * shrink
        new_long_side = unlimited_long_side * shrink
    else:
        new_short_side = short_side * scale
        new_long_side = long_side * scale
    new_height = new_short_side if height < width else new_long_side
    new_width = new_long_side if height < width else new_short_side

    if canvas is not None:
        canvas_scale = min(canvas[0] / height, canvas[1] / width)
        if canvas_scale < scale:
            new_height = height * canvas_scale
            new_width = width * canvas_scale
    offset = 0.0 if rounding == "down" else 0.5
    return max(int(new_height + offset), 1), max(int(new_width + offset), 1)


def option_code(name: str, kind: str) -> int:
    """Returns the number by which the op resize_frames takes `name`. `kind` is "rounding" or "filter"."""
    names = ["down", "nearest", "detectron2"] if kind == "rounding" else ["bilinear", "pillow", "opencv"]
    if name not in names:
        raise ValueError(f"{kind} must be one of {', '.join(names)}, not {name}")
    return names.index(name)
