"""Keeps a negative index an error in the operations for which it is one in PyTorch.

Inductor, and its decompositions, count every negative index from the end, as only `x[indices]` and a few others do.
Moving those indices far out of range lets the check that follows anyway refuse them.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph

from .nodes import add_call, aten, operation

_FAR = -(2**31)
# Where each takes its indices.
_POSITIONS = {
    aten.embedding: 1,
    **dict.fromkeys([aten.index_select, aten.index_add, aten.index_copy, aten.index_reduce], 2),
    **dict.fromkeys([aten.gather, aten.scatter, aten.scatter_add, aten.scatter_reduce], 2),
}


def refuse_in_decomposition(op: Any, decompose: Callable[..., Any]) -> Callable[..., Any]:
    position = _POSITIONS.get(getattr(op, "overloadpacket", op))
    if position is None:
        return decompose

    def refusing(*args: Any, **kwargs: Any) -> Any:
        indices: Tensor = args[position]
        return decompose(*args[:position], torch.where(indices < 0, _FAR, indices), *args[position + 1 :], **kwargs)

    return refusing


def refuse_in_graph(graph: Graph) -> None:
    """For the operations that Inductor lowers whole."""
    add = partial(add_call, graph)
    for node in list(graph.nodes):
        if (position := _POSITIONS.get(operation(node))) is not None:
            indices = node.args[position]
            with graph.inserting_before(node):
                far = add(
                    aten.full.default, [], _FAR, dtype=indices.meta["val"].dtype, device=indices.meta["val"].device
                )
                node.update_arg(position, add(aten.where.self, add(aten.lt.Scalar, indices, 0), far, indices))
