"""Layers with one input, such as q, k and v, as one matmul."""

from typing import Any

from torch import nn

from . import sharing
from .fusion import Fusion
from .same_input import Proof


class MergedLayers(Fusion):
    """The module's own code runs in any case. Where the guards fail, each layer runs the matmul for itself."""

    def __init__(self, module: nn.Module, proof: Proof) -> None:
        super().__init__(module, proof.guards, proof.layers)
        self._groups = proof.groups

    def run(self, module: Any, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        results = []
        for names in self._groups if self._guards.hold(module) else ():
            first, *others = [getattr(module, name) for name in names]
            results.append(sharing.SharedResult(first.matmul, first.index, [layer.index for layer in others]))
        sharing.scope.results = tuple(results)
        try:
            return self.forward(module, *args, **keywords)
        finally:
            sharing.scope.results = ()
