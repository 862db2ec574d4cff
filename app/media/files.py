"""Decodes an image file into the RGB pixels that a person would see."""

import io
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from ..errors import first_line
from .limits import MAX_PIXELS, BadImage

_FORMATS = "PNG", "JPEG", "WEBP", "GIF"
_TOO_LARGE = f"the limit is {MAX_PIXELS:,} pixels"


def count_pixels(data: bytes) -> int:
    """Reads only the header."""
    with _opened(data) as image:
        return image.width * image.height


def decode(data: bytes) -> Image.Image:
    """Upright, on white where it is transparent. Of an animation, the first frame."""
    with _opened(data) as file:
        image = ImageOps.exif_transpose(file)
        if image.mode == "I;16":  # `convert` would clip it at 255
            levels = np.asarray(image)
            if (clear := image.info.get("transparency")) is not None:
                levels = np.where(levels == clear, 0xFFFF, levels)
            image = Image.fromarray((levels >> 8).astype(np.uint8))
        if image.has_transparency_data:
            white = Image.new("RGBA", image.size, "white")
            image = Image.alpha_composite(white, image.convert("RGBA"))
        return image if image.mode == "RGB" else image.convert("RGB")


@contextmanager
def _opened(data: bytes) -> Iterator[Image.Image]:
    try:
        with Image.open(io.BytesIO(data), formats=_FORMATS) as image:
            if image.width * image.height > MAX_PIXELS:
                raise BadImage(f"it is {image.width:,} x {image.height:,}, and {_TOO_LARGE}")
            yield image
    except BadImage:
        raise
    except UnidentifiedImageError:
        raise BadImage("it is not a PNG, JPEG, WebP or GIF file, or its header is broken") from None
    except Image.DecompressionBombError:
        raise BadImage(f"it is too large, and {_TOO_LARGE}") from None
    except Exception as error:  # Pillow's decoders raise many types
        raise BadImage(f"the file is broken ({first_line(error)[:120]})") from None
