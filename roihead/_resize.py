"""The size that a detector resizes an image to. It has no imports, so that TorchScript and Predictor share it."""


def resized_size(
    height: int, width: int, min_size: int, max_size: int, canvas: tuple[int, int] | None = None, rounding: str = "down"
) -> tuple[int, int]:
    """Returns the height and width of an image after resizing, which keeps its aspect ratio.

    The scale is computed in float64, as in eager torchvision. Scripted torchvision models use float32, and so are
    sometimes a pixel off.

    Args:
        height, width: the size of the original image.
        min_size: the length that the shorter side gets. With 0, only `canvas` changes the size.
        max_size: the limit on the longer side. The scale is lowered to stay within this limit.
        canvas: a height and a width that the result must also fit into.
        rounding: "down", "nearest" or "detectron2". "detectron2" also rounds to the nearest pixel, but scales first for
            `min_size` and then for `max_size`. The two steps have a different floating-point error, so a side that ends
            in exactly half a pixel may round the other way.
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
    """Returns the integer that stands for the option `name` in the op resize_frames, which takes no strings.

    `kind` says which attribute of the op the option is for: "rounding" or "filter".
    """
    names = ["down", "nearest", "detectron2"] if kind == "rounding" else ["bilinear", "pillow", "opencv"]
    if name not in names:
        raise ValueError(f"{kind} must be one of {', '.join(names)}, not {name}")
    return names.index(name)
