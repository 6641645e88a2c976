"""The routed expert layer: the steps of the C++ `expert_layer`, with a packed weight of its own for each matmul."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ... import _core
from ..._core import Value
from .._runtime import Trace
from .._tensors.checks import FLOATS, INDICES, expect_dtype, expect_shape
from .._tensors.packed import PackedWeight
from .._tensors.quantized import Quantization, Quantized
from .matmul import Activation, Gate, Precision, Weight, grouped_linear
from .operands import Output, flat_output, output_of
from .operators import Arguments, Result, operator


@dataclass
class Route(Arguments):
    """Gives each choice's token, sorted by expert; then its scales if there are any; the counts; and the rows."""

    x: Tensor
    indices: Tensor
    experts: int
    output: Output

    def results(self) -> list[Result]:
        expect_dtype("x", self.x, FLOATS)
        expect_shape("x", self.x, ["T", "H"])
        expect_dtype("indices", self.indices, INDICES)
        expect_shape("indices", self.indices, [self.x.shape[0], "k"])
        sorted_tokens = self.output.results([self.indices.numel(), self.x.shape[1]], self.x.dtype)
        block, scale = self.output.block, self.output.scale
        if (block is not None and block[0] != 1) or (scale is not None and scale.numel() != 1):
            raise ValueError("quantize must have blocks of one row, or a single scale")
        return [*sorted_tokens, Result([self.experts], torch.int32), Result(self.indices.shape, torch.int32)]

    def build(self, trace: Trace) -> list[Value]:
        trace.has_matmul = False
        counts, tokens, rows = _core.route(trace.input(self.indices, "indices"), self.experts)
        # Each token is quantized once, and its codes and scales are gathered.
        parts = self.output.build(trace, trace.input(self.x, "x"), self.x.dtype)
        return [*(_core.take(part, tokens, 0) if part.shape else part for part in parts), counts, rows]


@dataclass
class Combine(Arguments):
    x: Tensor
    rows: Tensor
    weights: Tensor

    def results(self) -> list[Result]:
        expect_dtype("weights", self.weights, FLOATS)
        expect_shape("weights", self.weights, self.rows.shape)
        return [Result([self.rows.shape[0], self.x.shape[1]], self.x.dtype)]

    def build(self, trace: Trace) -> list[Value]:
        trace.has_matmul = False
        return [_core.combine(trace.input(self.x, "x"), trace.input(self.rows), trace.input(self.weights, "weights"))]


_route = operator("route", Route, "expert_layer")
_combine = operator("combine", Combine, "expert_layer")


def _check(x: Tensor, gate_up: Weight, down: Weight, gate_up_bias: Tensor | None, down_bias: Tensor | None) -> None:
    """The matmuls know these by other names."""
    for name, weight in ("gate_up", gate_up), ("down", down):
        if not isinstance(weight, (Tensor, Quantized, PackedWeight)):
            raise TypeError(
                f"expert_layer: {name} must be a tensor, Quantized or PackedWeight, not {type(weight).__name__}"
            )
    first, second = gate_up.shape, down.shape
    if len(first) != 3 or len(second) != 3 or first[0] != second[0] or first[1] != 2 * second[2]:
        raise ValueError(
            f"expert_layer: gate_up and down have shapes {list(first)} and {list(second)}, but must have shapes "
            "[G, 2 I, H] and [G, H, I]"
        )
    if isinstance(gate_up, PackedWeight) and not gate_up.gate:
        raise ValueError("expert_layer: gate_up must be packed with gate='halves' or gate='interleaved'")
    if isinstance(down, PackedWeight) and down.gate:
        raise ValueError("expert_layer: down must be packed without gate")
    if isinstance(x, Tensor):
        expect_shape("expert_layer: x", x, ["T", first[2]])
    for name, bias, shape in ("gate_up_bias", gate_up_bias, first), ("down_bias", down_bias, second):
        if isinstance(bias, Tensor):
            expect_shape(f"expert_layer: {name}", bias, shape[:2])


def expert_layer(
    x: Tensor,
    indices: Tensor,
    weights: Tensor,
    gate_up: Weight,
    down: Weight,
    *,
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    activation: Activation | None = "silu",
    gate: Gate | None = None,
    quantize: Quantization | None = None,
    precision: Precision = "precise",
) -> Tensor:
    """For each token, the sum over its choices of `weight * down(activation(gate(x)) * up(x))`. It never synchronizes.

    Args:
        x: `[T, H]`.
        indices: `[T, k]`: each token's experts. One outside `[0, G)` drops that choice.
        weights: `[T, k]`: what each choice counts for.
        gate_up: `[G, 2 I, H]`.
        down: `[G, H, I]`.
        gate: As for `linear`. By default the packed weight's, or else "halves".
        quantize: How the inputs of both matmuls are quantized, for 8-bit experts.
    """
    _check(x, gate_up, down, gate_up_bias, down_bias)
    if gate is None and not isinstance(gate_up, PackedWeight):
        gate = "halves"
    *parts, counts, rows = _route(x, indices, gate_up.shape[0], *flat_output(None, quantize))
    tokens = output_of(parts, quantize)
    options: dict[str, Any] = {"activation": activation, "gate": gate, "quantize": quantize, "precision": precision}
    hidden = grouped_linear(tokens, gate_up, counts, gate_up_bias, **options)
    y = grouped_linear(hidden, down, counts, down_bias, out_dtype=x.dtype, precision=precision)
    return _combine(y, rows, weights)[0]
