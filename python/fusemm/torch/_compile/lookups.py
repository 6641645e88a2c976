"""Finds the lookups that decode a weight, as `table[codes]` does, and what is known of their indices."""

from typing import Any

import torch
from torch.fx import Graph, Node

from .nodes import (
    add_call,
    aten,
    dtype_of,
    elements,
    is_conversion,
    is_tensor,
    lookup_of,
    operation,
    source_of,
    tensor_inputs,
)

_LARGEST_TABLE = 16
_FEWEST_CODES = 256  # Fewer are no weight, and their table may be the scales of a few groups or experts.
_ANY = -(2**63), 2**63 - 1
_DEEPEST = 12


def bounds(value: Any, depth: int = _DEEPEST) -> tuple[int, int]:
    """The least and the largest integer that a node, or a number, can hold."""
    if isinstance(value, int):
        return value, value
    if not isinstance(value, Node) or not is_tensor(value) or dtype_of(value).is_floating_point:
        return _ANY
    if dtype_of(value) == torch.bool:
        return 0, 1
    limits = torch.iinfo(dtype_of(value))
    low, high = _bounds_before_wrapping(source_of(value), depth - 1) if depth else _ANY
    return (low, high) if limits.min <= low and high <= limits.max else (limits.min, limits.max)


def _bounds_before_wrapping(node: Node, depth: int) -> tuple[int, int]:
    kind = operation(node)
    args: Any = node.args
    if is_conversion(node):
        return bounds(args[0], depth)
    if kind is aten.cat:
        lows, highs = zip(*(bounds(part, depth) for part in args[0]), strict=True)
        return min(lows), max(highs)
    if kind is aten.bitwise_and:
        masks = [high for low, high in (bounds(operand, depth) for operand in args) if low >= 0]
        return (0, min(masks)) if masks else _ANY
    if len(args) != 2 or not isinstance(number := args[1], int) or number < 1:
        return _ANY
    if kind is aten.remainder:
        return 0, number - 1
    if kind in (aten.bitwise_right_shift, aten.__rshift__) and number < 8:  # A longer shift may exceed the type.
        number = 1 << number
    elif not (kind is aten.div and node.kwargs.get("rounding_mode") == "floor"):
        return _ANY
    low, high = bounds(args[0], depth)
    return low // number, high // number


def unchecked_indices(node: Node) -> tuple[Node, int] | None:
    """Of a lookup that may be out of bounds: its indices before they were widened, and the size that bounds them."""
    if (lookup := lookup_of(node)) is None:
        return None
    indices, size = lookup[0], int(lookup[1])
    low, high = bounds(indices)
    if -size <= low and high < size:
        return None
    if is_conversion(indices) and dtype_of(codes := tensor_inputs(indices)[0]) in (
        torch.uint8,
        torch.int8,
        torch.int32,
    ):
        return codes, size
    return indices, size


def _table_of(table: Any, indices: Any) -> Node | None:
    """The literal, or the input, of which `table` is a view or a conversion."""
    shapes = (*table.meta["val"].shape, *indices.meta["val"].shape)
    if not all(isinstance(size, int) for size in shapes) or elements(indices) < _FEWEST_CODES:
        return None
    source = source_of(table)
    while is_conversion(source) or operation(source) is aten.lift_fresh_copy:
        source = source_of(tensor_inputs(source)[0])
    if source.op not in ("get_attr", "placeholder"):
        return None
    is_small = all(isinstance(size, int) for size in source.meta["val"].shape) and elements(source) <= _LARGEST_TABLE
    return source if is_small and elements(table) == table.meta["val"].shape[0] > 1 else None


def _unless_guarded(indices: Any) -> Any:
    """`negative_indices` guards those of `index_select`, which codes do not need."""
    if indices.target is aten.where.self:
        condition, _, plain = indices.args
        if operation(condition) is aten.lt and condition.args == (plain, 0) and bounds(plain)[0] >= 0:
            return plain
    return indices


def mark_tables(graph: Graph) -> None:
    """Spells each such lookup as `table[codes]`, and marks it and its table."""
    for node in list(graph.nodes):
        args: Any = node.args
        if node.target is aten.index.Tensor and len(args[1]) == 1:
            indices = _unless_guarded(args[1][0])
        elif node.target is aten.embedding.default and bounds(args[1])[0] >= 0:
            indices = args[1]
        elif node.target is aten.gather.default and args[0].meta["val"].dim() == 1 and bounds(args[2])[0] >= 0:
            indices = args[2]
        else:
            continue
        # Later views count on the strides of the result.
        if (table := _table_of(args[0], indices)) and (
            node.target is aten.index.Tensor or indices.meta["val"].is_contiguous()
        ):
            with graph.inserting_before(node):
                lookup = add_call(graph, aten.index.Tensor, args[0], [indices])
            node.replace_all_uses_with(lookup)
            lookup.meta["fusemm_decodes"] = True
            table.meta["fusemm_is_table"] = True


def decodes(node: Node) -> bool:
    return "fusemm_decodes" in node.meta


def is_table(node: Node) -> bool:
    return "fusemm_is_table" in node.meta
