"""Attention in PyTorch, for prefill and for whatever our kernel does not take."""

import contextlib
import threading
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn
from transformers.integrations.sdpa_attention import sdpa_attention_forward

_QUERIES_AT_ONCE = 512
FEWEST_FOR_CUDNN = ContextVar("fusemm.fewest_for_cudnn", default=16384)
"""Queries. cuDNN plans for each new length, for 60 ms or more, which its speed makes up for only in long prompts."""
_choosing = threading.RLock()


@contextlib.contextmanager
def _without_cudnn() -> Iterator[None]:
    with _choosing:  # The switch is the whole process's.
        torch.backends.cuda.enable_cudnn_sdp(False)
        try:
            yield
        finally:
            torch.backends.cuda.enable_cudnn_sdp(True)


def _spares_cudnn(query: Tensor) -> bool:
    """Not if a caller has chosen among SDPA's kernels."""
    if torch.compiler.is_compiling() or not query.is_cuda or query.shape[2] >= FEWEST_FOR_CUDNN.get():
        return False
    switches = torch.backends.cuda
    with _choosing:
        return bool(switches.cudnn_sdp_enabled() and switches.flash_sdp_enabled() and switches.math_sdp_enabled())


def changes_scores(options: dict[str, Any]) -> bool:
    """In a way that only PyTorch can."""
    return bool(options.get("dropout")) or options.get("position_bias") is not None


def _attend_in_steps(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, options: dict[str, Any]
) -> tuple[Tensor, Tensor | None]:
    """With the scores spelled out, for what SDPA cannot do to them. Those of only some queries exist at a time."""
    cap, sinks, bias = (options.get(name) for name in ("softcap", "s_aux", "position_bias"))
    (batch, heads, tokens, size), (kv_heads, keys) = query.shape, key.shape[1:3]
    is_causal = getattr(module, "is_causal", True) if options.get("is_causal") is None else options["is_causal"]
    if mask is None and is_causal and tokens > 1:
        mask = torch.ones(tokens, keys, dtype=torch.bool, device=query.device).tril()
    query = query * (size**-0.5 if options.get("scaling") is None else options["scaling"])

    def attend(rows: slice) -> tuple[Tensor, Tensor]:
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
        weights = weights.to(value.dtype)
        y = (weights.reshape(batch, kv_heads, -1, keys) @ value).view(batch, heads, -1, value.shape[3])
        return y.transpose(1, 2), weights

    if options.get("output_attentions") or torch.compiler.is_compiling():  # A loop would tie the graph to one length.
        y, weights = attend(slice(None))
        return y.contiguous(), weights if options.get("output_attentions") else None
    steps = [attend(slice(start, start + _QUERIES_AT_ONCE))[0] for start in range(0, tokens, _QUERIES_AT_ONCE)]
    return torch.cat(steps, dim=1).contiguous(), None


def attend(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, options: dict[str, Any]
) -> tuple[Tensor, Tensor | None]:
    if options.get("softcap") or options.get("s_aux") is not None:
        return _attend_in_steps(module, query, key, value, mask, options)
    with _without_cudnn() if _spares_cudnn(query) else contextlib.nullcontext():
        return _attend_by_sdpa(module, query, key, value, mask, options)


def _attend_by_sdpa(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, options: dict[str, Any]
) -> tuple[Tensor, Tensor | None]:
    if query.shape[2] == 1 and not changes_scores(options) and mask is not None and mask.shape[1] == 1:
        # Given a mask, transformers copies the cache for each query head. Those heads can pose as tokens instead.
        heads = query.reshape(query.shape[0], key.shape[1], -1, query.shape[3])
        y = nn.functional.scaled_dot_product_attention(heads, key, value, attn_mask=mask, scale=options.get("scaling"))
        return y.reshape(query.shape[0], 1, query.shape[1], -1), None
    result: tuple[Tensor, None] = sdpa_attention_forward(module, query, key, value, mask, **options)
    return result
