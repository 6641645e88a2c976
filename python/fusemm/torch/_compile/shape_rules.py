"""Sources, data movement and reductions."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch._subclasses.fake_tensor import unset_fake_temporarily

from ... import _core
from ..._core import Value
from .._runtime import TORCH_DTYPES
from .nodes import aten, prims
from .translation import Site, Unsupported, rule


def _replaced(items: Sequence[int], axis: int, item: int) -> list[int]:
    replaced = list(items)
    replaced[axis] = item
    return replaced


def literal(values: list[float], shape: list[int], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """Takes the place of a small tensor that the model's code spells out."""
    return torch.tensor(values, dtype=dtype, device=device).reshape(shape)


@rule(literal)
def _literal(site: Site, values: list[float], shape: list[int], dtype: torch.dtype, device: object) -> Value:
    with unset_fake_temporarily():
        data = bytes(torch.tensor(values, dtype=dtype, device="cpu").view(torch.uint8).tolist())
    return site.graph.constant(site.dtype, shape, data)


@rule(aten.full.default)
def _full(site: Site, shape: list[int], number: float, **_: object) -> Value:
    return _core.broadcast_to(site.cast(number), shape)


@rule(aten.empty.memory_format)
def _empty(site: Site, shape: list[int], **_: object) -> Value:
    return _full(site, shape, 0)


@rule(aten.scalar_tensor)
def _scalar(site: Site, number: float, **_: object) -> Value:
    return site.cast(number)


@rule(prims.iota)
def _iota(site: Site, length: int, *, start: int, step: int, **_: object) -> Value:
    return site.graph.iota(site.dtype, [length], 0) * site.cast(step) + site.cast(start)


@rule(aten.view.default, aten._unsafe_view, aten.reshape)
def _reshape(site: Site, x: Value, shape: list[int]) -> Value:
    return _core.reshape(x, shape)


