"""Checks of the values in a tensor, which on a GPU need not wait for it."""

import torch
from torch import Tensor

from ._runtime import is_capturing


def require(condition: Tensor, error: type[Exception], message: str, *, may_wait: bool = False) -> None:
    """Raises where the host can read the condition. Elsewhere the device asserts it, as PyTorch's own indexing does."""
    is_traced = torch.compiler.is_compiling() or type(condition) is not Tensor or condition.is_meta
    if is_traced or (condition.is_cuda and (is_capturing() or not may_wait)):
        torch._assert_async(condition, message)
    elif not condition:
        raise error(message)


def require_permutation(name: str, order: Tensor | None, *, may_wait: bool = False) -> None:
    if order is not None:
        is_whole = (order.sort().values == torch.arange(order.shape[0], device=order.device)).all()
        message = f"{name} must hold each column once; for GPTQ it is g_idx.argsort(stable=True)"
        require(is_whole, ValueError, message, may_wait=may_wait)
