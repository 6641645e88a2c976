"""Tells what a module computes for every input, by its class or by a trace of its code."""

import sys
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import permutations
from typing import get_args

from torch import Tensor, nn

from ..._ops.matmul import Activation
from .formulas import Term, linear, spellings
from .reading import Guards, has_usual_call, home_of
from .tracing import INPUT, trace


def is_conv1d(module: nn.Module) -> bool:
    """GPT-2's linear layer, whose weight is [K, N]."""
    return type(module).__name__ == "Conv1D" and type(module).__module__.startswith("transformers.")


def is_transformer_layer(module: nn.Module) -> bool:
    """A block of an encoder or a decoder in transformers."""
    layers = sys.modules.get("transformers.modeling_layers")
    return layers is not None and isinstance(module, layers.GradientCheckpointingLayer)


def _traces_as_linear(module: nn.Module) -> bool:
    weight, bias = Term("weight"), None if module._parameters.get("bias") is None else Term("bias")
    # The class is replaced, so nothing could fall back to its code: the proof must need no guards.
    return trace(module, "forward", {"weight": weight, "bias": bias}) == (linear(INPUT, weight, bias), Guards())


def is_linear(module: nn.Module) -> bool:
    if "weight" not in module._parameters or "bias" not in module._parameters:  # Pruning and the like compute them.
        return False
    if is_conv1d(module):  # A patch would expect the weight as [K, N].
        return "forward" not in vars(module) and home_of(type(module).forward) == type(module).__module__
    # MultiheadAttention reads its out_proj's weight, and never calls it.
    if not isinstance(module, nn.Linear) or isinstance(module, nn.modules.linear.NonDynamicallyQuantizableLinear):
        return False
    if type(module) is not nn.Linear and not (
        has_usual_call(module) and set(module.state_dict()) <= {"weight", "bias"}
    ):
        return False
    return home_of(type(module).forward) == nn.Linear.__module__ or _traces_as_linear(module)


def linears_in(module: nn.Module) -> dict[str, nn.Module]:
    return {name: child for name, child in module._modules.items() if child is not None and is_linear(child)}


def weight_of(linear: nn.Module, stored: Tensor | None = None) -> Tensor:
    """As [N, K]. `stored` stands in for the layer's own parameter."""
    weight = linear.get_parameter("weight") if stored is None else stored
    return weight.T if is_conv1d(linear) else weight


@dataclass(frozen=True)
class MlpForm:
    """down(activation(up(x))), or down(activation(gate(x)) * up(x))."""

    inner: tuple[str, ...]
    """Up; or gate and up; or one layer that holds both, gate first."""
    down: str
    activation: Activation
    is_gated: bool
    guards: Guards


def _activation(hidden: Term, gate: Term, up: Term | None) -> Activation | None:
    for name in get_args(Activation):
        if any(hidden == (term if up is None else term * up) for term in spellings(name, gate)):
            return name  # type: ignore[no-any-return]
    return None


def _readings(results: dict[str, Term]) -> Iterator[tuple[tuple[str, ...], Term, Term | None]]:
    """Inner layers, with the gate and the up projection that they would give."""
    for name, result in results.items():
        yield (name,), result, None
        if (result.width or 0) % 2 == 0:
            yield (name,), *result.split_in_two()
    for gate, up in permutations(results, 2):
        if results[gate].width == results[up].width:
            yield (gate, up), results[gate], results[up]


def mlp_form(module: nn.Module, linears: dict[str, nn.Module]) -> MlpForm | None:
    def call(name: str, input: Term) -> Term:
        return Term("layer", (name, input), len(weight_of(linears[name])))

    if (traced := trace(module, "forward", {name: partial(call, name) for name in linears})) is None:
        return None
    y, guards = traced
    if y.operation != "layer":
        return None
    down, hidden = y.operands
    for inner, gate, up in _readings({name: call(name, INPUT) for name in linears if name != down}):
        if activation := _activation(hidden, gate, up):
            return MlpForm(inner, down, activation, up is not None, guards)
    return None


def holds_experts(module: nn.Module) -> bool:
    """transformers keeps the experts of a layer as one tensor for each projection, most often under this name."""
    own = dict(module.named_parameters(recurse=False))
    if "Expert" in type(module).__name__ and type(module).__module__.startswith("transformers.models."):
        return not isinstance(module, nn.Linear) and any(tensor.ndim > 1 for tensor in own.values())
    return "down_proj" in own and own["down_proj"].ndim == 3
