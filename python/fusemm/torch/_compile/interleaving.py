"""Turns `w[:, 0::2] = a; w[:, 1::2] = b` into the `stack` that it is. Nibbles are often put in order so."""

from typing import Any

from torch.fx import Graph, Node

from .nodes import add_call, aten, dtype_of


def _every_other(node: Any) -> tuple[int, int] | None:
    """The dimension and the start, if the node replaces every other element of its first input."""
    if node.target is not aten.slice_scatter.default or len(node.args) != 6:
        return None
    value, (axis, start, end, step) = node.meta["val"], node.args[2:]
    if not all(isinstance(number, int) for number in (*value.shape, start, end, step)) or not value.is_contiguous():
        return None
    is_whole = step == 2 and start in (0, 1) and end >= value.shape[axis] and value.shape[axis] % 2 == 0
    return (axis % value.dim(), start) if is_whole and dtype_of(node.args[1]) == value.dtype else None


def _written(scatter: Node) -> Any:
    part: Any = scatter.args[1]
    if part.target is aten.copy.default and isinstance(source := part.args[1], Node):
        before, after = source.meta["val"], part.meta["val"]
        if (before.shape, before.dtype, before.device) == (after.shape, after.dtype, after.device):
            return source
    return part


def stack_assignments(graph: Graph) -> None:
    for second in graph.find_nodes(op="call_function", target=aten.slice_scatter.default):
        first: Any = second.args[0]
        if (place := _every_other(second)) is None or _every_other(first) != (place[0], 1 - place[1]):
            continue
        axis, scatters = place[0] + 1, (first, second) if place[1] else (second, first)
        with graph.inserting_before(second):
            parts = [add_call(graph, aten.unsqueeze.default, _written(scatter), axis) for scatter in scatters]
            pairs = add_call(graph, aten.cat.default, parts, axis)
            if pairs.meta["val"].is_contiguous():
                second.replace_all_uses_with(add_call(graph, aten.view.default, pairs, list(second.meta["val"].shape)))
