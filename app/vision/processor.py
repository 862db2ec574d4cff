"""What all families' image processors share. The worker scales and normalizes the pixels."""

import io
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from hashlib import sha256
from typing import Any, ClassVar

import PIL.Image
from msgspec import structs

from ..errors import RequestError
from ..loading.model_config import ModelConfig
from ..protocol import Image

Size = tuple[int, int]  # width and height, as in Pillow

_DEFAULTS = {
    "do_resize": True,
    "do_rescale": True,
    "do_normalize": True,
    "resample": 3,
    "image_mean": [0.48145466, 0.4578275, 0.40821073],
    "image_std": [0.26862954, 0.26130258, 0.27577711],
}


@dataclass(frozen=True)
class PreparedImage:
    text: str  # takes the marker's place in the prompt
    tiles: list[Image]  # not yet placed

    @property
    def token_count(self) -> int:
        return sum(tile.rows * tile.columns for tile in self.tiles)


class ImageProcessor(ABC):
    kind: ClassVar[str]  # how the name of transformers' class starts
    defaults: ClassVar[dict[str, Any]]
    marker: str  # what a chat template writes for an image
    bidirectional = False  # an image's tokens see each other, and so need one step
    most_tokens: int  # of a bidirectional image

    def __init__(
        self, settings: ModelConfig, outer: ModelConfig, config: ModelConfig, usual_id: int
    ) -> None:
        """`settings` are the image processor's, and `outer` those of the processor around it."""
        self._config = config
        self.token_id = config.size("image_token_id", "image_token_index", default=usual_id)
        settings.values = {key: v for key, v in settings.values.items() if v is not None}
        settings = settings.with_defaults(_DEFAULTS | self.defaults)
        if not (kind := settings.text("image_processor_type", default=self.kind)).startswith(
            self.kind
        ):
            settings.refuse("image_processor_type", kind)
        if not settings.flag("do_resize"):
            settings.refuse("do_resize", False)
        settings.forbid("do_center_crop")
        if (resample := settings.number("resample")) not in list(PIL.Image.Resampling):
            settings.refuse("resample", resample)
        self._resample = PIL.Image.Resampling(int(resample))
        self.scale, self.mean, self.std = 1.0, [0.0], [1.0]
        if settings.flag("do_rescale"):
            self.scale = settings.number("rescale_factor", default=1 / 255)
        if settings.flag("do_normalize"):
            self.mean, self.std = (_channels(settings, key) for key in ("image_mean", "image_std"))
        self._read(settings, outer)

    @abstractmethod
    def _read(self, settings: ModelConfig, outer: ModelConfig) -> None:
        """The family's own settings."""

    @abstractmethod
    def prepare(self, image: PIL.Image.Image) -> PreparedImage:
        """Takes RGB. It is slow, so call it on a thread."""

    @abstractmethod
    def largest_tile(self, context: int) -> Size:
        """No tile that fits in a prompt has more pixels."""

    def place(self, token_ids: list[int], images: Sequence[PreparedImage]) -> list[Image]:
        """Find each tile's placeholders in the prompt."""
        mismatch = RequestError(
            "The prompt's image placeholders do not match its images: the chat template must "
            f"write {self.marker} once for each, and truncation must leave them whole.",
            "messages",
        )
        if token_ids.count(self.token_id) != sum(image.token_count for image in images):
            raise mismatch
        placed: list[Image] = []
        for tile in (tile for image in images for tile in image.tiles):
            start = token_ids.index(self.token_id, placed[-1].end if placed else 0)
            placed.append(structs.replace(tile, start=start, bidirectional=self.bidirectional))
            row, stride = [self.token_id] * tile.columns, tile.columns + tile.gap
            rows = range(start, placed[-1].end, stride)
            if any(token_ids[at : at + tile.columns] != row for at in rows):
                raise mismatch
        return placed

    def _resize(self, image: PIL.Image.Image, size: Size) -> PIL.Image.Image:
        if not all(size):
            raise too_narrow(image)
        return image if size == image.size else image.resize(size, self._resample)


def make_tile(image: PIL.Image.Image, rows: int, columns: int, gap: int = 0) -> Image:
    image.save(file := io.BytesIO(), "PPM")  # `tobytes` would hold two copies
    pixels = file.getvalue()
    return Image(0, rows, columns, gap, sha256(pixels).digest(), image.width, image.height, pixels)


def too_narrow(image: PIL.Image.Image) -> RequestError:
    return RequestError(
        f"An image of {image.width} x {image.height} pixels is too narrow for this model.",
        "messages",
    )


def _channels(settings: ModelConfig, key: str) -> list[float]:
    value = settings.values[key]
    values = value if isinstance(value, list) else [value] * 3
    if len(values) != 3 or not all(isinstance(each, int | float) for each in values):
        settings.refuse(key, value)
    return values
