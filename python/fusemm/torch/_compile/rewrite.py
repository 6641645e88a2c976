"""Puts a call of fusemm in the place of each matmul of an ATen graph, and of what surrounds it."""

import json
import operator
from dataclasses import dataclass

import torch
from torch.fx import Graph, GraphModule, Node

from ... import _core
from .._runtime import allows_tf32, on_device
from . import epilogue
from .nodes import aten, describe_literals, example_shape, is_matmul, is_view, take_tuples_apart, tensor_inputs
from .operator import OPERATOR, Choices, register
from .prologue import Prologues, operands_of
from .region import Region
from .support import is_supported, refusal_of, refuse


@dataclass(frozen=True)
class _Cut:
    """One way to draw a region around some matmuls."""

    members: list[Node]
    results: list[Node]
    region: Region


def rewrite(module: GraphModule, weights: set[Node], choices: Choices, target: str = "") -> list[str]:
    """Returns the work that stays outside, with reasons. `target` is the GPU to plan for, if not the tensors' own."""
    _Rewriter(module.graph, weights, choices, target).run()
    module.graph.eliminate_dead_code()
    module.recompile()
    return [
        f"{node.name} ({node.target}): {refusal_of(node) or 'the kernel of no matmul takes it'}"
        for node in module.graph.nodes
        if _is_work(node)
    ]


def _is_work(node: Node) -> bool:
    if node.op != "call_function" or node.target is operator.getitem:
        return False
    if is_view(node) or getattr(node.target, "is_view", False):  # Also the views that fusemm cannot follow.
        return False
    value = node.meta.get("val")
    gives_tensors = any(
        isinstance(part, torch.Tensor) for part in (value if isinstance(value, list | tuple) else [value])
    )
    return gives_tensors and getattr(node.target, "namespace", "") != "fusemm"


class _Rewriter:
    def __init__(self, graph: Graph, weights: set[Node], choices: Choices, target: str) -> None:
        describe_literals(graph)
        take_tuples_apart(graph)
        graph.eliminate_dead_code()
        self._graph = graph
        self._choices = choices
        self._target = target
        self._prologues = Prologues(graph.nodes, weights)
        matmuls = [node for node in graph.nodes if is_matmul(node) and is_supported(node)]
        self._before = {matmul: self._prologues.of_operands(matmul) for matmul in matmuls}
        # Dequantization belongs to the matmul after it, not to the epilogue of the one before.
        reserved = {node for nodes in self._before.values() for node in nodes if not is_view(node)}
        self._epilogues = epilogue.Epilogues(graph.nodes, matmuls, reserved)
        self._flaws: dict[tuple[str, str], int] = {}

    def run(self) -> None:
        waiting = self._epilogues.waiting
        for first in list(waiting):
            if first not in waiting:
                continue
            del waiting[first]
            twin = self._twin_of(first)
            try:
                cut = self._best_cut([first] if twin is None else [first, twin])
            except _core.Error as error:
                refuse(first, str(error))
                continue
            if twin is not None:
                del waiting[twin]
            self._replace(cut)

    def _twin_of(self, matmul: Node) -> Node | None:
        """A matmul with an operand in common, whose result meets this one's: up, to a gate."""
        sources, no_limit = self._sources(matmul), epilogue.LIMITS[0]
        mine = self._epilogues.grow([matmul], no_limit) or []
        for other in self._epilogues.met_by(mine):
            if sources.isdisjoint(self._sources(other)) or example_shape(other) != example_shape(matmul):
                continue
            its, both = (self._epilogues.grow(group, no_limit) for group in ([other], [matmul, other]))
            if both and its and not set(mine).isdisjoint(its):
                return other
        return None

    def _sources(self, matmul: Node) -> set[Node]:
        prologue = self._before[matmul]
        return {*operands_of(matmul), *(source for node in prologue for source in tensor_inputs(node))}

    def _best_cut(self, matmuls: list[Node]) -> _Cut:
        """The largest whose plan is as good as that of the bare matmuls."""
        bare = self._cut(matmuls, matmuls)
        allowed = self._count_flaws(bare.region)
        tried = [matmuls]
        for limit in epilogue.LIMITS:
            members = self._epilogues.grow(matmuls, limit) or matmuls
            if members not in tried:
                tried.append(members)
                cut = self._cut(matmuls, epilogue.trim(members))
                if self._count_flaws(cut.region) <= allowed:
                    return cut
        return bare

    def _cut(self, matmuls: list[Node], members: list[Node]) -> _Cut:
        results = epilogue.results_of(members)
        nodes = sorted({*members, *self._prologues.of_region(matmuls, set(members))})
        constants = self._prologues.constants_of(matmuls)
        return _Cut(members, results, Region(nodes, results, constants, not allows_tf32()))

    def _count_flaws(self, region: Region) -> int:
        """Steps that Inductor could merge with what follows, and matmuls that miss the tuned kernels."""
        values = [node.meta["val"] for node in region.parameters]
        key = region.key, str([value.shape if isinstance(value, torch.Tensor) else value for value in values])
        if key not in self._flaws:
            graph, constants = region.example_graph()
            place = {"target": self._target} if self._target else {"device": region.device.type}
            with on_device(region.device):
                plan = json.loads(_core.explain(graph, _core.Options(constants=constants, **place)).json())
            maps = sum(step["kind"] == "map" for step in plan["steps"])
            slow = sum(bool(step["caveat"]) for step in plan["steps"])
            self._flaws[key] = maps if self._choices.strict else maps + slow
        return self._flaws[key]

    def _replace(self, cut: _Cut) -> None:
        region = cut.region
        with self._graph.inserting_before(cut.members[-1].next):
            arguments = register(region, self._choices), region.inputs, region.weights, region.sizes
            call = self._graph.call_function(OPERATOR, arguments)
            call.meta["val"] = []
            for position, (old, order) in enumerate(zip(cut.results, region.orders, strict=True)):
                new = self._graph.call_function(operator.getitem, (call, position))
                new.meta["val"] = old.meta["val"].new_empty([old.meta["val"].shape[axis] for axis in order])
                call.meta["val"].append(new.meta["val"])
                if order != sorted(order):
                    back = [order.index(axis) for axis in range(len(order))]
                    value = new.meta["val"].permute(back)
                    new = self._graph.call_function(aten.permute.default, (new, back))
                    new.meta["val"] = value
                old.replace_all_uses_with(new)
                self._prologues.replaced(old, new)
        for node in reversed(cut.members):
            if not node.users:
                self._graph.erase_node(node)
        _move_users_after(call, new)


def _move_users_after(call: Node, last: Node) -> None:
    """The call stands where its last member stood, and some users of the earlier ones stood before that."""
    early: set[Node] = set()
    pending = list(call.users)
    while pending:
        for user in pending.pop().users:
            if user not in early and user <= last:
                pending.append(user)
                if user < call:
                    early.add(user)
    for node in sorted(early, reverse=True):
        last.append(node)
