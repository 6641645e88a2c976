"""Matmuls with their epilogues."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, overload

import torch
from torch import Tensor

from ... import _core
from ..._core import Value
from .._runtime import Run, Trace, allows_tf32
from .._tensors import format as _format
from .._tensors.checks import FLOATS, INDICES, expect_choice, expect_dtype, expect_shape
from .._tensors.packed import PackedWeight
from .._tensors.quantized import Quantization, Quantized
from .._tensors.values import require_permutation
from .operands import Operand, Output, flat_operand, flat_output, output_of
from .operators import Arguments, Result, operator

Activation = Literal["relu", "gelu", "gelu_tanh", "silu"]
Gate = Literal["halves", "interleaved"]
Precision = Literal["fast", "precise", "highest"]
Weight = Tensor | Quantized | PackedWeight

_ACTIVATIONS = (None, "relu", "gelu", "gelu_tanh", "silu")
_PRECISIONS = ("fast", "precise", "highest")
GATES = (None, "halves", "interleaved")


def _sum_type(a: Value, b: Value) -> str:
    return "s32" if {a.dtype, b.dtype} <= {"s8", "u8"} else "f32"


def _is_float32(given: dict[str, Any], operand: str) -> bool:
    if isinstance(text := given[f"{operand}.format"], str):
        return _format.parse(text).parts[0].dtype == "f32"
    return getattr(given[operand], "dtype", None) is torch.float32


def _run_as_exactly_as_pytorch(given: dict[str, Any], run: Run) -> list[Tensor]:
    """For an operand of float32, which "precise" rounds to tf32 only if PyTorch's own matmuls may."""
    if given["precision"] == "precise" and not allows_tf32():
        given["precision"] = "highest"
    return run(*given.values())


@dataclass
class Linear(Arguments):
    x: Operand
    weight: Operand
    counts: Tensor | None
    bias: Tensor | None
    residual: Tensor | None
    activation: str | None
    gate: str | None
    precision: str
    output: Output

    def results(self) -> list[Result]:
        self.x.check("x")
        self.weight.check("weight", is_weight=True)
        expect_choice("activation", self.activation, _ACTIVATIONS)
        expect_choice("gate", self.gate, GATES)
        expect_choice("precision", self.precision, _PRECISIONS)
        self._check_shapes()
        shape = [*self.x.shape[:-1], self._width()]
        for name, tensor, wanted in ("bias", self.bias, self.weight.shape[:-1]), ("residual", self.residual, shape):
            expect_dtype(name, tensor, FLOATS)
            expect_shape(name, tensor, wanted)
        return self.output.results(shape, self.x.default_result_type())

    def _check_shapes(self) -> None:
        weight = self.weight.shape
        expect_shape("weight", weight, ["N", "K"] if self.counts is None else ["G", "N", "K"])
        leading: Sequence[int | str] = self.x.shape[:-1]
        if self.counts is not None:
            expect_dtype("counts", self.counts, INDICES)
            expect_shape("counts", self.counts, weight[:1])
            leading = [weight[0], "M"] if len(leading) > 1 else ["M"]
        expect_shape("x", self.x.shape, [*leading, weight[-1]])

    def _gating(self) -> str | None:
        packing = self.weight.packing
        if packing is None:
            return self.gate
        if self.gate not in (None, packing.gate):
            raise ValueError(f"gate is {self.gate!r}, but weight was packed with gate={packing.gate!r}")
        return packing.gate

    def _width(self) -> int:
        rows = self.weight.shape[-2]
        if self._gating() is None:
            return rows
        if rows % 2 != 0:
            raise ValueError(f"weight has {rows} rows, but gate needs an even number")
        return rows // 2

    def build(self, trace: Trace) -> list[Value]:
        y = self._matmul(trace)
        activation = self.activation or "none"
        gate = self._gating()
        y = _core.glu(y, activation, gate == "interleaved") if gate else _core.activate(y, activation)
        if self.residual is not None:
            y = y + _core.convert(trace.input(self.residual, "residual"), "f32")
        return self.output.build(trace, y, self.x.default_result_type())

    def _matmul(self, trace: Trace) -> Value:
        parts = self.weight.parts(trace, "weight")
        x = self.x.parts(trace, "x").value(parts.order)
        weight = parts.value(parts.order)
        bias = trace.optional(self.bias, "bias")
        sum_type = "f32" if bias else _sum_type(x, weight)
        if self.counts is None:
            y = _core.dense(x, weight, bias, sum_type, self.precision)
        else:
            matmul = _core.grouped_dense if len(x.shape) == 2 else _core.masked_dense
            y = matmul(x, weight, trace.input(self.counts, "counts"), bias, sum_type, self.precision)
        return _core.convert(y, "f32")

    @staticmethod
    def supervise(caller: str, given: dict[str, Any], run: Run) -> list[Tensor] | None:
        order = given["weight.order"]
        if _is_float32(given, "x") or _is_float32(given, "weight"):
            results = _run_as_exactly_as_pytorch(given, run)
        elif order is not None:
            results = run(*given.values())
        else:
            return None
        require_permutation(f"{caller}: weight.order", order)
        return results


