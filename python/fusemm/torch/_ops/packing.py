"""`pack`, and the checks of its arguments."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from .._runtime import DTYPES, FP4_PAIRS
from .._tensors.checks import CODES, FLOATS, expect_choice, expect_dtype, expect_shape
from .._tensors.packed import PackedWeight, pack_checked
from .._tensors.quantized import NIBBLES, Quantized, parts_of
from .matmul import GATES, Gate, gate_of
from .operands import Operand, Result, check_operand, flat_operand
from .operators import Arguments, Signature


@dataclass
class _Pack(Arguments):
    weight: Operand
    bits: int | None = field(metadata={"name": "weight.bits"})
    input_dtype: torch.dtype
    gate: str | None

    def results(self) -> list[Result]:
        if isinstance(self.weight, PackedWeight):
            raise TypeError("weight is packed already")
        check_operand("weight", self.weight, is_weight=True)
        expect_shape("weight", self.weight.shape, ["N", "K"] if len(self.weight.shape) < 3 else ["G", "N", "K"])
        codes = parts_of(self.weight)["codes"]
        has_table = isinstance(self.weight, Quantized) and self.weight.table is not None
        expect_choice("weight.bits", self.bits, (None, 4) if has_table or codes.dtype in FP4_PAIRS else (None, 4, 8))
        if self.bits == 4:
            expect_dtype("weight.codes", codes, (*NIBBLES, *FP4_PAIRS))
        expect_dtype("input_dtype", self.input_dtype, (*FLOATS, *CODES))
        expect_choice("gate", self.gate, GATES)
        gate_of("weight", self.weight, self.gate)
        return []


_PACK = Signature("pack", _Pack)


def pack(
    weight: Tensor | Quantized, *, input_dtype: torch.dtype = torch.bfloat16, gate: Gate | None = None
) -> PackedWeight:
    """Copies a weight into the form that the kernels of its device read. It waits for the current stream.

    Args:
        weight: `[N, K]` for `linear`, or `[G, N, K]` for `grouped_linear` and `expert_layer`.
        input_dtype: That of the `x`, or of the codes of the `x`, that it will meet. The layout of 4-bit codes differs
            between 8-bit and 16-bit inputs.
        gate: As for `linear`, which then always gates.
    """
    bits = weight.bits if isinstance(weight, Quantized) else None
    _PACK.results(*flat_operand(weight), bits, input_dtype, gate)
    return pack_checked(weight, DTYPES[input_dtype], gate)
