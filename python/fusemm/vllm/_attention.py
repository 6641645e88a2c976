"""vLLM's FlashAttention back ends, extended so that batches which only decode run on `decode_attention`."""

from collections.abc import Hashable
from typing import Any

from torch import Tensor
from vllm.model_executor.layers.attention import Attention
from vllm.v1.attention.backends.flash_attn import FlashAttentionImpl, FlashAttentionMetadataBuilder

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
from ._releases import varies_decode_lengths

NOTE = "decoding, with FlashAttention for other batches"
_BACKENDS = (
    "vllm.v1.attention.backends.flash_attn.FlashAttentionBackend",
    "vllm.v1.attention.backends.flash_attn_diffkv.FlashAttentionDiffKVBackend",
)


def obstacle(layer: Any, config: Any) -> str:
    """Why an attention layer must keep its back end, if so."""
    if type(layer) is not Attention:
        return f"it is a {type(layer).__name__}"
    if reason := backend_obstacle(layer, _BACKENDS):
        return reason
    model = config.model_config
    reasons = {
        f"it is {layer.attn_type} attention": layer.attn_type != "decoder",
        "it has ALiBi": layer.impl.alibi_slopes is not None,
        "its mask is not causal": model.is_mm_prefix_lm or model.rswa_window is not None,
    }
    return first_reason(reasons | common_obstacles(layer, config, layer.head_size_v))


def cache_of(layer: Any) -> dict[str, Any]:
    """As `Cache` and `decode_attention` name its parts. vLLM's is `[pages, kv_heads, page_size, D + Dv]`."""
    is_fp8, sizes = has_fp8_cache(layer), (layer.head_size, layer.head_size_v)
    keys, values = (layer.kv_cache.view(E4M3) if is_fp8 else layer.kv_cache).transpose(1, 2).split(sizes, -1)
    scales = {"key_scale": layer._k_scale.squeeze(), "value_scale": layer._v_scale.squeeze()} if is_fp8 else {}
    return {"keys": keys, "values": values, **scales}


class Builder(FlashAttentionMetadataBuilder):
    def __init__(self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, *rest: Any, **more: Any) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, *rest, **more)
        self._batches = announce_cache(kv_cache_spec, layer_names, vllm_config)
        # With these graphs, a batch that has a program may be replayed on FlashAttention all the same.
        self._always_schedules = varies_decode_lengths(vllm_config)

    def build(self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False) -> Any:
        given, batch = common_attn_metadata, None
        if not common_prefix_len and given.causal is True and len(given.block_table_tensor) == given.num_reqs:
            sizes = given.num_reqs, given.max_query_len, given.num_actual_tokens
            batch = self._batches.find(*sizes, given.query_start_loc_cpu)
        # A fast build spares the launches that schedule FlashAttention's work, but only a full one finds its window.
        skips_schedule = batch is not None and self.aot_sliding_window is not None and not self._always_schedules
        metadata = super().build(common_prefix_len, given, fast_build or skips_schedule)
        metadata.fusemm_batch = batch
        return metadata


class Impl(FlashAttentionImpl):
    programs: CachePrograms

    def forward(
        self,
        layer: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        kv_cache: Tensor,
        attn_metadata: Any,
        output: Tensor,
        output_scale: Tensor | None = None,
        output_block_scale: Tensor | None = None,
    ) -> Tensor:
        if self.is_unprepared(layer, attn_metadata):
            self.prepare(layer, query, attn_metadata)
        if batch_of(attn_metadata) is None or output_scale is not None:
            super().forward(layer, query, key, value, kv_cache, attn_metadata, output, output_scale, output_block_scale)
        else:
            result = self.decode(layer, query, cache_of(layer), attn_metadata)
            output[: len(result)] = result
        return output

    def flash(self, layer: Any, query: Tensor, metadata: Any, output: Tensor) -> None:
        """For a 16-bit query whose keys and values are in the cache."""
        if layer.query_quant is not None:
            query = layer.query_quant.forward_cuda(query.flatten(1), layer._q_scale)[0].view(query.shape)
        super().forward(layer, query, None, None, layer.kv_cache, metadata, output)

    def decode(self, layer: Any, query: Tensor, cache: dict[str, Any], metadata: Any) -> Tensor:
        """The result lacks the rows by which `query` is longer than the batch."""
        requests = Requests(metadata.seq_lens, metadata.block_table, metadata.query_start_loc)
        arguments = cache | self._options(layer, query)
        return decode(metadata.fusemm_batch, query, metadata.num_actual_tokens, requests, arguments)

    def _options(self, layer: Any, query: Tensor) -> dict[str, Any]:
        return {
            "scale": self.scale,
            "query_scale": layer._q_scale.squeeze() if query.dtype == E4M3 else None,
            "sinks": None if self.sinks is None else self.sinks.detach(),
            "window": self.sliding_window[0] + 1,
            "soft_cap": float(self.logits_soft_cap),
            "out_dtype": self.programs.dtype,
        }

    def is_unprepared(self, layer: Any, metadata: Any) -> bool:
        return self.programs.are_missing(layer.kv_cache, getattr(metadata, "block_table", None))

    def prepare(self, layer: Any, query: Tensor, metadata: Any) -> None:
        self.programs.make(query, getattr(metadata, "block_table", None), cache_of(layer) | self._options(layer, query))


def adopt(layer: Any, config: Any, ready: set[Hashable]) -> None:
    extend_backend(layer, Builder, Impl, CachePrograms(config, layer.head_size_v, ready))
