"""A decoder layer as `project_qkv`, attention and `feed_forward`."""

import sys
from typing import Any

from torch import Tensor, nn

from ..._ops.decoder import Norm, feed_forward, project_qkv
from ..._tensors.stored import aligned
from ..analysis.reading import Unproven, follow, is_plain
from ..attention import caches, paged, support
from ..attention.scales import scales_of
from ..fusion import Fusion, reaches_fusion
from ..layers import QuantizedLinear, matmul_of
from ..mlp import FusedMlp
from ..parallel import Summand
from . import appends
from .hooks import is_watched
from .known import LayerForm, NormForm
from .rotary import Angles, angles_of
from .routed import RoutedBlock

_ARGUMENTS = ("position_embeddings", "attention_mask", support.CACHE)
_PASSED_ON = ("position_ids", "use_cache", *paged.KEYWORDS)


def _norm(owner: nn.Module, form: NormForm | None) -> Norm | None:
    if form is None:
        return None
    module = getattr(owner, form.name)
    return Norm(module.weight, getattr(module, form.eps), form.offset)


def _normed(owner: nn.Module, form: NormForm | None, x: Tensor) -> Tensor:
    return x if form is None else getattr(owner, form.name)(x)


def _is_whole_matmul(layer: Any) -> bool:
    """Whether a call of it does nothing else."""
    if matmul_of([layer]) is None or isinstance(layer, Summand):
        return False
    return type(layer).forward is QuantizedLinear.forward and is_plain(layer)


def _are_known(keywords: dict[str, Any]) -> bool:
    """Or ask for nothing."""
    return all(
        name in (*_ARGUMENTS, *_PASSED_ON) or value is None or value is False for name, value in keywords.items()
    )


def _fit(attention: Any, x: Any, cos: Tensor) -> bool:
    """Otherwise the layer's own code would broadcast or promote."""
    if not isinstance(x, Tensor) or x.ndim != 3 or cos.shape[1:] != (x.shape[1], attention.head_dim):
        return False
    return (cos.shape[0] == 1 or cos.shape[0] == x.shape[0]) and x.dtype == cos.dtype == attention.q_proj.matmul.dtype