@rule(aten.view.dtype)
def _reinterpret(site: Site, x: Value, dtype: object) -> Value:
    before, after = TORCH_DTYPES[x.dtype].itemsize, TORCH_DTYPES[site.dtype].itemsize
    if before == after:
        return _core.bitcast(x, site.dtype)
    *rows, columns = x.shape
    if before < after:
        return _core.bitcast(_core.reshape(x, [*rows, columns * before // after, after // before]), site.dtype)
    return _core.reshape(_core.bitcast(x, site.dtype), [*rows, columns * before // after])


@rule(aten.unsqueeze)
def _unsqueeze(site: Site, x: Value, axis: int) -> Value:
    shape = x.shape
    shape.insert(axis % (len(shape) + 1), 1)
    return _core.reshape(x, shape)


@rule(aten.squeeze)
def _squeeze(site: Site, x: Value, axes: int | list[int] | None = None) -> Value:
    rank = len(x.shape)
    listed = range(rank) if axes is None else [axes] if isinstance(axes, int) else axes
    chosen = {axis % max(rank, 1) for axis in listed}
    return _core.reshape(x, [size for axis, size in enumerate(x.shape) if size != 1 or axis not in chosen])


@rule(aten.permute)
def _permute(site: Site, x: Value, order: list[int]) -> Value:
    return _core.transpose(x, order) if order else x


@rule(aten.expand)
def _expand(site: Site, x: Value, shape: list[int], implicit: bool = False) -> Value:
    own = [1] * (len(shape) - len(x.shape)) + x.shape
    return _core.broadcast_to(x, [old if new == -1 else new for old, new in zip(own, shape, strict=True)])


@rule(aten.copy.default)
def _copy(site: Site, target: Value, source: Value, non_blocking: bool = False) -> Value:
    return _core.broadcast_to(site.cast(source), target.shape)


@rule(aten.repeat)
def _tile(site: Site, x: Value, counts: list[int]) -> Value:
    pairs = list(zip(counts, [1] * (len(counts) - len(x.shape)) + x.shape, strict=True))
    spaced = _core.reshape(x, [extent for _, size in pairs for extent in (1, size)])
    tiled = _core.broadcast_to(spaced, [extent for pair in pairs for extent in pair])
    return _core.reshape(tiled, [count * size for count, size in pairs])


@rule(aten.slice.Tensor)
def _slice(
    site: Site, x: Value, axis: int = 0, start: int | None = None, end: int | None = None, step: int = 1
) -> Value:
    start, end, step = slice(start, end, step).indices(x.shape[axis])
    rank = len(x.shape)
    limit = _replaced(x.shape, axis, max(start, end))
    return _core.slice(x, _replaced([0] * rank, axis, start), limit, _replaced([1] * rank, axis, step))


@rule(aten.select.int)
def _select(site: Site, x: Value, axis: int, index: int) -> Value:
    index %= x.shape[axis]
    return _squeeze(site, _slice(site, x, axis, index, index + 1), axis)


@rule(aten.slice_scatter)
def _with_slice(
    site: Site, x: Value, part: Value, axis: int = 0, start: int | None = None, end: int | None = None, step: int = 1
) -> Value:
    places = range(x.shape[axis])[start:end:step]
    if not places:
        return x
    none = [0] * len(x.shape)
    gaps = [_replaced(none, axis, gap) for gap in (places[0], x.shape[axis] - 1 - places[-1], step - 1)]
    inside = _core.pad(_core.broadcast_to(site.cast(1, "pred"), part.shape), 0, *gaps)
    return _core.select(inside, _core.pad(site.cast(part), 0, *gaps), x)


@rule(aten.select_scatter)
def _with_selection(site: Site, x: Value, part: Value, axis: int, index: int) -> Value:
    index %= x.shape[axis]
    return _with_slice(site, x, _unsqueeze(site, part, axis), axis, index, index + 1)


@rule(aten.cat.default)
def _concatenate(site: Site, parts: list[Value], axis: int = 0) -> Value:
    return _core.concatenate([site.cast(part) for part in parts], axis)


@rule(aten.constant_pad_nd)
def _pad(site: Site, x: Value, widths: list[int], fill: float = 0) -> Value:
    widths = [*widths, *[0] * (2 * len(x.shape) - len(widths))]
    return _core.pad(x, site.cast(fill), widths[0::2][::-1], widths[1::2][::-1])


@rule(prims.rev, aten.flip)
def _reverse(site: Site, x: Value, axes: list[int]) -> Value:
    return _core.reverse(x, axes)


@rule(aten.index.Tensor)
def _index(site: Site, x: Value, indices: list[Value | None]) -> Value:
    given = [(axis, index) for axis, index in enumerate(indices) if index is not None]
    if len(given) != 1 or given[0][1].dtype not in ("s32", "s64"):
        raise Unsupported("fusemm indexes only one dimension, and only by integers")
    axis, index = given[0]
    size = x.shape[axis]
    index = _core.select(index < 0, index + size, index)
    if math.prod(x.shape) != size:
        return _core.take(x, index, axis)
    # The planner knows a table by its one dimension, and `embedding` gives it two.
    return _core.reshape(
        _core.take(_core.reshape(x, [size]), index, 0), [*x.shape[:axis], *index.shape, *x.shape[axis + 1 :]]
    )


def _extremum(kind: str, *operators: Any) -> None:
    @rule(*operators)
    def _(site: Site, x: Value, axes: Sequence[int] = (), keepdim: bool = False) -> Value:
        return _core.reduce(kind, x, list(axes or range(len(x.shape))), keepdim) if x.shape else x


_extremum("max", aten.amax, aten.max.default)
_extremum("min", aten.amin, aten.min.default)


@rule(aten.sum.dim_IntList)
def _sum(site: Site, x: Value, axes: Sequence[int] | None, keepdim: bool = False, dtype: object = None) -> Value:
    return site.cast(_wide_sum(site, x, axes, keepdim))


@rule(aten.mean.dim)
def _mean(site: Site, x: Value, axes: Sequence[int] | None, keepdim: bool = False, dtype: object = None) -> Value:
    total = _wide_sum(site, x, axes, keepdim)
    return site.cast(total / x.shape[-1])


def _wide_sum(site: Site, x: Value, axes: Sequence[int] | None, keepdim: bool) -> Value:
    if site.dtype not in ("f16", "bf16", "f32") or not x.shape or list(axes or ()) not in ([-1], [len(x.shape) - 1]):
        raise Unsupported("fusemm sums only floats of up to 32 bits, and only along the last dimension")
    return _core.reduce("sum", site.cast(site.cast(x), "f32"), [-1], keepdim)


@rule(aten.argmax)
def _argmax(site: Site, x: Value, axis: int | None = None, keepdim: bool = False) -> Value:
    if axis is None or not x.shape:
        raise Unsupported("fusemm takes an argmax only along one dimension")
    places = site.cast(_core.argmax(x, axis))
    return _unsqueeze(site, places, axis) if keepdim else places
