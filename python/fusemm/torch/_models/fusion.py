"""Gives a module a faster way to compute its `forward`. It stays the object and the kind of module that it was."""

import functools
import inspect
from collections.abc import Iterable
from typing import Any

from torch import nn

from . import sharing
from .analysis.reading import Guards, change_class, is_plain
from .analysis.same_input import Proof
from .layers import QuantizedLinear
from .lora.wrappers import under_plain_lora


class Fusion:
    """It runs only while its guards hold. Otherwise the module's own code does, and calls hooks and wrappers."""

    def __init__(self, module: nn.Module, guards: Guards, layers: Iterable[str] = ()) -> None:
        """`layers` are the children whose calls it stands in for."""
        self.forward = own_class(module).forward
        self._names = list(inspect.signature(self.forward).parameters)[1:]
        self._guards = guards + Guards(forwards=[(("", name), QuantizedLinear.forward) for name in layers])

    def install(self, module: nn.Module) -> None:
        change_class(module, _fused_class(own_class(module)))
        vars(module)["_fusion"] = self

    def run(self, module: Any, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        raise NotImplementedError

    def obstacle(self, module: Any) -> str | None:
        """Why the module's own code would run now."""
        return self._guards.failure(module)

    def describe(self, module: Any) -> str | None:
        """What is fused while there is no obstacle. None if it only serves other fusions."""
        return None

    def parts(self, module: Any) -> list[nn.Module]:
        """The modules that `describe` accounts for."""
        return []

    def _first_arguments(self, count: int, args: tuple[Any, ...], keywords: dict[str, Any]) -> list[Any] | None:
        """None unless the call gives these and no others."""
        named = [keywords[name] for name in self._names[len(args) : count] if name in keywords]
        return [*args, *named] if len(args) + len(keywords) == len(args) + len(named) == count else None


class MergedLayers(Fusion):
    """Layers with one input, such as q, k and v, as one matmul. Where the guards fail, each runs it for itself."""

    def __init__(self, module: nn.Module, proof: Proof) -> None:
        super().__init__(module, proof.guards)
        self.proof = proof

    def obstacle(self, module: Any) -> str | None:
        for name in self.proof.layers:
            layer = under_plain_lora(getattr(module, name, None))
            if not (
                isinstance(layer, nn.Module) and type(layer).forward is QuantizedLinear.forward and is_plain(layer)
            ):
                return f"{name} has a hook, or was patched or replaced"
        return super().obstacle(module)

    def run(self, module: Any, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        results = []
        for names in self.proof.groups if self.obstacle(module) is None else ():
            first, *others = [under_plain_lora(getattr(module, name)) for name in names]
            results.append(sharing.SharedResult(first.matmul, first.index, [layer.index for layer in others]))
        sharing.scope.results = tuple(results)
        try:
            return self._own_code(module, args, keywords)
        finally:
            sharing.scope.results = ()

    def _own_code(self, module: Any, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        return self.forward(module, *args, **keywords)

    def describe(self, module: Any) -> str:
        return "; ".join(f"{', '.join(names)} are one matmul" for names in self.proof.groups)


def fusion_of(module: nn.Module) -> Fusion | None:
    return vars(module).get("_fusion")


def own_class(module: nn.Module) -> Any:
    """The class that it had before it was fused."""
    return type(module).__bases__[0] if "_fused_forward" in vars(type(module)) else type(module)


def reaches_fusion(module: Any) -> bool:
    """Whether its `forward` runs a fusion: neither it nor a class of its has been patched."""
    kind, fusion = type(module), getattr(module, "_fusion", None)
    if fusion is None or "forward" in module.__dict__:
        return False
    return kind.forward is getattr(kind, "_fused_forward", None) and kind._own_class.forward is fusion.forward


def _new(kind: Any) -> nn.Module:
    return object.__new__(_fused_class(kind))


@functools.cache
def _fused_class(kind: type[nn.Module]) -> type[nn.Module]:
    """A `forward` on the instance would refer to it, and keep its weights in memory until a garbage collection."""

    @functools.wraps(kind.forward)
    def forward(self: Any, *args: Any, **keywords: Any) -> Any:
        # A new instance, as from `type(module)(config)`, has no fusion. Or the class has been patched.
        if self._fusion is None or kind.forward is not self._fusion.forward:
            return kind.forward(self, *args, **keywords)
        return self._fusion.run(self, args, keywords)

    def reduce(self: nn.Module, protocol: int) -> tuple[Any, ...]:
        return _new, (kind,), self.__getstate__()

    # With these, `inspect` finds the source of the class.
    origin = {name: value for name, value in vars(kind).items() if name in ("__module__", "__doc__", "__firstlineno__")}
    members = {"__qualname__": kind.__qualname__, "__reduce_ex__": reduce, "forward": forward}
    fused: Any = type(kind.__name__, (kind,), origin | members | {"_fusion": None, "_own_class": kind})
    fused._fused_forward = fused.forward  # A base class may have wrapped it.
    return fused  # type: ignore[no-any-return]
