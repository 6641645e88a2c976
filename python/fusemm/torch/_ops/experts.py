"""The routed expert layer."""

import math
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
from .operands import (
    Operand,
    Output,
    Result,
    check_operand,
    check_own_scales,
    declare,
    flat_operand,
    flat_output,
    operand_of,
)
from .operators import Arguments, operator
from .routing import ChooseExperts, Router, flat_router


@dataclass
class _Layer(Arguments):
    """All but where the choices come from."""

    x: Tensor
    gate_up: Operand
    down: Operand
    gate_up_bias: Tensor | None
    down_bias: Tensor | None
    activation: str | None
    gate: str | None
    precision: str
    inputs: Output  # How those of both matmuls are made.
    glu: Glu
    is_gated: bool
    weights_inputs: bool
    expert_map: Tensor | None
    residual: Tensor | None

    def _check_choices(self) -> None:
        raise NotImplementedError

    def _choices(self, trace: Trace) -> list[Value]:
        """The indices and their weights."""
        raise NotImplementedError

    def results(self) -> list[Result]:
        check_options(self.activation, self.gate, self.precision)
        self._check_experts()
        expect_dtype("x", self.x, FLOATS)
        expect_shape("x", self.x, ["T", self.down.shape[1]])
        expect_dtype("residual", self.residual, FLOATS)
        expect_shape("residual", self.residual, self.x.shape)
        expect_dtype("expert_map", self.expert_map, INDICES)
        expect_shape("expert_map", self.expert_map, ["E"])
        self._check_choices()
        self.inputs.results(self.x.shape, self.x)
        block, scale = self.inputs.block, self.inputs.scale
        if (block is not None and block[0] != 1) or (scale is not None and scale.numel() != 1):
            raise ValueError("quantize must have blocks of one row, or a single scale")
        return [Result(self.x.shape, self.x.dtype)]

    def _check_experts(self) -> None:
        for name, weight, bias in ("gate_up", self.gate_up, self.gate_up_bias), ("down", self.down, self.down_bias):
            check_operand(name, weight, is_weight=True)
            expect_dtype(f"{name}_bias", bias, FLOATS)
            expect_shape(f"{name}_bias", bias, weight.shape[:2])
        first, second = list(self.gate_up.shape), list(self.down.shape)
        if len(second) != 3 or first != [second[0], (2 if self.is_gated else 1) * second[2], second[1]]:
            wanted = "[G, 2 I, H]" if self.is_gated else "[G, I, H]"
            raise ValueError(
                f"gate_up and down have shapes {first} and {second}, but must have shapes {wanted} and [G, H, I]"
            )
        if self.is_gated and not self._gate():
            raise ValueError("gate_up must be packed with gate='halves' or gate='interleaved'")
        if not self.is_gated and self._gate():
            raise ValueError(f"is_gated is False, but gate_up has gate={self._gate()!r}")
        self.glu.check(self.activation, self._gate())
        if gate_of("down", self.down, None):
            raise ValueError("down must be packed without gate")

    def _gate(self) -> str | None:
        usual = "halves" if self.is_gated and not isinstance(self.gate_up, PackedWeight) else None
        return gate_of("gate_up", self.gate_up, self.gate or usual)

    def build(self, trace: Trace) -> list[Value]:
        return [self._layer(trace, trace.input(self.x, "x"), *self._choices(trace))]

    def _layer(self, trace: Trace, x: Value, indices: Value, weights: Value) -> Value:
        if self.inputs.code_type is not None:
            check_own_scales(trace, "quantize", self.inputs.block, self.inputs.scale)
        if trace.settings.strict:  # The routing is exempt, so the matmuls are judged without it.
            alone, trace.settings = Trace(trace.device, trace.settings), replace(trace.settings, strict=False)
            trace.checks.append(lambda _: self._plan_matmuls(alone, math.prod(indices.shape)))
        y = _core.expert_layer(
            x,
            indices,
            weights,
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
            is_gated=self.is_gated,
            weights_inputs=self.weights_inputs,
            expert_map=trace.optional(self.expert_map, "expert_map"),
        )
        if self.residual is None:
            return y
        total = _core.convert(y, "f32") + _core.convert(trace.input(self.residual, "residual"), "f32")
        return _core.convert(total, y.dtype)

    def _plan_matmuls(self, trace: Trace, choices: int) -> None:
        counts = torch.empty(self.down.shape[0], dtype=torch.int32, device="meta")
        inputs = self.inputs if self.inputs.scale is None else replace(self.inputs, block=None)  # It has one element.
        for weight, bias, activation, gate, output, glu in (
            (self.gate_up, self.gate_up_bias, self.activation, self._gate(), inputs, self.glu),
            (self.down, self.down_bias, None, None, Output(self.x.dtype, None, None, None), Glu()),
        ):
            results = inputs.results([choices, weight.shape[-1]], self.x)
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


