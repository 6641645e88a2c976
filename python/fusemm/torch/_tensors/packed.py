"""Weights in the form that the kernels read."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .._runtime import is_capturing
from .packing import from_bytes, parse, to_bytes
from .quantized import Quantized, device_of, register_pytree


@dataclass(eq=False)
class PackedWeight:
    """What `pack` returns: one copy of a weight, for every token count and epilogue.

    Both fields are private to one release and one kind of device, so save what `unpack` returns instead. A module may
    keep `data` as a buffer and make the pair again on each call. Do not write to it.
    """

    data: Tensor
    format: str

    # These two do not call `parse`, so that Dynamo can trace them.
    @property
    def shape(self) -> torch.Size:
        return torch.Size([int(size) for size in self.format.split(";")[5].split(":")[2].split(",")])

    @property
    def gate(self) -> str | None:
        return self.format.split(";")[1] or None

    @property
    def device(self) -> torch.device:
        return self.data.device

    def unpack(self) -> Tensor | Quantized:
        """What was packed, bit for bit but for NaNs, on the same device."""
        return from_bytes(self.data, parse(self.format))

    def to(self, device: torch.device | str | int) -> "PackedWeight":
        """Packs the weight anew for another device."""
        if (target := device_of(device)) == self.device:
            return self
        return PackedWeight(*to_bytes(self.unpack().to(target), parse(self.format).input_dtype, self.gate))

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Ends a copy or an unpickling. Kernels read `data` early, so it must be whole before they are launched."""
        vars(self).update(state)
        if self.data.is_cuda and not is_capturing():
            torch.cuda.current_stream(self.device).synchronize()


register_pytree(PackedWeight, ("data",))
