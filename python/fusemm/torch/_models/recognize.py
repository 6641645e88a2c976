"""Tells what a module computes by running it on probes, so that neither its class nor its spelling matters."""

import copy
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from .._products import Activation
from .layers import Part

_ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "silu": nn.functional.silu,
    "gelu": nn.functional.gelu,
    "gelu_tanh": partial(nn.functional.gelu, approximate="tanh"),
    "relu": nn.functional.relu,
}


def _probe(columns: int, seed: int) -> Tensor:
    """Small values tell the activations apart, and large ones show a clamp."""
    generator = torch.Generator().manual_seed(seed)
    values = torch.randn(1, 4, columns, generator=generator, dtype=torch.float64, device="cpu")
    return values * values.new_tensor([[1], [3], [30], [1e5]])


def _agree(got: object, expected: Tensor) -> bool:
    return isinstance(got, Tensor) and got.shape == expected.shape and got.double().allclose(expected, 1e-6, 1e-6)


def _attempt(function: Callable[..., object], *args: object) -> object:
    """A module that fails on a probe is some other kind of module."""
    try:
        with torch.no_grad():
            return function(*args)
    except Exception:
        return None


def _is_conv1d(module: nn.Module) -> bool:
    """GPT-2's linear layer, whose weight is [K, N]."""
    return type(module).__name__ == "Conv1D" and type(module).__module__.startswith("transformers.")


def is_linear(module: nn.Module) -> bool:
    if "weight" not in module._parameters:  # Pruning and parametrizations compute it.
        return False
    if type(module) is nn.Linear or _is_conv1d(module):
        return True
    # MultiheadAttention reads its out_proj's weight, and never calls it.
    if not isinstance(module, nn.Linear) or isinstance(module, nn.modules.linear.NonDynamicallyQuantizableLinear):
        return False
    if not set(module.state_dict()) <= {"weight", "bias"}:
        return False
    x, small = _probe(8, 0), copy.copy(module)
    tensors: dict[str, Any] = {"weight": _probe(8, 1)[0], "bias": None if module.bias is None else _probe(4, 2)[0, 0]}
    small._parameters = tensors
    return _agree(_attempt(small.forward, x), nn.functional.linear(x, **tensors))


def linears_in(module: nn.Module) -> dict[str, nn.Module]:
    return {name: child for name, child in module._modules.items() if child is not None and is_linear(child)}


def weight_of(linear: nn.Module, stored: Tensor | None = None) -> Tensor:
    """As [N, K]. `stored` stands in for the layer's own parameter."""
    weight = linear.get_parameter("weight") if stored is None else stored
    return weight.T if _is_conv1d(linear) else weight


@dataclass(frozen=True)
class MlpForm:
    """down(activation(up(x))), or down(activation(gate(x)) * up(x))."""

    inner: tuple[str, ...]
    """Up; or gate and up; or one layer whose halves they are."""
    down: str
    activation: Activation
    is_gated: bool


class _Recorder(nn.Module):
    def __init__(self, name: str, result: Tensor, calls: list[tuple[str, Tensor]]) -> None:
        super().__init__()
        self.name, self.result, self.calls = name, result, calls

    def forward(self, x: Tensor) -> Tensor:
        self.calls.append((self.name, x.clone()))
        return self.result.clone()


def _activation(hidden: object, gate: Tensor, up: Tensor | None) -> Activation | None:
    for name, function in _ACTIVATIONS.items():
        if _agree(hidden, function(gate) if up is None else function(gate) * up):
            return name
    return None


def _holds_nothing_else(module: nn.Module, linears: dict[str, nn.Module]) -> bool:
    names = [name for name, _ in (*module.named_parameters(), *module.named_buffers())]
    has_hooks = any(part._forward_hooks or part._forward_pre_hooks for part in module.modules())
    has_converted = any(isinstance(part, Part) for part in module.modules())
    return not has_hooks and not has_converted and all(name.partition(".")[0] in linears for name in names)


def mlp_form(module: nn.Module, linears: dict[str, nn.Module]) -> MlpForm | None:
    if len(linears) not in (2, 3) or isinstance(module, nn.Sequential) or not _holds_nothing_else(module, linears):
        return None
    if len(inspect.signature(module.forward).parameters) != 1:
        return None

    calls: list[tuple[str, Tensor]] = []
    results = {name: _probe(len(weight_of(layer)), seed) for seed, (name, layer) in enumerate(linears.items(), 1)}
    stand_in = copy.copy(module)
    stand_in._modules = module._modules | {name: _Recorder(name, result, calls) for name, result in results.items()}
    x = _probe(8, 0)
    y = _attempt(stand_in.forward, x.clone())
    if sorted(name for name, _ in calls) != sorted(linears):
        return None
    *inner_calls, (down, hidden) = calls
    if not _agree(y, results[down]) or not all(_agree(given, x) for _, given in inner_calls):
        return None

    inner = tuple(name for name, _ in inner_calls)
    first, last = results[inner[0]], results[inner[-1]]
    readings: list[tuple[tuple[str, ...], Tensor, Tensor | None]] = []
    if len(inner) == 1:
        readings = [(inner, first, None)]
        if first.shape[-1] % 2 == 0:
            readings.append((inner, *first.chunk(2, dim=-1)))  # type: ignore[arg-type]
    elif first.shape == last.shape:
        readings = [(inner, first, last), (inner[::-1], last, first)]
    for names, gate, up in readings:
        if activation := _activation(hidden, gate, up):
            return MlpForm(names, down, activation, is_gated=up is not None)
    return None


def holds_experts(module: nn.Module) -> bool:
    """transformers keeps the experts of a layer as one tensor for each projection."""
    return any(name == "down_proj" and tensor.ndim == 3 for name, tensor in module.named_parameters(recurse=False))


def experts_activation(module: nn.Module) -> Activation | None:
    """For experts that are gated MLPs of [experts, N, K] weights with no bias. Others give None."""
    if {name for name, _ in module.named_parameters()} != {"gate_up_proj", "down_proj"}:
        return None
    if getattr(module, "is_transposed", True) or not hasattr(module, "_apply_gate"):
        return None
    gate, up = _probe(64, 1)[0], _probe(64, 2)[0]
    return _activation(_attempt(module._apply_gate, torch.cat((gate, up), dim=-1)), gate, up)  # type: ignore[arg-type]
