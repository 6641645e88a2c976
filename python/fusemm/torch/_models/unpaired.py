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
class _Unpaired(Linear):
    is_up: Tensor
    """Not a constant, since only a graph in which gate and up meet reads the paired layout."""

    def build(self, trace: Trace) -> list[Value]:
        y = self._matmul(trace)
        *leading, width = y.shape
        gate, up = (_core.slice(y, [0] * len(leading) + [at], [*leading, at + width // 2]) for at in (0, width // 2))
        is_up = _core.broadcast_to(trace.input(self.is_up, "is_up"), gate.shape)
        return self.output.build(trace, _core.select(is_up, up, gate), self.x)


_unpaired = operator("_unpaired_linear", _Unpaired, "linear")


def unpaired_linear(
    x: Tensor | Quantized,
    weight: PackedWeight,
    bias: Tensor | None,
    is_up: bool,
    dtype: torch.dtype,
    counts: Tensor | None = None,
) -> Tensor:
    """Either takes as long as both. With `counts`, the matmul is that of `grouped_linear`."""
    inputs = *flat_operand(x), *flat_operand(weight), counts, bias
    flag = torch.full((), is_up, device=weight.device)
    return _unpaired(*inputs, None, None, None, "precise", *flat_output(dtype, None), None, 1.0, 0.0, flag)[0]
