"""The size that a detector resizes an image to. It has no imports, so that TorchScript and Predictor share it."""


def resized_size(
    height: int, width: int, min_size: int, max_size: int, canvas: tuple[int, int] | None = None
) -> tuple[int, int]:
    """Scales the shorter side to `min_size`, unless the longer would pass `max_size` or either `canvas`. Rounds down.

    The scale is a double, as in eager torchvision. Its scripted models use fp32, which is sometimes a pixel off.
    """
    scale = min(min_size / min(height, width), max_size / max(height, width))
    if canvas is not None:
        scale = min(scale, min(canvas[0] / height, canvas[1] / width))
    return max(int(height * scale), 1), max(int(width * scale), 1)
