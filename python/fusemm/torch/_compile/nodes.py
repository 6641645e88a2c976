"""Small questions about the nodes of an ATen graph."""

import itertools
import math
import operator
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch._guards import detect_fake_mode
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from .._ops.operators import SIGNATURES

aten = torch.ops.aten
prims = torch.ops.prims

_WIDE_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_VIEWS = {
    *(aten.view, aten._unsafe_view, aten.reshape, aten.unsqueeze, aten.squeeze, aten.permute, aten.expand),
    *(aten.slice, aten.select, aten.alias, aten.detach),
}
# Older versions lack these.
SCALED_MM_V2, GROUPED_MM, SCALED_GROUPED_MM = (
    [getattr(aten, name)] if hasattr(aten, name) else []
    for name in ("_scaled_mm_v2", "_grouped_mm", "_scaled_grouped_mm")
)
_MATMULS = {
    aten.mm,
    aten.bmm,
    aten.addmm,
    aten.baddbmm,
    aten._int_mm,
    aten._scaled_mm,
    *SCALED_MM_V2,
    *GROUPED_MM,
    *SCALED_GROUPED_MM,
}
_GUESSED_SIZE = 16  # For a size that depends on data.


def operation(node: Node) -> Any:
    """The operator, whatever its overload."""
    return getattr(node.target, "overloadpacket", node.target) if node.op == "call_function" else None


def is_tensor(node: Node) -> bool:
    return isinstance(node.meta.get("val"), torch.Tensor)


def dtype_of(node: Node) -> torch.dtype:
    dtype: torch.dtype = node.meta["val"].dtype
    return dtype


def tensor_inputs(node: Node) -> list[Node]:
    return [source for source in node.all_input_nodes if is_tensor(source)]


def has_symbols(node: Node) -> bool:
    """Whether an argument is a number that is known only at run time."""
    return not all(map(is_tensor, node.all_input_nodes))


def example(size: int | torch.SymInt) -> int:
    """A size as it was in the call being compiled. Unlike int(), this adds no guard."""
    if isinstance(size, int):
        return size
    if size.node.hint is not None:
        return int(size.node.hint)
    shapes, expression = size.node.shape_env, size.node.expr
    seen = shapes.backed_var_to_val if hasattr(shapes, "backed_var_to_val") else shapes.var_to_val
    return int(expression.subs({symbol: seen.get(symbol, _GUESSED_SIZE) for symbol in expression.free_symbols}))


def example_shape(node: Node) -> list[int]:
    """Of a tensor, or else the one size that the node is."""
    return [example(size) for size in (node.meta["val"].shape if is_tensor(node) else [node.meta["val"]])]


def elements(node: Node) -> int:
    return math.prod(example_shape(node))


def operator_name(node: Node) -> str:
    """Of the operator of fusemm's that the node calls. Otherwise empty."""
    target: Any = node.target
    return target._opname if getattr(target, "namespace", "") == "fusemm" else ""


def own_result(name: str, index: int, *flat: Any) -> torch.Tensor:
    """The target of a node that stands for one result of an operator of fusemm's."""
    result: torch.Tensor = getattr(torch.ops.fusemm, name)(*flat)[index]
    return result


def own_name(node: Node) -> str:
    """Of the operator whose `own_result` the node is. Otherwise empty."""
    return str(node.args[0]) if node.target is own_result else ""


def top_k_result(index: int, *arguments: Any) -> torch.Tensor:
    """The target of a node that stands for the values (0) or the indices (1) of a `topk`."""
    result: torch.Tensor = aten.topk.default(*arguments)[index]
    return result


def own_arguments(node: Node) -> dict[str, Any]:
    return SIGNATURES[own_name(node)].by_name(node.args[2:])


def siblings_of(node: Node) -> list[Node]:
    """The results of the same call that are in use. Codes and their scale must come from one kernel."""
    return [result for result in node.meta.get("fusemm_results", ()) if result.users]


def split_results(call: Node, target: Callable[..., Any], leading: tuple[Any, ...], name: str) -> list[Node]:
    """Puts a node `target(*leading, index, *arguments)` in the place of each result of a call that is in use."""
    graph, results = call.graph, list[Node]()
    for item in list(call.users):
        with graph.inserting_before(call):
            result = graph.create_node("call_function", target, (*leading, item.args[1], *call.args), name=name)
        result.meta = {**item.meta, "fusemm_results": results, "fusemm_call": call.meta}
        result.meta["fusemm_origin"] = call.target, len(leading)
        results.append(result)
        item.replace_all_uses_with(result)
        graph.erase_node(item)
    graph.erase_node(call)
    return results


def join_results(graph: Graph) -> None:
    """Makes calls again of the results that no region has replaced."""
    calls: dict[int, Node] = {}
    for node in [node for node in graph.nodes if "fusemm_call" in node.meta]:
        meta, (target, leading) = node.meta["fusemm_call"], node.meta["fusemm_origin"]
        index, *arguments = node.args[leading:]
        with graph.inserting_before(node):
            if id(meta) not in calls:
                calls[id(meta)] = graph.call_function(target, tuple(arguments))
                calls[id(meta)].meta = meta
            item = graph.call_function(operator.getitem, (calls[id(meta)], index))
        item.meta["val"] = node.meta["val"]
        node.replace_all_uses_with(item)
        graph.erase_node(node)


