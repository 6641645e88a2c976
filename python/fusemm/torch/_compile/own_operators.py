"""Lets calls of fusemm's own operators join a region, as one node for each result."""

import operator
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from ... import _core
from ..._core import Value
from .._ops.operators import SIGNATURES
from .._runtime import TORCH_DTYPES, Trace
from .._tensors.packed import matmul_of, parse
from .nodes import operator_name, own_arguments, own_result
from .translation import Site, Unsupported, rule


def _can_join(call: Node) -> bool:
    """Not a call that needs supervision, nor a matmul with two results."""
    if (name := operator_name(call)) != "linear":
        return name in ("rms_norm", "quantize_tensor")
    given = SIGNATURES[name].by_name(call.args)
    if given["weight.format"] is None or given["x.table"] is not None or len(call.meta["val"]) > 1:
        return False
    return given["x"].meta["val"].dtype != torch.float32 and parse(given["weight.format"]).parts[0][1] != "f32"


def open_calls(graph: Graph) -> None:
    for call in list(filter(_can_join, graph.nodes)):
        name = operator_name(call)
        results: list[Node] = []
        for item in list(call.users):
            with graph.inserting_before(call):
                result = graph.create_node("call_function", own_result, (name, item.args[1], *call.args), name=name)
            result.meta = {**item.meta, "fusemm_results": results, "fusemm_call": call.meta}
            results.append(result)
            item.replace_all_uses_with(result)
            graph.erase_node(item)
        if name == "linear":
            SIGNATURES[name].by_name(call.args)["weight"].meta["fusemm_is_packed"] = True
        graph.erase_node(call)


def close_calls(graph: Graph) -> None:
    """Makes calls again of the nodes that no region has replaced."""
    calls: dict[int, Node] = {}
    for node in [node for node in graph.nodes if node.target is own_result]:
        name, index, *flat = node.args
        with graph.inserting_before(node):
            if (key := id(node.meta["fusemm_call"])) not in calls:
                calls[key] = graph.call_function(getattr(torch.ops.fusemm, str(name)).default, tuple(flat))
                calls[key].meta = node.meta["fusemm_call"]
            item = graph.call_function(operator.getitem, (calls[key], index))
        item.meta["val"] = node.meta["val"]
        node.replace_all_uses_with(item)
        graph.erase_node(node)


class _Within(Trace):
    """Adds an operator's graph to a region's. The operator's tensors are stand-ins for values that are there."""

    def __init__(self, outer: Trace) -> None:
        vars(self).update(vars(outer))
        self._values: dict[Tensor, Value] = {}

    def stand_in(self, value: Value) -> Tensor:
        tensor = torch.empty(value.shape, dtype=TORCH_DTYPES[value.dtype], device="meta")
        self._values[tensor] = value
        return tensor

    def input(self, tensor: Tensor, name: str = "") -> Value:
        return self._values[tensor]


@rule(own_result)
def _own_result(site: Site, name: str, index: int, *flat: Any) -> Value:
    trace = _Within(site.trace)
    arguments = [trace.stand_in(each) if isinstance(each, Value) else each for each in flat]
    try:
        return SIGNATURES[name].build(trace, *arguments)[index]
    except ValueError as error:
        raise Unsupported(str(error)) from None


def keeps_packing(linear: Node, trace: Trace, **place: Any) -> bool:
    """Whether the graph reads the weight as it was packed. Gating by its halves, for one, needs another layout."""
    plain = matmul_of(parse(own_arguments(linear)["weight.format"]), trace.device)
    plain.settings = trace.settings
    first, second = (_core.packing_of(each.graph, each.options(**place)) for each in (plain, trace))
    return first == second
