"""Cuts and joins quantized weights of [N, K] or [experts, N, K], with no rounding.

They have a `block` and no `offset`. Signed codes and places in a table have no zero points, and each expert has an
`order` of its own. What is cut or joined gets a global scale for each row, if it has any.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from operator import itemgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from ..._formats.layer import E4M3, ceil_div
from .._runtime import TORCH_DTYPES
from . import tables
from .quantized import Quantization, Quantized

SKIPPED_ROUNDING = "with 16-bit inputs, as the GPU has no FP8 tensor cores"
_FIRST_WITH_FP8 = 89


def block_of(weight: Quantized) -> tuple[int, int]:
    assert weight.block is not None
    return weight.block


def stored_codes(weight: Quantized) -> str:
    """Their type in a `LayerFormat`."""
    if weight.table is not None:
        (codes,) = (codes for codes, table in tables.OF_CODES.items() if table == weight.table)
        return codes
    return E4M3 if weight.codes.is_floating_point() else f"u{weight.bits or 8}"


def _as_bytes(values: Tensor) -> Tensor:
    """PyTorch neither indexes nor joins 8-bit floats in every release and on every device."""
    return values.view(torch.uint8) if values.element_size() == 1 else values


def with_blocks(weight: Quantized, block: tuple[int, int], change: Callable[[Tensor], Tensor]) -> Quantized:
    zero = None if weight.zero is None else change(weight.zero)
    return replace(weight, block=block, scale=change(_as_bytes(weight.scale)).view(weight.scale.dtype), zero=zero)


def by_row(weight: Quantized) -> Quantized:
    """The same value, with its global scale as [N] or [experts, N]."""
    if (values := weight.global_scale) is None:
        return weight
    rows = weight.shape[:-1]
    values = values.reshape([*values.shape, *[1] * len(rows)][: len(rows)])
    for dim, size in enumerate(rows):
        values = values.repeat_interleave(size // values.shape[dim], dim)
    return replace(weight, global_scale=values)


def with_zero(weight: Quantized) -> Quantized:
    """The same value, with zero points, and so with integer codes that are unsigned. A table's stay as they are."""
    if weight.zero is not None or weight.table is not None:
        return weight
    middle = 2 ** ((weight.bits or 8) - 1) if weight.codes.dtype == torch.int8 else 0
    codes = weight.codes.view(torch.uint8) + middle if middle else weight.codes
    return replace(weight, codes=codes, zero=torch.full_like(weight.scale, middle, dtype=torch.uint8))


def repeats(values: Tensor, count: int, dim: int) -> bool:
    """Whether each run of `count` along `dim` holds one value."""
    firsts = torch.arange(values.shape[dim], device=values.device) // count * count
    return torch.equal(values, values.index_select(dim, firsts))


