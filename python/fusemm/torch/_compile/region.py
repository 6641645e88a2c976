"""A part of an ATen graph, copied out of it so that it can become a fusemm graph for any shapes."""

import hashlib
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_arg

from ... import _core
from ..._core import Value
from ..._settings import Settings
from .._runtime import Trace, is_capturing
from .._tensors.checks import require
from .lookups import is_table, unchecked_indices
from .nodes import aten, dtype_of, example, example_shape, is_packed, is_tensor, walk
from .shape_rules import literal
from .translation import stand_in, translate

# The copy may meet other strides than the original, and takes its literals as ordinary tensors.
_SUBSTITUTES: dict[Any, Any] = {
    aten.view.default: aten.reshape.default,
    aten._unsafe_view.default: aten.reshape.default,
    aten.lift_fresh_copy.default: aten.clone.default,
}


Facts = tuple[tuple[str, str | tuple[int, ...]], ...]
"""What only values tell, by the name of a node: a 4-bit type that holds them all, or the bytes of a table."""


def bytes_of(table: torch.Tensor) -> torch.Tensor:
    return table.detach().resolve_neg().contiguous().flatten().view(torch.uint8)


def memory_order(node: Node) -> list[int]:
    """A result's dimensions, from the outermost in memory. Later views count on it."""
    strides = [example(stride) for stride in node.meta["val"].stride()]
    long = [axis for axis, size in enumerate(example_shape(node)) if size > 1]
    by_stride = iter(sorted(long, key=lambda axis: -strides[axis]))
    return [next(by_stride) if axis in long else axis for axis in range(len(strides))]


class Region:
    """It takes weights, other tensors and sizes, and gives dense results in their `memory_order`.

    Equal layers give equal keys, and so share their programs.
    """

    def __init__(self, nodes: list[Node], results: list[Node], constants: set[Node], keeps_f32: bool) -> None:
        sources = [source for node in nodes for source in node.all_input_nodes]
        inside = set(nodes)
        outside = [source for source in dict.fromkeys(sources) if source not in inside]
        self.inputs = [source for source in outside if is_tensor(source) and source not in constants]
        self.weights = [source for source in outside if source in constants]
        self.sizes = [source for source in outside if not is_tensor(source)]
        self.orders = [memory_order(result) for result in results]
        self.keeps_f32 = keeps_f32
        self.graph = _copy([*self.weights, *self.inputs, *self.sizes], nodes, results)
        self.parameters = list(self.graph.find_nodes(op="placeholder"))  # The weights come first.
        # Packed with the weights, a table's values are known, and may turn out to be e2m1's.
        self.tables = [copy for copy, node in zip(self.parameters, self.weights, strict=False) if is_table(node)]
        types = [dtype_of(node) for node in self.graph.nodes if is_tensor(node)]
        self.device = results[0].meta["val"].device
        # A kernel clamps an index, so those that PyTorch would refuse must be found before it runs.
        self.lookups = [found for node in self.graph.nodes if (found := unchecked_indices(node))]
        behind = set(walk(indices for indices, _ in self.lookups))
        self.looks_up_by_inputs = not behind.isdisjoint(self.parameters[len(self.weights) :])
        self._has_fixed_indices = behind.isdisjoint(self.parameters)
        counts = len(self.inputs), len(self.weights)
        identity = str(self.graph), types, counts, self.orders, keeps_f32, self.lookups, self.tables
        self.key = hashlib.sha256(repr(identity).encode()).hexdigest()[:32]

    def build(self, trace: Trace, arguments: Sequence[Value | torch.Tensor | int], facts: Facts) -> list[Value]:
        """The bytes of a PackedWeight come as a tensor."""
        given, known = dict(zip(self.parameters, arguments, strict=True)), dict(facts)
        values: dict[Node, Any] = {}
        *nodes, output = self.graph.nodes
        for node in nodes:
            value: Any = given[node] if node in given else translate(node, values.__getitem__, trace, self.keeps_f32)
            if isinstance(fact := known.get(node.name), str):
                value = _core.convert(_core.convert(value, fact), value.dtype)
            elif fact is not None:
                value = trace.graph.constant(value.dtype, value.shape, bytes(fact))
            values[node] = value
        for node in reversed(nodes):  # A node that changes nothing must leave its input's name.
            if isinstance(values[node], Value):
                values[node].named(node.meta["name"])
        results = zip(map_arg(output.args[0], values.__getitem__), self.orders, strict=True)
        return [result if order == sorted(order) else _core.transpose(result, order) for result, order in results]

    def example_trace(self) -> Trace:
        """For the shapes of the call being compiled."""
        trace = Trace(self.device, Settings())
        arguments = [stand_in(trace, node) for node in self.parameters]
        if self.weights:
            trace.weights.append((None, list(range(len(self.weights)))))
        for result in self.build(trace, arguments, ()):
            trace.graph.output(result)
        return trace

    def check_indices(self, tensors: Sequence[torch.Tensor], *, may_wait: bool = False) -> None:
        """Takes the first arguments, as far as the indices need them."""
        known = dict(zip(self.parameters, tensors, strict=False))
        for node, size in self.lookups:
            if (indices := evaluate(node, known)).numel() == 0:
                continue
            least, most = torch.stack(indices.aminmax()).long()
            message = f"an index in {node.meta['name']} is out of bounds for a dimension of size {size}"
            require((least >= -size) & (most < size), IndexError, message, may_wait=may_wait)
        if self._has_fixed_indices and not is_capturing():  # Once is enough.
            self.lookups = []

    def dense(self, results: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """What a call returns in the place of these fake results."""
        pairs = zip(results, self.orders, strict=True)
        return [result.new_empty([result.shape[axis] for axis in order]) for result, order in pairs]

    def infer(self, arguments: Sequence[Any]) -> list[torch.Tensor]:
        known = dict(zip(self.parameters, arguments, strict=True))
        return self.dense(evaluate(self.graph.output_node().args[0], known))


def evaluate(argument: Any, known: dict[Node, Any]) -> Any:
    """Runs the nodes in `argument` in PyTorch, and adds to `known`."""
    wanted: list[Node] = []
    map_arg(argument, wanted.append)
    for node in sorted(walk(wanted, lambda node: node not in known)):
        function: Any = node.target
        known[node] = function(*map_arg(node.args, known.__getitem__), **map_arg(node.kwargs, known.__getitem__))
    return map_arg(argument, known.__getitem__)


def _copy(parameters: list[Node], nodes: list[Node], results: list[Node]) -> Graph:
    graph = Graph()
    copies = {node: graph.placeholder(f"arg{index}") for index, node in enumerate(parameters)}
    for node in nodes:
        if node.op == "get_attr":
            copies[node] = graph.call_function(literal, _spelled_out(node))
        else:
            args, kwargs = map_arg((node.args, node.kwargs), copies.__getitem__)
            target: Any = _SUBSTITUTES.get(node.target, node.target)
            copies[node] = graph.call_function(target, args, kwargs)
    for node, copy in copies.items():
        copy.meta = {"val": node.meta["val"], "name": node.name} | (
            {"fusemm_is_packed": True} if is_packed(node) else {}
        )
    graph.output([copies[result] for result in results])
    return graph


def _spelled_out(node: Node) -> tuple[Any, ...]:
    module: GraphModule = node.graph.owning_module
    tensor = operator.attrgetter(str(node.target))(module)
    with unset_fake_temporarily():
        return tensor.flatten().tolist(), list(tensor.shape), tensor.dtype, tensor.device
