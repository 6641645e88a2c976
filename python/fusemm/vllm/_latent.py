"""vLLM's back ends for latent attention (MLA), extended so that the requests which decode run on `decode_attention`.

vLLM puts those first in a batch, multiplies their queries into the latent space, and projects the results back.
"""

from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.attention.mla_attention import MLAAttention, MLACommonImpl, MLACommonMetadataBuilder

from ._decoding import (
    E4M3,
    CachePrograms,
    Requests,
    announce_cache,
    backend_obstacle,
    batch_of,
    common_obstacles,
    decode,
    extend_backend,
    has_fp8_cache,
)
from ._method import first_reason

NOTE = "decoding, with vLLM's latent attention for other requests"
_BACKENDS = (
    "vllm.v1.attention.backends.mla.flashattn_mla.FlashAttnMLABackend",
    "vllm.v1.attention.backends.mla.flashmla.FlashMLABackend",
)


def obstacle(layer: Any, config: Any) -> str:
    """Why a layer of latent attention must keep its back end, if so."""
    if layer.use_sparse:
        return "it attends only to the keys that an indexer selects"
    if type(layer) is not MLAAttention:
        return f"it is a {type(layer).__name__}"
    return backend_obstacle(layer, _BACKENDS) or first_reason(common_obstacles(layer, config, layer.kv_lora_rank))


class Builder(MLACommonMetadataBuilder):
    def __init__(self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, *rest: Any, **more: Any) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, *rest, **more)
        self._batches = announce_cache(kv_cache_spec, layer_names, vllm_config)

    def build(self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False) -> Any:
        given = common_attn_metadata
        metadata = super().build(common_prefix_len, given, fast_build)
        if (requests := metadata.num_decodes) and given.causal is True:
            starts = given.query_start_loc_cpu[: requests + 1]
            # Where a CUDA graph may be captured, the given bound also holds for the batches that it will serve.
            tokens = int(starts.diff().max()) if metadata.num_prefills else given.max_query_len
            metadata.fusemm_batch = self._batches.find(requests, tokens, metadata.num_decode_tokens, starts)
        return metadata


class Impl(MLACommonImpl):
    programs: CachePrograms

    def forward_mqa(
        self, q: Tensor | tuple[Tensor, Tensor], kv_c_and_k_pe_cache: Tensor, attn_metadata: Any, layer: Any
    ) -> Any:
        if (batch := batch_of(attn_metadata)) is None:
            return super().forward_mqa(q, kv_c_and_k_pe_cache, attn_metadata, layer)
        query, part = torch.cat(q, -1) if isinstance(q, tuple) else q, attn_metadata.decode
        requests = Requests(part.seq_lens, part.block_table, attn_metadata.query_start_loc)
        return decode(batch, query, len(query), requests, self._arguments(layer, kv_c_and_k_pe_cache, query)), None

    def prepare(self, layer: Any, cache: Tensor, metadata: Any) -> None:
        table = getattr(getattr(metadata, "decode", None), "block_table", None)
        if self.programs.are_missing(cache, table):
            dtype = E4M3 if has_fp8_cache(layer) and self.supports_quant_query_input else self.programs.dtype
            query = cache.new_empty(2, layer.num_heads, layer.head_size, dtype=dtype)
            self.programs.make(query, table, self._arguments(layer, cache, query))

    def _arguments(self, layer: Any, cache: Tensor, query: Tensor) -> dict[str, Any]:
        """The cache is `[pages, page_size, D]`. Its values are the start of its keys, so they have one scale."""
        cache_scale = layer._k_scale.squeeze() if has_fp8_cache(layer) else None
        return {
            "keys": (cache if cache_scale is None else cache.view(E4M3)).unsqueeze(2),
            "value_size": layer.kv_lora_rank,
            "scale": self.scale,
            "query_scale": layer._q_scale.squeeze() if query.dtype == E4M3 else None,
            "key_scale": cache_scale,
            "value_scale": cache_scale,
            "out_dtype": self.programs.dtype,
        }


def adopt(layer: Any, config: Any, ready: set[Hashable]) -> None:
    extend_backend(layer, Builder, Impl, CachePrograms(config, layer.kv_lora_rank, ready))
    attend = layer.forward_impl

    def prepare_and_attend(
        q: Tensor, k_c_normed: Tensor, k_pe: Tensor, kv_cache: Tensor, attn_metadata: Any, *rest: Any, **more: Any
    ) -> Any:
        """A warm-up run without requests does not reach the back end."""
        layer.impl.prepare(layer, kv_cache, attn_metadata)
        return attend(q, k_c_normed, k_pe, kv_cache, attn_metadata, *rest, **more)

    layer.forward_impl = prepare_and_attend
