"""What is offered to the planner from before a matmul and from beside its epilogue."""

import itertools
from collections.abc import Collection, Iterable

from torch.fx import Node

from . import norms
from .lookups import decodes
from .nodes import (
    aten,
    elements,
    example_shape,
    has_symbols,
    is_conversion,
    is_matmul,
    is_narrow,
    is_packed,
    is_pointwise,
    is_tensor,
    is_view,
    is_widening,
    lookup_of,
    narrows,
    operands_of,
    operation,
    own_name,
    siblings_of,
    source_of,
    tensor_inputs,
    top_k_result,
    walk,
)
from .support import is_supported, refuse

_MOVES = aten.cat, aten.index, aten.constant_pad_nd
_MOST_OFFERED = 64  # For each operand. A residual stream would otherwise lead back through every layer.


class Prologues:
    """Finds nodes that a call may repeat. They stay in the graph for their other users."""

    def __init__(self, nodes: Iterable[Node], weights: set[Node]) -> None:
        self.declined: set[Node] = set()  # By the planner.
        self._weights = weights
        self._static = set(weights)  # What follows from the weights alone.
        self._raw: set[Node] = set()  # What follows from the graph's narrow inputs alone, without float arithmetic.
        self._normed: set[Node] = set()  # What follows from a norm, with no matmul between.
        for node in nodes:
            if norms.is_norm(node) or not (is_matmul(node) or self._normed.isdisjoint(node.all_input_nodes)):
                self._normed.add(node)
            if (lookup := lookup_of(node)) and not (isinstance(lookup[1], int) and self._can_check(node, lookup[0])):
                refuse(node, "its indices may change from call to call, and only PyTorch's kernels check them")
            if not is_tensor(node) or is_matmul(node) or own_name(node):
                continue
            inputs = tensor_inputs(node)
            if self._static.issuperset(inputs) and not has_symbols(node) and is_supported(node):
                self._static.add(node)
            is_exact = is_narrow(node) or is_conversion(node) or operation(node) in _MOVES
            is_input = node.op == "placeholder" or node.target is aten.view.dtype  # Such as the bytes of FP4 pairs.
            if self._raw.issuperset(inputs) and is_exact and (is_input or is_supported(node)):
                self._raw.add(node)

    def _can_check(self, lookup: Node, indices: Node) -> bool:
        """Once for each change of the weights. Only codes are worth a check in every call."""
        return indices in self._static or (decodes(lookup) and indices in self._raw)

    def suits_a_map(self, node: Node) -> bool:
        """Inductor has no kernel to merge such work with, and a map writes an operand as its matmul reads it best."""
        return node in self._static or node in self._raw

    def _near(self, operand: Node, ends: Collection[Node] = ()) -> list[Node]:
        nodes = walk([operand], lambda node: node not in ends and self._may_repeat(node))
        return list(itertools.islice(nodes, _MOST_OFFERED))

    def _norm_of(self, operand: Node) -> Node | None:
        if operand in self._static or operand not in self._normed:
            return None
        return next(filter(norms.is_norm, self._near(operand)), None)

    def behind(self, operand: Node) -> set[Node]:
        norm = self._norm_of(operand)
        near = set(self._near(operand, () if norm is None else norms.inputs_of(norm)))
        # Inductor's kernel before scales and lays out wide floats at no cost, and the matmul would read no less.
        has_narrow = is_narrow(operand) or any(is_narrow(source) for node in near for source in tensor_inputs(node))
        if norm is None and not has_narrow:
            near.clear()
        found = set(walk([operand], lambda node: node in near or self._is_free(node)))
        return found.union(*map(siblings_of, found))

    def residual_sum(self, operand: Node) -> Node | None:
        """What the norm before an operand reads. Later layers need it too, so a call that computes it returns it."""
        total = None if (norm := self._norm_of(operand)) is None else norms.residual_sum(norm)
        return total if total is not None and self._may_repeat(total) else None

    def _is_free(self, node: Node) -> bool:
        return (node in self._static or is_view(node) or is_widening(node)) and self._may_repeat(node)

    def _may_repeat(self, node: Node) -> bool:
        if node in self.declined or is_matmul(node) or is_packed(node) or not is_supported(node):
            return False
        if node.target is top_k_result:  # PyTorch's own might break a tie the other way.
            return False
        # The packing of a weight must not depend on the token count.
        return not (operation(node) in (aten.slice, aten.select) and has_symbols(node) and node.args[0] in self._static)

    def beside(self, members: list[Node]) -> set[Node]:
        """Scales, biases and residuals: whatever is no more work inside the kernel than reading its result."""
        known = {*members, *(operand for node in members if is_matmul(node) for operand in operands_of(node))}
        sources = [source for node in members for source in tensor_inputs(node)]

        def is_offered(node: Node) -> bool:
            return node not in known and self._may_repeat(node) and (_is_cheap(node) or _is_own_angle(node, known))

        return set(walk(sources, is_offered))

    def constants_of(self, matmul: Node) -> set[Node]:
        """The weights worth packing. Biases and single scales may change often, and are read where they lie."""
        if own_name(matmul):
            return set()
        # A norm's gain must stay out, or token counts whose kernels do not take the norm would need another copy.
        operands = [operand for operand in operands_of(matmul) if self._norm_of(operand) is None]
        if len(operands) > 1 and self._static.issuperset(
            operands
        ):  # The smaller is likely to hold activations at a fixed address.
            operands = [max(reversed(operands), key=elements)]
        nodes = set().union(*map(self.behind, operands))
        sources = {*operands, *(source for node in nodes for source in tensor_inputs(node))}
        quantizes = any(map(narrows, nodes & self._static))
        return {weight for weight in sources & self._weights if quantizes or elements(weight) > 1}


def _is_own_angle(node: Node, members: set[Node]) -> bool:
    """A sine or a cosine that only these nodes use, as RoPE does. One that many layers share is computed once."""

    def ends_inside(user: Node) -> bool:
        return user in members or (_is_cheap(user) and all(map(ends_inside, user.users)))

    return operation(node) in (aten.sin, aten.cos) and all(map(ends_inside, node.users))


def _is_cheap(node: Node) -> bool:
    inputs = tensor_inputs(node)
    if not inputs or is_view(node) or operation(node) in (aten.clone, aten.repeat, aten.lift_fresh_copy):
        return True
    if is_conversion(node):
        return not is_narrow(node) or is_narrow(inputs[0])
    if operation(node) is aten.cat:  # RoPE's angles, once for each half.
        return len(inputs) == 1
    are_vectors = all(sum(size != 1 for size in example_shape(source_of(source))) <= 1 for source in inputs)
    return is_pointwise(node) and (elements(node) == 1 or (len(node.users) == 1 and are_vectors))
