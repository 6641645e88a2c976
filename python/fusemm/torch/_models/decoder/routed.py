"""A block of a router and its experts, as the router's matmul and `routed_expert_layer`."""

from typing import Any

from torch import Tensor, nn

from ..._ops.experts import routed_expert_layer, routed_layer_and_weights
from ..._ops.routing import choose_experts
from ..analysis.reading import Guards, Unproven, is_plain
from ..experts.fused import FusedExperts
from ..fusion import Fusion, reaches_fusion
from .hooks import is_watched
from .routers import codes_of


def _can_add(addend: Any, x: Tensor) -> bool:
    """Otherwise the block's own code would broadcast or promote."""
    return isinstance(addend, Tensor) and addend.shape == x.shape and addend.dtype == x.dtype


def _why_not_one_program(experts: Any) -> str | None:
    if type(experts._fusion) is not FusedExperts:
        return "its experts are sharded"
    return experts._fusion.why_in_parts(experts)


class RoutedBlock(Fusion):
    """Shared experts are called as modules, and their output is added in the last launch."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__(module, Guards())
        self._code, self._router = codes_of(module)
        self._router_forward = type(getattr(module, self._code.router)).forward

    def obstacle(self, module: Any) -> str | None:
        if (failure := super().obstacle(module)) is not None:
            return failure
        router, experts = getattr(module, self._code.router), module.experts
        if type(router).forward is not self._router_forward or "forward" in router.__dict__:
            return f"{self._code.router} was patched or replaced"
        if is_watched(router):
            return f"{self._code.router} has a hook"
        options = self._router.options(router)
        if options.top_k > router.weight.shape[0] // options.groups * options.top_groups:
            return "it chooses more experts than its best groups have"
        if module.training:
            return "it is in training mode"
        if not (reaches_fusion(experts) and is_plain(experts)):
            return "experts has a hook, or was patched or replaced"
        return self._experts_obstacle(experts)

    def _experts_obstacle(self, experts: Any) -> str | None:
        return _why_not_one_program(experts)

    def describe(self, module: Any) -> str:
        return f"the router's matmul and routed_expert_layer, with {module.experts._fusion.form.activation}"

    def parts(self, module: Any) -> list[nn.Module]:
        return [getattr(module, self._code.router), module.experts]

    def run(self, module: Any, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        arguments = self._first_arguments(1, args, keywords)
        x = None if arguments is None else arguments[0]
        if not isinstance(x, Tensor) or x.ndim != 3 or self.obstacle(module) is not None:
            return self.forward(module, *args, **keywords)
        if self._code.shared is None:
            return self.plus(module, x, None)
        shared = self._code.shared(module, x)
        return self.plus(module, x, shared) if _can_add(shared, x) else self.plus(module, x, None) + shared

    def takes_residual(self, module: Any, x: Tensor, residual: Tensor) -> bool:
        """Whether `plus` may stand in for a call of the block and the sum after it."""
        is_free = self._code.shared is None and not self._code.returns_weights and _can_add(residual, x)
        return is_free and reaches_fusion(module) and is_plain(module) and self.obstacle(module) is None

    def plus(self, module: Any, x: Tensor, residual: Tensor | None) -> Any:
        """The routed experts' result for [B, T, H], plus `residual`."""
        router, rows = getattr(module, self._code.router), x.flatten(0, 1)
        routing = rows, self._router.logits(router, rows), self._router.options(router)
        experts = module.experts._fusion.arguments(module.experts)
        experts["residual"] = None if residual is None else residual.flatten(0, 1)
        if not self._code.returns_weights:
            return routed_expert_layer(*routing, **experts).view(x.shape)
        y, weights = routed_layer_and_weights(*routing, **experts)
        return y.view(x.shape), weights


class DenseBlock(RoutedBlock):
    """It runs only the chosen experts, also where they are sharded or run in parts."""

    def _experts_obstacle(self, experts: Any) -> str | None:
        return "an expert adds its bias even if it is not chosen" if experts._fusion.has_bias(experts) else None

    def describe(self, module: Any) -> str:
        if (cause := _why_not_one_program(module.experts)) is None:
            return super().describe(module)
        return f"choose_experts and grouped matmuls, since {cause}"

    def run(self, module: Any, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        arguments = self._first_arguments(1, args, keywords)
        if arguments is None or self.obstacle(module) is not None:
            return self.forward(module, *args, **keywords)
        assert self._code.shared is not None
        router, experts, rows = getattr(module, self._code.router), module.experts, arguments[0]
        rows = rows.reshape(-1, experts._fusion.form.layout.hidden)
        logits, options = self._router.logits(router, rows), self._router.options(router)
        shared = self._code.shared(module, rows)
        if _why_not_one_program(experts) is None and _can_add(shared, rows):
            y = routed_expert_layer(rows, logits, options, **experts._fusion.arguments(experts), residual=shared)
            return y, logits
        return shared + experts._fusion.routed(experts, rows, *choose_experts(logits, options)), logits


def fuse_block(block: nn.Module) -> None:
    """Or `Unproven`."""
    is_dense = codes_of(block)[0].is_dense
    if is_dense != block.get_submodule("experts")._fusion.form.layout.is_dense:  # type: ignore[union-attr]
        raise Unproven("its experts are of another kind than its code calls")
    (DenseBlock if is_dense else RoutedBlock)(block).install(block)
