"""Files as people have them give the pixels that a viewer would show."""

import io
import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageOps

from tailrace.media import files
from tailrace.media.limits import BadImage
from tests.images.support import claiming, drawn, saved

CLEAN = drawn()
GREY = CLEAN.convert("L")


def turned(format, **options):
    exif = Image.Exif()
    exif[0x0112] = 6  # as from a phone that is held upright
    return saved(CLEAN.transpose(Image.Transpose.ROTATE_90), format, exif=exif, **options)


def cut_out():
    """Black, but clear, where the clean one is white."""
    pixels = np.array(CLEAN.convert("RGBA"))
    pixels[pixels[..., 1] == 255] = 0
    return Image.fromarray(pixels)


def deep_grey():
    return Image.fromarray(np.asarray(GREY).astype(np.uint16) * 257)


JPEG = {"quality": 100, "subsampling": 0}
CASES = {
    "turned JPEG": (turned("JPEG", **JPEG), CLEAN),
    "turned PNG": (turned("PNG"), CLEAN),
    "turned WebP": (turned("WEBP", lossless=True), CLEAN),
    "progressive": (saved(CLEAN, "JPEG", progressive=True, **JPEG), CLEAN),
    "two JPEGs in one": (saved(CLEAN, "MPO", save_all=True, append_images=[GREY], **JPEG), CLEAN),
    "CMYK": (saved(CLEAN.convert("CMYK"), "JPEG", **JPEG), CLEAN),
    "clear PNG": (saved(cut_out()), CLEAN),
    "clear WebP": (saved(cut_out(), "WEBP", lossless=True), CLEAN),
    "clear GIF": (saved(cut_out(), "GIF"), CLEAN),
    "clear grey": (saved(cut_out().convert("LA")), GREY),
    "one clear colour": (saved(cut_out().convert("RGB"), transparency=(0, 0, 0)), CLEAN),
    "palette": (saved(CLEAN.convert("P")), CLEAN),
    "animation": (saved(CLEAN, "GIF", save_all=True, append_images=[drawn("blue")]), CLEAN),
    "grey": (saved(GREY), GREY),
    "16-bit grey": (saved(deep_grey()), GREY),
}


@pytest.mark.parametrize("name", CASES)
def test_a_file_looks_like_the_clean_one(name):
    file, expected = CASES[name]
    image = files.decode(file)
    assert (image.mode, image.size) == ("RGB", expected.size)
    assert np.abs(np.asarray(image, int) - np.asarray(expected.convert("RGB"))).max() <= 4


@pytest.mark.parametrize("format", ["PNG", "JPEG", "WEBP", "GIF"])
def test_a_file_that_is_cut_short_is_refused(format):
    noise = np.random.default_rng(0).integers(0, 256, (64, 64, 3), np.uint8)
    file = saved(Image.fromarray(noise), format)
    with pytest.raises(BadImage, match="broken"):
        files.decode(file[: len(file) // 2])


@pytest.mark.parametrize("file", [b"", b"<svg/>", saved(CLEAN, "TIFF")], ids=len)
def test_other_formats_are_refused(file):
    with pytest.raises(BadImage, match="not a PNG, JPEG, WebP or GIF"):
        files.read_header(file)


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("side", [7095, 10_000, 100_000])
def test_too_many_pixels_are_refused_by_the_header(side):
    assert files.read_header(claiming(8192, 6144)).counted == 8192 * 6144
    with pytest.raises(BadImage, match="limit is 50,331,648 pixels"):
        files.read_header(claiming(side, side))


@pytest.mark.parametrize("size", [(1, 65_536), (65_536, 1)])
def test_a_side_is_limited(size):
    with pytest.raises(BadImage, match="a side may have 65,535"):
        files.read_header(claiming(*size))


@pytest.mark.parametrize(
    ("mode", "options", "most"),
    [
        ("RGB", {"subsampling": "4:4:4"}, None),
        ("CMYK", {}, None),
        ("RGB", {"progressive": True, "subsampling": "4:2:2"}, None),
        ("RGB", {"progressive": True, "subsampling": "4:4:4"}, "40,265,318"),
        ("CMYK", {"progressive": True}, "33,554,432"),
    ],
)
def test_a_jpeg_counts_for_what_its_decoder_holds(mode, options, most):
    file = saved(CLEAN.convert(mode), "JPEG", **options)
    file = file.replace(struct.pack(">BHH", 8, 64, 96), struct.pack(">BHH", 8, 6144, 8192), 1)
    if most:
        with pytest.raises(BadImage, match=f"limit is {most} pixels"):
            files.read_header(file)
    else:
        assert files.read_header(file).counted == 8192 * 6144


def with_segments(marker, content, count):
    file, segment = saved(CLEAN, "JPEG"), struct.pack(">BBH", 255, marker, len(content) + 2)
    return file[:2] + (segment + content) * count + file[2:]


def with_texts(count):
    file, chunks = saved(CLEAN), b""
    for key in range(count):
        chunk = b"zTXt%d\0\0" % key + zlib.compress(bytes(10**6))
        chunks += struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk))
    return file[:33] + chunks + file[33:]


METADATA = {
    "segments": lambda count: with_segments(0xE5, b"", 600 * count),
    "EXIF": lambda count: with_segments(0xE1, b"Exif\0\0II*\0\x08" + bytes(4000), count),
    "frame headers": lambda count: with_segments(0xC0, b"\x08\0\1\0\1\1" + bytes(3999), count),
    "text": lambda count: with_texts(count // 2),
}


@pytest.mark.parametrize("name", METADATA)
def test_metadata_that_would_fill_the_memory_is_refused(name, monkeypatch):
    monkeypatch.setattr(files, "_MAX_PIECES", 20_000)
    assert files.read_header(METADATA[name](2)).width == CLEAN.width
    with pytest.raises(BadImage, match=r"too much metadata|Too much memory"):
        files.read_header(METADATA[name](20))


def test_a_phones_depth_map_is_not_too_much_metadata():
    file = with_segments(0xE1, b"http://ns.adobe.com/xmp/extension/\0" + bytes(65_000), 150)
    assert files.decode(file).size == CLEAN.size


@pytest.mark.parametrize("orientation", range(10))
def test_every_orientation_is_turned_as_pillow_turns_it(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    file = saved(CLEAN, exif=exif)
    assert (
        files.decode(file).tobytes()
        == ImageOps.exif_transpose(Image.open(io.BytesIO(file))).tobytes()
    )


@pytest.mark.parametrize("name", CASES)
def test_strips_change_no_pixel(name, monkeypatch):
    whole = files.decode(CASES[name][0]).tobytes()
    monkeypatch.setattr(files, "_STRIP_PIXELS", 500)
    assert files.decode(CASES[name][0]).tobytes() == whole
