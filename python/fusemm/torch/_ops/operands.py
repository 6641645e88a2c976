"""A matmul's operands and its output, as operators take them: flat tensors and numbers."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ... import _core
from ..._core import Value
from .._runtime import DTYPES, FP4_PAIRS, Trace, is_capturing
from .._tensors.blocks import block_count, block_sizes, in_blocks
from .._tensors.checks import (
    CODES,
    FLOATS,
    FP8,
    INDICES,
    expect_block,
    expect_by_rows,
    expect_dtype,
    expect_scale,
    expect_shape,
    require_permutation,
)
from .._tensors.packed import PackedWeight, parse
from .._tensors.quantized import PARTS, Quantization, Quantized, parts_of
from .._tensors.tables import expect_table, require_places

Flat = tuple[object, ...]
Operand = Tensor | Quantized | PackedWeight

# What follows an operand's first tensor among the flat arguments.
OPERAND_FIELDS = dict.fromkeys(PARTS[1:], Tensor) | {
    "block": Sequence[int],
    "table": Sequence[float],
    "global_scale_divides": bool,
    "format": str,
}
_NOT_QUANTIZED = (None,) * (len(OPERAND_FIELDS) - 1)


class Result(NamedTuple):
    shape: Sequence[int]
    dtype: torch.dtype


def flat_operand(operand: Operand) -> Flat:
    if isinstance(operand, PackedWeight):
        return operand.data, *_NOT_QUANTIZED, operand.format
    if isinstance(operand, Quantized):
        if operand.scale is None:
            raise TypeError("Quantized.scale must be a tensor, not None")
        tensors = operand.codes, operand.scale, operand.zero, operand.offset, operand.order, operand.global_scale
        return *tensors, operand.block, operand.table, operand.global_scale_divides, None
    return operand, *_NOT_QUANTIZED, None


def operand_of(data: Tensor, format: str | None, **parts: Any) -> Operand:
    """The inverse of `flat_operand`."""
    if format is not None:
        return PackedWeight(data, format)
    return data if all(part is None for part in parts.values()) else Quantized(data, **parts)


def check_operand(name: str, operand: Operand, *, is_weight: bool = False) -> None:
    if isinstance(operand, PackedWeight):
        if not is_weight:
            raise TypeError(f"{name} must be a tensor or Quantized, not a PackedWeight")
        parse(operand.format, name)
        return
    if len(operand.shape) == 0:
        raise ValueError(f"{name} must have at least one dimension")
    if isinstance(operand, Tensor):
        expect_dtype(name, operand, (*FLOATS, *CODES))
        return
    expect_dtype(name, operand.codes, (*FLOATS, *CODES, *FP4_PAIRS))
    expect_table(f"{name}.", operand.table, operand.codes)
    if operand.scale is None:
        raise TypeError(f"{name}.scale must be a tensor, not None")
    if operand.order is not None and not is_weight:
        raise ValueError(f"{name} has an order, which only the weight of a linear layer may have")
    expect_scale(f"{name}.scale", operand.scale)
    expect_dtype(f"{name}.global_scale", operand.global_scale, FLOATS)
    # Runs of tokens would move with the count for which a program is built.
    expect_by_rows(f"{name}.global_scale", operand.global_scale, operand.shape, in_runs=is_weight)
    expect_dtype(f"{name}.zero", operand.zero, (*FLOATS, torch.int8, torch.uint8))
    expect_dtype(f"{name}.offset", operand.offset, FLOATS)
    expect_dtype(f"{name}.order", operand.order, INDICES)
    expect_shape(f"{name}.order", operand.order, [operand.shape[-1]])
    expect_block(f"{name}.block", operand.block)


def declare(trace: Trace, name: str, operand: Operand, *, is_weight: bool = False) -> Value | _core.QuantizedValue:
    """The operand in a graph."""
    if isinstance(operand, Tensor):
        return trace.input(operand, name)
    if isinstance(operand, PackedWeight):
        packing, index = parse(operand.format, name), len(trace.weights)
        trace.checks.append(lambda program: packing.check(name, operand.data, program.weights[index]))
        return packing.declare(trace, name, operand.data)
    # A first call is slow anyway, and an assertion on the device would cost the process its CUDA context.
    require_permutation(f"{name}.order", operand.order, may_wait=True)
    if operand.table is not None and not is_capturing():
        require_places(f"{name}.codes", operand.codes)
    parts = {
        part: trace.input(tensor, name if part == "codes" else f"{name}.{part}")
        for part, tensor in parts_of(operand).items()
    }
    return in_blocks(name, parts, operand.block, is_weight, operand.table, bool(operand.global_scale_divides))


def check_own_scales(trace: Trace, name: str, block: Sequence[int] | None, scale: Tensor | None) -> None:
    """For the quantization of tokens."""
    if trace.settings.batch_invariant and scale is None and (block is None or block[0] != 1):
        raise ValueError(
            f"{name} has a dynamic scale that several tokens share, which is not batch invariant; "
            "give it blocks of one row, such as (1, 0), or a static scale"
        )


def quantized(x: Value, dtype: torch.dtype, block: Sequence[int] | None, scale: Value | None) -> list[Value]:
    """The codes and their scale, which is dynamic unless it is given."""
    sizes = block_sizes(block, x.shape)
    if scale is None:
        return _core.quantize_dynamic(x, DTYPES[dtype], sizes)
    return [_core.quantize(x, scale, DTYPES[dtype], sizes), scale]


def _result_type(x: Operand) -> torch.dtype:
    data = x.codes if isinstance(x, Quantized) else x
    return data.dtype if isinstance(data, Tensor) and data.dtype in FLOATS else torch.bfloat16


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
    codes, *rest = results
    if quantize.scale is None:
        return Quantized(codes, rest[0], block=quantize.block)
    return Quantized(codes, quantize.scale + rest[0] if rest else quantize.scale, block=quantize.block)


@dataclass
class Output:
    dtype: torch.dtype | None = field(metadata={"name": "out_dtype"})
    code_type: torch.dtype | None = field(metadata={"name": "quantize.dtype"})
    block: Sequence[int] | None = field(metadata={"name": "quantize.block"})
    scale: Tensor | None = field(metadata={"name": "quantize.scale"})

    def results(self, shape: Sequence[int], x: Operand) -> list[Result]:
        """Unless told otherwise, the result takes its type from the first operand, `x`."""
        expect_dtype("out_dtype", self.dtype, FLOATS)
        if self.code_type is None:
            return [Result(shape, self.dtype or _result_type(x))]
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

    def build(self, trace: Trace, y: Value, x: Operand) -> list[Value]:
        if self.code_type is None:
            return [_core.convert(y, DTYPES[self.dtype or _result_type(x)])]
        if trace.has_matmul:  # Otherwise it may be a weight.
            check_own_scales(trace, "quantize", self.block, self.scale)
        codes, scale = quantized(y, self.code_type, self.block, trace.optional(self.scale, "quantize.scale"))
        return [codes, scale] if self.scale is None else [codes]
