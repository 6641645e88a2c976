"""Stands in for vLLM's model runner on the CPU: a paged cache, batches, and attention in plain PyTorch."""

import contextlib
import itertools
from types import SimpleNamespace
from unittest import mock

import ranks
import torch
from vllm.config import CUDAGraphMode
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.attention import Attention, MLAAttention, mla_attention
from vllm.model_executor.layers.quantization.input_quant_fp8 import QuantFP8
from vllm.v1.attention.backend import CommonAttentionMetadata
from vllm.v1.attention.backends import flash_attn, flash_attn_diffkv
from vllm.v1.attention.backends.mla import flashattn_mla, flashmla
from vllm.v1.kv_cache_interface import AttentionSpec, MLAAttentionSpec

PAGE, PAGES, TABLE_WIDTH = 16, 12, 8
PAGES_OF = [[7, 2], [4, 9], [1, 5], [10, 3]]  # Those of each request.
UNUSED = 0x21  # What each byte of the cache starts as.
E4M3 = torch.float8_e4m3fn


def halves(layer):
    """The keys and the values, as [pages, page, heads, size]."""
    cache = layer.kv_cache.view(E4M3) if layer.kv_cache.dtype == torch.uint8 else layer.kv_cache
    if isinstance(layer, MLAAttention):
        return cache[:, :, None], cache[:, :, None, : layer.kv_lora_rank]
    return cache.transpose(1, 2).split(layer.head_size, -1)


