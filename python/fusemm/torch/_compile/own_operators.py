"""Lets calls of fusemm's own operators join a region, as one node for each result."""

from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from ... import _core
from ..._core import Value
from .._ops.operators import SIGNATURES
from .._runtime import TORCH_DTYPES, Trace
from .._tensors.packed import matmul_of, parse
from .nodes import operator_name, own_arguments, own_result, split_results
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
        if name == "linear":
            SIGNATURES[name].by_name(call.args)["weight"].meta["fusemm_is_packed"] = True
        split_results(call, own_result, (name,), name)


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
