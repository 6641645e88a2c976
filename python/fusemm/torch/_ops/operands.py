"""A matmul's operands and its output, as operators take them: flat tensors and numbers."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from ... import _core
from ..._core import Value
from .._runtime import DTYPES, TORCH_DTYPES, Trace
from .._tensors import format as _format
from .._tensors.checks import CODES, FLOATS, FP8, INDICES, expect_block, expect_dtype, expect_shape
from .._tensors.packed import PackedWeight
from .._tensors.quantized import Quantization, Quantized
from .._tensors.values import require_permutation
from .operators import Result

Flat = tuple[object, ...]


def block_sizes(block: Sequence[int] | None, shape: Sequence[int]) -> list[int]:
    """For the last dimensions of `shape`, with 0 spelled out."""
    pairs = zip(reversed(block or ()), reversed(shape), strict=False)
    return [size or max(extent, 1) for size, extent in pairs][::-1]


def block_count(extent: int, size: int) -> int:
    """`extent` may be symbolic."""
    return (extent + size - 1) // size if size else torch.sym_min(extent, 1)


def _has_one_row_for_all(factor: Sequence[int], codes: Sequence[int]) -> bool:
    """Of factors that are as many as the rows, and so were likely meant for those."""
    return len(factor) == len(codes) and codes[-2] > 1 and list(factor[-2:]) == [1, codes[-2]]


@dataclass
class Parts:
    """An operand in a graph."""

    name: str
    block: Sequence[int] | None
    codes: Value
    scale: Value | None = None
    zero: Value | None = None
    offset: Value | None = None
    order: Value | None = None

    def value(self, columns: Value | None = None) -> Value:
        """Dequantized, with its columns in the order given."""
        factors = [factor for factor in (self.scale, self.zero, self.offset) if factor is not None]
        rank = len(self.codes.shape)
        follow_columns = any(len(factor.shape) == rank and factor.shape[-1] > 1 for factor in factors)
        if columns is not None and follow_columns and columns is not self.order:
            return _core.take(self.value(), columns, -1)
        # Codes are reordered before they widen, so that the matmul still sees their narrow type.
        value = self.codes if columns is None else _core.take(self.codes, columns, -1)
        if self.scale is None:
            return value
        value = _core.convert(value, "f32")
        if self.zero is not None:
            value = value - self._spread(self.zero, "zero point")
        value = value * self._spread(self.scale, "scale")
        return value if self.offset is None else value + self._spread(self.offset, "offset")

    def _spread(self, factor: Value, role: str) -> Value:
        shape = self.codes.shape
        if math.prod(factor.shape) == 1 and (self.block is None or role != "scale"):
            factor = _core.reshape(factor, [])
        # Left to its shape, a checkpoint's [groups, N] would pass for blocks of rows.
        leading = zip(factor.shape, shape[:-1], strict=False)
        if self.block is None and any(count not in (1, size) for count, size in leading):
            raise ValueError(
                f"the {role} of {self.name} has shape {factor.shape}, but must have shape {shape[:-1]} and then any "
                f"number of groups, unless {self.name}.block is given"
            )
        # And _scaled_mm's [1, N] for groups of columns.
        if self.block is None and self.name == "weight" and _has_one_row_for_all(factor.shape, shape):
            raise ValueError(
                f"the {role} of weight has shape {factor.shape}; one for each row has shape {[*shape[:-1], 1]}, and "
                "one for each column, or group of columns, needs weight.block"
            )
        return _core.spread(factor, self.codes, block_sizes(self.block, shape), self.name, role)


def flat_operand(operand: Tensor | Quantized | PackedWeight) -> Flat:
    """The fields of an Operand."""
    if isinstance(operand, PackedWeight):
        return operand.data, None, None, None, None, None, operand.format
    if isinstance(operand, Quantized):
        if operand.scale is None:
            raise TypeError("Quantized.scale must be a tensor, not None")
        return operand.codes, operand.scale, operand.zero, operand.offset, operand.order, operand.block, None
    return operand, None, None, None, None, None, None


@dataclass
class Operand:
    data: Tensor = field(metadata={"name": "{prefix}"})
    scale: Tensor | None
    zero: Tensor | None
    offset: Tensor | None
    order: Tensor | None
    block: Sequence[int] | None
    format: str | None

    @property
    def packing(self) -> _format.Format | None:
        return None if self.format is None else _format.parse(self.format)

    @property
    def shape(self) -> Sequence[int]:
        return self.packing.parts[0].shape if self.packing else self.data.shape

    def check(self, name: str, *, is_weight: bool = False) -> None:
        if self.format is not None and not is_weight:
            raise TypeError(f"{name} must be a tensor or Quantized, not a PackedWeight")
        if self.order is not None and not is_weight:
            raise ValueError(f"{name} has an order, which only the weight of a linear layer may have")
        if len(self.shape) == 0:
            raise ValueError(f"{name} must have at least one dimension")
        expect_dtype(name, self.data, (*FLOATS, *CODES))
        expect_dtype(f"{name}.scale", self.scale, (*FLOATS, *FP8))
        expect_dtype(f"{name}.zero", self.zero, (*FLOATS, torch.int8, torch.uint8))
        expect_dtype(f"{name}.offset", self.offset, FLOATS)
        expect_dtype(f"{name}.order", self.order, INDICES)
        expect_shape(f"{name}.order", self.order, [self.shape[-1]])
        expect_block(f"{name}.block", self.block)
        if self.scale is None and (self.zero is not None or self.offset is not None):
            raise TypeError(f"{name}.scale must be a tensor, not None")

    def default_result_type(self) -> torch.dtype:
        return self.data.dtype if self.data.dtype in FLOATS else torch.bfloat16

    def parts(self, trace: Trace, name: str) -> Parts:
        """A packed weight must come first in its graph, for every program to number its constants alike."""
        if (packing := self.packing) is not None:
            trace.packed = self.data
            trace.check_packing = lambda digest, size: check_packing(self.data, packing, digest, size)
            constants = {
                part.name: trace.constant(part.dtype, part.shape, f"{name}.{part.name}") for part in packing.parts
            }
            return Parts(name, packing.block, **constants)
        # A first call is slow anyway, and an assertion on the device would cost the process its CUDA context.
        require_permutation(f"{name}.order", self.order, may_wait=True)
        factors = (trace.optional(getattr(self, part), f"{name}.{part}") for part in _format.PARTS[1:])
        return Parts(name, self.block, trace.input(self.data, name), *factors)


def check_packing(data: Tensor, packing: _format.Format, digest: str, size: int) -> None:
    if size == 0:
        return
    if digest != packing.digest:
        raise ValueError(
            f"weight was packed for x of {TORCH_DTYPES[packing.input_dtype]}, and this call reads another layout. Pack "
            "it with the input_dtype of x, on this device and under the same options; PackedWeight.to moves one"
        )
    if data.dtype != torch.uint8 or data.shape != (size,) or not data.is_contiguous():
        raise ValueError(f"weight.data must be the {size} contiguous bytes that pack returned")


def flat_output(out_dtype: torch.dtype | None, quantize: Quantization | None) -> Flat:
    """The fields of an Output."""
    if quantize is None:
        return out_dtype, None, None, None
    if not isinstance(quantize, Quantization):
        raise TypeError(f"quantize must be a Quantization, not {type(quantize).__name__}")
    if quantize.dtype is None:
        raise TypeError("quantize.dtype must be a torch.dtype, not None")
    return out_dtype, quantize.dtype, quantize.block, quantize.scale


def output_of(results: list[Tensor], quantize: Quantization | None) -> Tensor | Quantized:
    if quantize is None:
        return results[0]
    return Quantized(results[0], results[1] if quantize.scale is None else quantize.scale, block=quantize.block)


@dataclass
class Output:
    dtype: torch.dtype | None = field(metadata={"name": "out_dtype"})
    code_type: torch.dtype | None = field(metadata={"name": "quantize.dtype"})
    block: Sequence[int] | None = field(metadata={"name": "quantize.block"})
    scale: Tensor | None = field(metadata={"name": "quantize.scale"})

    def results(self, shape: Sequence[int], default: torch.dtype) -> list[Result]:
        expect_dtype("out_dtype", self.dtype, FLOATS)
        if self.code_type is None:
            return [Result(shape, self.dtype or default)]
        if self.dtype is not None:
            raise ValueError("out_dtype and quantize exclude each other")
        expect_dtype("quantize.dtype", self.code_type, (*FP8, torch.int8))
        expect_dtype("quantize.scale", self.scale, FLOATS)
        expect_block("quantize.block", self.block)
        codes = Result(shape, self.code_type)
        return [codes] if self.scale is not None else [codes, Result(self._scale_shape(shape), torch.float32)]

    def _scale_shape(self, shape: Sequence[int]) -> list[int]:
        if self.block is None:
            return []
        counts = list(shape)
        for axis in range(-min(len(shape), 2), 0):
            counts[axis] = block_count(shape[axis], self.block[axis])
        return counts

    def build(self, trace: Trace, y: Value, default: torch.dtype) -> list[Value]:
        if self.code_type is None:
            return [_core.convert(y, DTYPES[self.dtype or default])]
        block = block_sizes(self.block, y.shape)
        if self.scale is None:
            return _core.quantize_dynamic(y, DTYPES[self.code_type], block)
        return [_core.quantize(y, trace.input(self.scale, "quantize.scale"), DTYPES[self.code_type], block)]
