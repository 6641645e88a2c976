"""Moves packed weights into a few large allocations.

While a model loads, vLLM has PyTorch round each large allocation up to 2 MiB and lend the rest to no other. Codes with
their scales are just over such a size, which would cost an 8B model in FP8 2% more memory.
"""

import torch
from torch import nn
from torch.utils.dlpack import from_dlpack

from .._formats.layer import ceil_div
from ..torch._runtime import wait_for_weights

_SLAB_BYTES = 2**29  # As much again is in use while one is filled.
_ALIGNMENT = 512  # As PyTorch's own.


class Slabs:
    def __init__(self) -> None:
        self._loose: list[nn.Parameter] = []

    def add(self, packed: nn.Parameter) -> None:
        if len(packed) < _SLAB_BYTES:
            self._loose.append(packed)
        if sum(map(len, self._loose)) >= _SLAB_BYTES:
            self.flush()

    def flush(self) -> None:
        loose, self._loose = self._loose, []
        if not loose:
            return
        sizes = [ceil_div(len(packed), _ALIGNMENT) * _ALIGNMENT for packed in loose]
        slab = torch.empty(sum(sizes), dtype=torch.uint8, device=loose[0].device)
        for packed, place in zip(loose, slab.split(sizes), strict=True):
            # Through DLPack each has a storage of its own, so that torch.compile sees no aliases or offsets.
            packed.data = from_dlpack(place[: len(packed)].copy_(packed.data))
        wait_for_weights(slab)
