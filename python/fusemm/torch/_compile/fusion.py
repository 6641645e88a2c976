"""Asks the planner which of the nodes around a matmul its step takes. What only a map would compute is Inductor's."""

import contextlib
import itertools
import json
from collections.abc import Iterator
from typing import NamedTuple

from torch.fx import Graph, Node

from ... import _core
from .._runtime import allows_tf32, on_device
from .epilogue import LONGEST_TAIL, Epilogues, results_of, trim, without
from .nodes import (
    elements,
    example_shape,
    is_matmul,
    is_view,
    narrows,
    operands_of,
    own_name,
    siblings_of,
    walk,
)
from .own_operators import keeps_packing
from .prologue import Prologues
from .region import Region
from .support import is_supported, refuse

_MOST_FOLLOWERS = 256  # Of a residual sum, up to the end of a call. It bounds the search for a cycle.


class _Plan(NamedTuple):
    mapped: list[int]  # The positions of the nodes that only maps compute.
    flaws: int  # Maps, which Inductor could merge with what follows, and matmuls that miss the tuned kernels.
    is_joint: bool  # Whether the matmuls share a step, or might for other shapes.
    keeps_packing: bool  # Whether it reads a PackedWeight as that was packed.


class Cut(NamedTuple):
    """The nodes that one call replaces."""

    members: list[Node]
    results: list[Node]
    region: Region
    plan: _Plan


