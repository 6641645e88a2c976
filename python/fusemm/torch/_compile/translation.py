"""From ATen's operations to a fusemm graph. The modules beside this one add the rules."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from ... import _core
from ..._core import Value
from .._runtime import DTYPES, TORCH_DTYPES, Trace
from .nodes import dtype_of, example_shape, is_packed, is_tensor, operation

Operand = Value | float


class Unsupported(Exception):
    """An operation that stays with Inductor. The message says why."""


@dataclass(frozen=True)
class Site:
    """Where a rule is applied: the trace to add to, and what PyTorch says of the result."""

    trace: Trace
    dtype: str
    keeps_f32: bool  # Whether matmuls of f32 must keep every bit.
    device: torch.device

    @property
    def graph(self) -> _core.Graph:
        return self.trace.graph

    @property
    def is_float(self) -> bool:
        return TORCH_DTYPES[self.dtype].is_floating_point

    def cast(self, operand: Operand, dtype: str | None = None) -> Value:
        """A tensor or a number in the result's type, as PyTorch converts it."""
        dtype = dtype or self.dtype
        if dtype == "f8e8m0fnu" and not (isinstance(operand, Value) and operand.dtype == dtype):
            raise Unsupported("fusemm does not round to float8_e8m0fnu as PyTorch does")
        if not isinstance(operand, Value):
            return self.graph.scalar(dtype, _as_number(operand, TORCH_DTYPES[dtype]))
        if operand.dtype == dtype:
            return operand
        if dtype == "pred":
            return _core.binary("not_equal", operand, 0)
        if dtype == "f8e4m3fn" and _FP8_SATURATES:
            operand = _core.clamp(self.cast(operand, "f32"), -448, 448)
        if TORCH_DTYPES[operand.dtype].is_floating_point and not TORCH_DTYPES[dtype].is_floating_point:
            operand = self._truncated(operand, dtype)
        return _core.convert(operand, dtype)

    def _truncated(self, x: Value, dtype: str) -> Value:
        """PyTorch reaches 8 bits by way of a long integer, and so wraps around where fusemm's conversion saturates."""
        long = "s64" if dtype in ("u8", "s64") else "s32"
        least = torch.iinfo(TORCH_DTYPES[long]).min
        wide = x if x.dtype == "f64" else self.cast(x, "f32")
        if self.device.type == "cpu" and not _CPU_SATURATES:
            converts = _core.unary("abs", wide) < -float(least)
        elif self.device.type != "cpu" and (long == "s64" or x.dtype == "f64"):
            converts = wide >= float(least)  # From or to 64 bits, PTX's cvt turns NaN into the least integer.
        else:
            return _core.convert(x, long)
        return _core.select(converts, _core.convert(x, long), self.cast(least, long))


# What an overflow gives differs between versions of PyTorch.
_FP8_SATURATES = not torch.tensor(1e3, device="cpu").to(torch.float8_e4m3fn).float().isnan()
# On x86, a float that does not fit a long integer gives the least one.
_CPU_SATURATES = bool(torch.tensor(1e30, device="cpu").int() > 0)


def _as_number(number: float, dtype: torch.dtype) -> float:
    if dtype.is_floating_point:
        return float(number)
    if dtype == torch.bool:
        return float(bool(number))
    limits = torch.iinfo(dtype)
    wrapped = (int(number) - limits.min) % (1 << limits.bits) + limits.min
    if float(wrapped) != wrapped:
        raise Unsupported(f"{number} is too long a number")
    return float(wrapped)


def name_of(dtype: torch.dtype) -> str:
    if dtype not in DTYPES:
        raise Unsupported(f"fusemm lacks the type {dtype}")
    return DTYPES[dtype]


def stand_in(trace: Trace, node: Node) -> Value | torch.Tensor | int:
    """A parameter, packed bytes or a size, as the node was in the call being compiled."""
    if not is_tensor(node):
        return example_shape(node)[0]
    if is_packed(node):
        data: torch.Tensor = node.meta["val"]
        return data
    trace.inputs.append(None)
    return trace.graph.parameter(name_of(dtype_of(node)), example_shape(node))


Rule = TypeVar("Rule", bound=Callable[..., Value])
_RULES: dict[Any, Callable[..., Value]] = {}


def rule(*operators: Any) -> Callable[[Rule], Rule]:
    """Registers a function of a Site and the operator's own arguments, for one overload or for all."""

    def register(function: Rule) -> Rule:
        _RULES.update(dict.fromkeys(operators, function))
        return function

    return register


def translate(node: Node, value_of: Callable[[Node], Any], trace: Trace, keeps_f32: bool) -> Value:
    """`value_of` gives a Value for each tensor that the node takes, but packed bytes, and an int for each size."""
    function = _RULES.get(node.target) or _RULES.get(operation(node))
    if function is None:
        raise Unsupported("fusemm lacks this operation")
    site = Site(trace, name_of(dtype_of(node)), keeps_f32, node.meta["val"].device)
    return function(site, *map_arg(node.args, value_of), **map_arg(node.kwargs, value_of))
