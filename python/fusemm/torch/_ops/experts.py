"""The routed expert layer."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from ... import _core
from ..._core import Value
from .._runtime import DTYPES, Run, Trace
from .._tensors.checks import FLOATS, INDICES, expect_dtype, expect_shape
from .._tensors.packed import PackedWeight
from .._tensors.quantized import Quantization
from .matmul import Activation, Gate, Glu, Linear, Precision, check_options, gate_of, supervise_operands
from .operands import Operand, Output, Result, check_operand, declare, flat_operand, flat_output, operand_of
from .operators import Arguments, operator


@dataclass
class ExpertLayer(Arguments):
    x: Tensor
    indices: Tensor
    weights: Tensor
    gate_up: Operand
    down: Operand
    gate_up_bias: Tensor | None
    down_bias: Tensor | None
    activation: str | None
    gate: str | None
    precision: str
    inputs: Output  # How those of both matmuls are made.
    glu: Glu

    def results(self) -> list[Result]:
        check_options(self.activation, self.gate, self.precision)
        for name, weight, bias in ("gate_up", self.gate_up, self.gate_up_bias), ("down", self.down, self.down_bias):
            check_operand(name, weight, is_weight=True)
            expect_dtype(f"{name}_bias", bias, FLOATS)
            expect_shape(f"{name}_bias", bias, weight.shape[:2])
        first, second = list(self.gate_up.shape), list(self.down.shape)
        if len(second) != 3 or first != [second[0], 2 * second[2], second[1]]:
            raise ValueError(
                f"gate_up and down have shapes {first} and {second}, but must have shapes [G, 2 I, H] and [G, H, I]"
            )
        if not self._gate():
            raise ValueError("gate_up must be packed with gate='halves' or gate='interleaved'")
        self.glu.check(self.activation, self._gate())
        if gate_of("down", self.down, None):
            raise ValueError("down must be packed without gate")
        expect_dtype("x", self.x, FLOATS)
        expect_shape("x", self.x, ["T", first[2]])
        expect_dtype("indices", self.indices, INDICES)
        expect_shape("indices", self.indices, [self.x.shape[0], "k"])
        expect_dtype("weights", self.weights, FLOATS)
        expect_shape("weights", self.weights, self.indices.shape)
        self.inputs.results(self.x.shape, self.x)
        block, scale = self.inputs.block, self.inputs.scale
        if (block is not None and block[0] != 1) or (scale is not None and scale.numel() != 1):
            raise ValueError("quantize must have blocks of one row, or a single scale")
        return [Result(self.x.shape, self.x.dtype)]

    def _gate(self) -> str | None:
        usual = None if isinstance(self.gate_up, PackedWeight) else "halves"
        return gate_of("gate_up", self.gate_up, self.gate or usual)

    def build(self, trace: Trace) -> list[Value]:
        if trace.settings.strict:  # The routing is exempt, so the matmuls are judged without it.
            alone, trace.settings = Trace(trace.device, trace.settings), replace(trace.settings, strict=False)
            trace.checks.append(lambda _: self._plan_matmuls(alone))
        y = _core.expert_layer(
            trace.input(self.x, "x"),
            trace.input(self.indices, "indices"),
            trace.input(self.weights, "weights"),
            declare(trace, "gate_up", self.gate_up, is_weight=True),
            declare(trace, "down", self.down, is_weight=True),
            gate_up_bias=trace.optional(self.gate_up_bias, "gate_up_bias"),
            down_bias=trace.optional(self.down_bias, "down_bias"),
            interleaved=self._gate() == "interleaved",
            activation=self.activation or "none",
            quantize_to=DTYPES[self.inputs.code_type] if self.inputs.code_type else None,
            block=self.inputs.block[1] if self.inputs.block else None,
            precision=self.precision,
            scale=trace.optional(self.inputs.scale, "quantize.scale"),
            constants=self.glu.constants(),
        )
        return [y]

    def _plan_matmuls(self, trace: Trace) -> None:
        counts = torch.empty(self.down.shape[0], dtype=torch.int32, device="meta")
        inputs = self.inputs if self.inputs.scale is None else replace(self.inputs, block=None)  # It has one element.
        for weight, bias, activation, gate, output, glu in (
            (self.gate_up, self.gate_up_bias, self.activation, self._gate(), inputs, self.glu),
            (self.down, self.down_bias, None, None, Output(self.x.dtype, None, None, None), Glu()),
        ):
            results = inputs.results([self.indices.numel(), weight.shape[-1]], self.x)
            x, *scales = (torch.empty(shape, dtype=dtype, device="meta") for shape, dtype in results)
            rows = operand_of(x, None, scale=scales[0] if scales else inputs.scale, block=inputs.block)
            matmul = Linear(rows, weight, counts, bias, None, activation, gate, self.precision, output, glu=glu)
            for y in matmul.build(trace):
                trace.graph.output(y)
        _core.explain(trace.graph, trace.options())

    @staticmethod
    def supervise(caller: str, given: dict[str, Any], run: Run) -> list[Tensor] | None:
        tokens = ["x"] if given["quantize.dtype"] is None else []
        return supervise_operands(caller, given, run, *tokens, "gate_up", "down")


_expert_layer = operator("expert_layer", ExpertLayer)


def expert_layer(
    x: Tensor,
    indices: Tensor,
    weights: Tensor,
    gate_up: Operand,
    down: Operand,
    *,
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    activation: Activation | None = "silu",
    gate: Gate | None = None,
    limit: float | None = None,
    alpha: float = 1.0,
    beta: float = 0.0,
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
        limit, alpha, beta: As for `linear`. gpt-oss's clamped SwiGLU is `limit=7.0, alpha=1.702, beta=1.0`.
        quantize: How the inputs of both matmuls are quantized, for 8-bit experts.
    """
    experts = *flat_operand(gate_up), *flat_operand(down), gate_up_bias, down_bias
    options = activation, gate, precision, *flat_output(None, quantize), limit, alpha, beta
    return _expert_layer(x, indices, weights, *experts, *options)[0]
