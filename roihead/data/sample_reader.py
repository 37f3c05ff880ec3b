"""Opens the images of a data set's samples, and goes on past damaged files."""

import sys
import warnings
from collections.abc import Callable, Iterator, Sequence

from PIL import UnidentifiedImageError
from tqdm import tqdm

from .._addresses import hide_secrets
from .._files import PathLike, printable
from ..structures.bands import Bands
from ..structures.dataset import UNKNOWN_SIZE, Sample
from .images import ImageSource, open_image
from .images.source import ImageError
from .range_check import RangeCheck


def print_problem(message: str) -> None:
    """Prints to stderr, above any progress bar. Unlike a warning, no filter can hide it."""
    tqdm.write(printable(hide_secrets(f"roihead: {message}")), file=sys.stderr)


def cause_of(error: Exception) -> str:
    """Returns the cause of an error without the file's name, for a message that names the file already."""
    if isinstance(error, UnidentifiedImageError):
        return "it is not an image of a kind that Pillow reads"
    if isinstance(error, ImageError):
        return error.cause
    if isinstance(error, OSError) and error.strerror:
        return error.strerror
    return str(error)


class SampleReader:
    """Opens images for one model. A file that cannot be read is reported, and its path is added to `failed`.

    Args:
        bands: how an image's values become the model's pixels.
        windowed: leaves a large TIFF on disk, so that it can be read one tile at a time.
        report: shows the message about a file that cannot be read.

    Attributes:
        range_check: if it is set, an image that it refuses counts as one that cannot be read.
    """

    def __init__(self, bands: Bands, windowed: bool = False, report: Callable[[str], None] = warnings.warn) -> None:
        self.bands = bands
        self.windowed = windowed
        self.report = report
        self.failed: set[str] = set()
        self.range_check: RangeCheck | None = None

    def open(self, sample: Sample) -> ImageSource | None:
        """Returns the sample's image, or None after reporting that it cannot be read."""
        try:
            image = open_image(sample.path, self.bands, self.windowed)
            if sample.size not in (UNKNOWN_SIZE, image.size):
                raise ValueError("its pixels have another size than its header states")
            if self.range_check:
                self.range_check.check(image)
        except Exception as error:  # a damaged file can raise nearly anything
            self.skip(sample.path, error)
            return None
        return image

    def read(self, samples: Sequence[Sample], progress: bool = True) -> Iterator[tuple[Sample, ImageSource]]:
        """Yields each readable sample, with its size filled in, and its image. A terminal shows a progress bar."""
        # To tqdm, `disable=None` means that the bar is shown only on a terminal.
        for sample in tqdm(samples, unit="image", disable=None if progress else True, leave=False):
            image = self.open(sample)
            if image is not None:
                yield sample._replace(size=image.size), image

    def skip(self, path: PathLike, error: Exception) -> None:
        """Reports that a file is left out because of `error`, and adds its path to `failed`."""
        self.report(f"skipped {path}: {cause_of(error)}")
        self.failed.add(str(path))
