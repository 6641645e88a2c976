"""vLLM's FlashAttention back end, extended so that batches which only decode run on `decode_attention`."""

import time
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor
from vllm.config import CUDAGraphMode
from vllm.model_executor.layers.attention import Attention
from vllm.v1.attention.backends.flash_attn import (
    FlashAttentionBackend,
    FlashAttentionImpl,
    FlashAttentionMetadataBuilder,
)

from .. import _core
from .._formats.layer import ceil_div
from ..torch._ops.attention import decode_attention
from ..torch._runtime import is_capturing
from ._method import first_reason
from ._programs import Calls, compile_all, load_all, log
from ._releases import captured_requests, varies_decode_lengths

Batch = tuple[int, int]  # How many requests, and the tokens of each.

_E4M3 = torch.float8_e4m3fn
_HEAD_SIZES = 64, 128, 256
_MOST_TOKENS, _MOST_HEADS_PER_KV_HEAD, _LARGEST_PAGE = 8, 128, 256
_FEW_REQUESTS = 8  # So many have a program each, whether or not they have a CUDA graph.
_TABLE_ALIGNMENT = 128  # In tokens, to which vLLM rounds the width of its block tables.


def obstacle(layer: Any, config: Any) -> str:
    """Why an attention layer must keep its back end, if so."""
    if type(layer) is not Attention:
        return f"it is a {type(layer).__name__}"
    if layer.attn_backend is not FlashAttentionBackend or type(layer.impl) is not FlashAttentionImpl:
        return f"its back end is {layer.attn_backend.__name__}"
    impl, parallel, model = layer.impl, config.parallel_config, config.model_config
    reasons = {
        f"it is {layer.attn_type} attention": layer.attn_type != "decoder",
        f"its heads have {layer.head_size} elements": layer.head_size not in _HEAD_SIZES,
        "its keys and values differ in size": layer.head_size_v != layer.head_size,
        "too many heads share a KV head": layer.num_heads > _MOST_HEADS_PER_KV_HEAD * layer.num_kv_heads,
        f"its cache is {layer.kv_cache_dtype}": layer.kv_cache_torch_dtype != model.dtype and not _has_fp8_cache(layer),
        "it has ALiBi": impl.alibi_slopes is not None,
        "it has sinks": impl.sinks is not None,
        "its mask is not causal": model.is_mm_prefix_lm or model.rswa_window is not None,
        "it shares another layer's cache": layer.kv_sharing_target_layer_name is not None,
        "context parallelism cuts its keys": (
            parallel.decode_context_parallel_size * parallel.prefill_context_parallel_size > 1
        ),
    }
    return first_reason(reasons)


def reason_not_to_decode(config: Any) -> str:
    """A CUDA graph keeps the kernels of the batch that it was captured with, whatever batch it then serves."""
    is_whole = config.compilation_config.cudagraph_mode.mixed_mode() == CUDAGraphMode.FULL
    return "whole CUDA graphs also serve mixed batches" if is_whole or varies_decode_lengths(config) else ""


def _has_fp8_cache(layer: Any) -> bool:
    return layer.kv_cache_dtype in ("fp8", "fp8_e4m3")


def cache_of(layer: Any) -> dict[str, Any]:
    """As `Cache` and `decode_attention` name its parts. vLLM's is `[pages, kv_heads, page_size, 2 * D]`."""
    is_fp8 = _has_fp8_cache(layer)
    keys, values = (layer.kv_cache.view(_E4M3) if is_fp8 else layer.kv_cache).transpose(1, 2).chunk(2, -1)
    scales = {"key_scale": layer._k_scale.squeeze(), "value_scale": layer._v_scale.squeeze()} if is_fp8 else {}
    return {"keys": keys, "values": values, **scales}


def _batches(config: Any) -> set[Batch]:
    """Those that get a program, which is static in its sizes."""
    most = config.scheduler_config.max_num_seqs
    return {
        (requests, tokens)
        for tokens in {1, 1 + config.num_speculative_tokens}
        for requests in (*range(1, _FEW_REQUESTS + 1), *captured_requests(config, tokens))
        if requests <= most and tokens <= _MOST_TOKENS
    }


