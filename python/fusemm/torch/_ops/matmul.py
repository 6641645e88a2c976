"""Matmuls with their epilogues."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal, TypedDict, get_args, overload

import torch
from torch import Tensor
from typing_extensions import Unpack

from ... import _core
from ..._core import Value
from .._runtime import Run, Trace, allows_tf32
from .._tensors.checks import FLOATS, INDICES, expect_choice, expect_dtype, expect_shape, require_permutation
from .._tensors.packed import PackedWeight, parse
from .._tensors.quantized import Quantization, Quantized
from .._tensors.tables import require_places
from .operands import Operand, Output, Result, check_operand, declare, flat_operand, flat_output, output_of
from .operators import Arguments, operator

Activation = Literal["relu", "relu2", "gelu", "gelu_tanh", "silu"]
Gate = Literal["halves", "interleaved"]
Precision = Literal["fast", "precise", "highest"]
GATES = (None, *get_args(Gate))


def check_options(activation: str | None, gate: str | None, precision: str) -> None:
    expect_choice("activation", activation, (None, *get_args(Activation)))
    expect_choice("gate", gate, GATES)
    expect_choice("precision", precision, get_args(Precision))


@dataclass(frozen=True)
class Glu:
    """The constants of a clamped GLU, as `linear` describes them."""

    limit: float | None = None
    alpha: float = 1.0
    beta: float = 0.0

    def check(self, activation: str | None, gate: str | None) -> None:
        if gate is None and self != Glu():
            raise ValueError("limit, alpha and beta need a gate")
        if self.alpha != 1 and activation != "silu":
            raise ValueError(f"alpha is {self.alpha}, but only the activation 'silu' takes one")
        if self.limit is not None and not self.limit > 0:
            raise ValueError(f"limit is {self.limit}, but must be positive")
        if not (math.isfinite(self.alpha) and math.isfinite(self.beta)):
            raise ValueError(f"alpha and beta are {self.alpha} and {self.beta}, but must be finite")

    def constants(self) -> _core.GluConstants:
        return _core.GluConstants(self.limit, self.alpha, self.beta)


def gate_of(name: str, weight: Operand, gate: str | None) -> str | None:
    """A packed weight brings its own."""
    if not isinstance(weight, PackedWeight):
        if gate is not None and weight.shape[-2] % 2 != 0:
            raise ValueError(f"{name} has {weight.shape[-2]} rows, but gate needs an even number")
        return gate
    if gate not in (None, weight.gate):
        raise ValueError(f"gate is {gate!r}, but {name} was packed with gate={weight.gate!r}")
    return weight.gate


def _is_float32(given: dict[str, Any], operand: str) -> bool:
    if isinstance(text := given.get(f"{operand}.format"), str):
        return parse(text, operand).parts[0][1] == "f32"
    return getattr(given[operand], "dtype", None) is torch.float32


def _is_on_cpu(argument: object) -> bool:
    return isinstance(argument, Tensor) and argument.is_cpu


def supervise_operands(caller: str, given: dict[str, Any], run: Run, *operands: str) -> list[Tensor] | None:
    """Checks orders and codes, and has "precise" round float32 to tf32 only if PyTorch's own matmuls may."""
    # On a GPU, reading the codes again would take as long as the matmul, so only a first call does.
    places = [name for name in operands if given.get(f"{name}.table") is not None and _is_on_cpu(given[name])]
    orders = {name: order for name in operands if (order := given.get(f"{name}.order")) is not None}
    if any(_is_float32(given, name) for name in operands):
        if given["precision"] == "precise" and not allows_tf32():
            given["precision"] = "highest"
    elif not orders and not places:
        return None
    results = run(*given.values())
    for name, order in orders.items():
        require_permutation(f"{caller}: {name}.order", order)
    for name in places:
        require_places(f"{caller}: {name}.codes", given[name])
    return results


