"""An image file's bytes in memory, as an upload or a message brings them."""

import contextlib
import tempfile
from collections.abc import Iterator

from PIL import UnidentifiedImageError

from ...structures.bands import Bands
from . import open_image
from .pixels import UnknownRangeError
from .source import ImageSource

Encoded = bytes | bytearray | memoryview


@contextlib.contextmanager
def open_encoded(data: Encoded, bands: Bands, name: str) -> Iterator[ImageSource]:
    """Decodes an image exactly as its file would be. Any failure is a ValueError, which calls the image `name`.

    Some decoders and checks read only files, so the image has a temporary one until the block ends. It stays usable.
    """
    with tempfile.NamedTemporaryFile() as file:
        file.write(data)
        file.flush()
        try:
            image = open_image(file.name, bands)
        except UnknownRangeError as error:
            raise UnknownRangeError(f"cannot use {name}: {error}") from None
        except UnidentifiedImageError:
            raise ValueError(f"cannot read {name}: its bytes are not an image file of a known format") from None
        except Exception as error:  # each decoder has errors of its own for a damaged file
            raise ValueError(f"cannot read {name}: {str(error).replace(file.name, 'it')}") from error
        yield image
        image.path = None
