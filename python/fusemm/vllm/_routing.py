"""vLLM's routers as ours, and the operator that takes their logits."""

from dataclasses import dataclass
from typing import Any, get_args

from torch import Tensor
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.fused_moe.router.fused_topk_bias_router import FusedTopKBiasRouter
from vllm.model_executor.layers.fused_moe.router.fused_topk_router import FusedTopKRouter
from vllm.model_executor.layers.fused_moe.router.grouped_topk_router import GroupedTopKRouter
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner

from .. import _core
from .._core import Value
from ..torch._ops.experts import RoutedExpertLayer
from ..torch._ops.operators import operator
from ..torch._ops.routing import Router, Scoring
from ..torch._runtime import Trace
from ._releases import returns_routed_experts

DROPPED = -1
# A subclass may compute anything.
_KNOWN = FusedTopKRouter, FusedTopKBiasRouter, GroupedTopKRouter
_FORWARDS = "forward_modular", "forward_monolithic"
# With any of these, more than the logits decides.
_OTHER_INPUTS = "eplb_state", "_hash_indices_table", "bias_vl"


def router_of(theirs: Any) -> Router:
    """A model that scales the experts' sum, and not their weights, leaves the factor to vLLM's runner."""
    return Router(
        theirs.top_k,
        theirs.scoring_func,
        bool(theirs.renormalize),
        getattr(theirs, "e_score_correction_bias", None),
        getattr(theirs, "num_expert_group", 1),
        getattr(theirs, "topk_group", 1),
        float(getattr(theirs, "routed_scaling_factor", 1)),
    )


def is_expressible(runner: Any, config: Any) -> bool:
    """Whether `router_of(runner.router)` chooses and weights as vLLM would, and nothing else needs the choices."""
    if type(runner) is not MoERunner:
        return False
    if any(getattr(type(runner.routed_experts), name) is not getattr(RoutedExperts, name) for name in _FORWARDS):
        return False
    theirs = runner.router
    if type(theirs) not in _KNOWN or any(getattr(theirs, name, None) is not None for name in _OTHER_INPUTS):
        return False
    router, experts = router_of(theirs), theirs.global_num_experts
    return (
        router.scoring in get_args(Scoring)
        and experts > router.groups  # vLLM has other rules for groups of one, and for uneven ones.
        and experts % router.groups == 0
        and not getattr(theirs, "num_fused_shared_experts", 0)
        and runner.shared_expert_gate is None  # It would add a column to the logits.
        and not returns_routed_experts(config)
    )


@dataclass
class PaddedExpertLayer(RoutedExpertLayer):
    """The rows that only fill a CUDA graph's batch choose no experts, whose weights would have to be read."""

    is_padding: Tensor | None

    def _choices(self, trace: Trace) -> list[Value]:
        indices, weights = super()._choices(trace)
        if self.is_padding is not None:
            is_padding = _core.reshape(trace.input(self.is_padding, "is_padding"), [len(self.is_padding), 1])
            indices = _core.select(is_padding, DROPPED, indices)
        return [indices, weights]


padded_expert_layer = operator("vllm_routed_experts", PaddedExpertLayer)
