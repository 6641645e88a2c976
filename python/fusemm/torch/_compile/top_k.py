"""`topk`, as one node for each of its results."""

import operator
from typing import Any

from torch.fx import Graph

from ... import _core
from ..._core import Value
from .nodes import aten, example_shape, split_results, top_k_result
from .support import UNTAKEN, refusal_of, refuse
from .translation import Site, Unsupported, rule

_MOST_COLUMNS = 1024  # The route kernel is made for a router's rows. PyTorch's is faster on a vocabulary.
_LARGEST = 2**31 - 1


def open_top_k(graph: Graph) -> None:
    for call in graph.find_nodes(op="call_function", target=aten.topk.default):
        if _is_long(*call.args):
            refuse(call, f"fusemm takes a topk only along a dimension of at most {_MOST_COLUMNS} elements")
        elif not call.kwargs and all(user.target is operator.getitem for user in call.users):
            for result in split_results(call, top_k_result, (), "topk"):
                refuse(call, refusal_of(result) or UNTAKEN)  # For when it is a call again.


def _is_long(x: Any, k: Any, axis: Any = -1, *_: Any) -> bool:
    """In the call being compiled. The rule must not ask, as it runs again when a dynamic size has grown."""
    return bool((example_shape(x) or [1])[axis] > _MOST_COLUMNS)


def _ordered(bits: Value) -> Value:
    """From a float's bits to an integer that rises with it, and back."""
    return _core.select(bits < 0, bits ^ _LARGEST, bits)


def _least_k(x: Value, k: int) -> list[Value]:
    """Negating would not do: NaN counts as the largest here too, and the least integer has no negative."""
    is_float = x.dtype.startswith(("f", "bf"))
    keys = _core.convert(x, "f32" if is_float else "s32")
    if is_float:
        keys = _core.select(_core.binary("not_equal", keys, keys), _LARGEST, _ordered(_core.bitcast(keys, "s32")))
    values, indices = _core.top_k(~keys, k)
    return [_core.convert(_core.bitcast(_ordered(~values), "f32") if is_float else ~values, x.dtype), indices]


@rule(top_k_result)
def _top_k(
    site: Site, index: int, x: Value, k: int, axis: int = -1, largest: bool = True, is_sorted: bool = True
) -> Value:
    if x.dtype not in ("f16", "bf16", "f32", "s8", "u8", "s32"):
        raise Unsupported("fusemm takes a topk only of floats and integers of up to 32 bits")
    if not x.shape:
        raise Unsupported("fusemm takes no topk of a scalar")
    order = list(range(len(x.shape)))
    order[axis], order[-1] = order[-1], order[axis]
    result = (_core.top_k if largest else _least_k)(_core.transpose(x, order), k)[index]
    return site.cast(_core.transpose(result, order))