@dataclass
class Linear(Arguments):
    by_token: ClassVar[tuple[str, ...]] = (
        *("x", "x.scale", "x.zero", "x.offset", "x.global_scale"),
        *("residual", "quantize.scale"),
    )

    x: Operand
    weight: Operand
    counts: Tensor | None
    bias: Tensor | None
    residual: Tensor | None
    activation: str | None
    gate: str | None
    precision: str
    output: Output
    glu: Glu = field(default=Glu(), kw_only=True)

    def results(self) -> list[Result]:
        check_operand("x", self.x)
        check_operand("weight", self.weight, is_weight=True)
        check_options(self.activation, self.gate, self.precision)
        self._check_shapes()
        rows, gate = self.weight.shape[-2], gate_of("weight", self.weight, self.gate)
        self.glu.check(self.activation, gate)
        shape = [*self.x.shape[:-1], rows // 2 if gate else rows]
        for name, tensor, wanted in ("bias", self.bias, self.weight.shape[:-1]), ("residual", self.residual, shape):
            expect_dtype(name, tensor, FLOATS)
            expect_shape(name, tensor, wanted)
        return self.output.results(shape, self.x)

    def _check_shapes(self) -> None:
        weight = self.weight.shape
        expect_shape("weight", weight, ["N", "K"] if self.counts is None else ["G", "N", "K"])
        leading: Sequence[int | str] = self.x.shape[:-1]
        if self.counts is not None:
            expect_dtype("counts", self.counts, INDICES)
            expect_shape("counts", self.counts, weight[:1])
            leading = [weight[0], "M"] if len(leading) > 1 else ["M"]
        expect_shape("x", self.x.shape, [*leading, weight[-1]])

    def build(self, trace: Trace) -> list[Value]:
        y = self._matmul(trace)
        activation = self.activation or "none"
        gate = gate_of("weight", self.weight, self.gate)
        if gate:
            y = _core.glu(y, activation, gate == "interleaved", self.glu.constants())
        else:
            y = _core.activate(y, activation)
        if self.residual is not None:
            y = y + _core.convert(trace.input(self.residual, "residual"), "f32")
        return self.output.build(trace, y, self.x)

    def _matmul(self, trace: Trace) -> Value:
        weight, x = declare(trace, "weight", self.weight, is_weight=True), declare(trace, "x", self.x)
        bias = trace.optional(self.bias, "bias")
        return _core.project(x, weight, trace.optional(self.counts, "counts"), bias, self.precision)

    @staticmethod
    def supervise(caller: str, given: dict[str, Any], run: Run) -> list[Tensor] | None:
        return supervise_operands(caller, given, run, "x", "weight")


class GroupedLinear(Linear):
    by_token = ()


@dataclass
class BatchMatmul(Arguments):
    a: Operand
    b: Operand
    activation: str | None
    precision: str
    output: Output

    def results(self) -> list[Result]:
        check_operand("a", self.a)
        check_operand("b", self.b)
        check_options(self.activation, None, self.precision)
        a, b = self.a.shape, self.b.shape
        expect_shape("a", a, ["B", "M", "K"])
        expect_shape("b", b, ["B", a[2], "N"])
        if a[0] != b[0] and a[0] != 1 and b[0] != 1:
            raise ValueError(f"a has {a[0]} matrices and b has {b[0]}, but they must have as many, or one of them 1")
        return self.output.results([b[0] if a[0] == 1 else a[0], a[1], b[2]], self.a)

    def build(self, trace: Trace) -> list[Value]:
        a, b = declare(trace, "a", self.a), declare(trace, "b", self.b)
        y = _core.convert(_core.batch_matmul(a, b, self.precision), "f32")
        return self.output.build(trace, _core.activate(y, self.activation or "none"), self.a)

    @staticmethod
    def supervise(caller: str, given: dict[str, Any], run: Run) -> list[Tensor] | None:
        return supervise_operands(caller, given, run, "a", "b")


_linear = operator("linear", Linear)
_grouped_linear = operator("grouped_linear", GroupedLinear)
_batch_matmul = operator("batch_matmul", BatchMatmul)


class _Options(TypedDict, total=False):
    """The keywords that do not bear on the type of the result."""

    activation: Activation | None
    precision: Precision


class _LinearOptions(_Options, total=False):
    gate: Gate | None
    limit: float | None
    alpha: float
    beta: float
    residual: Tensor | None


@overload
def linear(
    x: Tensor | Quantized,
    weight: Operand,
    bias: Tensor | None = None,
    *,
    quantize: None = None,
    out_dtype: torch.dtype | None = None,
    **options: Unpack[_LinearOptions],
) -> Tensor: ...
@overload
def linear(
    x: Tensor | Quantized,
    weight: Operand,
    bias: Tensor | None = None,
    *,
    quantize: Quantization,
    **options: Unpack[_LinearOptions],
) -> Quantized: ...
def linear(
    x: Tensor | Quantized,
    weight: Operand,
    bias: Tensor | None = None,
    *,
    activation: Activation | None = None,
    gate: Gate | None = None,
    limit: float | None = None,
    alpha: float = 1.0,
    beta: float = 0.0,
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
        limit: With a gate, it is first clamped to at most this, and up to between `-limit` and `limit`.
        alpha: With a gate, "silu" becomes `gate * sigmoid(alpha * gate)`.
        beta: With a gate, it is added to up. gpt-oss has `limit=7.0, alpha=1.702, beta=1.0`.
        residual: In the shape of the result.
        quantize: Return the result quantized.
        out_dtype: By default that of `x`, but bfloat16 for 8 bits.
        precision: "fast" lets FP8 accumulate in the tensor cores, and float32 round to tf32. "precise" rounds it only
            if PyTorch's own setting allows tf32, and "highest" never does.
    """
    output = flat_output(out_dtype, quantize)
    flat = *flat_operand(x), *flat_operand(weight), None, bias, residual, activation, gate, precision, *output
    return output_of(_linear(*flat, limit, alpha, beta), quantize)


@overload
def grouped_linear(
    x: Tensor | Quantized,
    weight: Operand,
    counts: Tensor,
    bias: Tensor | None = None,
    *,
    quantize: None = None,
    out_dtype: torch.dtype | None = None,
    **options: Unpack[_LinearOptions],
) -> Tensor: ...
@overload
def grouped_linear(
    x: Tensor | Quantized,
    weight: Operand,
    counts: Tensor,
    bias: Tensor | None = None,
    *,
    quantize: Quantization,
    **options: Unpack[_LinearOptions],
) -> Quantized: ...
def grouped_linear(
    x: Tensor | Quantized,
    weight: Operand,
    counts: Tensor,
    bias: Tensor | None = None,
    *,
    activation: Activation | None = None,
    gate: Gate | None = None,
    limit: float | None = None,
    alpha: float = 1.0,
    beta: float = 0.0,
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
    return output_of(_grouped_linear(*flat, limit, alpha, beta), quantize)


@overload
def batch_matmul(
    a: Tensor | Quantized,
    b: Tensor | Quantized,
    *,
    quantize: None = None,
    out_dtype: torch.dtype | None = None,
    **options: Unpack[_Options],
) -> Tensor: ...
@overload
def batch_matmul(
    a: Tensor | Quantized, b: Tensor | Quantized, *, quantize: Quantization, **options: Unpack[_Options]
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
