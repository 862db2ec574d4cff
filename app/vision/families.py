"""Each family's rule for an image's size and placeholders. Rounding is as in transformers."""

import math
from pathlib import Path
from typing import Any, ClassVar

import PIL.Image

from ..loading.files import PROCESSOR_FILES, read_json
from ..loading.model_config import ModelConfig
from .processor import ImageProcessor, PreparedImage, Size, make_tile, too_narrow


class Idefics3Processor(ImageProcessor):
    """Square tiles, followed by a small copy of the whole."""

    kind, marker = "Idefics3", "<image>"
    defaults: ClassVar[dict[str, Any]] = {
        "resample": 1,
        "image_mean": 0.5,
        "image_std": 0.5,
        "size": {"longest_edge": 1456},
        "max_image_size": {"longest_edge": 364},
    }
    _FRAME, _LONGEST_EDGE = "<fake_token_around_image>", 4096

    def _read(self, settings: ModelConfig, outer: ModelConfig) -> None:
        self._edge = settings.section("size").size("longest_edge")
        if self._edge > self._LONGEST_EDGE:
            settings.refuse("size", settings.values["size"])
        self.side = settings.section("max_image_size").size("longest_edge")
        self._splits = settings.flag("do_image_splitting", default=True)
        self.tile_tokens = outer.size("image_seq_len", default=169)

    def prepare(self, image: PIL.Image.Image) -> PreparedImage:
        side, text, tiles = self.side, "", []
        placeholders = self.marker * self.tile_tokens
        image = self._resize(image, _with_longest_edge(image.size, self._edge, 2))
        if self._splits:
            edge = _round_up(max(image.size), side)
            image = self._resize(image, _with_longest_edge(image.size, edge, side))
        if self._splits and max(image.size) > side:
            for row, top in enumerate(range(0, image.height, side), 1):
                for column, left in enumerate(range(0, image.width, side), 1):
                    tiles.append(image.crop((left, top, left + side, top + side)))
                    text += f"{self._FRAME}<row_{row}_col_{column}>{placeholders}"
                text += "\n"
            text += "\n"
        tiles.append(self._resize(image, (side, side)))
        text += f"{self._FRAME}<global-img>{placeholders}{self._FRAME}"
        return PreparedImage(text, [make_tile(tile, 1, self.tile_tokens) for tile in tiles])

    def largest_tile(self, context: int) -> Size:
        return self.side, self.side


class QwenProcessor(ImageProcessor):
    """The image keeps its size, within limits on its area."""

    kind, marker = "Qwen2VL", "<|image_pad|>"
    defaults: ClassVar[dict[str, Any]] = {"size": {"shortest_edge": 3136, "longest_edge": 1003520}}
    _MAX_ASPECT_RATIO = 200

    def _read(self, settings: ModelConfig, outer: ModelConfig) -> None:
        self.patch = settings.size("patch_size", default=14)
        self.merge = settings.size("merge_size", default=2)
        self.frames = settings.size("temporal_patch_size", default=2)
        self._least, self._most = (  # areas, in spite of the names in `size`
            settings.size(key) if settings.has(key) else settings.section("size").size(edge)
            for key, edge in (("min_pixels", "shortest_edge"), ("max_pixels", "longest_edge"))
        )

    def prepare(self, image: PIL.Image.Image) -> PreparedImage:
        if max(image.size) / min(image.size) > self._MAX_ASPECT_RATIO:
            raise too_narrow(image)
        cell, area = self.patch * self.merge, image.width * image.height
        columns, rows = (round(edge / cell) for edge in image.size)
        if columns * rows * cell**2 > self._most:
            shrink = math.sqrt(area / self._most)
            columns, rows = (max(1, math.floor(edge / shrink / cell)) for edge in image.size)
        elif columns * rows * cell**2 < self._least:
            grow = math.sqrt(self._least / area)
            columns, rows = (math.ceil(edge * grow / cell) for edge in image.size)
        tile = make_tile(self._resize(image, (columns * cell, rows * cell)), rows, columns)
        return PreparedImage(self.marker * (rows * columns), [tile])

    def largest_tile(self, context: int) -> Size:
        cell = self.patch * self.merge
        side = math.ceil(math.sqrt(min(self._most / cell**2, context))) * cell
        return side, side