@dataclass
class BatchMatmul(Arguments):
    a: Operand
    b: Operand
    activation: str | None
    precision: str
    output: Output

    def results(self) -> list[Result]:
        self.a.check("a")
        self.b.check("b")
        expect_choice("activation", self.activation, _ACTIVATIONS)
        expect_choice("precision", self.precision, _PRECISIONS)
        a, b = self.a.shape, self.b.shape
        expect_shape("a", a, ["B", "M", "K"])
        expect_shape("b", b, ["B", a[2], "N"])
        if a[0] != b[0] and a[0] != 1 and b[0] != 1:
            raise ValueError(f"a has {a[0]} matrices and b has {b[0]}, but they must have as many, or one of them 1")
        return self.output.results([b[0] if a[0] == 1 else a[0], a[1], b[2]], self.a.default_result_type())

    def build(self, trace: Trace) -> list[Value]:
        a, b = self.a.parts(trace, "a").value(), self.b.parts(trace, "b").value()
        y = _core.convert(_core.batch_matmul(a, b, _sum_type(a, b), self.precision), "f32")
        return self.output.build(trace, _core.activate(y, self.activation or "none"), self.a.default_result_type())

    @staticmethod
    def supervise(caller: str, given: dict[str, Any], run: Run) -> list[Tensor] | None:
        return _run_as_exactly_as_pytorch(given, run) if _is_float32(given, "a") or _is_float32(given, "b") else None


_linear = operator("linear", Linear)
_grouped_linear = operator("grouped_linear", Linear)
_batch_matmul = operator("batch_matmul", BatchMatmul)


@overload
def linear(
    x: Tensor | Quantized,
    weight: Weight,
    bias: Tensor | None = None,
    *,
    activation: Activation | None = None,
    gate: Gate | None = None,
    residual: Tensor | None = None,
    quantize: None = None,
    out_dtype: torch.dtype | None = None,
    precision: Precision = "precise",
) -> Tensor: ...
@overload
def linear(
    x: Tensor | Quantized,
    weight: Weight,
    bias: Tensor | None = None,
    *,
    activation: Activation | None = None,
    gate: Gate | None = None,
    residual: Tensor | None = None,
    quantize: Quantization,
    precision: Precision = "precise",
) -> Quantized: ...
def linear(
    x: Tensor | Quantized,
    weight: Weight,
    bias: Tensor | None = None,
    *,
    activation: Activation | None = None,
    gate: Gate | None = None,
    residual: Tensor | None = None,
    quantize: Quantization | None = None,
    out_dtype: torch.dtype | None = None,
    precision: Precision = "precise",
) -> Tensor | Quantized:
    """`activation(x @ weight.T + bias) + residual`, in float32 until one rounding at the end.

    Args:
        x: `[..., K]`.
        weight: `[N, K]`.
        bias: `[N]`.
        gate: The weight holds a gate and an up projection, as its two halves or its even and odd rows. The result is
            then `activation(gate) * up + residual`, of width N / 2. A packed weight brings its own.
        residual: In the shape of the result.
        quantize: Return the result quantized.
        out_dtype: By default that of `x`, but bfloat16 for 8 bits.
        precision: "fast" lets FP8 sums stay in the tensor cores, and float32 round to tf32. "precise" rounds it only if
            PyTorch's own setting allows tf32, and "highest" never does.
    """
    output = flat_output(out_dtype, quantize)
    flat = *flat_operand(x), *flat_operand(weight), None, bias, residual, activation, gate, precision, *output
    return output_of(_linear(*flat), quantize)


