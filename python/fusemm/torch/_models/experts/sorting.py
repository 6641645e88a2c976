"""Grouped matmuls on rows that PyTorch has sorted by expert. Nothing here waits for the GPU."""

from typing import Any

import torch
from torch import Tensor

from ..._ops.matmul import grouped_linear
from ..layers import PackedMatmul


class Sorting:
    def __init__(self, choices: Tensor, count: int) -> None:
        """As in `expert_layer`, a choice of none of the `count` experts is dropped. Its row comes last."""
        self.is_kept = (choices >= 0) & (choices < count)
        keys, self.places = choices.where(self.is_kept, count).flatten().sort(stable=True)
        self.counts = (keys[:, None] == torch.arange(count, device=keys.device)).sum(0, dtype=torch.int32)
        self.experts = keys.clamp(max=count - 1)

    def in_activation_order(self, rows: Tensor, matmul: PackedMatmul) -> Tensor:
        """Each expert has its own."""
        return rows if matmul.expert_order is None else rows.gather(1, matmul.expert_order[self.experts].long())

    def multiply(self, rows: Tensor, matmul: PackedMatmul, **epilogue: Any) -> Tensor:
        rounded = matmul.rounded(self.in_activation_order(rows, matmul))
        y: Tensor = grouped_linear(rounded, matmul.weight(), self.counts, matmul.bias, out_dtype=rows.dtype, **epilogue)
        return y

    def undone(self, rows: Tensor) -> Tensor:
        return rows[self.places.argsort()]
