"""A batch of transformers' continuous batching, whose requests' tokens lie one after the other."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from .limits import kernel_takes, may_read

KEYWORDS = (
    *("cache", "block_table", "read_index", "write_index", "logits_indices", "logits_processor_args"),
    *("cu_seq_lens_q", "cu_seq_lens_k", "max_seqlen_q", "max_seqlen_k"),
)
"""A decoder layer hands them on to the attention function."""
_PAGES = WeakTensorKeyDictionary()
"""By a group's read indices, which are a new view in each step."""


class Pages(NamedTuple):
    lengths: Tensor
    table: Tensor


class Batch:
    """As one layer sees it. For each key that a request reads, transformers gives its position in the cache."""

    def __init__(self, layer: int, options: dict[str, Any]) -> None:
        if (cache := options.get("cache")) is None:
            raise ValueError('"paged|fusemm" is for continuous batching; set the attention implementation to "fusemm"')
        self._cache, self._layer, self._options = cache, layer, options
        group, self._place = cache.layer_index_to_group_indices[layer]
        self._reads, self._writes = options["read_index"][group], options["write_index"][group]
        self._window = cache.sliding_windows[layer] if cache.sliding_windows[layer] > 1 else 0
        self._query_starts, self._key_starts = options["cu_seq_lens_q"], self._of_kind("cu_seq_lens_k")

    def _of_kind(self, name: str) -> Any:
        given = self._options[name]
        return given["sliding_attention" if self._window else "full_attention"] if isinstance(given, dict) else given

    def is_step(self, query: Tensor) -> bool:
        """Whether each request has one new token, and the kernel can read its keys where they are."""
        page, size = self._cache.block_size, query.shape[3]
        if not may_read(query) or self._options["max_seqlen_q"] != 1 or self._reads.numel() == 0:
            return False
        # A window is a ring, whose keys may be read in any order, but only the last page may have a gap.
        fills_pages = self._window <= page or self._window % page == 0
        is_unpadded = query.shape[2] == self._query_starts.shape[0] - 1
        return fills_pages and is_unpadded and kernel_takes(query[:, :, :1], size, size, page)

    def append(self, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        """Gives the whole cache, as [pages, page_size, kv_heads, D]."""
        keys, values = self._cache.key_cache[self._place], self._cache.value_cache[self._place]
        for part, new in (keys, key), (values, value):
            part.index_copy_(0, self._writes, new[0].transpose(0, 1))
        return keys.unflatten(0, (-1, self._cache.block_size)), values.unflatten(0, (-1, self._cache.block_size))

    def pages(self) -> Pages:
        """Of a step. Keys that are a page's size apart lie in different pages, wherever a ring begins."""
        pages: Pages | None = _PAGES.get(self._reads)
        if pages is None:
            page, lengths = self._cache.block_size, self._key_starts.diff()
            width = 1 << ((self._of_kind("max_seqlen_k") - 1) // page).bit_length()  # Few widths need few plans.
            keys = torch.arange(0, width * page, page, device=lengths.device)
            old = self._reads[(self._key_starts[:-1, None] + keys).clamp(max=len(self._reads) - 1)]
            positions = old.where(keys < lengths[:, None] - 1, self._writes[:, None])
            pages = _PAGES[self._reads] = Pages(lengths, (positions // page).int())
        return pages

    def gather(self, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Appends, and gives all requests' keys and values as [1, kv_heads, keys, D], with the mask between them."""
        indices = self._options["read_index"], self._options["write_index"]
        keys, values = (part.transpose(0, 1)[None] for part in self._cache.update(key, value, self._layer, *indices))
        rows, columns = (torch.arange(part.shape[2], dtype=torch.int32, device=key.device) for part in (key, keys))
        # Rows of padding count as the last request's, so that none is empty.
        request = torch.searchsorted(self._query_starts[1:-1].contiguous(), rows, right=True)
        first, end = self._key_starts[request], self._key_starts[request + 1]
        own = end - (self._query_starts[request + 1] - rows)
        first = first.maximum(own - self._window + 1) if self._window else first
        return keys, values, ((columns >= first[:, None]) & (columns <= own[:, None]))[None, None]
