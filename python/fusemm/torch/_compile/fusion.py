"""Asks the planner which of the nodes around a matmul its step takes. What only a map would compute is Inductor's."""

import contextlib
import json
from collections.abc import Iterator
from typing import NamedTuple

from torch.fx import Graph, Node

from ... import _core
from .._runtime import allows_tf32, on_device
from .epilogue import LONGEST_TAIL, Epilogues, results_of, trim, without
from .nodes import elements, example_shape, is_matmul, is_view, operands_of, walk
from .prologue import Prologues
from .region import Region
from .support import is_supported, refuse


class _Plan(NamedTuple):
    mapped: list[int]  # The positions of the nodes that only maps compute.
    flaws: int  # Maps, which Inductor could merge with what follows, and matmuls that miss the tuned kernels.
    is_joint: bool  # Whether the matmuls share a step, or might for other shapes.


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
        taken = ((node, operand) for operand in operands_of(matmul) for node in self._prologues.behind(operand))
        return {node for node, operand in taken if not is_view(node) and elements(node) >= elements(operand)}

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
            for node in cut.members:
                waiting.pop(node, None)
            yield cut

    def _largest(self, matmul: Node) -> Cut:
        members = self._epilogues.grow([matmul])
        for other in self._epilogues.met_by(members):
            if (both := self._epilogues.grow([matmul, other])) and (cut := self._settle(both)).plan.is_joint:
                return cut
        return self._settle(members)

    def _without_flaws(self, cut: Cut) -> Cut:
        """Gives up the end of an epilogue, until the plan is as good as that of the bare matmuls."""
        if not cut.plan.flaws:
            return cut
        bare = self._settle(list(filter(is_matmul, cut.members)))
        tail = [node for node in cut.members[-LONGEST_TAIL:] if not is_matmul(node)]
        shorter = (self._settle(without(cut.members, {node})) for node in reversed(tail))
        return next(each for group in ([cut], shorter, [bare]) for each in group if each.plan.flaws <= bare.plan.flaws)

    def _settle(self, members: list[Node]) -> Cut:
        """Less is planned again: a step may then differ, and of two equal nodes a plan names only the first."""
        members, matmuls = trim(members), list(filter(is_matmul, members))
        results = results_of(members)
        offered = {*members, *self._prologues.beside(members)}
        offered.update(*(self._prologues.behind(operand) for matmul in matmuls for operand in operands_of(matmul)))
        nodes = sorted(walk(results, offered.__contains__))
        region = Region(nodes, results, set().union(*map(self._prologues.constants_of, matmuls)), not allows_tf32())
        plan = self._plan(region, nodes)
        mapped = {nodes[position] for position in plan.mapped}
        mapped = {node for node in mapped if not is_matmul(node) and not self._prologues.suits_a_map(node)}
        if not mapped:
            return Cut(members, results, region, plan)
        # Only what the maps hand over: the epilogue may yet want a scalar that they use on the way.
        handed = (node for node in mapped.difference(members) if (node.users.keys() & nodes) - mapped)
        self._prologues.declined.update(handed)
        return self._settle(without(members, mapped))

    def _plan(self, region: Region, nodes: list[Node]) -> _Plan:
        key = region.key, region.device, str(list(map(example_shape, region.parameters)))
        if key not in self._plans:
            place = {"target": self._target} if self._target else {"device": region.device.type}
            options = _core.Options(constants=list(range(len(region.weights))), **place)
            with on_device(region.device):
                steps = json.loads(_core.explain(region.example_graph(), options).json())["steps"]
            maps, matmuls = ([step for step in steps if step["kind"] == kind] for kind in ("map", "matmul"))
            in_maps, in_matmuls = ({name for step in group for name in step["fused"]} for group in (maps, matmuls))
            self._plans[key] = _Plan(
                [position for position, node in enumerate(nodes) if node.name in in_maps - in_matmuls],
                len(maps) + (0 if self._strict else sum(bool(step["caveat"]) for step in steps)),
                len(matmuls) < 2 or any(step["notes"] for step in matmuls),  # A note tells what a back end refused.
            )
        return self._plans[key]
