"""A layer's tensors by name, checked as they are read."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

FLOATS = (torch.bfloat16, torch.float16, torch.float32, torch.float64)


def aligned(tensor: Tensor) -> Tensor:
    """A tensor may lie at any byte of a mapped file: older safetensors writers did not pad the header."""
    return tensor.clone() if tensor.data_ptr() % tensor.element_size() else tensor


def powers_of_two(exponents: Tensor) -> Tensor:
    """From the bytes of E8M0, where 127 stands for 1 and 255 for NaN."""
    return (exponents.double() - 127).exp2().float().masked_fill(exponents == 255, torch.nan)


class Store(Protocol):
    def __contains__(self, key: str) -> bool: ...

    def __getitem__(self, key: str) -> Tensor: ...

    def describe(self, key: str) -> str:
        """Where the key is or should be, to begin a message with."""


@dataclass(frozen=True)
class LayerTensors:
    store: Store
    prefix: str
    device: torch.device

    def __contains__(self, name: str) -> bool:
        return self.prefix + name in self.store

    def error(self, name: str, problem: str) -> ValueError:
        return ValueError(f"{self.store.describe(self.prefix + name)} {problem}")

    def holds_any(self, name: str) -> bool:
        """Whether any element differs from 0."""
        return bool(self.store[self.prefix + name].float().any())

    def read(self, name: str, dtypes: Collection[torch.dtype], shape: tuple[int, ...] | None, why: str = "") -> Tensor:
        """`why` names what, beside the layer's size, calls for this type and shape."""
        if name not in self:
            raise self.error(name, "is missing")
        tensor = self.store[self.prefix + name]
        cause = f"the config ({why})" if why else "the config"
        if tensor.dtype not in dtypes:
            raise self.error(name, f"is {tensor.dtype}, but {cause} calls for {' or '.join(map(str, dtypes))}")
        if shape is not None and tensor.shape != shape:
            # Tools differ on whether they write dimensions of size 1.
            if tensor.squeeze().shape != tuple(size for size in shape if size != 1):
                raise self.error(name, f"has the shape {list(tensor.shape)}, but {cause} calls for {list(shape)}")
            tensor = tensor.reshape(shape)
        return tensor.to(self.device)

    def read_scale(self, name: str, shape: tuple[int, ...], why: str = "") -> Tensor:
        scale = self.read(name, FLOATS, shape, why)
        scale = scale if scale.element_size() == 2 else scale.float()
        if not scale.isfinite().all():
            raise self.error(name, "holds NaN or infinity")
        return scale