def is_packed(node: Node) -> bool:
    """Whether the node is the bytes of a PackedWeight."""
    return "fusemm_is_packed" in node.meta


def is_matmul(node: Node) -> bool:
    return operation(node) in _MATMULS or own_name(node) == "linear"


def operands_of(matmul: Node) -> list[Node]:
    """But for a PackedWeight, in which there is nothing to find."""
    if own_name(matmul):
        return [own_arguments(matmul)["x"]]
    first = 1 if operation(matmul) in (aten.addmm, aten.baddbmm) else 0
    return [operand for operand in matmul.args[first : first + 2] if isinstance(operand, Node)]


def is_narrow(node: Node) -> bool:
    return dtype_of(node) not in _WIDE_FLOATS


def narrows(node: Node) -> bool:
    return is_narrow(node) and not all(map(is_narrow, tensor_inputs(node)))


def is_view(node: Node) -> bool:
    return operation(node) in _VIEWS


def is_conversion(node: Node) -> bool:
    return operation(node) in (prims.convert_element_type, aten._to_copy)


def is_widening(node: Node) -> bool:
    """From f16 or bf16 to a longer float."""
    if not is_conversion(node):
        return False
    source, result = dtype_of(tensor_inputs(node)[0]), dtype_of(node)
    return source in _WIDE_FLOATS and result in _WIDE_FLOATS and source.itemsize < result.itemsize


def is_pointwise(node: Node) -> bool:
    return is_conversion(node) or torch.Tag.pointwise in getattr(node.target, "tags", ())


def lookup_of(node: Node) -> tuple[Node, int | torch.SymInt] | None:
    """For `x[indices]` along one dimension: the indices, and the size of that dimension."""
    if node.target is not aten.index.Tensor:
        return None
    table: Any = node.args[0]
    listed: Any = node.args[1]
    return next((index, table.meta["val"].shape[axis]) for axis, index in enumerate(listed) if index is not None)


def source_of(node: Node) -> Node:
    """What a node is a view, a copy or a repetition of."""
    while is_view(node) or operation(node) in (aten.clone, aten.repeat):
        node = tensor_inputs(node)[0]
    return node


def walk(nodes: Iterable[Node], passes: Callable[[Node], bool] = bool, *, forward: bool = False) -> Iterator[Node]:
    """The nodes that pass, and likewise their inputs or, going forward, their users. The nearest come first."""
    pending, seen = list(nodes), set()
    for node in pending:
        if node not in seen and passes(node):
            yield node
            pending += node.users if forward else node.all_input_nodes
        seen.add(node)


def add_call(graph: Graph, target: Any, *args: Any, **kwargs: Any) -> Node:
    """A new node, with the type and the shape of its result."""
    node, values = graph.call_function(target, args, kwargs), map_arg(args, lambda source: source.meta["val"])
    mode: Any = detect_fake_mode(values)
    with mode:
        node.meta["val"] = target(*values, **kwargs)
    return node


def describe_literals(graph: Graph) -> None:
    """Older versions of PyTorch note the type and shape of a literal only on its copy."""
    for copy in graph.find_nodes(op="call_function", target=aten.lift_fresh_copy.default):
        copy.all_input_nodes[0].meta.setdefault("val", copy.meta["val"])


def take_tuples_apart(graph: Graph) -> None:
    """Rewrites `split`, `unbind`, and `max` or `min` along a dimension, as operations with one result."""
    for node in graph.find_nodes(op="call_function", target=operator.getitem):
        whole, position = node.args
        single = _single_result(whole, position) if isinstance(whole, Node) and isinstance(position, int) else None
        if single is not None:
            node.target, node.args = single


def _single_result(whole: Node, position: int) -> tuple[Any, tuple[Any, ...]] | None:
    if whole.kwargs:
        return None
    if whole.target in (aten.split.Tensor, aten.split_with_sizes.default):
        axis: Any = whole.args[2] if len(whole.args) > 2 else 0
        if "fusemm_edges" not in whole.meta:  # Once, for all the parts.
            sizes = (part.shape[axis] for part in whole.meta["val"])
            known = itertools.takewhile(lambda size: isinstance(size, int), sizes)
            whole.meta["fusemm_edges"] = list(itertools.accumulate(known, initial=0))
        if len(edges := whole.meta["fusemm_edges"][position : position + 2]) == 2:
            return aten.slice.Tensor, (whole.args[0], axis, *edges)
    if whole.target == aten.unbind.int:
        return aten.select.int, (whole.args[0], whole.args[1] if len(whole.args) > 1 else 0, position)
    if whole.target in (aten.max.dim, aten.min.dim) and all(
        user.args[1:] == (0,) for user in whole.users if user.users
    ):
        extremum = aten.amax.default if whole.target == aten.max.dim else aten.amin.default
        return (extremum, (whole.args[0], [whole.args[1]], *whole.args[2:])) if position == 0 else None
    return None