def take_rows(weight: Quantized, rows: range | Tensor) -> Quantized:
    """Where the cut goes through a block, each row gets its own copy of the scale."""
    height, width = block_of(weight)
    if isinstance(rows, range) and rows.start % height == 0:
        chosen: slice | Tensor = slice(rows.start, rows.stop)
        blocks: slice | Tensor = slice(rows.start // height, ceil_div(rows.stop, height))
    else:
        chosen = torch.as_tensor(rows, device=weight.device)
        blocks, height = chosen // height, 1
    codes, second = _as_bytes(weight.codes)[..., chosen, :].view(weight.codes.dtype), by_row(weight).global_scale
    part = with_blocks(weight, (height, width), lambda values: values[..., blocks, :])
    return replace(part, codes=codes, global_scale=None if second is None else second[..., chosen])


def from_group_start(weight: Quantized, columns: range) -> range:
    width = block_of(weight)[1] or 1
    return range(columns.start // width * width, columns.stop)


def take_columns(weight: Quantized, columns: range) -> Quantized:
    """Counted in activation order. A group that is cut keeps its scale and size: zeros fill its start."""
    widened, width = from_group_start(weight, columns), block_of(weight)[1]
    groups = slice(widened.start // width, ceil_div(widened.stop, width)) if width else slice(None)
    part = with_blocks(in_group_order(weight), block_of(weight), lambda values: values[..., groups])
    codes = part.codes[..., widened.start : widened.stop].clone()
    nothing = 0 if part.table is None else part.table.index(0)
    codes.view(torch.uint8)[..., : columns.start - widened.start] = nothing if part.zero is None else part.zero[..., :1]
    return replace(part, codes=codes)


def permuted(codes: Tensor, order: Tensor) -> Tensor:
    return codes.gather(-1, order.long().unsqueeze(-2).expand_as(codes))


def in_group_order(weight: Quantized) -> Quantized:
    """For an input whose columns have been put in `order` already."""
    return weight if weight.order is None else replace(weight, codes=permuted(weight.codes, weight.order), order=None)


def concatenate(parts: Sequence[Quantized]) -> Quantized:
    height = block_of(parts[0])[0]
    if any(block_of(part)[0] != height or part.shape[-2] % height for part in parts):
        parts = [take_rows(part, torch.arange(part.shape[-2])) for part in parts]
    return _join(parts, partial(torch.cat, dim=len(parts[0].shape) - 2))


def stack(experts: Sequence[Quantized]) -> Quantized:
    natural = torch.arange(experts[0].shape[-1], dtype=torch.int32, device=experts[0].device)
    orders = [natural if expert.order is None else expert.order for expert in experts]
    has_order = any(order is not natural for order in orders)
    return replace(_join(experts, torch.stack), order=torch.stack(orders) if has_order else None)


def _join(parts: Sequence[Quantized], join: Callable[[list[Tensor]], Tensor]) -> Quantized:
    has_zero = any(part.zero is not None for part in parts)
    parts = [by_row(with_zero(part) if has_zero else part) for part in parts]
    joined: dict[str, Any] = {}
    for name in "codes", "scale", "zero", "global_scale":
        if (first := getattr(parts[0], name)) is not None:
            whole = join([_as_bytes(getattr(part, name)) for part in parts])
            joined[name] = whole.view(first.dtype) if first.element_size() == 1 else whole
    return replace(parts[0], **joined)


class LinearParams(NamedTuple):
    """A linear layer or a projection of experts, apart from any module. `LayerFormat` explains the input's fields."""

    weight: Quantized
    bias: Tensor | None = None
    input_block: int | None = None
    input_scale: Tensor | None = None
    input_codes: str = E4M3

    def rows(self, rows: range | Tensor) -> "LinearParams":
        bias = None if self.bias is None else self.bias[..., torch.as_tensor(rows, device=self.bias.device)]
        return self._replace(weight=take_rows(self.weight, rows), bias=bias)

    def chunk(self, index: int, count: int) -> "LinearParams":
        """One of `count` equal runs of rows, such as the gate or the up projection."""
        size = self.weight.shape[-2] // count
        return self.rows(range(index * size, (index + 1) * size))

    def experts(self) -> list["LinearParams"]:
        whole = self._replace(weight=by_row(self.weight))
        return [tree_map_only(Tensor, itemgetter(index), whole) for index in range(self.weight.shape[0])]

    def dequantize(self, dtype: torch.dtype) -> Tensor:
        if len(self.weight.shape) == 3:
            return torch.stack([expert.dequantize(dtype) for expert in self.experts()])
        return self.weight.dequantize().to(dtype)

    def scheme(self) -> tuple[object, ...]:
        """What layers must have in common to share a kernel."""
        weight = self.weight
        narrow_scale = weight.scale.dtype if weight.scale.element_size() == 1 else None  # Wider ones promote.
        divides = None if weight.global_scale is None else weight.global_scale_divides
        scales = block_of(weight)[1], narrow_scale, divides
        return stored_codes(weight), weight.shape[-1], *scales, self.input_block, self.input_codes


def input_quantization(block: int | None, scale: Tensor | None, codes: str) -> Quantization | None:
    """What the input's fields of a `LinearParams` ask for."""
    if scale is not None:
        return Quantization(TORCH_DTYPES[codes], scale=scale)
    return None if block is None else Quantization(TORCH_DTYPES[codes], block=(1, block))


def skips_rounding(rounding: Quantization | None, dtype: torch.dtype, capability: int) -> bool:
    """Whether a layer's input stays in `dtype`. A GPU without FP8 tensor cores would only widen it again.

    float32 is still rounded, because no tuned kernel takes it.
    """
    is_fp8 = rounding is not None and rounding.dtype.is_floating_point
    return is_fp8 and dtype.itemsize == 2 and 0 < capability < _FIRST_WITH_FP8


def _same(a: Tensor | None, b: Tensor | None) -> bool:
    return a is b if a is None or b is None else torch.equal(a, b)


def can_merge(parts: Sequence[LinearParams]) -> bool:
    """Whether one matmul of all the parts' rows gives what each part gives alone."""
    first = parts[0]
    return all(
        part.scheme() == first.scheme()
        and _same(part.weight.order, first.weight.order)
        and _same(part.input_scale, first.input_scale)
        for part in parts
    )


def merge(parts: Sequence[LinearParams]) -> LinearParams:
    if len(parts) == 1:
        return parts[0]
    bias = next((part.bias for part in parts if part.bias is not None), None)
    if bias is not None:
        bias = torch.cat([bias.new_zeros(w.shape[:-1]) if own is None else own for w, own, *_ in parts], dim=-1)
    return parts[0]._replace(weight=concatenate([part.weight for part in parts]), bias=bias)
