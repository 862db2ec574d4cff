"""Reads this rank's share of a layer's experts, in any layout and format."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ..errors import StartupError
from ..ops.base import Ops
from ..ops.experts import ExpertMatrices
from ..ops.quantized import Quantized, stack
from ..sharding.layers import Projection
from .checkpoint import Checkpoint
from .quant.rounding import round_to_nearest
from .quant.scheme import Scheme
from .stored_experts import FusedExperts, SeparateExperts, StoredExperts, cut_each, load_each

_BATCH = 2**27  # weights that are unpacked at once

_Rows = tuple[StoredExperts, list[slice]]  # a stored matrix, and the outputs to take from it


@dataclass(frozen=True, kw_only=True)
class ExpertLayout:
    """How a layer's experts are stored: in `separate` modules if those exist, else `fused`."""

    count: int
    size: int  # of each one's inner features
    separate: tuple[str, str, str] | None = (  # gate, up and down; {} stands for the index
        "mlp.experts.{}.gate_proj",
        "mlp.experts.{}.up_proj",
        "mlp.experts.{}.down_proj",
    )
    fused: tuple[str, str] = "mlp.experts.gate_up_proj", "mlp.experts.down_proj"
    interleaved: bool = False  # fused gates and ups take turns
    bias: bool = False


class ExpertLoader:
    def __init__(
        self, checkpoint: Checkpoint, ops: Ops, prefix: str, scheme: Scheme, reads: bool = True
    ) -> None:
        """Unless it `reads`, dense matrices are checked but left empty."""
        self._reads = reads
        self._checkpoint, self._ops, self._prefix, self._scheme = checkpoint, ops, prefix, scheme

    def load(
        self, layout: ExpertLayout, path: str, width: int, features: range
    ) -> tuple[ExpertMatrices, ExpertMatrices]:
        """The matrices that give these inner features, and those that take them."""
        size, start, stop = layout.size, features.start, features.stop
        own = slice(start, stop)

        def stored(kind: type[StoredExperts], name: str, *shape: int) -> StoredExperts:
            place = self._checkpoint, self._prefix, self._ops.device, self._ops
            projection = Projection(path + name, shape[0], shape[1], layout.bias)
            return kind(projection, *place, layout.count, range(layout.count))

        gate_up = stored(FusedExperts, layout.fused[0], 2 * size, width)
        down = stored(FusedExperts, layout.fused[1], width, size)
        if layout.separate and not gate_up.has("weight"):
            rows = [(stored(SeparateExperts, n, size, width), [own]) for n in layout.separate[:2]]
            down = stored(SeparateExperts, layout.separate[2], width, size)
        else:
            if _is_transposed(gate_up) or _is_transposed(down):
                gate_up, down = _transposed(gate_up), _transposed(down)
            cuts = [own, slice(size + start, size + stop)]
            if layout.interleaved:
                cuts = [slice(2 * start, 2 * stop, 2), slice(2 * start + 1, 2 * stop, 2)]
            rows = [(gate_up, cuts)]
        return self._matrices(rows, slice(None)), self._matrices([(down, [slice(None)])], own)

    def _matrices(self, rows: list[_Rows], columns: slice) -> ExpertMatrices:
        first, _ = rows[0]
        bias = None
        if first.projection.bias:
            biases = [(s.read("bias", s.projection.outputs), cuts) for s, cuts in rows]
            bias = torch.cat([whole[:, cut] for whole, cuts in biases for cut in cuts], 1)
            bias = bias.to(self._ops.dtype)
        step = max(1, _BATCH // (first.projection.outputs * first.projection.inputs))
        matrices: list[Quantized] = []
        for start in range(0, first.count, step):
            experts = first.experts[start : start + step]
            batch = self._quantized([(replace(s, experts=experts), cuts) for s, cuts in rows])
            if batch:
                matrices += _by_expert(batch, columns, matrices[0].groups if matrices else None)
            elif matrices:
                raise _unlike_error(replace(first, experts=experts), first)
            else:
                return ExpertMatrices(self._dense(rows, columns), bias)
        return ExpertMatrices(matrices, bias)

    def _quantized(self, rows: list[_Rows]) -> list[Quantized] | None:
        """Whole rows, so that rounded weights do not depend on the number of ranks."""
        if kind := self._scheme.rounding:
            dense = self._dense(rows, slice(None), as_stored=True)
            rounded = round_to_nearest(dense.flatten(0, 1), kind, self._ops.device)
            return [rounded.map(lambda tensor: tensor.unflatten(0, dense.shape[:2]))]
        if not (read := self._scheme.read):
            return None
        found = [(matrix, cuts) for stored, cuts in rows if (matrix := read(stored))]
        if not found:
            return None
        if len(found) != len(rows) or (rows[1:] and not found[0][0].stacks_with(found[1][0])):
            raise _unlike_error(rows[0][0], rows[1][0])
        return [matrix.select(cut) for matrix, cuts in found for cut in cuts]

    def _dense(self, rows: list[_Rows], columns: slice, as_stored: bool = False) -> Tensor:
        parts = []
        for stored, cuts in rows:
            views = stored.views("weight", stored.projection.outputs, stored.projection.inputs)
            parts += [cut_each(views, cut, columns) for cut in cuts]
        dtypes = {view.dtype for part in parts for view in part}
        dtype = (
            max(dtypes, key=lambda d: d.itemsize) if as_stored else kept_dtype(self._ops, dtypes)
        )
        outputs, inputs = parts[0][0].shape
        shape = len(parts[0]), len(parts), outputs, inputs
        matrices = torch.empty(shape, dtype=dtype, device=self._ops.device)
        if self._reads:
            for part, target in zip(parts, matrices.unbind(1), strict=True):
                load_each(self._ops, part, target)
        return matrices.flatten(1, 2)


def kept_dtype(ops: Ops, stored: set[torch.dtype]) -> torch.dtype:
    """Matrices stay as narrow as they are stored, if the back end can widen them as it goes."""
    first, *others = stored
    is_narrow = not others and first.itemsize < ops.dtype.itemsize
    return first if is_narrow and ops.widens_weights else ops.dtype


def _is_transposed(fused: StoredExperts) -> bool:
    """A square matrix does not tell, but gate_up and down are never both square."""
    outputs, inputs = fused.projection.outputs, fused.projection.inputs
    return (
        outputs != inputs and fused.has("weight") and fused.raw("weight").shape == (inputs, outputs)
    )


def _transposed(fused: StoredExperts) -> StoredExperts:
    return replace(fused, projection=replace(fused.projection, transposed=True))


def _by_expert(parts: Sequence[Quantized], columns: slice, usual: Tensor | None) -> list[Quantized]:
    """Experts with the `usual` groups share that tensor, so a back end need not compare them."""
    batch = stack([part.select(slice(None), columns) for part in parts])
    each = batch.groups.expand(len(batch.codes), -1)
    usual = each[0].clone() if usual is None else usual
    is_usual = (each == usual).all(1).tolist()
    groups = [usual if same else each[expert] for expert, same in enumerate(is_usual)]
    tensors = zip(batch.codes, batch.scales, batch.zeros, groups, strict=True)
    return [Quantized(batch.kind, *expert) for expert in tensors]


def _unlike_error(first: StoredExperts, second: StoredExperts) -> StartupError:
    one, other = (each.name("weight").removesuffix(".weight") for each in (first, second))
    return StartupError(
        f"{one} and {other} must be quantized alike, but one of them is missing or is not; "
        "download the checkpoint again, or use another."
    )
