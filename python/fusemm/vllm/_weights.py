"""One matmul's weight on this rank: the tensors that vLLM's loader fills, and what they mean."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from .._formats.compressed_tensors import Scheme
from .._formats.layer import FLOATS, LayerFormat, Stored, ceil_div, scaled
from ..torch._ops.schemes import rounded
from ..torch._runtime import DTYPES
from ..torch._tensors import stored
from ..torch._tensors.checks import is_finite
from ..torch._tensors.packed import Packing
from ..torch._tensors.quantized import Quantization
from ..torch._tensors.slicing import LinearParams

_UNLOADED = 0x7F  # In every byte it makes NaN or 3e38 of a float, and codes that alternate between 15 and 7.


class Shard(NamedTuple):
    parts: tuple[int, ...]
    """The rows of each layer that vLLM merges, such as the query, key and value projections."""
    k: int
    dtype: torch.dtype
    cuts_n: bool = False
    cuts_k: bool = False
    experts: tuple[int, ...] = ()

    @property
    def shape(self) -> tuple[int, ...]:
        return *self.experts, sum(self.parts), self.k


class Blank(NamedTuple):
    """A tensor to load into."""

    stored: Stored
    data: Tensor
    block: tuple[int, int] = (1, 1)
    """How many rows and columns of the weight a value stands for, where 0 means all."""


def is_unloaded(blank: Tensor) -> bool:
    """Whether a scale, or a run of 16 codes, is still as `Weight.blanks` made it."""
    data = blank.data.view(-1).view(torch.uint8)
    word = {2: torch.int16, 4: torch.int32}.get(blank.element_size() * blank.is_floating_point(), torch.int64)
    words = data[: len(data) // word.itemsize * word.itemsize].view(word)
    return bool((words == int.from_bytes([_UNLOADED] * word.itemsize, "little")).any())


@dataclass(frozen=True)
class Weight:
    """As a quantized checkpoint stores it."""

    format: LayerFormat
    shard: Shard

    @property
    def has_order(self) -> bool:
        groups = self.format.groups
        return groups is not None and not groups.is_optional and self.format.block[1] != 0

    @property
    def has_zero(self) -> bool:
        return self.format.zero is not None and not self.format.zero.ruled_out

    def describe(self) -> str:
        rows, columns = self.format.block
        scales = {(0, 0): "per tensor", (1, 0): "per row"}.get((rows, columns), f"{rows}x{columns}")
        inputs = "A16" if self.input_quantization(torch.empty(())) is None else "A8"
        return f"W{4 if self._is_int4 else 8}{inputs} {scales}"

    def obstacle(self) -> str:
        """Why fusemm cannot take this shard, if so."""
        (rows, columns), shard = self.format.block, self.shard
        rows = max(rows, 8 if self._is_int4 else 1)  # Some tensors pack eight rows into a word.
        if any(part % rows for part in (shard.parts if shard.cuts_n or shard.experts else shard.parts[:-1])):
            return f"its parts or shards do not end at multiples of {rows} rows"
        if shard.cuts_k and shard.k % (columns or 8):
            return f"its shards do not end at multiples of {columns or 8} columns"
        if self.has_order and (shard.cuts_k or shard.experts):
            return f"{'each expert has' if shard.experts else 'tensor parallelism cuts'} an activation order"
        return ""

    def input_quantization(self, static_scale: Tensor | None) -> Quantization | None:
        if self.format.input_scale is not None:
            return Quantization(scale=static_scale)
        return None if self.format.input_block is None else Quantization(block=(1, self.format.input_block))

    @property
    def input_dtype(self) -> torch.dtype:
        return self.shard.dtype if self.input_quantization(None) is None else torch.float8_e4m3fn

    def packing(self, gate: str | None) -> Packing:
        """What `pack` will make of it, unless its values show that a part of it changes nothing."""
        block, shape = self._row_format().block, self.shard.shape
        blocks = (*self.shard.experts, *self._blocks(block))
        codes = ("u4" if self.has_zero else "s4") if self._is_int4 else self.format.weight.codes
        parts = [("codes", codes, shape), ("scale", DTYPES[self._scale_dtype], blocks)]
        parts += [("zero", codes, blocks)] * self.has_zero + [("order", "s32", shape[-1:])] * self.has_order
        return Packing(gate, block, DTYPES[self.input_dtype], "", tuple(parts))

    def blanks(self) -> list[Blank]:
        """They start so that `is_unloaded` notices what the checkpoint lacks."""
        format, experts = self.format, self.shard.experts

        def blank(part: Stored, block: tuple[int, int], dtype: torch.dtype | None = None) -> Blank:
            shape = part.shape(*self._blocks(block), format.bits) if any(block) else self._one_for_each_part(part)
            data = torch.empty(*experts, *shape, dtype=dtype or getattr(torch, part.dtypes[0]))
            # A symmetric checkpoint need not hold its zero points.
            data.view(-1).view(torch.uint8).fill_((8 - part.bias) * 0x11 if part.ruled_out else _UNLOADED)
            return Blank(part, data, block)

        blanks = [blank(format.codes, (1, 1)), blank(format.scale, format.block, self._scale_dtype)]
        blanks += [blank(format.zero, format.block)] if format.zero else []
        blanks += [blank(format.input_scale, (0, 0), torch.float32)] if format.input_scale else []
        return blanks

    def read(self, loaded: Mapping[str, Tensor], prefix: str) -> LinearParams:
        """`loaded` has the blanks, and perhaps the groups of the whole layer's columns. `prefix` is for errors."""
        format, tensors = self.format, dict(loaded)
        if not any(format.block):  # Each part keeps its own scale, where vLLM would round it again to the largest.
            scales = tensors[format.scale.name].view(*self.shard.experts, -1, 1)
            rows = torch.tensor(self.shard.parts, device=scales.device)
            tensors[format.scale.name] = scales.repeat_interleave(rows, -2)
        if part := format.input_scale:  # One input serves all the parts and experts.
            tensors[part.name] = tensors[part.name].max()
        if (part := format.groups) and (groups := tensors.get(part.name)) is not None and self._is_natural(groups):
            del tensors[part.name]
        elif part and part.name in tensors and (self.shard.cuts_k or self.shard.experts):
            raise ValueError(f"{prefix}{part.name} holds an activation order, which the config rules out")
        store = {prefix + name: tensor for name, tensor in tensors.items()}
        device = tensors[format.codes.name].device
        return stored.read(stored.LayerTensors(store, prefix, device), self._row_format(), self.shard.shape)

    def _is_natural(self, groups: Tensor) -> bool:
        """compressed-tensors writes -1 where it found no order."""
        natural = torch.arange(len(groups), device=groups.device) // (self.format.block[1] or len(groups))
        return bool((groups == natural).all() or (groups == -1).all())

    @property
    def _is_int4(self) -> bool:
        return self.format.weight.codes == "u4"

    @property
    def _scale_dtype(self) -> torch.dtype:
        return self.shard.dtype if self._is_int4 else torch.float32

    def _blocks(self, block: tuple[int, int]) -> tuple[int, int]:
        *_, n, k = self.shard.shape
        return ceil_div(n, block[0] or n), ceil_div(k, block[1] or k)

    def _one_for_each_part(self, part: Stored) -> tuple[int, ...]:
        """The loader gives each expert one input scale, and no dimension for a single part."""
        is_single = part is self.format.input_scale or len(self.shard.parts) == 1
        return () if self.shard.experts and is_single else (len(self.shard.parts),)

    def _row_format(self) -> LayerFormat:
        """That of the tensors as `read` has prepared them."""
        format = self.format
        weight = format.weight if any(format.block) else scaled(format.weight.codes, (1, 0))
        groups = format.groups and replace(format.groups, is_optional=True)
        return replace(format, weight=weight, groups=groups, constants={}, uncut_group=0)


@dataclass(frozen=True)
class RoundedWeight(Weight):
    """Of a 16-bit checkpoint. It has memory only while it loads, so the whole model need not fit in 16 bits."""

    scheme: Scheme

    def obstacle(self) -> str:
        return ""

    def blanks(self) -> list[Blank]:
        return [Blank(Stored("weight", FLOATS), torch.empty(self.shard.shape, dtype=self.shard.dtype, device="meta"))]

    def read(self, loaded: Mapping[str, Tensor], prefix: str) -> LinearParams:
        if not is_finite(loaded["weight"]):
            raise ValueError(f"{prefix}weight holds NaN or infinity")
        return rounded(loaded["weight"], self.scheme)