def _is_uniform(batch: Any) -> bool:
    """Whether each request has the same number of tokens, but for empty ones at the end, which pad the batch."""
    tokens = batch.max_query_len
    if batch.num_actual_tokens != batch.num_reqs * tokens or len(batch.block_table_tensor) != batch.num_reqs:
        return False
    if tokens == 1:
        return True
    starts = batch.query_start_loc_cpu[: batch.num_reqs + 1].tolist()
    return bool(starts[starts[-1] // tokens] == starts[-1])


class Builder(FlashAttentionMetadataBuilder):
    """vLLM makes new builders for each cache that it allocates."""

    def __init__(self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, *rest: Any, **more: Any) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, *rest, **more)
        # Before the real cache, vLLM may make a small one with which to measure its CUDA graphs.
        is_real = vllm_config.cache_config.num_gpu_blocks is not None
        can_decode = is_real and self.block_size <= _LARGEST_PAGE and not reason_not_to_decode(vllm_config)
        self._batches = _batches(vllm_config) if can_decode else set()
        longest = vllm_config.model_config.max_model_len if is_real else 0
        for name in layer_names:
            vllm_config.compilation_config.static_forward_context[name].impl.expect_cache(longest, self._batches)

    def build(self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False) -> Any:
        batch = common_attn_metadata
        has_program = (batch.num_reqs, batch.max_query_len) in self._batches
        decodes = has_program and not common_prefix_len and batch.causal is True and _is_uniform(batch)
        # A fast build spares the launches that schedule FlashAttention's work, but only a full one finds its window.
        is_fast = fast_build or (decodes and self.aot_sliding_window is not None)
        metadata = super().build(common_prefix_len, batch, is_fast)
        metadata.fusemm_decodes = decodes
        return metadata


def decodes(metadata: Any) -> bool:
    return getattr(metadata, "fusemm_decodes", False)


def _try_decoding(batch: Batch, device: torch.device, *, like: Tensor, width: int, **arguments: Any) -> None:
    requests, tokens = batch
    query = torch.empty_strided((requests * tokens, *like.shape[1:]), like.stride(), dtype=like.dtype, device=device)
    lengths = torch.zeros(requests, dtype=torch.int32, device=device)
    table = lengths.new_zeros(requests, width)
    decode_attention(query.unflatten(0, batch), lengths=lengths, page_table=table, **arguments)


class Impl(FlashAttentionImpl):
    """A layer's FlashAttention object becomes one of these in `adopt`."""

    def adopted(self, config: Any, ready: set[Hashable]) -> None:
        self._dtype, self._ready = config.model_config.dtype, ready
        self.other_calls: Callable[[], list[Calls]] = list  # Those of a fused layer, which also depend on the cache.
        self.expect_cache(0, set())

    def expect_cache(self, longest_request: int, batches: set[Batch]) -> None:
        """With a length of 0, the cache will serve no requests."""
        self._longest, self._batches, self._width, self._pages = longest_request, sorted(batches), 0, 0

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
        if not decodes(attn_metadata) or output_scale is not None:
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
        table = metadata.block_table
        rows = query[: metadata.num_actual_tokens].unflatten(0, (len(table), -1))
        options = cache | self._options(layer, query)
        result: Tensor = decode_attention(rows, lengths=metadata.seq_lens[: len(table)], page_table=table, **options)
        return result.flatten(0, 1)

    def _options(self, layer: Any, query: Tensor) -> dict[str, Any]:
        return {
            "scale": self.scale,
            "query_scale": layer._q_scale.squeeze() if query.dtype == _E4M3 else None,
            "window": self.sliding_window[0] + 1,
            "soft_cap": float(self.logits_soft_cap),
            "out_dtype": self._dtype,
        }

    def is_unprepared(self, layer: Any, metadata: Any) -> bool:
        if not self._longest:
            return False
        has_new_table = metadata is not None and metadata.block_table.shape[1] != self._width
        return (has_new_table or layer.kv_cache.shape[0] != self._pages) and not is_capturing()

    def prepare(self, layer: Any, query: Tensor, metadata: Any) -> None:
        """Makes the programs that depend on the cache's shape, in the first of vLLM's warm-up runs that has a cache."""
        self._pages, _, page_size, _ = layer.kv_cache.shape
        if metadata is None:  # With some settings, only a request brings a block table.
            self._width = ceil_div(ceil_div(self._longest, _TABLE_ALIGNMENT) * _TABLE_ALIGNMENT, page_size)
        else:
            self._width = metadata.block_table.shape[1]
        arguments = {"like": query[:2], "width": self._width, **cache_of(layer), **self._options(layer, query)}
        own = [Calls(_try_decoding, query.device, arguments, self._batches, self._batches)] if self._batches else []
        new = {kind: calls for calls in (*own, *self.other_calls()) if (kind := calls.kind()) not in self._ready}
        if not new:
            return
        start, before = time.perf_counter(), _core.compilation_count()
        compile_all([program for calls in new.values() for program in calls.planned()])
        load_all([calls.trials() for calls in new.values()], threads=1)  # The cache leaves room for one batch.
        if query.is_cuda:  # The trials ran on another stream.
            torch.cuda.synchronize(query.device)
        self._ready.update(new)
        compiled = _core.compilation_count() - before
        log(f"fusemm: {compiled} kernels compiled for the KV cache, in {time.perf_counter() - start:.1f} s")


class Backend(FlashAttentionBackend):
    @staticmethod
    def get_impl_cls() -> type:
        return Impl

    @staticmethod
    def get_builder_cls() -> type:
        return Builder


def adopt(layer: Any, config: Any, ready: set[Hashable]) -> None:
    """After vLLM has chosen FlashAttention, and before it makes a cache. A model's layers share `ready`."""
    layer.attn_backend, layer.impl.__class__ = Backend, Impl
    layer.impl.adopted(config, ready)
