"""A quantized linear layer in its logical form, which every checkpoint is read into and every split is cut from."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor

from .._tensors.quantized import Quantized

MIDDLE_CODE = 8
"""The zero point of symmetric 4-bit weights."""


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def split_nibbles(words: Tensor) -> Tensor:
    """The 4-bit fields of integer words, lowest first, along the last dimension."""
    # Flat, because a last dimension of one element may have any stride, which `view` refuses.
    pairs = words.contiguous().flatten().view(torch.uint8).view(*words.shape[:-1], -1)
    return torch.stack((pairs & 15, pairs >> 4), dim=-1).flatten(-2)


def join_nibbles(codes: Tensor) -> Tensor:
    even = torch.nn.functional.pad(codes, (0, codes.shape[-1] % 2))
    return even[..., ::2] | even[..., 1::2] << 4


@dataclass(frozen=True)
class Weights:
    """`(codes - zero) * scale`, of shape [N, K] or, for experts, [experts, N, K]."""

    codes: Tensor
    """uint8 from 0 to 15, or float8_e4m3fn."""
    scale: Tensor
    """One for each block."""
    block: tuple[int, int]
    """The rows and columns that share a scale. 0 columns are all of them."""
    zero: Tensor | None = None
    """uint8, in the shape of `scale`. Without it 4-bit codes have MIDDLE_CODE."""
    order: Tensor | None = None
    """int32 [K]: the columns in the order in which they make up the groups."""
    bias: Tensor | None = None
    input_block: int | None = None
    """The input is rounded to FP8, with a scale for this many columns of a token. 0 is all of them."""
    input_scale: Tensor | None = None
    """The input is rounded to FP8 against this fixed scale."""

    @property
    def rows(self) -> int:
        return self.codes.shape[-2]

    @property
    def columns(self) -> int:
        return self.codes.shape[-1]

    @property
    def is_int4(self) -> bool:
        return self.codes.dtype == torch.uint8

    def to(self, device: torch.device) -> "Weights":
        return self._with_tensors(lambda tensor: tensor.to(device))

    def quantized(self) -> Quantized:
        """The operators' form. Symmetric codes become signed, so that no kernel reads a zero point for them."""
        is_signed = self.is_int4 and self.zero is None
        codes = self.codes.view(torch.int8) - MIDDLE_CODE if is_signed else self.codes
        bits = 4 if self.is_int4 else None
        return Quantized(codes, self.scale, zero=self.zero, block=self.block, order=self.order, bits=bits)

    def dequantize(self, dtype: torch.dtype) -> Tensor:
        if self.codes.ndim == 3:
            return torch.stack([expert.dequantize(dtype) for expert in self.experts()])
        return self.quantized().dequantize().to(dtype)

    def experts(self) -> list["Weights"]:
        return [self._with_tensors(itemgetter(index)) for index in range(len(self.codes))]

    def take_rows(self, rows: range | Tensor) -> "Weights":
        """Where the cut goes through a block, each row gets its own copy of the scale."""
        height = self.block[0]
        if isinstance(rows, range) and rows.start % height == 0:
            chosen: slice | Tensor = slice(rows.start, rows.stop)
            blocks: slice | Tensor = slice(rows.start // height, ceil_div(rows.stop, height))
        else:
            chosen = torch.as_tensor(rows, device=self.codes.device)
            blocks, height = chosen // height, 1
        return replace(
            self._with_blocks((height, self.block[1]), lambda values: values[..., blocks, :]),
            codes=self.codes.view(torch.uint8)[..., chosen, :].view(self.codes.dtype),  # PyTorch 2.6 indexes no FP8.
            bias=None if self.bias is None else self.bias[..., chosen],
        )

    def from_group_start(self, columns: range) -> range:
        width = self.block[1] or 1
        return range(columns.start // width * width, columns.stop)

    def take_columns(self, columns: range) -> "Weights":
        """Counted in activation order. A group that is cut keeps its scale and size: zeros fill its start."""
        widened, width = self.from_group_start(columns), self.block[1]
        groups = slice(widened.start // width, ceil_div(widened.stop, width)) if width else slice(None)
        part = self._with_blocks(self.block, lambda values: values[..., groups])
        codes = self.in_group_order().codes[..., widened.start : widened.stop].clone()
        zero = (MIDDLE_CODE if self.is_int4 else 0) if part.zero is None else part.zero[..., :1]
        codes.view(torch.uint8)[..., : columns.start - widened.start] = zero
        return replace(part, codes=codes, order=None)

    def in_group_order(self) -> "Weights":
        """For an input whose columns have been put in `order` already."""
        if self.order is None:
            return self
        columns = self.order.long().unsqueeze(-2).expand_as(self.codes)
        return replace(self, codes=self.codes.gather(-1, columns), order=None)

    def with_row_scales(self) -> "Weights":
        return self if self.block[0] == 1 else self.take_rows(torch.arange(self.rows))

    def _with_tensors(self, change: Callable[[Tensor], Tensor]) -> "Weights":
        changed: dict[str, Any] = {name: change(part) for name, part in vars(self).items() if isinstance(part, Tensor)}
        return replace(self, **changed)

    def _with_blocks(self, block: tuple[int, int], change: Callable[[Tensor], Tensor]) -> "Weights":
        return replace(
            self, block=block, scale=change(self.scale), zero=None if self.zero is None else change(self.zero)
        )


def unsigned_codes(quantized: Quantized) -> Tensor:
    """Undoes what `Weights.quantized` does to the codes."""
    codes = quantized.codes
    return (codes + MIDDLE_CODE).view(torch.uint8) if codes.dtype == torch.int8 else codes


def _same(a: Tensor | None, b: Tensor | None) -> bool:
    return a is b if a is None or b is None else torch.equal(a, b)


def _format(weights: Weights) -> tuple[object, ...]:
    return weights.codes.dtype, weights.columns, weights.block[1], weights.input_block


def can_concatenate(parts: Sequence[Weights]) -> bool:
    """Whether one matmul of all the parts' rows gives what each part gives alone."""
    first = parts[0]
    return all(
        _format(part) == _format(first)
        and _same(part.order, first.order)
        and _same(part.input_scale, first.input_scale)
        for part in parts
    )


def can_stack(experts: Sequence[Weights]) -> bool:
    return len({(_format(expert), expert.rows, expert.block) for expert in experts}) == 1


def concatenate(parts: Sequence[Weights]) -> Weights:
    if len(parts) == 1:
        return parts[0]
    height = parts[0].block[0]
    if any(part.block[0] != height or part.rows % height for part in parts):
        parts = [part.with_row_scales() for part in parts]
    return _join(parts, lambda matrices: torch.cat(matrices, dim=-2), lambda vectors: torch.cat(vectors, dim=-1))


def stack(experts: Sequence[Weights]) -> Weights:
    stacked = _join(experts, torch.stack, torch.stack)
    if any(expert.order is not None for expert in experts):
        natural = torch.arange(stacked.columns, dtype=torch.int32, device=stacked.codes.device)
        stacked = replace(stacked, order=torch.stack([natural if e.order is None else e.order for e in experts]))
    return stacked


def _join(
    parts: Sequence[Weights], matrices: Callable[[list[Tensor]], Tensor], vectors: Callable[[list[Tensor]], Tensor]
) -> Weights:
    def zero_of(part: Weights) -> Tensor:
        return torch.full_like(part.scale, MIDDLE_CODE, dtype=torch.uint8) if part.zero is None else part.zero

    def bias_of(part: Weights) -> Tensor:
        return part.scale.new_zeros(part.codes.shape[:-1]) if part.bias is None else part.bias

    return replace(
        parts[0],
        codes=matrices([part.codes for part in parts]),
        scale=matrices([part.scale for part in parts]),
        zero=matrices([zero_of(part) for part in parts]) if any(part.zero is not None for part in parts) else None,
        bias=vectors([bias_of(part) for part in parts]) if any(part.bias is not None for part in parts) else None,
    )
