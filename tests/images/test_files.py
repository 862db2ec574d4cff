"""Files as people have them give the pixels that a viewer would show."""

import numpy as np
import pytest
from PIL import Image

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
        files.count_pixels(file)


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("side", [7095, 10_000, 100_000])
def test_too_many_pixels_are_refused_by_the_header(side):
    assert files.count_pixels(claiming(8192, 6144)) == 8192 * 6144
    with pytest.raises(BadImage, match="limit is 50,331,648 pixels"):
        files.count_pixels(claiming(side, side))


@pytest.mark.parametrize("name", CASES)
def test_strips_change_no_pixel(name, monkeypatch):
    whole = files.decode(CASES[name][0]).tobytes()
    monkeypatch.setattr(files, "_STRIP_PIXELS", 500)
    assert files.decode(CASES[name][0]).tobytes() == whole
