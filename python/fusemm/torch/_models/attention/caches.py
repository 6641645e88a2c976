"""Appends to transformers' own caches: in place where they grow, and in FP8 for a layer that has scales."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import cache_utils
from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer, StaticCache, StaticLayer

from ..fusion import own_class, reaches_fusion
from . import growth, latent, paged, support
from .limits import MOST_TOKENS, TYPES, may_read
from .scales import E4M3, scales_of

DIGESTS: dict[Any, list[str]] = {
    DynamicCache: ["75a2d953df1d", "67692641c68d"],
    StaticCache: ["75a2d953df1d", "67692641c68d"],
    DynamicLayer: ["8d5f95caf1a9"],
    DynamicSlidingWindowLayer: ["7047ef111e91", "89cd38d9a558"],
    StaticLayer: ["2f6c7575d868"],
    cache_utils.StaticSlidingWindowLayer: ["ce5bf6b8fdc3"],
}
"""Of the `update` methods that this module stands in for."""
_UPDATES = {kind: kind.update for kind, digests in DIGESTS.items() if support.is_known(kind.update, digests)}
_HOOK_ID = -1
"""torch.compile guards on it. With one of PyTorch's, which all differ, each layer would need a graph of its own."""


def knows_caches() -> bool:
    """Whether this release of transformers appends to all of them as this module does."""
    return _UPDATES.keys() == DIGESTS.keys()


def _is_plain(part: Any) -> bool:
    kind = type(part)
    return kind in _UPDATES and kind.update is _UPDATES[kind] and "update" not in part.__dict__


def plain_layer(cache: Any, index: int) -> Any:
    if not _is_plain(cache) or cache.offloading:
        return None
    if cache.layer_class_to_replicate is not None:
        cache.layers.extend([cache.layer_class_to_replicate() for _ in range(len(cache.layers), index + 1)])
    return cache.layers[index] if _is_plain(cache.layers[index]) else None


def _continues(old: Tensor, new: Tensor) -> bool:
    """Otherwise `torch.cat` would promote, differentiate or refuse."""
    if old.ndim != 4 or new.ndim != 4 or old.requires_grad or new.requires_grad:
        return False
    return (old.dtype, old.device, old.shape[:2], old.shape[3]) == (new.dtype, new.device, new.shape[:2], new.shape[3])


def _can_grow(layer: Any, key: Tensor, value: Tensor) -> bool:
    """Only decoding steps do, so that a cache that is never continued takes no more memory."""
    if layer is None or layer.is_compileable or not layer.is_initialized or not may_read(key):
        return False
    is_step = key.dtype in (*TYPES, E4M3) and key.shape[2] <= MOST_TOKENS
    return is_step and _continues(layer.keys, key) and _continues(layer.values, value)


def _grow(layer: Any, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
    keys = layer.keys = growth.appended(layer.keys, key, slides=layer.is_sliding)
    values = layer.values = growth.appended(layer.values, value, slides=layer.is_sliding)
    if layer.is_sliding:
        layer.cumulative_length += key.shape[2]
        if not layer.record_past:
            layer.keys, layer.values = (growth.last(whole, layer.sliding_window - 1) for whole in (keys, values))
        elif keys.shape[2] > (seen := layer.sliding_window - 1 + key.shape[2]):  # The mask has only these.
            return keys[:, :, -seen:], values[:, :, -seen:]
    return keys, values


def _update_codes(layer: Any, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
    """The layer sees bytes, since PyTorch has few kernels for FP8."""
    if not layer.is_initialized:
        layer.lazy_initialization(key, value)
    stored = layer.keys, layer.values
    layer.keys, layer.values = (part.view(torch.uint8) for part in stored)
    try:
        keys, values = layer.update(key.view(torch.uint8), value.view(torch.uint8))
    finally:
        is_static = isinstance(layer, StaticLayer)  # A compiled step holds on to its tensors.
        layer.keys, layer.values = stored if is_static else (layer.keys.view(E4M3), layer.values.view(E4M3))
    return keys.view(E4M3), values.view(E4M3)


def update(
    attention: Any, cache: Any, key: Tensor, value: Tensor, index: int, *, is_direct: bool, **more: Any
) -> tuple[Tensor, Tensor]:
    """As `cache.update`. If the results go directly to our attention function, they may be FP8 codes."""
    layer, scales = plain_layer(cache, index), scales_of(attention)
    is_ours, dtype = support.is_ours(attention), key.dtype
    if is_ours and is_direct and type(cache) is paged.PagedAttentionCache and "kwargs" in more:
        more["kwargs"]["cache"] = cache  # The attention function appends, and needs no copy of the pages.
        return key, value
    if layer is None or scales is None or (layer.is_initialized and layer.keys.dtype != E4M3):
        grows = is_ours and _can_grow(layer, key, value)
        return _grow(layer, key, value) if grows else cache.update(key, value, index, **more)
    key, value = scales.encode(key, value)
    keys, values = (_grow if is_ours and _can_grow(layer, key, value) else _update_codes)(layer, key, value)
    return (keys, values) if is_ours and is_direct else scales.decode(keys, values, dtype)


class _StandIn:
    """What an attention module's own code gets for a cache."""

    def __init__(self, attention: nn.Module, cache: Any, is_direct: bool) -> None:
        self._attention, self._cache, self._is_direct = attention, cache, is_direct

    def update(
        self, key_states: Tensor, value_states: Tensor, layer_idx: int, *_: Any, **more: Any
    ) -> tuple[Tensor, Tensor]:
        return update(
            self._attention, self._cache, key_states, value_states, layer_idx, is_direct=self._is_direct, **more
        )

    def __getattr__(self, name: str) -> Any:
        return getattr(self._cache, name)


class Hook:
    """Gives the module a stand-in for its cache, where that would do anything else than the cache itself."""

    def __init__(self, module: nn.Module, use: support.CacheUse) -> None:
        self._forward, self._is_direct = own_class(module).forward, use.is_direct

    def __call__(self, module: Any, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        has_scales = scales_of(module) is not None
        may_grow = not torch.compiler.is_compiling() and support.is_ours(module) and not latent.expands_cache(module)
        if not (has_scales or may_grow):
            return None
        # A patch, or a hook that comes later, may do anything with the cache and with what that returns.
        is_patched = "forward" in module.__dict__ or type(module).forward is not self._forward
        is_as_read = len(module._forward_pre_hooks) == 1 and (not is_patched or reaches_fusion(module))
        if not (has_scales or is_as_read):
            return None
        kinds = [DynamicCache, *([StaticCache] if has_scales else [])]
        kinds += [paged.PagedAttentionCache] if support.CACHE == "cache" else []

        def given(argument: Any) -> Any:
            return _StandIn(module, argument, self._is_direct and is_as_read) if type(argument) in kinds else argument

        return tuple(map(given, args)), {name: given(argument) for name, argument in keywords.items()}


def install(module: nn.Module) -> None:
    if (use := support.cache_use(module)) is not None:
        module._forward_pre_hooks[_HOOK_ID] = Hook(module, use)
        module._forward_pre_hooks_with_kwargs[_HOOK_ID] = True