class Fuser:
    """`target` is the GPU to plan for, if not the tensors' own."""

    def __init__(self, graph: Graph, weights: set[Node], strict: bool, target: str) -> None:
        self._strict = strict
        self._target = target
        self._plans: dict[object, _Plan] = {}
        self._prologues = Prologues(graph.nodes, weights)
        matmuls = [node for node in graph.nodes if is_matmul(node) and is_supported(node)]
        self._epilogues = Epilogues(graph.nodes, matmuls, set().union(*map(self._claims_of, matmuls)))

    def _claims_of(self, matmul: Node) -> set[Node]:
        """The work on whole operands that a matmul's step does itself, and that no epilogue before it may take."""
        with contextlib.suppress(_core.Error):  # It comes again at the matmul's turn.
            self._settle([matmul])
        return set().union(*map(self._claims_on, operands_of(matmul)))

    def _claims_on(self, operand: Node) -> set[Node]:
        """They end at a quantization, which is better done once by the matmul before than by each block of this one."""
        behind = self._prologues.behind(operand)

        def is_claimed(node: Node) -> bool:
            return node in behind and not narrows(node) and (is_view(node) or elements(node) >= elements(operand))

        return {node for node in walk([operand], is_claimed) if not is_view(node)}

    def cuts(self) -> Iterator[Cut]:
        """Each must be replaced before the next is asked for, so that no two make a cycle."""
        waiting = self._epilogues.waiting
        while waiting:
            first, _ = waiting.popitem(last=False)
            try:
                cut = self._without_flaws(self._largest(first))
            except _core.Error as error:
                refuse(first, str(error))
                continue
            if own_name(first) and not _gains_over_operator(cut):
                continue
            for node in cut.members:
                waiting.pop(node, None)
            yield cut

    def _largest(self, matmul: Node) -> Cut:
        members = self._epilogues.grow([matmul])
        for other in self._epilogues.met_by(members):
            if own_name(matmul) or own_name(other):  # Weights that were packed apart cannot share a step.
                continue
            if (both := self._epilogues.grow([matmul, other])) and (cut := self._settle(both)).plan.is_joint:
                return cut
        return self._settle(members)

    def _without_flaws(self, cut: Cut) -> Cut:
        """Gives up the end of an epilogue, until the plan is as good as that of the bare matmuls."""
        if not cut.plan.flaws and cut.plan.keeps_packing:
            return cut
        bare = self._settle(list(filter(is_matmul, cut.members)))
        tail = [node for node in cut.members[-LONGEST_TAIL:] if not is_matmul(node)]
        shorter = (self._settle(without(cut.members, {node})) for node in reversed(tail))
        cuts = itertools.chain([cut], shorter)
        return next((each for each in cuts if each.plan.keeps_packing and each.plan.flaws <= bare.plan.flaws), bare)

    def _settle(self, members: list[Node]) -> Cut:
        """Less is planned again: a step may then differ, and of two equal nodes a plan names only the first."""
        members, matmuls = trim(members), list(filter(is_matmul, members))
        operands = [operand for matmul in matmuls for operand in operands_of(matmul)]
        offered = {*members, *self._prologues.beside(members)}.union(*map(self._prologues.behind, operands))
        sums = sorted({total for total in map(self._prologues.residual_sum, operands) if total is not None})
        sums = [total for total in sums if _can_return(total, members, offered)]
        offered.update(sums)
        results = [*(total for total in sums if _is_needed_outside(total, members, offered)), *results_of(members)]
        nodes = sorted(walk(results, offered.__contains__))
        region = Region(nodes, results, set().union(*map(self._prologues.constants_of, matmuls)), not allows_tf32())
        plan = self._plan(region, nodes)
        mapped = {nodes[position] for position in plan.mapped}
        mapped = {node for node in mapped if not is_matmul(node) and not self._prologues.suits_a_map(node)}
        if not mapped:
            return Cut(members, results, region, plan)
        mapped.update(*map(siblings_of, list(mapped)))
        self._prologues.declined.update(mapped.intersection(sums))
        # Only what the maps hand over: the epilogue may yet want a scalar that they use on the way.
        handed = (node for node in mapped.difference(members) if (node.users.keys() & nodes) - mapped)
        self._prologues.declined.update(handed)
        return self._settle(without(members, mapped))

    def _plan(self, region: Region, nodes: list[Node]) -> _Plan:
        key = region.key, region.device, str(list(map(example_shape, region.parameters)))
        if key not in self._plans:
            place = {"device": "auto", "target": self._target} if self._target else {}
            trace = region.example_trace()
            with on_device(region.device):
                steps = json.loads(_core.explain(trace.graph, trace.options(**place)).json())["steps"]
                packed = (node for node in nodes if own_name(node) == "linear")
                fits = all(keeps_packing(linear, trace, **place) for linear in packed)
            maps, matmuls = ([step for step in steps if step["kind"] == kind] for kind in ("map", "matmul"))
            others = [step for step in steps if step["kind"] != "map"]
            in_maps, in_others = ({name for step in group for name in step["fused"]} for group in (maps, others))
            self._plans[key] = _Plan(
                [position for position, node in enumerate(nodes) if node.name in in_maps - in_others],
                len(maps) + (0 if self._strict else sum(bool(step["caveat"]) for step in steps)),
                len(matmuls) < 2 or any(step["notes"] for step in matmuls),  # A note tells what a back end refused.
                fits,
            )
        return self._plans[key]


def _gains_over_operator(cut: Cut) -> bool:
    """`linear` alone is better left as it is: its programs serve buckets of token counts."""
    nodes = (node for node in cut.region.graph.nodes if node.op == "call_function")
    return cut.plan.keeps_packing and not all(is_view(node) or is_matmul(node) for node in nodes)


def _can_return(total: Node, members: list[Node], offered: set[Node]) -> bool:
    """Not if the call also reads something that is computed from it outside."""
    before = list(itertools.islice(walk([total], lambda node: node <= members[-1], forward=True), _MOST_FOLLOWERS))
    inside = {total, *offered}
    comes_back = any(node not in inside and not inside.isdisjoint(node.users) for node in before)
    return len(before) < _MOST_FOLLOWERS and not comes_back


def _is_needed_outside(node: Node, members: list[Node], offered: set[Node]) -> bool:
    """What a call only repeats stays in the graph for its other users."""
    repeated = walk([node], lambda each: each in offered and each not in members, forward=True)
    return any(not offered.issuperset(each.users) for each in repeated)
