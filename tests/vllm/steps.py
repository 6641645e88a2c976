"""Stands in for vLLM's model runner on the CPU: a paged cache, batches, and FlashAttention in plain PyTorch."""

import contextlib
import itertools
from unittest import mock

import ranks
import torch
from vllm.config import CUDAGraphMode
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.attention import Attention
from vllm.v1.attention.backend import CommonAttentionMetadata
from vllm.v1.attention.backends import flash_attn
from vllm.v1.kv_cache_interface import AttentionSpec

PAGE, PAGES, TABLE_WIDTH = 16, 12, 8
PAGES_OF = [[7, 2], [4, 9], [1, 5], [10, 3]]  # Those of each request.
UNUSED = 0x21  # What each byte of the cache starts as.
E4M3 = torch.float8_e4m3fn


def halves(layer):
    """The keys and the values, as [pages, page, heads, size]."""
    cache = layer.kv_cache.view(E4M3) if layer.kv_cache.dtype == torch.uint8 else layer.kv_cache
    return cache.transpose(1, 2).chunk(2, -1)


def _append(impl, layer, key, value, kv_cache, slots):
    is_real = slots >= 0
    for cache, new, scale in zip(halves(layer), (key, value), (layer._k_scale, layer._v_scale), strict=True):
        new = (new.float() / scale).clamp(-448, 448) if cache.dtype == E4M3 else new
        cache[slots[is_real] // PAGE, slots[is_real] % PAGE] = new[is_real].to(cache.dtype)


def _attend(impl, layer, query, key, value, kv_cache, attn_metadata, output, *_, **__):
    if attn_metadata is None:
        return output.zero_()
    layer.flash_calls += 1
    assert (query.dtype == E4M3) == (halves(layer)[0].dtype == E4M3)
    spans = itertools.pairwise(attn_metadata.query_start_loc.tolist())
    for (start, end), length, pages in zip(spans, attn_metadata.seq_lens, attn_metadata.block_table, strict=True):
        keys, values = (
            half.float()[pages].flatten(0, 1)[:length].repeat_interleave(impl.num_queries_per_kv, 1) * scale
            for half, scale in zip(halves(layer), (layer._k_scale, layer._v_scale), strict=True)
        )
        scores = torch.einsum("qhd,khd->hqk", query[start:end].float() * layer._q_scale, keys) * impl.scale
        if impl.logits_soft_cap:
            scores = impl.logits_soft_cap * (scores / impl.logits_soft_cap).tanh()
        age = torch.arange(length - (end - start), length)[:, None] - torch.arange(length)
        is_seen = (age >= 0) & (age < (layer.sliding_window or length))
        output[start:end] = torch.einsum("hqk,khd->qhd", scores.where(is_seen, -torch.inf).softmax(-1), values)
    return output


def _spec(layer):
    sizes = {"num_kv_heads": layer.num_kv_heads, "head_size": layer.head_size}
    return AttentionSpec(block_size=PAGE, dtype=layer.kv_cache_torch_dtype, **sizes)


class Runner:
    """It gives the model an empty cache, in which a head's tokens lie together if the layout is "HND"."""

    def __init__(self, config, model, rank=0, layout="NHD"):
        self.config, self.model, self._rank, self._lengths = config, model, rank, [0] * len(PAGES_OF)
        self.layers = [module for module in model.modules() if isinstance(module, Attention)]
        config.cache_config.num_gpu_blocks = PAGES
        model.model.embed_tokens.use_fused_embedding = False  # A CUDA kernel of 0.36.0's.
        ranks.call_experts_directly(model)
        for layer in self.layers:
            shape = PAGES, layer.num_kv_heads, PAGE, 2 * layer.head_size
            order = (0, 1, 2, 3) if layout == "HND" else (0, 2, 1, 3)
            layer.kv_cache = torch.empty_permuted(shape, order, dtype=layer.kv_cache_torch_dtype)
            layer.kv_cache.view(torch.uint8).fill_(UNUSED)
            layer.use_direct_call, layer.flash_calls = True, 0  # vLLM registers its operators for CUDA only.
            if rounding := layer.query_quant:
                rounding.forward = rounding.forward_cuda = rounding.forward_native
        with self._running():
            self._builders = {
                layer.layer_name: layer.attn_backend.get_builder_cls()(
                    _spec(layer), [layer.layer_name], config, torch.device("cpu")
                )
                for layer in self.layers
            }

    @contextlib.contextmanager
    def _running(self):
        with (
            ranks.as_rank(self.config, self._rank),
            mock.patch.multiple(flash_attn.FlashAttentionImpl, forward=_attend, do_kv_cache_update=_append),
            mock.patch.object(flash_attn, "get_scheduler_metadata", return_value=None),
        ):
            yield

    def warm_up(self, rows, mode=CUDAGraphMode.NONE):
        """As when vLLM measures its memory or captures piecewise graphs."""
        with self._running(), set_forward_context(None, self.config, cudagraph_runtime_mode=mode):
            return self.model(torch.zeros(rows, dtype=torch.int32), torch.zeros(rows, dtype=torch.int64))

    def step(self, counts, rows=None, mode=CUDAGraphMode.NONE):
        """Runs so many more tokens of each request, padded to `rows`, and returns their hidden states."""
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
            num_reqs=len(counts),
            num_actual_tokens=len(slots) if mode == CUDAGraphMode.FULL else tokens,
            max_query_len=max(counts),
            max_seq_len=max(lengths),
            block_table_tensor=table,
            slot_mapping=slots,
        )
        with self._running():
            metadata = {name: builder.build(0, batch) for name, builder in self._builders.items()}
            context = {"cudagraph_runtime_mode": mode, "slot_mapping": dict.fromkeys(metadata, slots)}
            with set_forward_context(metadata, self.config, **context):
                ids = 64 * self._rank + (7 * positions + slots) % 64  # Those whose embeddings this rank has.
                return self.model(ids.int(), positions)[:tokens].float()