class PixtralProcessor(ImageProcessor):
    """The image keeps its size, up to a longest edge. A token ends each row."""

    kind = "Pixtral"
    defaults: ClassVar[dict[str, Any]] = {"size": {"longest_edge": 1024}}

    def _read(self, settings: ModelConfig, outer: ModelConfig) -> None:
        self._edge = settings.section("size").size("longest_edge")
        self.cell = outer.size("patch_size", default=16)
        self.cell *= outer.size("spatial_merge_size", default=1)
        self.marker = outer.text("image_token", default="[IMG]")
        self._break = outer.text("image_break_token", default="[IMG_BREAK]")
        self._end = outer.text("image_end_token", default="[IMG_END]")

    def prepare(self, image: PIL.Image.Image) -> PreparedImage:
        shrink, cell = max(max(image.size) / self._edge, 1), self.cell
        columns, rows = (-(-math.floor(edge / shrink) // cell) for edge in image.size)
        tile = make_tile(self._resize(image, (columns * cell, rows * cell)), rows, columns, gap=1)
        return PreparedImage(self._break.join([self.marker * columns] * rows) + self._end, [tile])

    def largest_tile(self, context: int) -> Size:
        side = min(_round_up(self._edge, self.cell), math.ceil(math.sqrt(context)) * self.cell)
        return side, side


class Gemma3Processor(ImageProcessor):
    """Every image is stretched to one size."""

    kind, marker, bidirectional = "Gemma3", "<start_of_image>", True
    defaults: ClassVar[dict[str, Any]] = {
        "resample": 2,
        "image_mean": 0.5,
        "image_std": 0.5,
        "size": {"height": 224, "width": 224},
    }
    _PLACEHOLDER, _END = "<image_soft_token>", "<end_of_image>"

    def _read(self, settings: ModelConfig, outer: ModelConfig) -> None:
        settings.forbid("do_pan_and_scan")
        self.size = settings.section("size").size("width"), settings.section("size").size("height")
        self.most_tokens = outer.size("image_seq_length", default=256)

    def prepare(self, image: PIL.Image.Image) -> PreparedImage:
        text = f"\n\n{self.marker}{self._PLACEHOLDER * self.most_tokens}{self._END}\n\n"
        return PreparedImage(text, [make_tile(self._resize(image, self.size), 1, self.most_tokens)])

    def largest_tile(self, context: int) -> Size:
        return self.size


class Gemma4Processor(ImageProcessor):
    """An image keeps its shape, and grows or shrinks to nearly a fixed number of tokens."""

    kind, marker = "Gemma4", "<|image|>"
    defaults: ClassVar[dict[str, Any]] = {"do_normalize": False, "image_mean": 0, "image_std": 1}
    _START, _END = "<|image>", "<image|>"

    def _read(self, settings: ModelConfig, outer: ModelConfig) -> None:
        self.patch = settings.size("patch_size", default=16)
        self.pool = settings.size("pooling_kernel_size", default=3)
        self.most_tokens = settings.size("max_soft_tokens", default=280)
        text = self._config.text_config()
        self.bidirectional = text.values.get("use_bidirectional_attention") == "vision"

    def prepare(self, image: PIL.Image.Image) -> PreparedImage:
        cell, most = self.patch * self.pool, self.most_tokens
        grow = math.sqrt(most * cell**2 / (image.width * image.height))
        columns, rows = (math.floor(grow * edge / cell) for edge in image.size)
        if not (columns and rows):  # then one row or column takes all the tokens
            columns, rows = (most, 1) if columns else (1, most)
        tile = make_tile(self._resize(image, (columns * cell, rows * cell)), rows, columns)
        return PreparedImage(self._START + self.marker * (rows * columns) + self._END, [tile])

    def largest_tile(self, context: int) -> Size:
        side = math.ceil(math.sqrt(self.most_tokens)) * self.patch * self.pool
        return side, side


# With the placeholder's id, for a config.json that leaves it out.
PROCESSORS: dict[str, tuple[type[ImageProcessor], int]] = {
    "gemma3": (Gemma3Processor, 262144),
    "gemma4": (Gemma4Processor, 258880),
    "idefics3": (Idefics3Processor, 128257),
    "mistral3": (PixtralProcessor, 10),
    "qwen3_5": (QwenProcessor, 248056),
    "qwen3_5_moe": (QwenProcessor, 248056),
    "qwen3_vl": (QwenProcessor, 151655),
}


def read_processor(folder: Path) -> ImageProcessor:
    config = ModelConfig(read_json(folder / "config.json"))
    processor, usual_id = PROCESSORS[config.text("model_type")]
    own_file, outer_file = PROCESSOR_FILES
    outer = ModelConfig(read_json(folder / outer_file, optional=True), source=outer_file)
    if outer.has("image_processor"):
        settings = outer.section("image_processor")
    else:
        settings = ModelConfig(read_json(folder / own_file), source=own_file)
    return processor(settings, outer, config, usual_id)


def _round_up(length: int, step: int) -> int:
    return -(-length // step) * step


def _with_longest_edge(size: Size, edge: int, step: int) -> Size:
    """The shorter edge is rounded up to a multiple of `step`."""
    ratio = size[0] / size[1]
    if ratio >= 1:
        return edge, max(_round_up(int(edge / ratio), step), 1)
    return max(_round_up(int(edge * ratio), step), 1), edge
