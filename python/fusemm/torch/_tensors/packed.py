"""Weights in the form that the kernels read."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .._runtime import is_capturing
from . import format as _format
from .quantized import Quantized, device_of, register_pytree


@dataclass(eq=False)
class PackedWeight:
    """What `pack` returns: one copy of a weight, for every token count and epilogue.

    Both fields are private to one release and one kind of device, so save what `unpack` returns instead. A module may
    keep `data` as a buffer and make the pair again on each call. Do not write to it.
    """

    data: Tensor
    format: str

    @property
    def shape(self) -> torch.Size:
        return torch.Size(_format.shape_of(self.format))

    @property
    def gate(self) -> str | None:
        return _format.gate_of(self.format)

    @property
    def device(self) -> torch.device:
        return self.data.device

    def unpack(self) -> Tensor | Quantized:
        """What was packed, bit for bit but for NaNs, on the same device."""
        from .._ops.packing import unpack

        return unpack(self)

    def to(self, device: torch.device | str | int) -> "PackedWeight":
        """Packs the weight anew for another device."""
        from .._ops.packing import move

        return move(self, device_of(device))

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Ends a copy or an unpickling. Kernels read `data` early, so it must be whole before they are launched."""
        vars(self).update(state)
        if self.data.is_cuda and not is_capturing():
            torch.cuda.current_stream(self.device).synchronize()


register_pytree(PackedWeight, ("data",))
