import io

from PIL import Image


def encode_image(pixels, format="PNG"):
    """Returns the bytes of an image's file."""
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, format)
    return file.getvalue()
