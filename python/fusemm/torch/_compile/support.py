"""Which nodes fusemm can take, found by trying to translate each one alone."""

import torch
from torch.fx import Node

from ... import _core
from .._runtime import Trace
from . import matmul_rules, own_operators, pointwise_rules, shape_rules  # noqa: F401  They register the rules.
from .nodes import aten, dtype_of, elements, example_shape, is_tensor, is_view, operation, prims, tensor_inputs
from .translation import Unsupported, name_of, stand_in, translate

UNTAKEN = "the kernel of no matmul takes it"
_LARGEST_LITERAL = 64


def refusal_of(node: Node) -> str | None:
    """Why fusemm cannot take a node, or None."""
    if "fusemm_refusal" not in node.meta:
        try:
            _try(node)
            node.meta["fusemm_refusal"] = None
        except (Unsupported, _core.Error) as error:
            node.meta["fusemm_refusal"] = str(error)
    refusal: str | None = node.meta["fusemm_refusal"]
    return refusal


def refuse(node: Node, reason: str) -> None:
    node.meta["fusemm_refusal"] = reason


def is_supported(node: Node) -> bool:
    return refusal_of(node) is None


def _try(node: Node) -> None:
    if node.op not in ("call_function", "get_attr") or not is_tensor(node):
        raise Unsupported("fusemm lacks this operation")
    tensors = [each.meta["val"] for each in (node, *tensor_inputs(node))]
    if any(tensor.layout != torch.strided for tensor in tensors):
        raise Unsupported("fusemm takes only dense tensors")
    if len({tensor.device for tensor in tensors}) > 1 or tensors[0].device.type not in ("cpu", "cuda"):
        raise Unsupported("its tensors are not all on the CPU or all on one NVIDIA GPU")
    if node.op == "get_attr":
        name_of(dtype_of(node))
        if not 0 < elements(node) <= _LARGEST_LITERAL:
            raise Unsupported("it is too large to be written into a program")
        return
    numbers = [source.meta.get("val") for source in node.all_input_nodes if not is_tensor(source)]
    if numbers and not (all(isinstance(number, torch.SymInt) for number in numbers) and _takes_only_sizes(node)):
        raise Unsupported("it computes with a number that changes from call to call")
    trace = Trace(tensors[0].device)
    value = translate(node, lambda source: stand_in(trace, source), trace, keeps_f32=False)
    if (value.dtype, value.shape) != (name_of(dtype_of(node)), example_shape(node)):
        raise Unsupported("fusemm lacks this form of the operation")


def _takes_only_sizes(node: Node) -> bool:
    """A size makes a new plan, but a number in a formula would make a new kernel."""
    if operation(node) == aten.full:
        return not isinstance(node.args[1], Node)
    if operation(node) == prims.iota:
        return not any(isinstance(value, Node) for value in node.kwargs.values())
    return is_view(node) or operation(node) == aten.repeat
