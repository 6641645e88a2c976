"""The gate or the up projection alone, from a weight that was packed to give `activation(gate) * up`."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ... import _core
from ..._core import Value
from .._ops.matmul import Linear
from .._ops.operands import flat_operand, flat_output
from .._ops.operators import operator
from .._runtime import Trace
from .._tensors.packed import PackedWeight
from .._tensors.quantized import Quantized


@dataclass
class _Half(Linear):
    is_up: Tensor
    """Not a constant, since only a graph in which both halves meet reads the gated layout."""

    def build(self, trace: Trace) -> list[Value]:
        y = self._matmul(trace)
        *leading, width = y.shape
        gate, up = (_core.slice(y, [0] * len(leading) + [at], [*leading, at + width // 2]) for at in (0, width // 2))
        is_up = _core.broadcast_to(trace.input(self.is_up, "is_up"), gate.shape)
        return self.output.build(trace, _core.select(is_up, up, gate), self.x.default_result_type())


_half = operator("_linear_half", _Half, "linear")


def linear_half(
    x: Tensor | Quantized,
    weight: PackedWeight,
    bias: Tensor | None,
    half: int,
    dtype: torch.dtype,
    counts: Tensor | None = None,
) -> Tensor:
    """Half 0 is the gate. Either takes as long as both. With `counts`, the matmul is that of `grouped_linear`."""
    inputs = *flat_operand(x), *flat_operand(weight), counts, bias
    is_up = torch.full((), half == 1, device=weight.device)
    return _half(*inputs, None, None, None, "precise", *flat_output(dtype, None), is_up)[0]
