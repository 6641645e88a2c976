"""The entries "fusemm" and "paged|fusemm" of transformers' attention registry: our kernel for decoding steps."""

import functools
from typing import Any

import torch
import transformers
from torch import Tensor

from ..._ops.attention import decode_attention
from ..patch import Patch
from . import caches, growth, latent, masks, paged, plain, support
from .limits import kernel_takes
from .scales import E4M3, scales_of


def _register() -> None:
    transformers.AttentionInterface.register(support.NAME, _attend)
    transformers.AttentionInterface.register(f"paged|{support.NAME}", _attend_paged)
    transformers.AttentionMaskInterface.register(support.NAME, masks.make_mask)
    _admit_to_continuous_batching()


@functools.cache
def _admit_to_continuous_batching() -> None:
    """Its later releases refuse all but transformers' own attention, after they have looked for FlashAttention."""
    manager: Any = transformers.ContinuousBatchingManager
    plain_switch = manager.switch_to_cb_friendly_attn

    @functools.wraps(plain_switch)
    def switch(self: Any, model: Any, *args: Any, **options: Any) -> None:
        try:
            plain_switch(self, model, *args, **options)
        except ValueError:
            if not support.is_ours(model):
                raise

    manager.switch_to_cb_friendly_attn = switch


def install(model: Any) -> None:
    model._fusemm_attention = Patch(_register)
    support.choose_implementation(model)
    for module in support.attention_modules(model):
        if support.is_ours(module):
            latent.install(module)
        if support.is_ours(module) or scales_of(module) is not None:
            caches.install(module)


def _suits_kernel(options: dict[str, Any]) -> bool:
    return not plain.changes_scores(options) and not options.get("output_attentions")


def _scores(options: dict[str, Any]) -> dict[str, Any]:
    return {"scale": options.get("scaling"), "soft_cap": options.get("softcap") or 0.0, "sinks": options.get("s_aux")}


def _decode(
    query: Tensor, key: Tensor, value: Tensor | None, span: masks.Span, options: dict[str, Any], **more: Any
) -> Tensor:
    bounds: dict[str, Any] = {"lengths": span.lengths, "starts": span.starts, "window": span.window}
    y: Tensor = decode_attention(query.transpose(1, 2), key, value, layout="HND", **bounds, **_scores(options), **more)
    return y


def _decode_latent(
    module: Any, query: Tensor, vectors: Tensor, rotated: Tensor, span: masks.Span, options: dict[str, Any]
) -> Tensor:
    query, keys, expansion = latent.absorb(module, query, *growth.padded(vectors, rotated))
    y = _decode(query, keys, None, span, options, value_size=vectors.shape[3])
    return torch.einsum("bthr,rhd->bthd", y, expansion)


def _attend(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **options: Any
) -> tuple[Tensor, Tensor | None]:
    """Takes [B, heads, tokens, D], and gives [B, tokens, heads, Dv]."""
    if paged.is_gathered(options):
        starts = options["cu_seq_lens_q"], options["cu_seq_lens_k"]
        attention_mask = paged.mask_of(*starts, query.shape[2], key.shape[2], options.get("sliding_window"))
    elif "read_index" in options:
        return _attend_paged(module, query, key, value, attention_mask, **options)
    span = masks.span_of(attention_mask, query, key) if _suits_kernel(options) else None
    scales = scales_of(module) if key.dtype == E4M3 else None
    if isinstance(module, latent.Unexpanded):
        module, rank = module.module, key.shape[3]
        if span is not None and kernel_takes(query, rank + value.shape[3], rank):
            return _decode_latent(module, query, key, value, span, options), None
        # A matmul's program serves other numbers of rows only if they are evenly spaced.
        key, value = module.expand_kv(key.contiguous(), value)
    elif span is not None and kernel_takes(query, key.shape[3], value.shape[3]):
        if scales is not None:
            factors = {"key_scale": scales.k_scale, "value_scale": scales.v_scale}
            return _decode(query, *growth.padded(key, value), span, options, **factors), None
        if query.dtype == key.dtype == value.dtype:
            return _decode(query, *growth.padded(key, value), span, options), None
    if scales is not None:
        key, value = scales.decode(key, value, query.dtype)
    return plain.attend(module, query, key, value, masks.for_sdpa(attention_mask, query, key), options)


def _attend_paged(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **options: Any
) -> tuple[Tensor, Tensor | None]:
    """Takes the new tokens of all requests, as [1, heads, tokens, D]. transformers makes no mask for this entry."""
    batch = paged.Batch(module.layer_idx, options)
    if _suits_kernel(options) and batch.is_step(query):
        (keys, values), (lengths, table) = batch.append(key, value), batch.pages()
        tokens = query[0].transpose(0, 1)
        return decode_attention(tokens, keys, values, lengths=lengths, page_table=table, **_scores(options))[None], None
    return plain.attend(module, query, *batch.gather(key, value), options)
