"""Finds RMS norms, in plain PyTorch or as fusemm's operator, and the residual sums that they read."""

from torch.fx import Node

from .nodes import aten, is_conversion, is_view, operation, own_arguments, own_name, siblings_of, tensor_inputs


def _squared(node: Node) -> Node | None:
    """What the node sums or averages the squares of."""
    if operation(node) not in (aten.mean, aten.sum):
        return None
    square = _before_conversions(tensor_inputs(node)[0])
    is_power = operation(square) is aten.pow and square.args[1] == 2
    is_product = operation(square) is aten.mul and square.args[0] is square.args[1]
    return tensor_inputs(square)[0] if is_power or is_product else None


def _before_conversions(node: Node) -> Node:
    while is_conversion(node) or is_view(node):
        node = tensor_inputs(node)[0]
    return node


def is_norm(node: Node) -> bool:
    """The operator, or the reduction of a norm that is spelled out."""
    return own_name(node) == "rms_norm" or _squared(node) is not None


def inputs_of(norm: Node) -> list[Node]:
    """The residual stream, or the two parts of it that the operator adds."""
    if (squared := _squared(norm)) is not None:
        return [_before_conversions(squared)]
    given = own_arguments(norm)
    return [given[name] for name in ("x", "residual") if given[name] is not None]


def adds_residual(node: Node) -> bool:
    return own_name(node) == "rms_norm" and own_arguments(node)["residual"] is not None


def residual_sum(norm: Node) -> Node | None:
    if adds_residual(norm):
        last = len(norm.meta["fusemm_call"]["val"]) - 1
        return next((result for result in siblings_of(norm) if result.args[1] == last), None)
    stream = inputs_of(norm)[0]
    return stream if operation(stream) is aten.add and len(tensor_inputs(stream)) == 2 else None