def _store(cache, new, slots, scale):
    is_real, page = slots >= 0, cache.shape[1]
    new = (new.float() / scale.view(-1, 1)).clamp(-448, 448) if cache.dtype == E4M3 else new
    cache[slots[is_real] // page, slots[is_real] % page] = new[is_real].to(cache.dtype)


def _append(impl, layer, key, value, kv_cache, slots):
    for cache, new, scale in zip(halves(layer), (key, value), (layer._k_scale, layer._v_scale), strict=True):
        _store(cache, new, slots, scale)


def _append_latent(impl, latent, rotary, kv_cache, slots, cache_type, scale, *_):
    if slots is not None:
        cache = kv_cache.view(E4M3) if kv_cache.dtype == torch.uint8 else kv_cache
        _store(cache[:, :, None], torch.cat([latent[:, None], rotary], -1), slots, scale)


def _attention(layer, query, starts, lengths, table, value_scale):
    impl, (all_keys, all_values) = layer.impl, halves(layer)
    layer.flash_calls += 1
    assert (query.dtype == E4M3) == (all_keys.dtype == E4M3)

    def by_head(x):
        return x.repeat_interleave(layer.num_heads // x.shape[-2], -2)

    query = query.float() * by_head(layer._q_scale.view(-1, 1))
    result = query.new_zeros(len(query), layer.num_heads, all_values.shape[-1])
    for (start, end), length, pages in zip(itertools.pairwise(starts.tolist()), lengths, table, strict=True):
        keys, values = (
            by_head(half.float()[pages].flatten(0, 1)[:length] * scale.view(-1, 1))
            for half, scale in ((all_keys, layer._k_scale), (all_values, value_scale))
        )
        scores = torch.einsum("qhd,khd->hqk", query[start:end], keys) * impl.scale
        if cap := getattr(impl, "logits_soft_cap", None):
            scores = cap * (scores / cap).tanh()
        age = torch.arange(length - (end - start), length)[:, None] - torch.arange(length)
        scores = scores.where((age >= 0) & (age < (getattr(layer, "sliding_window", None) or length)), -torch.inf)
        if (sinks := getattr(impl, "sinks", None)) is not None:
            scores = torch.cat([scores, sinks.float().view(-1, 1, 1).expand(-1, end - start, 1)], -1)
        result[start:end] = torch.einsum("hqk,khd->qhd", scores.softmax(-1)[..., :length], values)
    return result


def _attend(impl, layer, query, key, value, kv_cache, metadata, output, *_, **__):
    if metadata is None:
        return output.zero_()
    requests = metadata.query_start_loc, metadata.seq_lens, metadata.block_table
    return output.copy_(_attention(layer, query, *requests, layer._v_scale))


def _attend_latent(impl, query, kv_cache, metadata, layer):
    query = torch.cat(query, -1) if isinstance(query, tuple) else query
    requests = (
        metadata.query_start_loc[: metadata.num_decodes + 1],
        metadata.decode.seq_lens,
        metadata.decode.block_table,
    )
    return _attention(layer, query, *requests, layer._k_scale).to(layer.W_UV.dtype), None


def _skip_prefill(impl, *_, output, **__):
    """FlashMLA's way for the requests whose numbers of tokens differ from the first's. They do fill the cache."""
    output.zero_()


@contextlib.contextmanager
def _without_kernels():
    plain = {"forward": _attend, "do_kv_cache_update": _append}
    latent = {"forward_mqa": _attend_latent, "forward_mha": _skip_prefill, "do_kv_cache_update": _append_latent}
    with (
        mock.patch.multiple(flash_attn.FlashAttentionImpl, **plain),
        mock.patch.multiple(flash_attn_diffkv.FlashAttentionDiffKVImpl, **plain),
        mock.patch.multiple(flashattn_mla.FlashAttnMLAImpl, **latent),
        mock.patch.multiple(flashmla.FlashMLAImpl, **latent),
        mock.patch.object(flash_attn, "get_scheduler_metadata", return_value=None),
        mock.patch.object(flashattn_mla, "get_scheduler_metadata", return_value=None),
        mock.patch.object(mla_attention, "build_mla_chunked_context_metadata", return_value=None),
        mock.patch.object(flashmla, "get_mla_metadata", return_value=(SimpleNamespace(), None)),
        mock.patch.object(flashmla, "get_mla_metadata_dense_fp8", return_value=(None, None)),
    ):
        yield


def _give_cache(layer, config, layout):
    """Returns its spec."""
    dtype = torch.uint8 if layer.kv_cache_dtype.startswith("fp8") else config.model_config.dtype
    if isinstance(layer, MLAAttention):
        layer.kv_cache, kind = torch.empty(PAGES, PAGE, layer.head_size, dtype=dtype), MLAAttentionSpec
    else:
        shape = PAGES, layer.num_kv_heads, PAGE, layer.head_size + layer.head_size_v
        order = (0, 1, 2, 3) if layout == "HND" else (0, 2, 1, 3)
        layer.kv_cache, kind = torch.empty_permuted(shape, order, dtype=dtype), AttentionSpec
    layer.kv_cache.view(torch.uint8).fill_(UNUSED)
    return kind(block_size=PAGE, dtype=dtype, num_kv_heads=layer.num_kv_heads, head_size=layer.head_size)


class Runner:
    """It gives the model an empty cache, in which a head's tokens lie together if the layout is "HND"."""

    def __init__(self, config, model, rank=0, layout="NHD"):
        self.config, self.model, self._rank, self._lengths = config, model, rank, [0] * len(PAGES_OF)
        self.layers = [module for module in model.modules() if isinstance(module, Attention | MLAAttention)]
        config.cache_config.num_gpu_blocks = PAGES
        for embedding in (module for module in model.modules() if hasattr(module, "use_fused_embedding")):
            embedding.use_fused_embedding = False  # A CUDA kernel of 0.36.0's.
        ranks.call_experts_directly(model)
        self._builders = {}
        for layer in self.layers:
            layer.use_direct_call, layer.flash_calls = True, 0  # vLLM registers its operators for CUDA only.
            for rounding in (module for module in layer.children() if isinstance(module, QuantFP8)):
                rounding.forward = rounding.forward_cuda = rounding.forward_native
            arguments = _give_cache(layer, config, layout), [layer.layer_name], config, torch.device("cpu")
            with self._running():
                self._builders[layer.layer_name] = layer.attn_backend.get_builder_cls()(*arguments)

    @contextlib.contextmanager
    def _running(self):
        with ranks.as_rank(self.config, self._rank), _without_kernels():
            yield

    def warm_up(self, rows, mode=CUDAGraphMode.NONE):
        """As when vLLM measures its memory or captures piecewise graphs."""
        with self._running(), set_forward_context(None, self.config, cudagraph_runtime_mode=mode):
            return self.model(torch.zeros(rows, dtype=torch.int32), torch.zeros(rows, dtype=torch.int64))

    def step(self, counts, rows=None, mode=CUDAGraphMode.NONE, replays=None):
        """Runs so many more tokens of each request, padded to `rows`, and returns their hidden states.

        `replays` is the `metadata` of an earlier step. As in a CUDA graph, that step's choices meet this one's tensors.
        """
        positions = [self._lengths[request] + i for request, count in enumerate(counts) for i in range(count)]
        requests = [request for request, count in enumerate(counts) for _ in range(count)]
        slots = [PAGES_OF[r][p // PAGE] * PAGE + p % PAGE for r, p in zip(requests, positions, strict=True)]
        tokens, padding = len(slots), (rows or len(slots)) - len(slots)
        slots, positions = torch.tensor(slots + [-1] * padding), torch.tensor(positions + [0] * padding)
        table = torch.zeros(len(counts), TABLE_WIDTH, dtype=torch.int32)
        for request, count in enumerate(counts):
            self._lengths[request] += count
            table[request, :2] = torch.tensor(PAGES_OF[request])
        starts = torch.tensor([0, *itertools.accumulate(counts)], dtype=torch.int32)
        lengths = [self._lengths[request] * bool(count) for request, count in enumerate(counts)]
        batch = CommonAttentionMetadata(
            query_start_loc=starts,
            query_start_loc_cpu=starts,
            seq_lens=torch.tensor(lengths, dtype=torch.int32),
            seq_lens_cpu_upper_bound=torch.tensor(lengths, dtype=torch.int32),
            num_reqs=len(counts),
            num_actual_tokens=len(slots) if mode == CUDAGraphMode.FULL else tokens,
            max_query_len=max(counts),
            max_seq_len=max(lengths),
            block_table_tensor=table,
            slot_mapping=slots,
        )
        with self._running():
            metadata = {name: builder.build(0, batch) for name, builder in self._builders.items()}
            for name, captured in (replays or {}).items():
                metadata[name].fusemm_batch = captured.fusemm_batch
            self.metadata = metadata
            context = {"cudagraph_runtime_mode": mode, "slot_mapping": dict.fromkeys(metadata, slots)}
            with set_forward_context(metadata, self.config, **context):
                ids = 64 * self._rank + (7 * positions + slots) % 64  # Those whose embeddings this rank has.
                return self.model(ids.int(), positions)[:tokens].float()
