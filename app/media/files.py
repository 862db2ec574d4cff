"""Decodes an image file into the RGB pixels that a person would see."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
from PIL import ExifTags, Image, JpegImagePlugin, PngImagePlugin, UnidentifiedImageError

from ..errors import first_line
from .limits import MAX_PIXELS, MAX_SIDE, BadImage

_FORMATS = "PNG", "JPEG", "WEBP", "GIF"
_STRIP_PIXELS = 2**18
_MAX_PIECES = 2**19
_MAX_VALUE = 2**18  # of the metadata that is searched for an orientation
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}

PngImagePlugin.MAX_TEXT_MEMORY = 2**23  # characters, of up to 4 bytes


class Header(NamedTuple):
    width: int
    height: int
    counted: int  # pixels, or more if the decoder holds over 8 bytes for each


def read_header(data: bytes) -> Header:
    with _opened(data) as image:
        return Header(*image.size, int(image.width * image.height * _weight(image, data)))


def decode(data: bytes) -> Image.Image:
    """Upright, on white where it is transparent. Of an animation, the first frame."""
    with _opened(data) as image:
        image.load()
        image.info = {
            key: value[:_MAX_VALUE] if isinstance(value, bytes | str) else value
            for key, value in image.info.items()
        }
        turn = _TURNS.get(image.getexif().get(ExifTags.Base.Orientation, 1))
        image = image._new(image.im)  # the same pixels, without the decoder's buffers
    del data
    if turn is not None:
        image = image.transpose(turn)
    if image.mode == "RGB" and not image.has_transparency_data:
        return image
    # In strips, or each step would copy the whole image, and some while holding the GIL.
    flat, rows = Image.new("RGB", image.size, None), max(_STRIP_PIXELS // image.width, 1)
    with _blaming_the_file():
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


def _weight(image: Image.Image, data: bytes) -> float:
    """The decoder's memory, as a multiple of 8 bytes for each pixel."""
    if not isinstance(image, JpegImagePlugin.JpegImageFile):
        return 2 if image.format == "WEBP" else 1
    # With several scans, libjpeg keeps 2 bytes for every sample, beside our 4 for a pixel.
    _, across, down, _ = zip(*image.layer, strict=True)
    samples: float = sum(a * d for a, d in zip(across, down, strict=True)) / (
        max(across) * max(down)
    )
    partial_scans = (b"\xff\xda\0%c%c" % (6 + 2 * n, n) for n in range(1, image.layers))
    if samples > 2 and ("progressive" in image.info or any(s in data for s in partial_scans)):
        return (4 + 2 * samples) / 8
    return 1


class _MeteredFile(io.BytesIO):
    """Pillow makes objects for each piece of metadata, of a hundred times its size."""

    def __init__(self, data: bytes) -> None:
        super().__init__(data)
        self._data, self._pieces, self.is_open = data, 0, False

    def read(self, size: int | None = -1) -> bytes:
        at, piece = self.tell(), super().read(size)
        # Of a JPEG's frame header and EXIF data, it does so for every few bytes.
        in_jpeg_header = not self.is_open and self._data.startswith(b"\xff")
        is_unpacked = in_jpeg_header and (
            b"\xff\xc0" <= self._data[at - 4 : at - 2] <= b"\xff\xdf" or piece.startswith(b"Exif")
        )
        self._pieces += len(piece) if is_unpacked else 1
        if self._pieces > _MAX_PIECES:
            raise BadImage("it has too much metadata")
        return piece


@contextmanager
def _opened(data: bytes) -> Iterator[Image.Image]:
    with _blaming_the_file(), Image.open(file := _MeteredFile(data), formats=_FORMATS) as image:
        file.is_open = True
        size, most = f"{image.width:,} x {image.height:,}", int(MAX_PIXELS / _weight(image, data))
        if image.width * image.height > most:
            kind = "" if most == MAX_PIXELS else " for a file that is encoded this way"
            raise BadImage(f"it is {size}, and the limit is {most:,} pixels{kind}")
        if max(image.size) > MAX_SIDE:
            raise BadImage(f"it is {size}, and a side may have {MAX_SIDE:,} pixels")
        yield image


@contextmanager
def _blaming_the_file() -> Iterator[None]:
    try:
        yield
    except BadImage:
        raise
    except UnidentifiedImageError:
        raise BadImage("it is not a PNG, JPEG, WebP or GIF file, or its header is broken") from None
    except Image.DecompressionBombError:
        raise BadImage(f"it is too large, and the limit is {MAX_PIXELS:,} pixels") from None
    except Exception as error:  # Pillow's decoders raise many types
        raise BadImage(f"the file is broken ({first_line(error)[:120]})") from None
