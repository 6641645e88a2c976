"""Lets a layer tell that its cosines and sines come from a known rotary embedding."""

from typing import Any, NamedTuple

from torch import Tensor, nn

from ..._ops.decoder import Rope
from ..analysis.reading import Guards, is_plain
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


class MarkedAngles(Fusion):
    """It runs the embedding's own code, and returns that pair as `Angles`."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__(module, Guards())

    def obstacle(self, module: Any) -> str | None:
        return None if is_plain(module) else "it has a hook"

    def run(self, module: Any, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        pair = self.forward(module, *args, **keywords)
        return Angles(*pair) if is_plain(module) else pair