@overload
def grouped_linear(
    x: Tensor | Quantized,
    weight: Weight,
    counts: Tensor,
    bias: Tensor | None = None,
    *,
    activation: Activation | None = None,
    gate: Gate | None = None,
    residual: Tensor | None = None,
    quantize: None = None,
    out_dtype: torch.dtype | None = None,
    precision: Precision = "precise",
) -> Tensor: ...
@overload
def grouped_linear(
    x: Tensor | Quantized,
    weight: Weight,
    counts: Tensor,
    bias: Tensor | None = None,
    *,
    activation: Activation | None = None,
    gate: Gate | None = None,
    residual: Tensor | None = None,
    quantize: Quantization,
    precision: Precision = "precise",
) -> Quantized: ...
def grouped_linear(
    x: Tensor | Quantized,
    weight: Weight,
    counts: Tensor,
    bias: Tensor | None = None,
    *,
    activation: Activation | None = None,
    gate: Gate | None = None,
    residual: Tensor | None = None,
    quantize: Quantization | None = None,
    out_dtype: torch.dtype | None = None,
    precision: Precision = "precise",
) -> Tensor | Quantized:
    """As `linear`, for G experts: `weight` is `[G, N, K]`, `bias` is `[G, N]`, and `counts` is `[G]`, on the device.

    With `x` as `[M, K]`, expert 0 has the first `counts[0]` rows, expert 1 the next `counts[1]`, and so on. Rows past
    the last have the sum 0. With `x` as `[G, M, K]`, expert g has the first `counts[g]` rows of `x[g]`, and the other
    rows of the result may hold anything.
    """
    if counts is None:
        raise TypeError("grouped_linear: counts must be a tensor, not None")
    output = flat_output(out_dtype, quantize)
    flat = *flat_operand(x), *flat_operand(weight), counts, bias, residual, activation, gate, precision, *output
    return output_of(_grouped_linear(*flat), quantize)


@overload
def batch_matmul(
    a: Tensor | Quantized,
    b: Tensor | Quantized,
    *,
    activation: Activation | None = None,
    quantize: None = None,
    out_dtype: torch.dtype | None = None,
    precision: Precision = "precise",
) -> Tensor: ...
@overload
def batch_matmul(
    a: Tensor | Quantized,
    b: Tensor | Quantized,
    *,
    activation: Activation | None = None,
    quantize: Quantization,
    precision: Precision = "precise",
) -> Quantized: ...
def batch_matmul(
    a: Tensor | Quantized,
    b: Tensor | Quantized,
    *,
    activation: Activation | None = None,
    quantize: Quantization | None = None,
    out_dtype: torch.dtype | None = None,
    precision: Precision = "precise",
) -> Tensor | Quantized:
    """`activation(a @ b)` for `[B, M, K]` and `[B, K, N]`. A batch of 1 serves the whole of the other's."""
    flat = *flat_operand(a), *flat_operand(b), activation, precision, *flat_output(out_dtype, quantize)
    return output_of(_batch_matmul(*flat), quantize)
