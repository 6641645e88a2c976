"""The model that calls the decoder layers, which lets them append to a static cache."""

from typing import Any

from ..attention.support import CACHE
from ..fusion import Fusion, reaches_fusion
from . import appends
from .hooks import has_users_hook
from .layer import FusedLayer


class FusedStack(Fusion):
    """It runs the model's own code, with `Appends` in scope."""

    def obstacle(self, module: Any) -> str | None:
        # A layer's fusion settles the lengths before it falls back. A hook, a patch or another layer would not.
        for layer in module.layers:
            if not (reaches_fusion(layer) and isinstance(layer._fusion, FusedLayer)) or has_users_hook(layer):
                return "not all of its layers are fused and free of hooks, so a static cache appends for itself"
        return super().obstacle(module)

    def describe(self, module: Any) -> str:
        return "its layers append to a static cache in project_qkv, given one new token and no sliding window"

    def run(self, module: Any, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        cache, outer = keywords.get(CACHE), appends.scope.appends
        if not appends.takes_appends(cache) or self.obstacle(module) is not None:
            return self.forward(module, *args, **keywords)
        step = appends.scope.appends = appends.Appends(cache)
        try:
            return self.forward(module, *args, **keywords)
        finally:
            appends.scope.appends = outer
            step.settle()
