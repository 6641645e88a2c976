"""Puts a call of fusemm in the place of each matmul of an ATen graph, and of what surrounds it."""

import operator
from typing import Any

import torch
from torch._ops import HigherOrderOperator
from torch.fx import Graph, GraphModule, Node
from torch.utils._pytree import tree_leaves

from .fusion import Cut, Fuser
from .interleaving import stack_assignments
from .lookups import mark_tables
from .nodes import aten, describe_literals, is_view, join_results, operator_name, take_tuples_apart, walk
from .operator import OPERATOR, Choices, register
from .own_operators import open_calls
from .support import UNTAKEN, refusal_of
from .top_k import open_top_k


def rewrite(module: GraphModule, weights: set[Node], choices: Choices, target: str = "") -> list[str]:
    """Returns the work that stays outside, with reasons."""
    graph = module.graph
    describe_literals(graph)
    take_tuples_apart(graph)
    stack_assignments(graph)
    mark_tables(graph)
    graph.eliminate_dead_code()
    open_calls(graph)
    open_top_k(graph)
    for cut in Fuser(graph, weights, choices.strict, target).cuts():
        _replace(graph, cut, register(cut.region, choices))
    graph.eliminate_dead_code()
    join_results(graph)
    module.recompile()
    return [f"{node.name} ({node.target}): {refusal_of(node) or UNTAKEN}" for node in graph.nodes if _is_work(node)]


def _is_ours(node: Node) -> bool:
    """An operator that updates an argument comes wrapped, and with a copy back that Inductor removes."""
    args: Any = node.args
    if node.target is aten.copy_.default and args[1].target is operator.getitem:
        return _is_wrapped(args[1].args[0])
    return bool(operator_name(node)) or _is_wrapped(node)


def _is_wrapped(node: Node) -> bool:
    return isinstance(node.target, HigherOrderOperator) and getattr(node.args[0], "namespace", "") == "fusemm"


def _is_work(node: Node) -> bool:
    if node.op != "call_function" or node.target is operator.getitem or _is_ours(node):
        return False
    if is_view(node) or getattr(node.target, "is_view", False):  # Also the views that fusemm cannot follow.
        return False
    return any(isinstance(part, torch.Tensor) for part in tree_leaves(node.meta.get("val")))


def _replace(graph: Graph, cut: Cut, key: str) -> None:
    region = cut.region
    with graph.inserting_before(cut.members[-1].next):
        call = graph.call_function(OPERATOR, (key, region.inputs, region.weights, region.sizes))
        call.meta["val"] = region.dense([old.meta["val"] for old in cut.results])
        for position, (old, order) in enumerate(zip(cut.results, region.orders, strict=True)):
            new = graph.call_function(operator.getitem, (call, position))
            new.meta["val"] = call.meta["val"][position]
            if order != sorted(order):
                back = [order.index(axis) for axis in range(len(order))]
                new = graph.call_function(aten.permute.default, (new, back))
                new.meta["val"] = call.meta["val"][position].permute(back)
            old.replace_all_uses_with(new)
    for node in reversed(cut.members):
        if not node.users:
            graph.erase_node(node)
    # The call stands where its last member stood, and some users of the earlier ones stood before that.
    early = [user for user in walk([call], lambda user: user <= new, forward=True) if user < call]
    for node in sorted(early, reverse=True):
        new.append(node)
