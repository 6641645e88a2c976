"""The appends to a static cache in one decoding step, whose slots and lengths take a few launches for all layers."""

import threading
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import StaticCache, StaticLayer

from ..._ops.decoder import Cache
from ..attention.scales import E4M3, CacheScales

_ROW_ALIGNMENT = 4
"""Slots. Rows that all start at multiples of 16 bytes share one program."""


def _is_plain(layer: Any) -> bool:
    """A subclass, such as a sliding window, has an `update` of its own."""
    return type(layer) is StaticLayer and "update" not in layer.__dict__ and layer.is_initialized


def takes_appends(cache: Any) -> bool:
    return type(cache) is StaticCache and "update" not in cache.__dict__ and not cache.offloading


class Appends:
    """The lengths lag behind until `settle`, which must come before other code gets the cache."""

    def __init__(self, cache: Any) -> None:
        self.cache = cache
        self._slots: dict[int, Tensor] = {}
        self._lengths: list[Tensor] = []

    def target(self, index: int, shape: tuple[int, int, int], like: Tensor, scales: CacheScales | None) -> Cache | None:
        """Where one token of each request goes in that layer, for keys of [B, kv_heads, D]. It counts as appended."""
        layer = self.cache.layers[index]
        if not _is_plain(layer):
            return None
        keys, values = layer.keys, layer.values
        factors = (scales.k_scale, scales.v_scale) if scales is not None and keys.dtype == E4M3 else ()
        expected = (*shape[:2], keys.shape[2], shape[2]), E4M3 if factors else like.dtype, like.device
        if any((part.shape, part.dtype, part.device) != expected for part in (keys, values)):
            return None
        if index not in self._slots:
            self.settle()
            self._find_slots(keys)
        self._lengths.append(layer.cumulative_length)
        return Cache(keys.transpose(1, 2), values.transpose(1, 2), self._slots.pop(index), *factors)

    def settle(self) -> None:
        if self._lengths:
            torch._foreach_add_(self._lengths, 1)
        self._slots, self._lengths = {}, []

    def _find_slots(self, keys: Tensor) -> None:
        """For all layers with such keys."""
        lengths = {
            index: layer.cumulative_length
            for index, layer in enumerate(self.cache.layers)
            if _is_plain(layer) and layer.keys.shape == keys.shape and layer.keys.device == keys.device
        }
        batch, room = keys.shape[0], keys.shape[2]
        padded = batch + -batch % _ROW_ALIGNMENT
        places = torch.arange(padded * room, dtype=torch.int32, device=keys.device).view(padded, room)
        # A lookup, so that a full cache is an error as in transformers, and no token lands in the next request's page.
        slots = places.T.index_select(0, torch.stack(list(lengths.values())))
        # Given slices, Inductor would compute a copy of each.
        self._slots = {index: slots.as_strided((batch, 1), (1, 1), row * padded) for row, index in enumerate(lengths)}


class _Scope(threading.local):
    def __init__(self) -> None:
        self.appends: Appends | None = None


scope = _Scope()
