"""The entry "fusemm" of transformers' attention registry: our kernel for decoding, and PyTorch for all else."""

import inspect
import re
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import causal_mask_function, sdpa_mask

from .._ops.attention import decode_attention

_NAME = "fusemm"
_HEAD_SIZES = (64, 128, 256)
_MOST_HEADS_IN_GROUP = 128
_QUERIES_AT_ONCE = 512
_NEEDS_SDPA = re.compile(r"""["']sdpa["']|\battention_mask(\[|\.[a-z])""")
"""Sparse attention edits the mask, which for us may be a count, and may do so only under the name "sdpa"."""
_BEYOND_SDPA = re.compile(r"""\b(softcap|s_aux)=|\A(?!.*["']sdpa["']).*\battention_mask\[""", re.DOTALL)
"""What transformers' SDPA drops: a cap on the scores, sinks, and causality in a class that makes its own mask from a
part of the causal one, unaware that SDPA may be given none."""


class _Registration:
    """A model holds one, so that a process that only unpickles it also knows the entry."""

    def __init__(self) -> None:
        transformers.AttentionInterface.register(_NAME, _attend)
        transformers.AttentionMaskInterface.register(_NAME, _mask)

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return _Registration, ()


def install(model: Any) -> None:
    """It stands in for SDPA, so a model or a tower that was given another implementation keeps that one."""
    model._fusemm_attention = _Registration()
    sources = [_attention_source(kind) for kind in {type(module) for module in model.modules()}]
    if model.is_backend_compatible() and not any(source is None or _NEEDS_SDPA.search(source) for source in sources):
        name = _NAME
    elif any(source and _BEYOND_SDPA.search(source) for source in sources):
        name = "eager"
    else:
        return
    # `set_attn_implementation` would change every tower, and pass over a part that has a copy of the config.
    for config in _configs(model):
        if config._attn_implementation == "sdpa":
            config._attn_implementation_internal = name


def _configs(model: nn.Module) -> list[Any]:
    """Those of its modules, but for parts whose attention does not go through the registry."""
    parts = [part for part in model.modules() if isinstance(part, transformers.PreTrainedModel)]
    fixed = {id(part.config) for part in parts if not part._can_set_attn_implementation()}
    configs = [getattr(module, "config", None) for module in model.modules()]
    return [
        config for config in configs if isinstance(config, transformers.PreTrainedConfig) and id(config) not in fixed
    ]


def _attention_source(kind: type[nn.Module]) -> str | None:
    """Empty for a module that calls no attention function, and None where it cannot be had.

    No flag tells how a class calls that function. Like transformers, when it asks what a class supports, we read it.
    """
    code = getattr(inspect.unwrap(kind.forward), "__code__", None)
    if code is None or "ALL_ATTENTION_FUNCTIONS" not in code.co_names:
        return ""
    try:
        return inspect.getsource(kind)
    except OSError:
        return None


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
    if mask is None or not is_static_step or not may_read(mask):
        return mask
    lengths = mask.sum(dim=-1, keepdim=True, dtype=torch.int32)
    return lengths if torch.equal(mask, _first_keys(lengths, kv_length)) else mask


def may_read(tensor: Tensor) -> bool:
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


def _attend_in_steps(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, options: dict[str, Any]
) -> Tensor:
    """With the scores spelled out, for what SDPA cannot do to them. Those of only some queries exist at a time."""
    cap, sinks, bias = (options.get(name) for name in ("softcap", "s_aux", "position_bias"))
    (batch, heads, tokens, size), (kv_heads, keys) = query.shape, key.shape[1:3]
    is_causal = getattr(module, "is_causal", True) if options.get("is_causal") is None else options["is_causal"]
    if mask is None and is_causal and tokens > 1:
        mask = torch.ones(tokens, keys, dtype=torch.bool, device=query.device).tril()
    query = query * (size**-0.5 if options.get("scaling") is None else options["scaling"])

    def attend(rows: slice) -> Tensor:
        # The heads of a group pose as tokens, so that the cache is not copied for each.
        scores = (query[:, :, rows].reshape(batch, kv_heads, -1, size) @ key.mT).view(batch, heads, -1, keys).float()
        scores = (scores / cap).tanh() * cap if cap else scores
        for term in bias, mask:
            if term is not None:
                own = term.expand(*term.shape[:-2], tokens, -1)[..., rows, :keys]
                scores = scores.where(own, torch.finfo(scores.dtype).min) if own.dtype == torch.bool else scores + own
        if sinks is not None:
            scores = torch.cat((scores, sinks.view(heads, 1, 1).expand(*scores.shape[:-1], 1)), dim=-1)
        weights = nn.functional.dropout(scores.softmax(dim=-1)[..., :keys], options.get("dropout") or 0.0)
        return (weights.to(value.dtype).reshape(batch, kv_heads, -1, keys) @ value).view(
            batch, heads, -1, value.shape[3]
        )

    if torch.compiler.is_compiling():  # A loop would tie the graph to one length.
        return attend(slice(None)).transpose(1, 2).contiguous()
    steps = [attend(slice(start, start + _QUERIES_AT_ONCE)) for start in range(0, tokens, _QUERIES_AT_ONCE)]
    return torch.cat(steps, dim=2).transpose(1, 2).contiguous()


def _attend(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **options: Any
) -> tuple[Tensor, None]:
    """Takes [B, heads, tokens, D], and gives [B, tokens, heads, D]."""
    mask, scale, cap = attention_mask, options.get("scaling"), options.get("softcap") or 0.0
    has_sinks = options.get("s_aux") is not None
    is_plain_step = query.shape[2] == 1 and not options.get("dropout") and options.get("position_bias") is None
    if mask is not None and mask.dtype == torch.int32 and mask.shape[1:] == (1, 1, 1):
        if is_plain_step and not has_sinks and _kernel_takes(query, key, value):
            # Given `flatten`, Inductor would compute a copy for each layer.
            tokens, lengths = query.transpose(1, 2), mask.as_strided(mask.shape[:1], mask.stride()[:1])
            y = decode_attention(tokens, key, value, lengths=lengths, layout="HND", scale=scale, soft_cap=cap)
            return y, None
        mask = _first_keys(mask, key.shape[2])

    if cap or has_sinks:
        return _attend_in_steps(module, query, key, value, mask, options), None
    if is_plain_step and mask is not None and mask.shape[1] == 1:
        # Given a mask, transformers copies the cache for each query head. Those heads can pose as tokens instead.
        heads = query.reshape(query.shape[0], key.shape[1], -1, query.shape[3])
        y = nn.functional.scaled_dot_product_attention(heads, key, value, attn_mask=mask, scale=scale)
        return y.reshape(query.shape[0], 1, query.shape[1], -1), None
    result: tuple[Tensor, None] = sdpa_attention_forward(module, query, key, value, mask, **options)
    return result
