"""A static cache behind the dynamic one of `generate`, so that every step has the same shapes and addresses."""

from typing import Any

import torch
from torch import Tensor
from transformers import cache_utils
from transformers.cache_utils import DynamicCache, StaticCache, StaticLayer

from ..attention import caches


def static_cache(layers: list[Any]) -> Any:
    """The class's own constructor would give sliding windows layers that count on the host."""
    cache: Any = object.__new__(StaticCache)
    cache_utils.Cache.__init__(cache, layers=layers)
    return cache


def static_layer(keys: Tensor, values: Tensor, capacity: int, length: Tensor) -> Any:
    """With zeros, for tokens like these."""
    layer: Any = StaticLayer(capacity)
    layer.cumulative_length = length
    layer.lazy_initialization(keys, values)
    return layer


def is_state(layer: Any) -> bool:
    """Of linear attention or Mamba. Such a layer is static as it is."""
    return type(layer) is cache_utils.LinearAttentionLayer


def can_mirror(cache: Any) -> bool:
    if type(cache) is not DynamicCache or any(getattr(layer, "record_past", False) for layer in cache.layers):
        return False
    layers = [caches.plain_layer(cache, index) for index, layer in enumerate(cache.layers) if not is_state(layer)]
    if not all(layer is not None and layer.is_initialized for layer in layers):
        return False
    return len({layer.get_seq_length() for layer in layers}) == 1


def length_of(cache: Any) -> int:
    """The cache itself may ask a layer of linear attention, which counts on the device."""
    length: int = next(layer for layer in cache.layers if not is_state(layer)).get_seq_length()
    return length


def added_bytes(cache: Any, capacity: int) -> int:
    """What a mirror of that capacity takes beyond the cache as it is."""
    parts = (part for layer in cache.layers if not is_state(layer) for part in (layer.keys, layer.values))
    return sum(part.nbytes // max(part.shape[2], 1) * capacity - part.nbytes for part in parts)


class Mirror:
    """The dynamic cache gets views of the static one, and so stays right for whoever holds it."""

    def __init__(self, cache: Any, capacity: int) -> None:
        self.dynamic, self.capacity = cache, capacity
        own = [layer for layer in cache.layers if not is_state(layer)]
        self.length = length_of(cache)
        lengths = torch.full((len(own),), self.length, device=own[0].keys.device)
        self._pairs = {}
        for layer, length in zip(own, lengths, strict=True):
            static = self._pairs[layer] = static_layer(layer.keys, layer.values, capacity, length)
            held = slice(self.length - layer.keys.shape[2], self.length)
            # One layer at a time, so that the old cache is freed as the new one grows.
            layer.keys = static.keys[:, :, held].copy_(layer.keys)
            layer.values = static.values[:, :, held].copy_(layer.values)
        self._last = own[0], own[0].keys
        self.static = static_cache([self._pairs.get(layer, layer) for layer in cache.layers])

    def continues(self, cache: Any) -> bool:
        """Whether there is room for a step, and nobody has cropped or reordered the cache."""
        layer, keys = self._last
        return cache is self.dynamic and layer.keys is keys and self.length < self.capacity

    def advance(self) -> None:
        """After a step on the static cache."""
        self.length += 1
        for layer, static in self._pairs.items():
            count = min(self.length, layer.sliding_window - 1) if layer.is_sliding else self.length
            layer.keys = static.keys.narrow(2, self.length - count, count)
            layer.values = static.values.narrow(2, self.length - count, count)
            if layer.is_sliding:
                layer.cumulative_length = self.length
        self._last = self._last[0], self._last[0].keys
