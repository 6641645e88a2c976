"""Recognizes transformers' routers, and the blocks that call them, by the digests of their code, as `known` does.

tests/python/test_model_experts.py holds each against its fused form.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..._ops.matmul import linear
from ..._ops.routing import Router
from ..analysis.reading import Unproven, follow, home_of
from ..fusion import own_class
from .known import forward_of


def _logits(router: Any, x: Tensor) -> Tensor:
    return F.linear(x, router.weight)


def _logits_with_bias(router: Any, x: Tensor) -> Tensor:
    return F.linear(x, router.weight, router.bias)


def _float32_logits(router: Any, x: Tensor) -> Tensor:
    """Products of 16-bit floats are exact in float32, so neither operand needs a widened copy."""
    if x.dtype == router.weight.dtype != torch.float32:
        return linear(x, router.weight, out_dtype=torch.float32)
    return F.linear(x.float(), router.weight.float())


def _renormalized(router: Any) -> Router:
    return Router(router.top_k)


def _renormalized_on_request(router: Any) -> Router:
    return Router(router.top_k, renormalize=bool(router.norm_topk_prob))


def _sigmoid_of_best(router: Any) -> Router:
    return Router(router.top_k, "sigmoid", renormalize=False)


def _within_groups(router: Any) -> Router:
    bias, scale = router.e_score_correction_bias, router.routed_scaling_factor
    return Router(
        router.top_k, "sigmoid", bool(router.norm_topk_prob), bias, router.num_group, router.topk_group, scale
    )


class RouterCode(NamedTuple):
    """Both read the module at each call, as its own code does."""

    logits: Callable[[Any, Tensor], Tensor]
    options: Callable[[Any], Router]


def _shared_experts(block: Any, x: Tensor) -> Any:
    return block.shared_experts(x)


def _shared_expert(block: Any, x: Tensor) -> Any:
    return block.shared_expert(x)


def _gated_shared_expert(block: Any, x: Tensor) -> Any:
    rows = x.flatten(0, 1)
    y = block.shared_expert(rows)
    return (torch.sigmoid(block.shared_expert_gate(rows)) * y).view_as(x)


class BlockCode(NamedTuple):
    router: str = "gate"
    """The child's name."""
    shared: Callable[[Any, Tensor], Any] | None = None
    """What it adds to the experts' result, from its [B, T, H] input."""
    returns_weights: bool = False
    is_dense: bool = False
    """Its own code gives each expert all tokens, times their scores or 0. It returns [B T, H] and the logits."""


_ROUTERS = {
    "a749b520f046": RouterCode(_logits, _renormalized_on_request),  # Qwen2-MoE, Qwen3-MoE, Qwen3-Next, OLMoE
    "1c5ccfedc09d": RouterCode(_logits, _renormalized),  # Qwen3.5-MoE, Qwen3-VL-MoE
    "4bdde5f4d5d6": RouterCode(_logits, _renormalized),  # Mixtral, MiniMax
    **dict.fromkeys(["b5fe5fbee96a", "ccbbee9833aa"], RouterCode(_logits, _renormalized)),  # Granite
    "789ef3254b3b": RouterCode(_logits_with_bias, _sigmoid_of_best),  # Llama 4
    "710b0815d376": RouterCode(_logits_with_bias, _renormalized),  # gpt-oss
    "4df6e1405b04": RouterCode(_float32_logits, _within_groups),  # DeepSeek-V3, GLM-4.5
}
_BLOCKS = {
    "15613b878f7d": BlockCode(),  # Qwen3-MoE
    "6cb84a458aff": BlockCode(),  # Mixtral, but for the noise that it adds in training
    "51eaee634dd9": BlockCode(),  # OLMoE
    "9199b4779333": BlockCode(shared=_gated_shared_expert),  # Qwen2-MoE, Qwen3-Next, Qwen3.5-MoE
    "37589157676d": BlockCode(shared=_shared_experts),  # DeepSeek-V3, GLM-4.5
    "12abfcc6628a": BlockCode("router", returns_weights=True),  # gpt-oss
    **dict.fromkeys(["7ec6d0c7c64f", "617d3bf53bcb"], BlockCode("router")),  # Granite
    "b1e379b00ac9": BlockCode("router", _shared_expert, is_dense=True),  # Llama 4
}


def codes_of(block: Any) -> tuple[BlockCode, RouterCode]:
    """Or `Unproven`, with the reason."""
    code = _BLOCKS[forward_of(block, _BLOCKS, "the block")]
    router = follow(block, ("", code.router))
    digest = forward_of(router, _ROUTERS, code.router)
    for module in block, router:
        if not home_of(own_class(module).forward).startswith("transformers.models."):  # Its globals may mean anything.
            raise Unproven(f"{type(module).__name__} is not a class of transformers")
    return code, _ROUTERS[digest]
