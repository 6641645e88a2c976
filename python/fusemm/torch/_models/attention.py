"""The entry "fusemm" of transformers' attention registry: our kernel for decoding, and SDPA for all else."""

import inspect
import re
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import causal_mask_function, sdpa_mask

from .._attention import decode_attention

_NAME = "fusemm"
_HEAD_SIZES = (64, 128, 256)
_MOST_HEADS_IN_GROUP = 128
_NEEDS_SDPA = re.compile(r"""["']sdpa["']|\battention_mask(\[|\.[a-z])""")


def install(model: Any) -> None:
    """It computes what SDPA computes, so a model that was given another implementation keeps that one."""
    transformers.AttentionInterface.register(_NAME, _attend)
    transformers.AttentionMaskInterface.register(_NAME, _mask)
    if model.config._attn_implementation != "sdpa" or not model.is_backend_compatible():
        return
    if not any(map(_needs_sdpa, {type(module) for module in model.modules()})):
        model.set_attn_implementation(_NAME)


def _needs_sdpa(kind: type[nn.Module]) -> bool:
    """Sparse attention edits the mask, which for us may be a count, and may do so only under the name "sdpa".

    No flag tells of that. Like transformers, when it asks what a class supports, this reads the source.
    """
    code = getattr(inspect.unwrap(kind.forward), "__code__", None)
    if code is None or "ALL_ATTENTION_FUNCTIONS" not in code.co_names:
        return False
    try:
        return _NEEDS_SDPA.search(inspect.getsource(kind)) is not None
    except OSError:
        return True


def _mask(*, batch_size: int, q_length: int, kv_length: int, **options: Any) -> Tensor | None:
    """Where each request's one token sees the first keys of a static cache, their int32 count, as [B, 1, 1, 1].

    Four dimensions make transformers hand it on untouched. A growing cache has a new shape at each token, for which
    our kernel would need a new plan, so it gets SDPA's mask like all other cases.
    """
    is_static_step = q_length == 1 and not options.get("allow_is_causal_skip", True)
    is_plain = options.get("attention_mask") is None and options.get("mask_function") is causal_mask_function
    if is_static_step and is_plain and isinstance(options.get("q_offset"), Tensor):
        length: Tensor = options["q_offset"] + (1 - options.get("kv_offset", 0))
        return length.int().repeat(batch_size, 1, 1, 1)

    mask: Tensor | None = sdpa_mask(batch_size=batch_size, q_length=q_length, kv_length=kv_length, **options)
    if mask is None or not is_static_step or not _may_read(mask):
        return mask
    lengths = mask.sum(dim=-1, keepdim=True, dtype=torch.int32)
    return lengths if torch.equal(mask, _first_keys(lengths, kv_length)) else mask


def _may_read(tensor: Tensor) -> bool:
    return not torch.compiler.is_compiling() and not (tensor.is_cuda and torch.cuda.is_current_stream_capturing())


def _first_keys(lengths: Tensor, keys: int) -> Tensor:
    return torch.arange(keys, device=lengths.device) < lengths


def _kernel_takes(query: Tensor, key: Tensor, value: Tensor) -> bool:
    return (
        query.dtype in (torch.bfloat16, torch.float16)
        and query.dtype == key.dtype == value.dtype
        and key.shape == value.shape
        and key.shape[-1] in _HEAD_SIZES
        and query.shape[1] <= _MOST_HEADS_IN_GROUP * key.shape[1]
    )


def _attend(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **options: Any
) -> tuple[Tensor, None]:
    """Takes [B, heads, tokens, D], and gives [B, tokens, heads, D]."""
    mask, scale = attention_mask, options.get("scaling")
    is_plain_step = query.shape[2] == 1 and not options.get("dropout") and options.get("position_bias") is None
    if mask is not None and mask.dtype == torch.int32 and mask.shape[1:] == (1, 1, 1):
        if is_plain_step and _kernel_takes(query, key, value):
            tokens = query.transpose(1, 2)
            y = decode_attention(tokens, key, value, lengths=mask.flatten(), layout="HND", scale=scale)
            assert isinstance(y, Tensor)
            return y, None
        mask = _first_keys(mask, key.shape[2])

    if is_plain_step and mask is not None and mask.shape[1] == 1:
        # Given a mask, transformers copies the cache for each query head. Those heads can pose as tokens instead.
        heads = query.reshape(query.shape[0], key.shape[1], -1, query.shape[3])
        y = nn.functional.scaled_dot_product_attention(heads, key, value, attn_mask=mask, scale=scale)
        return y.reshape(query.shape[0], 1, query.shape[1], -1), None
    result: tuple[Tensor, None] = sdpa_attention_forward(module, query, key, value, mask, **options)
    return result
