"""Checks of the values in a tensor, which on a GPU need not wait for it."""

import torch
from torch import Tensor

from .._runtime import is_capturing


def require(condition: Tensor, error: type[Exception], message: str, *, may_wait: bool = False) -> None:
    """Raises where the host can read the condition. Elsewhere the device asserts it, as PyTorch's own indexing does."""
    if condition.is_meta or (condition.is_cuda and (is_capturing() or not may_wait)):
        torch._assert_async(condition, message)
    elif not condition:
        raise error(message)


def require_permutation(name: str, order: Tensor | None, *, may_wait: bool = False) -> None:
    if order is not None:
        is_whole = (order.sort().values == torch.arange(order.shape[0], device=order.device)).all()
        message = f"{name} must hold each column once; for GPTQ it is g_idx.argsort(stable=True)"
        require(is_whole, ValueError, message, may_wait=may_wait)


def _invert(name: str, order: Tensor, may_wait: bool) -> Tensor:
    require_permutation(name, order, may_wait=may_wait)
    return order.argsort()


# An operator, since a compiler may drop an assertion that no result depends on.
_LIBRARY = torch.library.Library("fusemm", "FRAGMENT")
_LIBRARY.define("_invert(str name, Tensor order, bool may_wait) -> Tensor")
_LIBRARY.impl("_invert", _invert, "CompositeExplicitAutograd")
torch.library.register_fake("fusemm::_invert", lambda name, order, may_wait: order.argsort(), lib=_LIBRARY)


def inverse_of(name: str, order: Tensor) -> Tensor:
    """Of a permutation, which it checks."""
    inverse: Tensor = torch.ops.fusemm._invert(name, order, not torch.compiler.is_compiling())
    return inverse
