"""Latent attention, as in DeepSeek. Its own code expands the whole cache to keys and values for every head, each step.

The expansion is linear, so a step can instead take its query into the latent space, and its result out of it.
"""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from ..._ops.quantizers import quantize_tensor
from ..._tensors.quantized import Quantized
from ..analysis.reading import is_plain
from ..analysis.same_input import Proof
from ..fusion import MergedLayers, fusion_of, own_class
from ..layers import QuantizedLinear
from . import support

_FORWARDS = ("42c2489913bf", "bced8ebc67f5", "cd09e8584976", "e86960e6d588")
"""Of DeepSeek-V3 and V2. They hand the results of `expand_kv` to the attention function, and to nothing else."""
_EXPANSION = "f2197c2a4fb9"


class Unexpanded:
    """The module as its `forward` sees it, so that the attention function gets the cache as it is.

    For keys it gets the latent vectors, [B, 1, keys, rank], and for values the keys' rotated part.
    """

    def __init__(self, module: Any) -> None:
        self.module = module

    def __getattr__(self, name: str) -> Any:
        return getattr(self.module, name)

    def expand_kv(self, latent: Tensor, rotated: Tensor) -> tuple[Tensor, Tensor]:
        return latent, rotated


class LatentAttention(MergedLayers):
    def __init__(self, module: Any) -> None:
        merged = fusion_of(module)
        super().__init__(module, merged.proof if isinstance(merged, MergedLayers) else Proof())
        self._expand = own_class(module).expand_kv

    def is_absorbed(self, module: Any) -> bool:
        is_as_read = type(module).expand_kv is self._expand and "expand_kv" not in module.__dict__
        return is_as_read and support.is_ours(module) and _is_linear_map(module.kv_b_proj)

    def _own_code(self, module: Any, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        return self.forward(Unexpanded(module) if self.is_absorbed(module) else module, *args, **keywords)

    def describe(self, module: Any) -> str:
        is_latent = self.is_absorbed(module)
        latent = "decoding attends to the latent cache" if is_latent else "the latent cache is expanded in each step"
        return "; ".join(filter(None, (super().describe(module), latent)))


def install(module: Any) -> None:
    kind = own_class(module)
    if support.is_known(kind.forward, _FORWARDS) and support.is_known(kind.expand_kv, [_EXPANSION]):
        LatentAttention(module).install(module)


def expands_cache(module: Any) -> bool:
    """Whether each step hands the whole cache to a matmul, rather than to the attention function."""
    if not hasattr(type(module), "expand_kv"):
        return False
    fusion = fusion_of(module)
    return not (isinstance(fusion, LatentAttention) and fusion.is_absorbed(module))


def _is_linear_map(layer: Any) -> bool:
    """Whether its weight says all that a call of it does, but for a rounding of its input."""
    return type(layer) in (QuantizedLinear, nn.Linear) and is_plain(layer) and layer.bias is None


def _transposed_weight(layer: Any, like: Tensor) -> Tensor:
    """A packed weight is multiplied by the identity. That keeps no second copy, and works in a CUDA graph."""
    if not isinstance(layer, QuantizedLinear):
        weight: Tensor = layer.weight.T
        return weight
    identity = torch.eye(layer.in_features, dtype=like.dtype, device=like.device)
    if (rounding := layer.matmul.input_quantization()) is None or rounding.scale is None:
        return layer._multiply(identity)
    return layer._multiply(quantize_tensor(identity, replace(rounding, scale=torch.ones_like(rounding.scale))))


def absorb(module: Any, query: Tensor, latent: Tensor, rotated: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The query and the keys in the latent space, and [rank, heads, Dv], which takes a result out of it."""
    layer, size = module.kv_b_proj, module.qk_nope_head_dim
    if isinstance(layer, QuantizedLinear) and isinstance(rounded := layer.matmul.rounded(latent), Quantized):
        latent = rounded.dequantize(latent.dtype)
    weight = _transposed_weight(layer, latent).unflatten(1, (query.shape[1], -1))
    absorbed = torch.einsum("bhtd,rhd->bhtr", query[..., :size], weight[..., :size])
    return torch.cat((absorbed, query[..., size:]), dim=-1), torch.cat((latent, rotated), dim=-1), weight[..., size:]
