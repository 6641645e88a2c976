"""What joins a matmul from after it, and where that ends."""

import heapq
from collections.abc import Callable, Iterable

from torch.fx import Node

from .nodes import (
    aten,
    dtype_of,
    elements,
    is_extremum,
    is_matmul,
    is_pointwise,
    is_slice,
    is_view,
    is_widening,
    operation,
    tensor_inputs,
)
from .support import is_supported

Limit = Callable[[Node, set[Node]], bool]
"""Whether a node is kept out, given the members that come from a maximum or a minimum."""

_INDUCTOR_FUSES = (aten.sum, aten.mean, aten.var_mean, aten.var, aten.amax, aten.amin, aten.cat, aten.clone)
# These bound the work for each matmul, which a long sum or a long chain would make grow with the graph.
_MOST_MEETINGS = 8
_MOST_PASSED = 32
_LONGEST_TAIL = 32


def _spreads_extremum(node: Node, reduced: set[Node]) -> bool:
    return any(source in reduced and elements(source) < elements(node) for source in tensor_inputs(node))


# From the most that a kernel might take to the least.
LIMITS: list[Limit] = [
    lambda node, reduced: False,
    _spreads_extremum,
    lambda node, reduced: is_slice(node) or _spreads_extremum(node, reduced),
    lambda node, reduced: is_extremum(node),
    lambda node, reduced: is_slice(node) or is_extremum(node),
]


class Epilogues:
    """Finds the nodes after a matmul that can join it."""

    def __init__(self, nodes: Iterable[Node], matmuls: list[Node], reserved: set[Node]) -> None:
        self.waiting = dict.fromkeys(matmuls)  # Those that no call has taken yet.
        self._reserved = reserved
        self._feeders: dict[Node, list[Node]] = {}  # The first few matmuls whose epilogue a node may be part of.
        for node in nodes:
            if node in self.waiting:
                self._feeders[node] = [node]
            elif (feeders := self._feeders_of(node.all_input_nodes)) and _can_follow(node, reserved):
                self._feeders[node] = feeders[:_MOST_MEETINGS]

    def _feeders_of(self, nodes: Iterable[Node]) -> list[Node]:
        return sorted({feeder for node in nodes for feeder in self._feeders.get(node, ()) if feeder in self.waiting})

    def met_by(self, members: list[Node]) -> list[Node]:
        """The waiting matmuls whose own epilogues run into this one, in order."""
        inside = set(members)
        sources = (source for node in members if not is_matmul(node) for source in node.all_input_nodes)
        return self._feeders_of(source for source in sources if source not in inside)

    def grow(self, matmuls: list[Node], limit: Limit) -> list[Node] | None:
        """The matmuls and what can follow them in one call, in order. None if the matmuls cannot share one."""
        members: dict[Node, None] = {}
        later: set[Node] = set()  # Outside, and after a member. Taking a user of these would make a cycle.
        reduced: set[Node] = set()
        meetings = 0  # With the results of waiting matmuls, which can take the rest of a long sum themselves.
        candidates, queued, queue = set(matmuls), set(matmuls), sorted(matmuls)
        while candidates and len(later) < _MOST_PASSED:
            node = heapq.heappop(queue)
            inputs = node.all_input_nodes
            waits, follows = any(source in later for source in inputs), any(source in members for source in inputs)
            if node in matmuls and (waits or follows):
                return None
            meets = node in candidates and bool(self._feeders_of(source for source in inputs if source not in members))
            joins = node in candidates and not waits and meetings + meets <= _MOST_MEETINGS
            candidates.discard(node)
            if node in matmuls or (joins and not limit(node, reduced)):
                members[node] = None
                meetings += meets
                candidates.update(user for user in node.users if _can_follow(user, self._reserved))
                if is_extremum(node) or any(
                    source in reduced and elements(source) >= elements(node) for source in inputs
                ):
                    reduced.add(node)
            else:
                later.add(node)
                candidates.difference_update(user for user in node.users if user not in matmuls)
            for user in node.users.keys() - queued:
                queued.add(user)
                heapq.heappush(queue, user)
        return list(members) if all(matmul in members for matmul in matmuls) else None


def _can_follow(node: Node, reserved: set[Node]) -> bool:
    if node in reserved or is_matmul(node):
        return False
    return (is_pointwise(node) or is_view(node) or is_extremum(node)) and is_supported(node)


def _is_stored(node: Node, members: set[Node]) -> bool:
    """Whether something outside needs the value in memory, so that Inductor could not compute it on the way."""
    for user in node.users.keys() - members:
        if _is_stored(user, members) if is_view(user) else not _inductor_fuses(user):
            return True
    return False


def _inductor_fuses(node: Node) -> bool:
    return is_pointwise(node) or operation(node) in _INDUCTOR_FUSES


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


def _without(members: list[Node], first: Node) -> list[Node]:
    dropped = {first}
    for node in members:
        if not dropped.isdisjoint(node.all_input_nodes):
            dropped.add(node)
    return [node for node in members if node not in dropped]


def trim(members: list[Node]) -> list[Node]:
    """Hands back a tail that runs into a kernel of Inductor's, if less is then written: the square of an RMS norm."""
    for node in reversed(members[-_LONGEST_TAIL:]):
        if is_matmul(node) or node not in members:
            continue
        rest, inside = _without(members, node), set(members)
        is_loose = not any(_is_stored(dropped, inside) for dropped in inside.difference(rest))
        if is_loose and _bytes_written(rest) < _bytes_written(members):
            members = rest
    return members
