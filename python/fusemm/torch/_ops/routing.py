"""From a router's logits to each token's experts."""

import math
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, get_args

import torch
from torch import Tensor

from ... import _core
from ..._core import Value
from .._runtime import Trace
from .._tensors.checks import FLOATS, expect_choice, expect_dtype, expect_shape
from .operands import Flat, Result
from .operators import Arguments, operator

Scoring = Literal["softmax", "sigmoid"]


class Router(NamedTuple):
    """How a token's logits choose its experts. Ties go to the lower index.

    Attributes:
        top_k: How many experts it chooses.
        scoring: What makes scores of the logits. The chosen scores are the weights.
        renormalize: Divide a token's weights by their sum. For a softmax, that is one of only the chosen logits.
        bias: `[G]`. It is added to the scores to choose, and is no part of the weights.
        groups, top_groups: The experts form so many groups, and a token chooses within its `top_groups` best ones. A
            group counts as much as its best score, or with a bias as much as its best two.
        scale: Multiplies the weights last.
        shared_experts: Every token also takes so many experts that follow the router's G, with the weight 1.
    """

    top_k: int
    scoring: Scoring = "softmax"
    renormalize: bool = True
    bias: Tensor | None = None
    groups: int = 1
    top_groups: int = 1
    scale: float = 1.0
    shared_experts: int = 0


def flat_router(router: Router) -> Flat:
    if not isinstance(router, Router):
        raise TypeError(f"router must be a Router, not {type(router).__name__}")
    return (*router,)


@dataclass
class ChooseExperts(Arguments):
    logits: Tensor
    router: Router

    def results(self) -> list[Result]:
        top_k, scoring, _, bias, groups, top_groups, scale, shared = self.router
        expect_dtype("logits", self.logits, FLOATS)
        expect_shape("logits", self.logits, ["T", "G"])
        tokens, experts = self.logits.shape
        expect_choice("router.scoring", scoring, get_args(Scoring))
        expect_dtype("router.bias", bias, FLOATS)
        expect_shape("router.bias", bias, [experts])
        if groups < 1 or experts % groups != 0:
            raise ValueError(f"router.groups is {groups}, but must divide the {experts} experts")
        if not 1 <= top_groups <= groups:
            raise ValueError(f"router.top_groups is {top_groups}, but must be from 1 to the {groups} groups")
        if not 1 <= top_k <= (most := experts // groups * top_groups):
            raise ValueError(f"router.top_k is {top_k}, but must be from 1 to the {most} experts to choose from")
        if not math.isfinite(scale):
            raise ValueError(f"router.scale is {scale}, but must be finite")
        if shared < 0:
            raise ValueError(f"router.shared_experts is {shared}, but must not be negative")
        return [Result([tokens, top_k + shared], dtype) for dtype in (torch.int32, torch.float32)]

    def choices(self, trace: Trace) -> list[Value]:
        options: dict[str, Any] = self.router._asdict() | {"bias": trace.optional(self.router.bias, "router.bias")}
        return _core.choose_experts(trace.input(self.logits, "logits"), options.pop("top_k"), **options)

    def build(self, trace: Trace) -> list[Value]:
        trace.has_matmul = False
        return self.choices(trace)


_choose_experts = operator("choose_experts", ChooseExperts)


def choose_experts(logits: Tensor, router: Router) -> tuple[Tensor, Tensor]:
    """From `logits` of `[T, G]`, each token's int32 experts from the best down, and their float32 weights.

    Both are `[T, top_k + shared_experts]`, as `expert_layer` takes them.
    """
    indices, weights = _choose_experts(logits, *flat_router(router))
    return indices, weights
