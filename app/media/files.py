"""Decodes an image file into the RGB pixels that a person would see."""

import io
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from ..errors import first_line
from .limits import MAX_PIXELS, BadImage

_FORMATS = "PNG", "JPEG", "WEBP", "GIF"
_TOO_LARGE = f"the limit is {MAX_PIXELS:,} pixels, or half as many for WebP"
_STRIP_PIXELS = 2**20

# malloc would keep Pillow's smaller blocks after they are freed, for each thread that decodes.
Image.core.set_block_size(2**26)  # type: ignore[attr-defined]


def count_pixels(data: bytes) -> int:
    """Reads only the header. A WebP's count twice, since its decoder holds twice the copies."""
    with _opened(data) as image:
        return _counted(image)


def decode(data: bytes) -> Image.Image:
    """Upright, on white where it is transparent. Of an animation, the first frame."""
    with _opened(data) as image:
        ImageOps.exif_transpose(image, in_place=True)
        if image.mode == "RGB" and not image.has_transparency_data:
            return image
        # In strips, or each step would copy the whole image, and some while holding the GIL.
        flat, rows = Image.new("RGB", image.size, None), max(_STRIP_PIXELS // image.width, 1)
        for top in range(0, image.height, rows):
            strip = image.crop((0, top, image.width, min(top + rows, image.height)))
            flat.paste(_on_white(strip), (0, top))
        return flat


def _on_white(image: Image.Image) -> Image.Image:
    if image.mode == "I;16":  # `convert` would clip it at 255
        levels = np.asarray(image)
        if (clear := image.info.get("transparency")) is not None:
            levels = np.where(levels == clear, 0xFFFF, levels)
        image = Image.fromarray((levels >> 8).astype(np.uint8))
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    return image.convert("RGB")


def _counted(image: Image.Image) -> int:
    return image.width * image.height * (2 if image.format == "WEBP" else 1)


@contextmanager
def _opened(data: bytes) -> Iterator[Image.Image]:
    try:
        with Image.open(io.BytesIO(data), formats=_FORMATS) as image:
            if _counted(image) > MAX_PIXELS:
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
