"""Tells whether a layer's cosines and sines are the same in both halves of a head."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..._ops.decoder import Rope
from ..analysis.reading import Guards, is_plain
from ..attention.limits import may_read
from ..fusion import Fusion


def _first_half(angles: Tensor, batch: int) -> Tensor:
    """Given a slice, Inductor would compute a copy of it for each layer."""
    (rows, tokens, size), strides = angles.shape, angles.stride()
    return angles.as_strided((batch, tokens, size // 2), (strides[0] if rows == batch else 0, *strides[1:]))


class Angles(NamedTuple):
    """[1 or B, T, D], with equal halves. A layer's code takes any pair of tensors, but `Rope` holds only one half."""

    cos: Tensor
    sin: Tensor

    def rope(self, batch: int) -> Rope:
        return Rope(_first_half(self.cos, batch), _first_half(self.sin, batch))


def angles_of(pair: Any) -> Angles | None:
    """A pair from elsewhere, as in a model of which only the layers were quantized, has to be read."""
    if type(pair) is Angles:
        return pair
    if not isinstance(pair, tuple | list) or len(pair) != 2 or not all(map(_has_equal_halves, pair)):
        return None
    cos, sin = pair
    return Angles(cos, sin) if (cos.shape, cos.dtype) == (sin.shape, sin.dtype) else None


def _has_equal_halves(angles: Any) -> bool:
    if type(angles) is not Tensor or not may_read(angles) or angles.is_meta or angles.ndim != 3:
        return False
    half = angles.shape[-1] // 2
    return torch.equal(angles[..., :half], angles[..., half:])


class MarkedAngles(Fusion):
    """It runs the embedding's own code, and returns that pair as `Angles`, which need no reading."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__(module, Guards())

    def obstacle(self, module: Any) -> str | None:
        return None if is_plain(module) else "it has a hook"

    def run(self, module: Any, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        pair = self.forward(module, *args, **keywords)
        return Angles(*pair) if is_plain(module) else pair
