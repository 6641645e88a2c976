"""fusemm.jax.expert_layer. Its graph comes from the library's builder, and then takes the way of any function's."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import jax
import numpy as np

from .. import _core
from .._core import Value
from ._function import Function
from ._lowering import Lowered, constant_leaves, type_of

_DTYPES: dict[str, Any] = {name: np.dtype(getattr(jax.numpy, row[0])) for name, row in _core.TYPES.items()}
_NAMES = {dtype: name for name, dtype in _DTYPES.items()}
_CHOICES = {
    "scoring": ("softmax", "sigmoid"),
    "activation": (None, "relu", "relu2", "gelu", "gelu_tanh", "silu"),
    "gate": ("halves", "interleaved", None),
    "precision": ("fast", "precise", "highest"),
}


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Quantized:
    """The array `(codes - zero) * scale`, of shape `[G, N, K]`.

    `block` has the rows and columns that share a scale. Without it, they follow from the shape of `scale`.
    """

    codes: Any
    scale: Any
    zero: Any = None
    block: tuple[int, int] | None = field(default=None, metadata={"static": True})


class Experts(NamedTuple):
    """The weights are arrays or `Quantized`."""

    gate_up: Any
    """`[G, 2 I, H]`, or `[G, I, H]` without a gate."""
    down: Any
    """`[G, H, I]`."""
    gate_up_bias: Any = None
    down_bias: Any = None


def _name_of(dtype: Any) -> str:
    if np.dtype(dtype) not in _NAMES:
        raise TypeError(f"expert_layer: fusemm lacks the type {np.dtype(dtype)}")
    return _NAMES[np.dtype(dtype)]


def _operand(weight: Any) -> Any:
    if isinstance(weight, Quantized):
        return _core.QuantizedValue(weight.codes, weight.scale, weight.block or (), weight.zero)
    return weight


def _built(
    build: Callable[..., Value], args: Sequence[Any], kwargs: dict[str, Any], constants: Sequence[int]
) -> Lowered:
    """As `lower`, for a function of the builder's values."""
    graph, leaves = _core.Graph(), jax.tree.leaves((args, kwargs))
    parameters = [graph.parameter(_name_of(kind.dtype), kind.shape) for kind in map(type_of, leaves)]
    given, named = jax.tree.unflatten(jax.tree.structure((args, kwargs)), parameters)
    graph.output(y := build(*given, **named))
    return Lowered(
        name=build.__name__,
        text=str(graph),
        values=leaves,
        constants=tuple(constant_leaves(args, constants)),
        captured=[],
        results=[jax.ShapeDtypeStruct(y.shape, _DTYPES[y.dtype])],
        result_tree=jax.tree.structure(0),
    )


def expert_layer(
    top_k: int | None = None,
    *,
    scoring: Literal["softmax", "sigmoid"] = "softmax",
    renormalize: bool = True,
    groups: int = 1,
    top_groups: int = 1,
    scale: float = 1.0,
    shared_experts: int = 0,
    activation: Literal["relu", "relu2", "gelu", "gelu_tanh", "silu"] | None = "silu",
    gate: Literal["halves", "interleaved"] | None = "halves",
    limit: float | None = None,
    alpha: float = 1.0,
    beta: float = 0.0,
    weights_inputs: bool = False,
    quantize_to: Any = None,
    block: int | None = 128,
    precision: Literal["fast", "precise", "highest"] = "precise",
) -> Function:
    """A router and its experts, as `layer(x, logits, experts, *, bias=None, expert_map=None, residual=None)`.

    `x` and `residual` are `[T, H]`, `logits` is `[T, G]`, and `experts` is an `Experts`, which is the constant
    argument. `bias` is the router's. The options mean what they do in `fusemm.torch.Router` and
    `fusemm.torch.expert_layer`, except for these.

    Args:
        top_k: Without it there is no router, and the layer takes `(indices, weights)` in the place of the logits.
        gate: None for experts without a gate.
        quantize_to: The 8-bit type to which the inputs of both matmuls are quantized.
        block: The columns that then share a dynamic scale. 0 means whole rows, and None all rows together.
    """
    for name, given in ("scoring", scoring), ("activation", activation), ("gate", gate), ("precision", precision):
        if given not in _CHOICES[name]:
            raise ValueError(f"expert_layer: {name} is {given!r}, but must be one of {_CHOICES[name]}")
    router: dict[str, Any] = {"scoring": scoring, "renormalize": renormalize, "groups": groups}
    router |= {"top_groups": top_groups, "scale": scale, "shared_experts": shared_experts}
    if top_k is None and (changed := [name for name in router if router[name] != _DEFAULTS[name].default]):
        raise ValueError(f"expert_layer: {changed[0]} is an option of the router, which needs top_k")
    code_type = None if quantize_to is None else _name_of(quantize_to)

    def choices(routing: Any, bias: Value | None, experts: int) -> Sequence[Value]:
        if top_k is None:
            if not isinstance(routing, tuple | list) or len(routing) != 2 or bias is not None:
                raise TypeError("expert_layer: without top_k, the layer takes (indices, weights), and no bias")
            return routing
        if not isinstance(routing, Value) or routing.shape[1:] != [experts - shared_experts]:
            raise ValueError(f"expert_layer: the logits must be an array of shape [T, {experts - shared_experts}]")
        return _core.choose_experts(routing, top_k, bias=bias, **router)

    def layer(
        x: Value,
        routing: Any,
        experts: Experts,
        *,
        bias: Value | None = None,
        expert_map: Value | None = None,
        residual: Value | None = None,
    ) -> Value:
        if not isinstance(experts, Experts):
            raise TypeError(f"expert_layer: experts must be an Experts, not {type(experts).__name__}")
        if residual is not None and residual.shape != x.shape:
            raise ValueError(f"expert_layer: residual has shape {residual.shape}, but x has shape {x.shape}")
        count = next(iter(jax.tree.leaves(experts.down if expert_map is None else expert_map)[0].shape), 0)
        indices, weights = choices(routing, bias, count)
        y = _core.expert_layer(
            x,
            indices,
            weights,
            _operand(experts.gate_up),
            _operand(experts.down),
            interleaved=gate == "interleaved",
            gate_up_bias=experts.gate_up_bias,
            down_bias=experts.down_bias,
            activation=activation or "none",
            quantize_to=code_type,
            block=block,
            precision=precision,
            scale=None,
            constants=_core.GluConstants(limit, alpha, beta),
            is_gated=gate is not None,
            weights_inputs=weights_inputs,
            expert_map=expert_map,
        )
        return (
            y if residual is None else _core.convert(_core.convert(y, "f32") + _core.convert(residual, "f32"), y.dtype)
        )

    return Function(layer, (2,), False, None, _built)


_DEFAULTS = inspect.signature(expert_layer).parameters