@dataclass
class ExpertLayer(_Layer):
    indices: Tensor
    weights: Tensor

    def _check_choices(self) -> None:
        expect_dtype("indices", self.indices, INDICES)
        expect_shape("indices", self.indices, [self.x.shape[0], "k"])
        expect_dtype("weights", self.weights, FLOATS)
        expect_shape("weights", self.weights, self.indices.shape)

    def _choices(self, trace: Trace) -> list[Value]:
        return [trace.input(self.indices, "indices"), trace.input(self.weights, "weights")]


@dataclass
class RoutedExpertLayer(_Layer):
    logits: Tensor
    router: Router

    def _check_choices(self) -> None:
        ChooseExperts(self.logits, self.router).results()
        experts = (self.down if self.expert_map is None else self.expert_map).shape[0]
        expect_shape("logits", self.logits, [self.x.shape[0], experts - self.router.shared_experts])

    def _choices(self, trace: Trace) -> list[Value]:
        return ChooseExperts(self.logits, self.router).choices(trace)


class _LayerAndWeights(RoutedExpertLayer):
    def results(self) -> list[Result]:
        (y,), (_, weights) = super().results(), ChooseExperts(self.logits, self.router).results()
        return [y, weights._replace(dtype=self.logits.dtype)]

    def build(self, trace: Trace) -> list[Value]:
        x, (indices, weights) = trace.input(self.x, "x"), self._choices(trace)
        return [self._layer(trace, x, indices, weights), _core.convert(weights, DTYPES[self.logits.dtype])]


_expert_layer = operator("expert_layer", ExpertLayer)
_routed_expert_layer = operator("routed_expert_layer", RoutedExpertLayer)
_layer_and_weights = operator("_routed_layer_and_weights", _LayerAndWeights, "routed_expert_layer")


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
    is_gated: bool = True,
    weights_inputs: bool = False,
    expert_map: Tensor | None = None,
    residual: Tensor | None = None,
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
        is_gated: If not, `gate_up` is `[G, I, H]`, and an expert is `down(activation(up(x)))`.
        weights_inputs: A choice's weight multiplies its expert's input, as in Llama 4, and not its result.
        expert_map: `[E]`, for expert parallelism: the place among these G of each expert that `indices` may name, or
            -1 if another device has it.
        residual: `[T, H]`, added to the result. It is also the place for the output of shared experts.
    """
    experts = *flat_operand(gate_up), *flat_operand(down), gate_up_bias, down_bias
    options = activation, gate, precision, *flat_output(None, quantize), limit, alpha, beta
    return _expert_layer(x, *experts, *options, is_gated, weights_inputs, expert_map, residual, indices, weights)[0]


def routed_expert_layer(
    x: Tensor,
    logits: Tensor,
    router: Router,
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
    is_gated: bool = True,
    weights_inputs: bool = False,
    expert_map: Tensor | None = None,
    residual: Tensor | None = None,
) -> Tensor:
    """`expert_layer(x, *choose_experts(logits, router), gate_up, down)` as one program, which takes fewer launches."""
    experts = *flat_operand(gate_up), *flat_operand(down), gate_up_bias, down_bias
    options = activation, gate, precision, *flat_output(None, quantize), limit, alpha, beta
    choices = logits, *flat_router(router)
    return _routed_expert_layer(x, *experts, *options, is_gated, weights_inputs, expert_map, residual, *choices)[0]


def routed_layer_and_weights(
    x: Tensor,
    logits: Tensor,
    router: Router,
    gate_up: Operand,
    down: Operand,
    *,
    gate_up_bias: Tensor | None,
    down_bias: Tensor | None,
    activation: Activation,
    limit: float | None,
    alpha: float,
    beta: float,
    quantize: Quantization | None,
    is_gated: bool,
    weights_inputs: bool,
    residual: Tensor | None,
) -> list[Tensor]:
    """`routed_expert_layer`, and the choices' weights in the type of the logits, which gpt-oss's block returns too."""
    experts = *flat_operand(gate_up), *flat_operand(down), gate_up_bias, down_bias
    options = activation, None, "precise", *flat_output(None, quantize), limit, alpha, beta
    choices = logits, *flat_router(router)
    return _layer_and_weights(x, *experts, *options, is_gated, weights_inputs, None, residual, *choices)
