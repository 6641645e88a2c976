"""What is offered to the planner from after a matmul, and what of that Inductor does better."""

import heapq
import itertools
from collections import OrderedDict
from collections.abc import Iterable

from torch.fx import Node

from .nodes import (
    aten,
    dtype_of,
    elements,
    is_matmul,
    is_pointwise,
    is_view,
    is_widening,
    operation,
    own_name,
    siblings_of,
    top_k_result,
    walk,
)
from .norms import adds_residual, is_norm
from .support import is_supported

_INDUCTOR_FUSES = (aten.sum, aten.mean, aten.var_mean, aten.var, aten.amax, aten.amin, aten.cat, aten.clone)
_EXTREMA = (aten.amax, aten.amin, aten.argmax)
# These bound the work for each matmul, which a long sum or a long chain would make grow with the graph.
_MOST_MEETINGS = 8
_MOST_PASSED = 32
_MOST_AFTER_SUM = 6
LONGEST_TAIL = 32


class Epilogues:
    """Finds the nodes after a matmul that can join it."""

    def __init__(self, nodes: Iterable[Node], matmuls: list[Node], reserved: set[Node]) -> None:
        self.waiting = OrderedDict.fromkeys(matmuls)  # Those that no call has taken yet.
        self._reserved = reserved
        self._origins: dict[Node, list[Node]] = {}  # The first few matmuls whose epilogue a node may be part of.
        for node in nodes:
            if node in self.waiting:
                self._origins[node] = [node]
            elif (origins := self._origins_of(node.all_input_nodes)) and _can_follow(node, reserved):
                self._origins[node] = origins[:_MOST_MEETINGS]

    def _origins_of(self, nodes: Iterable[Node]) -> list[Node]:
        return sorted({matmul for node in nodes for matmul in self._origins.get(node, ()) if matmul in self.waiting})

    def met_by(self, members: list[Node]) -> list[Node]:
        """The waiting matmuls whose own epilogues run into this one, in order."""
        inside = set(members)
        sources = (source for node in members if not is_matmul(node) for source in node.all_input_nodes)
        return self._origins_of(source for source in sources if source not in inside)

    def grow(self, matmuls: list[Node]) -> list[Node]:
        """The matmuls and what can follow them in one call, in order. Empty if the matmuls cannot share one."""
        members: dict[Node, None] = {}
        later: set[Node] = set()  # Outside, and after a member. Taking a user of these would make a cycle.
        meetings = 0  # With the results of waiting matmuls, which can take the rest of a long sum themselves.
        candidates, queued, queue = set(matmuls), set(matmuls), sorted(matmuls)
        while candidates and len(later) < _MOST_PASSED:
            node = heapq.heappop(queue)
            inputs = node.all_input_nodes
            waits, follows = any(source in later for source in inputs), any(source in members for source in inputs)
            if node in matmuls and (waits or follows):
                return []
            meets = node in candidates and bool(self._origins_of(source for source in inputs if source not in members))
            # Such as a cache that grows: a matmul's kernel is no place to copy it.
            copies = operation(node) is aten.cat and not all(source in members for source in inputs)
            if node in matmuls or (node in candidates and not (waits or copies) and meetings + meets <= _MOST_MEETINGS):
                members[node] = None
                meetings += meets
                candidates.update(user for user in node.users if _can_follow(user, self._reserved))
            else:
                later.add(node)
                candidates.difference_update(user for user in node.users if user not in matmuls)
            candidates.discard(node)
            for user in node.users.keys() - queued:
                queued.add(user)
                heapq.heappush(queue, user)
        return list(members) if all(matmul in members for matmul in matmuls) else []


def _can_follow(node: Node, reserved: set[Node]) -> bool:
    is_extremum = operation(node) in _EXTREMA or node.target in (aten.max.default, aten.min.default)
    is_by_row = is_extremum or own_name(node) == "quantize_tensor" or (is_norm(node) and not adds_residual(node))
    chooses = node.target is top_k_result or _normalizes_scores(node)
    moves = is_view(node) or operation(node) is aten.cat
    return node not in reserved and (is_pointwise(node) or moves or is_by_row or chooses) and is_supported(node)


def _normalizes_scores(node: Node) -> bool:
    """The sum of a router's softmax, or of its chosen scores. The step that chooses can compute both."""
    if operation(node) is not aten.sum:
        return False
    near = [*node.all_input_nodes, *itertools.islice(walk([node], forward=True), _MOST_AFTER_SUM)]
    return any(each.target is top_k_result for each in near)


def _is_stored(node: Node, members: set[Node]) -> bool:
    """Whether something outside needs the value in memory, so that Inductor could not compute it on the way."""
    return any(
        _is_stored(user, members) if is_view(user) else not (is_pointwise(user) or operation(user) in _INDUCTOR_FUSES)
        for user in node.users.keys() - members
    )


def results_of(members: list[Node]) -> list[Node]:
    """The members that a call returns. Views of them stay outside, where they cost nothing and keep their aliasing."""
    inside = set(members)
    results = []
    for node in reversed(members):
        if node.users.keys() <= inside:
            continue
        if is_view(node) or (is_widening(node) and not _is_stored(node, inside)):
            inside.remove(node)
        else:
            results.append(node)
    return results[::-1]


def _bytes_written(members: list[Node]) -> int:
    return sum(elements(node) * dtype_of(node).itemsize for node in results_of(members))


def without(members: list[Node], nodes: set[Node]) -> list[Node]:
    """The members but for those among the nodes, and for all that follows from these."""
    inside = set(members)
    dropped = set(walk(nodes.union(*map(siblings_of, nodes)), inside.__contains__, forward=True))
    return [node for node in members if node not in dropped]


def trim(members: list[Node]) -> list[Node]:
    """Hands back a tail that runs into a kernel of Inductor's, if less is then written: the square of an RMS norm."""
    for node in reversed(members[-LONGEST_TAIL:]):
        if is_matmul(node) or node not in members:
            continue
        rest, inside = without(members, {node}), set(members)
        is_loose = not any(_is_stored(dropped, inside) for dropped in inside.difference(rest))
        if is_loose and _bytes_written(rest) < _bytes_written(members):
            members = rest
    return members