class FusedLayer(Fusion):
    """An output projection or an MLP that it cannot stand in for, such as LoRA's or experts, is called as a module."""

    def __init__(self, module: nn.Module, form: LayerForm) -> None:
        super().__init__(module, form.guards)
        self._form = form
        for parameter in module.parameters():  # A norm's weight may be mapped from any offset of a file.
            if parameter.ndim == 1 and (copy := aligned(parameter)) is not parameter:
                parameter.data = copy

    def obstacle(self, module: Any) -> str | None:
        if (failure := super().obstacle(module)) is not None:
            return failure
        attention = module.self_attn
        if is_watched(module):
            return "it has a hook"
        if not (reaches_fusion(attention) and attention._fusion.forward is self._form.attention):
            return "self_attn was patched or replaced"
        if is_watched(attention):
            return "self_attn has a hook"
        if module.training or attention.training:
            return "it is in training mode"
        if matmul_of([attention.q_proj, attention.k_proj, attention.v_proj]) is None:
            return "q_proj, k_proj and v_proj are not one matmul"
        return None

    def describe(self, module: Any) -> str:
        if (obstacle := self._mlp_obstacle(module.mlp)) is not None:
            return f"project_qkv and attention; its own code does the rest, since {obstacle}"
        is_whole = _is_whole_matmul(module.self_attn.o_proj)
        return "project_qkv, attention and feed_forward" + ("" if is_whole else ", without o_proj")

    def parts(self, module: Any) -> list[nn.Module]:
        return [module.self_attn, *([] if self._mlp_obstacle(module.mlp) else [module.mlp])]

    def run(self, module: Any, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        if len(args) == 1 and _are_known(keywords) and self.obstacle(module) is None:
            x, angles = args[0], angles_of(keywords.get("position_embeddings"))
            if angles is not None and _fit(module.self_attn, x, angles.cos):
                return self._feed_forward(module, self._attend(module, x, angles, keywords), x)
        if appends.scope.appends is not None:
            appends.scope.appends.settle()
        return self.forward(module, *args, **keywords)

    def _attend(self, module: Any, x: Tensor, angles: Angles, keywords: dict[str, Any]) -> Tensor:
        form, attention, (batch, tokens, _) = self._form, module.self_attn, x.shape
        matmul, size = attention.q_proj.matmul, attention.head_dim
        heads, kv_heads = matmul.edges[1] // size, (matmul.edges[2] - matmul.edges[1]) // size
        cache, step, target = keywords.get(support.CACHE), appends.scope.appends, None
        others = {name: given for name, given in keywords.items() if name not in _ARGUMENTS}
        if step is not None and step.cache is cache and tokens == 1:
            target = step.target(attention.layer_idx, (batch, kv_heads, size), x, scales_of(attention))
        query, key, value, _ = project_qkv(
            x,
            matmul.projection(),
            heads=heads,
            kv_heads=kv_heads,
            head_size=size,
            norm=_norm(module, form.input_norm),
            q_norm=_norm(attention, form.q_norm),
            k_norm=_norm(attention, form.k_norm),
            rope=angles.rope(batch),
            cache=target,
        )
        if target is not None:
            key, value = target.keys, target.values
        assert key is not None and value is not None
        key, value = key.transpose(1, 2), value.transpose(1, 2)
        if target is not None and target.key_scale is not None and not support.is_ours(attention):
            key, value = attention.cache_scales.decode(key, value, x.dtype)
        elif target is None and cache is not None:
            more = {"kwargs": others} if form.gives_keywords else {}
            key, value = caches.update(attention, cache, key, value, attention.layer_idx, is_direct=True, **more)

        home = sys.modules[form.home]
        attend = home.ALL_ATTENTION_FUNCTIONS.get_interface(
            attention.config._attn_implementation, home.eager_attention_forward
        )
        found = {name: follow(attention, path) for name, path in form.options.items()}
        options = {name: None if option is Unproven else option for name, option in found.items()}
        tensors = query.transpose(1, 2), key, value, keywords.get("attention_mask")
        y: Tensor = attend(attention, *tensors, dropout=0.0, scaling=attention.scaling, **options, **others)[0]
        return y.reshape(batch, tokens, -1).contiguous()

    def _mlp_obstacle(self, mlp: Any) -> str | None:
        fusion = getattr(mlp, "_fusion", None)
        if not (isinstance(fusion, FusedMlp) and fusion.form.is_gated):
            return "mlp is not a fused gated MLP"
        if not (reaches_fusion(mlp) and is_plain(mlp)):
            return "mlp has a hook, or was patched"
        if fusion.obstacle(mlp) is not None or matmul_of([getattr(mlp, fusion.form.down)]) is None:
            return "mlp has changed"
        return None

    def _feed_forward(self, module: Any, attended: Tensor, residual: Tensor) -> Tensor:
        form, mlp, output = self._form, module.mlp, module.self_attn.o_proj
        if self._mlp_obstacle(mlp) is not None:
            stream = residual + _normed(module, form.output_norm, output(attended))
            x, block = _normed(module, form.norm, stream), getattr(mlp, "_fusion", None)
            if form.down_norm is None and isinstance(block, RoutedBlock) and block.takes_residual(mlp, x, stream):
                total: Tensor = block.plus(mlp, x, stream)
                return total
            return stream + _normed(module, form.down_norm, mlp(x))

        down = getattr(mlp, mlp._fusion.form.down)
        has_output, is_partial = _is_whole_matmul(output), isinstance(down, Summand)
        y, hidden = feed_forward(
            (attended if has_output else output(attended)).to(residual.dtype),
            getattr(mlp, mlp._fusion.form.inner[0]).matmul.projection(),
            down.matmul.projection(),
            activation=mlp._fusion.form.activation,
            norm=_norm(module, form.norm),
            residual=residual,
            output=output.matmul.projection() if has_output else None,
            output_norm=_norm(module, form.output_norm),
            down_norm=None if is_partial else _norm(module, form.down_norm),
            adds_residual=not is_partial,
        )
        return y if hidden is None else hidden + _normed(module, form.down_norm, down._total(y))
