"""Quantizers, and the norm that usually comes before one."""

import math
from dataclasses import dataclass
from typing import TypedDict, overload

import torch
from torch import Tensor
from typing_extensions import Unpack

from ... import _core
from ..._core import Value
from .._runtime import DTYPES, Trace
from .._tensors.blocks import block_count
from .._tensors.checks import FLOATS, expect_dtype, expect_shape
from .._tensors.quantized import Quantization, Quantized
from .layer_parts import Norm, check_norm, normalize, widened
from .operands import Output, Result, flat_output, output_of
from .operators import Arguments, operator


@dataclass
class Quantize(Arguments):
    by_token = ("x", "quantize.scale")

    x: Tensor
    output: Output

    def results(self) -> list[Result]:
        expect_dtype("x", self.x, FLOATS)
        return self.output.results(self.x.shape, self.x)

    def build(self, trace: Trace) -> list[Value]:
        trace.has_matmul = False
        return self.output.build(trace, trace.input(self.x, "x"), self.x)


@dataclass
class RmsNorm(Arguments):
    by_token = ("x", "quantize.scale", "residual")

    x: Tensor
    weight: Tensor | None
    eps: float
    output: Output
    residual: Tensor | None
    offset: float

    def results(self) -> list[Result]:
        expect_dtype("x", self.x, FLOATS)
        expect_dtype("residual", self.residual, FLOATS)
        expect_shape("x", self.x, [*self.x.shape[:-1], "K"])
        expect_shape("residual", self.residual, self.x.shape)
        check_norm("", Norm(self.weight, self.eps, self.offset), self.x.shape[-1])
        results = self.output.results(self.x.shape, self.x)
        return results if self.residual is None else [*results, Result(self.x.shape, self.x.dtype)]

    def build(self, trace: Trace) -> list[Value]:
        trace.has_matmul = False
        x = trace.input(self.x, "x")
        if self.residual is not None:
            x = _core.convert(widened(x) + widened(trace.input(self.residual, "residual")), x.dtype)
        results = self.output.build(trace, normalize(trace, "", Norm(self.weight, self.eps, self.offset), x), self.x)
        return results if self.residual is None else [*results, x]


@dataclass
class QuantizeInt4(Arguments):
    weight: Tensor
    group_size: int
    symmetric: bool
    scale_dtype: torch.dtype | None

    def results(self) -> list[Result]:
        expect_dtype("weight", self.weight, FLOATS)
        expect_dtype("scale_dtype", self.scale_dtype, FLOATS)
        expect_shape("weight", self.weight, [*self.weight.shape[:-2], "N", "K"])
        if self.group_size < 0:
            raise ValueError(f"group_size is {self.group_size}, but must be positive, or 0 for whole rows")
        *rows, k = self.weight.shape
        groups = [*rows, block_count(k, self.group_size)]
        codes = Result(self.weight.shape, torch.int8 if self.symmetric else torch.uint8)
        scale = Result(groups, self.scale_dtype or self.weight.dtype)
        return [codes, scale] if self.symmetric else [codes, scale, Result(groups, torch.uint8)]

    def build(self, trace: Trace) -> list[Value]:
        trace.has_matmul = False
        *rows, k = self.weight.shape
        matrix = _core.reshape(trace.input(self.weight, "weight"), [math.prod(rows), k])
        results = self.results()
        parts = _core.quantize_weights(matrix, self.group_size, self.symmetric, DTYPES[results[1].dtype])
        pairs = zip(parts, results, strict=True)
        return [_core.reshape(_core.convert(part, DTYPES[dtype]), shape) for part, (shape, dtype) in pairs]


_quantize = operator("quantize_tensor", Quantize)
_rms_norm = operator("rms_norm", RmsNorm)
_quantize_int4 = operator("quantize_int4", QuantizeInt4)


def quantize_tensor(x: Tensor, quantization: Quantization | None = None) -> Quantized:
    """Quantizes activations or a weight to 8 bits. By default to E4M3, with one dynamic scale."""
    quantization = Quantization() if quantization is None else quantization
    if not isinstance(quantization, Quantization):
        raise TypeError(f"quantize_tensor: quantization must be a Quantization, not {type(quantization).__name__}")
    quantized = output_of(_quantize(x, *flat_output(None, quantization)), quantization)
    assert isinstance(quantized, Quantized)
    return quantized


def quantize_int4(
    weight: Tensor, *, group_size: int = 128, symmetric: bool = True, scale_dtype: torch.dtype | None = None
) -> Quantized:
    """Rounds `weight[..., N, K]` to the nearest 4-bit codes.

    Args:
        group_size: The columns that share a scale. 0 means whole rows, and the last group may be partial.
        symmetric: int8 codes from -7 to 7, or else uint8 codes from 0 to 15 with a zero point.
        scale_dtype: By default that of the weight.
    """
    results = _quantize_int4(weight, group_size, symmetric, scale_dtype)
    return Quantized(results[0], results[1], zero=None if symmetric else results[2], block=(1, group_size), bits=4)


class _NormOptions(TypedDict, total=False):
    """The keywords that do not bear on the type of the result."""

    eps: float
    offset: float


@overload
def rms_norm(
    x: Tensor,
    weight: Tensor | None = None,
    *,
    residual: None = None,
    quantize: None = None,
    **options: Unpack[_NormOptions],
) -> Tensor: ...
@overload
def rms_norm(
    x: Tensor,
    weight: Tensor | None = None,
    *,
    residual: None = None,
    quantize: Quantization,
    **options: Unpack[_NormOptions],
) -> Quantized: ...
@overload
def rms_norm(
    x: Tensor, weight: Tensor | None = None, *, residual: Tensor, quantize: None = None, **options: Unpack[_NormOptions]
) -> tuple[Tensor, Tensor]: ...
@overload
def rms_norm(
    x: Tensor,
    weight: Tensor | None = None,
    *,
    residual: Tensor,
    quantize: Quantization,
    **options: Unpack[_NormOptions],
) -> tuple[Quantized, Tensor]: ...
def rms_norm(
    x: Tensor,
    weight: Tensor | None = None,
    *,
    eps: float = 1e-6,
    offset: float = 0.0,
    residual: Tensor | None = None,
    quantize: Quantization | None = None,
) -> Tensor | Quantized | tuple[Tensor | Quantized, Tensor]:
    """`x / sqrt(mean(x * x) + eps) * (offset + weight)` over the last dimension, rounded or quantized once.

    With a `residual`, it normalizes `x + residual`, rounded to the type of `x`, and returns that sum as well.
    """
    results = _rms_norm(x, weight, eps, *flat_output(None, quantize), residual, offset)
    if residual is None:
        return output_of(results, quantize)
    return output_of(results[:-1], quantize), results[-1]
