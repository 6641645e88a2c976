"""How merged layers hand on their one matmul's result, within one call of the `forward` that was proven to allow it."""

import threading
from collections.abc import Callable

from torch import Tensor, nn


class SharedResult:
    """The layer that the code calls first computes all columns, and each other may claim its own once."""

    def __init__(self, matmul: nn.Module, first: int, others: list[int]) -> None:
        self.matmul, self._first, self._others = matmul, first, others
        self._unclaimed: dict[int, tuple[Tensor, Tensor]] = {}

    def get(self, index: int, x: Tensor, compute: Callable[[Tensor], Tensor]) -> Tensor:
        if index in self._unclaimed:
            source, y = self._unclaimed.pop(index)
            if source is x:
                return y
        y = compute(x)
        self._unclaimed = {other: (x, y) for other in self._others} if index == self._first else {}
        self._others = []
        return y


class _Scope(threading.local):
    def __init__(self) -> None:
        self.results: tuple[SharedResult, ...] = ()


scope = _Scope()
