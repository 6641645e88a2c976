"""What joins a matmul from before it: dequantization, and the way that scales and biases take."""

from collections.abc import Iterable

import torch
from torch.fx import Node

from .nodes import (
    WIDE_FLOATS,
    aten,
    dtype_of,
    elements,
    example_shape,
    has_symbols,
    is_conversion,
    is_matmul,
    is_pointwise,
    is_slice,
    is_view,
    is_widening,
    lookup_of,
    operation,
    source_of,
    tensor_inputs,
)
from .support import is_supported, refuse

_MOVES = (aten.clone, aten.cat, aten.repeat, aten.index, aten.constant_pad_nd, aten.slice_scatter, aten.select_scatter)
_SCALINGS = (aten.mul, aten.div, aten.add, aten.sub)
_CODES_TO_A_WORD = 8


def operands_of(matmul: Node) -> list[Node]:
    first = 1 if operation(matmul) in (aten.addmm, aten.baddbmm) else 0
    return [operand for operand in matmul.args[first : first + 2] if isinstance(operand, Node)]


def _is_narrow(node: Node) -> bool:
    return dtype_of(node) not in WIDE_FLOATS


def _is_vector(node: Node) -> bool:
    return sum(size != 1 for size in example_shape(source_of(node))) <= 1


class Prologues:
    """Finds the nodes before a matmul that its program repeats. They stay in the graph for their other users."""

    def __init__(self, nodes: Iterable[Node], weights: set[Node]) -> None:
        self.weights = weights
        self._static = set(weights)  # What follows from the weights alone.
        self._codes: set[Node] = set()  # Integers and FP8 that are not the sums of a matmul.
        self._decoding: set[Node] = set()  # On the way from codes to scaled values.
        for node in nodes:
            if isinstance(node.meta.get("val"), torch.Tensor):
                self._classify(node)

    def _classify(self, node: Node) -> None:
        inputs = tensor_inputs(node)
        if is_matmul(node):
            if dtype_of(node).itemsize == 1:
                self._codes.add(node)
            return
        if (lookup := lookup_of(node)) and (lookup[0] not in self._static or not isinstance(lookup[1], int)):
            refuse(node, "its indices may change from call to call, and only PyTorch's kernels check them")
        if all(source in self._static for source in inputs) and not has_symbols(node) and is_supported(node):
            self._static.add(node)
        from_codes = not inputs or all(source in self._codes for source in inputs)
        if _is_narrow(node) and dtype_of(node) != torch.bool and (dtype_of(node).itemsize == 1 or from_codes):
            self._codes.add(node)
        if self._decodes(node, inputs) and is_supported(node):
            self._decoding.add(node)

    def _decodes(self, node: Node, inputs: list[Node]) -> bool:
        data = [source for source in inputs if source in self._codes or source in self._decoding]
        data = [source for source in data if elements(source_of(source)) * _CODES_TO_A_WORD >= elements(node)]
        if not data:
            return False
        if _is_narrow(node):
            return all(map(_is_narrow, inputs))  # Otherwise it quantizes.
        if operation(node) in _SCALINGS:
            return sum(elements(source_of(source)) >= elements(node) for source in inputs) <= 1 or _is_vector(node)
        return is_view(node) or is_conversion(node) or operation(node) in _MOVES

    def replaced(self, old: Node, new: Node) -> None:
        if old in self._codes:
            self._codes.add(new)

    def of_operands(self, matmul: Node) -> set[Node]:
        return self._behind(operands_of(matmul))

    def _behind(self, operands: list[Node]) -> set[Node]:
        taken: set[Node] = set()
        pending = list(operands)
        while pending:
            node = pending.pop()
            if node not in taken and self._joins_operand(node):
                taken.add(node)
                pending += tensor_inputs(node)
        return taken

    def _joins_operand(self, node: Node) -> bool:
        if node in self.weights or not is_supported(node):
            return False
        # The packing of a weight must not depend on the token count.
        if is_slice(node) and has_symbols(node) and tensor_inputs(node)[0] in self._static:
            return False
        return node in self._static or node in self._decoding or is_view(node) or is_widening(node)

    def of_region(self, matmuls: list[Node], members: set[Node]) -> set[Node]:
        """`members` are the matmuls and their epilogue."""
        taken = set().union(*map(self.of_operands, matmuls)) - members
        readers = [*members, *(node for node in taken if node in self._decoding and operation(node) in _SCALINGS)]
        operands = {operand for matmul in matmuls for operand in operands_of(matmul)}
        pending = [source for node in readers for source in tensor_inputs(node) if source not in operands]
        seen = set(members)
        while pending:
            node = pending.pop()
            if node not in seen and self._joins_side(node):
                seen.add(node)
                pending += tensor_inputs(node)
        return (taken | seen) - members

    def _joins_side(self, node: Node) -> bool:
        """Scales, biases and residuals: whatever is no more work inside the kernel than reading its result."""
        if node in self.weights or is_matmul(node) or not is_supported(node):
            return False
        inputs = tensor_inputs(node)
        if not inputs or is_view(node) or operation(node) in (aten.clone, aten.repeat, aten.lift_fresh_copy):
            return True
        if is_conversion(node):
            return not _is_narrow(node) or _is_narrow(inputs[0])
        is_small = all(elements(source) == 1 for source in inputs)
        return is_pointwise(node) and (is_small or (len(node.users) == 1 and all(map(_is_vector, inputs))))

    def constants_of(self, matmuls: list[Node]) -> set[Node]:
        """The weights worth packing. Biases and single scales may change often, and are read where they lie."""
        operands = []
        for left, right in map(operands_of, matmuls):
            # If both are buffers, the smaller is likely to hold activations at a fixed address.
            are_static = left in self._static and right in self._static
            operands += [max(right, left, key=elements)] if are_static else [left, right]
        nodes = self._behind(operands)
        sources = {*operands, *(source for node in nodes for source in tensor_inputs(node))}
        quantizes = any(_is_narrow(node) and not all(map(_is_narrow, tensor_inputs(node))) for node in nodes)
        return {weight for weight in sources & self.weights if quantizes or elements(weight) > 1}
