"""A batch of transformers' continuous batching, whose requests' tokens lie one after the other."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary
from transformers.generation.continuous_batching.cache import PagedAttentionCache as PagedAttentionCache

from .limits import kernel_takes, may_read

KEYWORDS = (
    *("cache", "block_table", "read_index", "write_index", "logits_indices", "logits_processor_args"),
    *("cu_seq_lens_q", "cu_seq_lens_k", "max_seqlen_q", "max_seqlen_k", "max_length_q", "max_length_k", "is_causal"),
)
"""A decoder layer hands them on to the attention function."""
_PAGES = WeakTensorKeyDictionary()
"""By a group's read indices, which are a new view in each step."""


class Pages(NamedTuple):
    lengths: Tensor
    table: Tensor


class _Storage(NamedTuple):
    """Of one layer. Its keys and values are [positions, kv_heads, D]."""

    group: int
    page: int
    window: int
    keys: Tensor
    values: Tensor


def _storage_of(cache: Any, layer: int) -> _Storage:
    if hasattr(cache, "layer_to_allocator"):
        allocator = cache.layer_to_allocator[layer]
        keys, values = (pages.flatten(0, 1) for pages in allocator._kv_page_views[layer])
        return _Storage(
            allocator.index, allocator.tokens_per_page, getattr(allocator, "sliding_window", 0), keys, values
        )
    group, place = cache.layer_index_to_group_indices[layer]
    window = cache.sliding_windows[layer] if cache.sliding_windows[layer] > 1 else 0
    return _Storage(group, cache.block_size, window, cache.key_cache[place], cache.value_cache[place])


def is_gathered(options: dict[str, Any]) -> bool:
    """Whether the keys are those of all requests, from a cache that the module's own code has appended to."""
    return "read_index" in options and options.get("cache") is None


def mask_of(query_starts: Tensor, key_starts: Tensor, tokens: int, keys: int, window: int | None) -> Tensor:
    rows, columns = (torch.arange(count, dtype=torch.int32, device=key_starts.device) for count in (tokens, keys))
    # Rows of padding count as the last request's, so that none is empty.
    request = torch.searchsorted(query_starts[1:-1].contiguous(), rows, right=True)
    first, end = key_starts[request], key_starts[request + 1]
    own = end - (query_starts[request + 1] - rows)
    first = first.maximum(own - window + 1) if window else first
    return ((columns >= first[:, None]) & (columns <= own[:, None]))[None, None]


class Batch:
    """As one layer sees it. For each key that a request reads, transformers gives its position in the cache."""

    def __init__(self, layer: int, options: dict[str, Any]) -> None:
        if (cache := options.get("cache")) is None:
            raise ValueError('"paged|fusemm" is for continuous batching; set the attention implementation to "fusemm"')
        self._cache, self._layer, self._options = cache, layer, options
        group, self._page, self._window, self._keys, self._values = _storage_of(cache, layer)
        self._longest = "max_length" if "max_length_q" in options else "max_seqlen"
        self._reads, self._writes = options["read_index"][group], options["write_index"][group]
        self._query_starts, self._key_starts = options["cu_seq_lens_q"], self._of_kind("cu_seq_lens_k")

    def _of_kind(self, name: str) -> Any:
        given = self._options[name]
        return given["sliding_attention" if self._window else "full_attention"] if isinstance(given, dict) else given

    def is_step(self, query: Tensor) -> bool:
        """Whether each request has one new token, and the kernel can read its keys where they are."""
        page, size = self._page, query.shape[3]
        if not may_read(query) or self._options[f"{self._longest}_q"] != 1 or self._reads.numel() == 0:
            return False
        # A window is a ring, whose keys may be read in any order, but only the last page may have a gap.
        fills_pages = self._window <= page or self._window % page == 0
        is_unpadded = query.shape[2] == self._query_starts.shape[0] - 1
        return fills_pages and is_unpadded and kernel_takes(query[:, :, :1], size, size, page)

    def append(self, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        """Gives the whole cache, as [pages, page_size, kv_heads, D]."""
        for part, new in (self._keys, key), (self._values, value):
            part.index_copy_(0, self._writes, new[0].transpose(0, 1))
        return self._keys.unflatten(0, (-1, self._page)), self._values.unflatten(0, (-1, self._page))

    def pages(self) -> Pages:
        """Of a step. Keys that are a page's size apart lie in different pages, wherever a ring begins."""
        pages: Pages | None = _PAGES.get(self._reads)
        if pages is None:
            page, lengths = self._page, self._key_starts.diff()
            width = 1 << ((self._of_kind(f"{self._longest}_k") - 1) // page).bit_length()  # Few widths need few plans.
            keys = torch.arange(0, width * page, page, device=lengths.device)
            old = self._reads[(self._key_starts[:-1, None] + keys).clamp(max=len(self._reads) - 1)]
            positions = old.where(keys < lengths[:, None] - 1, self._writes[:, None])
            pages = _PAGES[self._reads] = Pages(lengths, (positions // page).int())
        return pages

    def gather(self, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Appends, and gives all requests' keys and values as [1, kv_heads, keys, D], with the mask between them."""
        if hasattr(self._cache, "layer_to_allocator"):
            keys, values = self._cache.update(key, value, self._layer, dict(self._options))
        else:
            indices = self._options["read_index"], self._options["write_index"]
            keys, values = (
                part.transpose(0, 1)[None] for part in self._cache.update(key, value, self._layer, *indices)
            )
        return keys, values, mask_of(self._query_starts, self._key_starts, key.shape[2], keys.shape[2], self._window)
