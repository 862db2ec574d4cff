"""Gives a step's tokens their images' embeddings and positions, where a graph can read them."""

import numpy as np
import torch
from msgspec import structs
from torch import Tensor

from ..models.batch import Chunks, ImageTokens, Packing, Rotary
from ..ops.base import Ints, Limits, Ops
from ..protocol import Image, StepPlan
from .image_encoder import ImageEncoder

_AXES = "rope_times", "rope_rows", "rope_columns"


class Images:
    def __init__(
        self, encoder: ImageEncoder, ops: Ops, limits: Limits, rope: Tensor | None
    ) -> None:
        """`rope` is the model's table, which only M-RoPE needs."""
        self.encoder, tower, device = encoder, encoder.tower, ops.device
        self._width, self._ops = tower.width, ops
        shape = limits.tokens, tower.depth * tower.width
        self._embeddings = torch.zeros(shape, dtype=ops.dtype, device=device)  # by token in a step
        self._of_sequences: list[list[Image]] = [[] for _ in range(limits.sequences)]
        self._ends = np.zeros(limits.sequences, np.int32)  # of each sequence's last image
        self._lags = np.zeros(limits.sequences, np.int32)  # of RoPE's positions, from there on
        self.padding = {"is_image": 0}
        self._rope = rope if tower.rope_sections else None
        if self._rope is not None:
            self.padding |= dict.fromkeys(_AXES, 0)
            # The axes take turns, until rows and columns have had their share of the pairs.
            pairs, sections = range(self._rope.shape[1] // 2), tower.rope_sections
            axes = [pair % 3 if pair // 3 < sections[pair % 3] else 0 for pair in pairs]
            self._axes = torch.tensor(axes * 2, device=device)
            self._counting = torch.arange(limits.tokens, dtype=torch.int32, device=device)

    def update(self, plan: StepPlan) -> None:
        for admission in plan.admissions:
            at, images = admission.seq_index, admission.images
            self._of_sequences[at] = images[:]
            self._ends[at] = images[-1].end if images else 0
            self._lags[at] = sum(map(_lag, images))
        if plan.pixels:  # kept until an image's last chunk, since its embeddings may not be
            for at, start, count in zip(plan.seq_indices, plan.starts, plan.counts, strict=True):
                for number, image in enumerate(images := self._of_sequences[at]):
                    pixels = plan.pixels.get(image.digest)
                    if pixels and image.start < start + count and start < image.end:
                        images[number] = structs.replace(image, pixels=pixels)

    def last_keys(self, chunks: Chunks, packing: Packing) -> Ints:
        """Where each token's attention ends, if an image's tokens see each other."""
        last_keys, bounds = packing.spans.positions.copy(), packing.spans.cu_seqlens
        for chunk in self._before_last_image_ends(chunks):
            own = last_keys[bounds[chunk] : bounds[chunk + 1]]
            for image in self._of_sequences[chunks.seq_indices[chunk]]:
                own[(own >= image.start) & (own < image.end)] = image.end - 1
        return last_keys

    def stage(self, chunks: Chunks, packing: Packing) -> dict[str, Ints]:
        """Encode what the step needs. Returns the inputs that `padding` names."""
        positions, bounds = packing.spans.positions, packing.spans.cu_seqlens
        is_image = np.zeros_like(positions)
        turned = np.tile(positions - self._lags[packing.seq_indices], (len(_AXES), 1))
        for chunk in self._before_last_image_ends(chunks):
            images, lag = self._of_sequences[chunks.seq_indices[chunk]], 0
            tokens = np.arange(bounds[chunk], bounds[chunk + 1])
            own = positions[tokens]
            turned[:, tokens] = own
            for number, image in enumerate(images):
                rows, columns = np.divmod(own - image.start, image.columns + image.gap)
                inside = (rows >= 0) & (rows < image.rows) & (columns < image.columns)
                if inside.any():
                    rows, columns, places = rows[inside], columns[inside], tokens[inside]
                    first = rows[0] * image.columns + columns[0]
                    embeddings = self.encoder(image)[first : first + len(places)]
                    self._embeddings[self._ops.upload(places)] = embeddings
                    is_image[places] = 1
                    turned[:, places] = np.stack([0 * rows, rows, columns]) + image.start - lag
                turned[:, tokens[own >= image.end]] -= _lag(image)
                lag += _lag(image)
                if image.end <= own[-1] + 1:
                    images[number] = structs.replace(image, pixels=b"")
        return {"is_image": is_image} | dict(zip(_AXES, turned, strict=True))

    def read(self, inputs: dict[str, Tensor]) -> tuple[ImageTokens, Rotary | None]:
        """The device's side of `stage`."""
        count = len(inputs["is_image"])
        embeddings = self._embeddings[:count].split(self._width, 1)
        tokens = ImageTokens(
            inputs["is_image"][:, None] != 0, embeddings, self.encoder.tower.stand_in_id
        )
        if self._rope is None:
            return tokens, None
        positions = torch.stack([inputs[axis] for axis in _AXES], 1).long()
        table = self._rope.gather(0, positions.index_select(1, self._axes))
        return tokens, Rotary(table, self._counting[:count])

    def _before_last_image_ends(self, chunks: Chunks) -> list[int]:
        return list(np.flatnonzero(self._ends[list(chunks.seq_indices)] > chunks.starts))


def _lag(image: Image) -> int:
    """In M-RoPE, an image takes only as many positions as its longer side has tokens."""
    return image.rows * image.columns - max(image.rows, image.columns)
