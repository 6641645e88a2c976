"""Checks of one argument. They add no guard on a symbolic size that the operator would not need anyway.

Those that `require` something of its values need not wait for a GPU.
"""

from collections.abc import Collection, Sequence

import torch
from torch import Tensor

from .._runtime import TORCH_DTYPES, define, is_capturing

FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)
FLOATS = (torch.bfloat16, torch.float16, torch.float32)
CODES = (*FP8, torch.int8, torch.uint8)
SCALES = (*FLOATS, *FP8, *(dtype for name, dtype in TORCH_DTYPES.items() if name == "f8e8m0fnu"))
INDICES = (torch.int32, torch.int64)


def _alternatives(choices: Collection[object]) -> str:
    *others, last = (repr(choice) for choice in choices)
    return f"{', '.join(others)} or {last}" if others else last


def is_finite(tensor: Tensor) -> bool:
    """With no temporary of the tensor's size."""
    return bool(torch.stack(tensor.aminmax()).isfinite().all())


def expect_dtype(name: str, given: Tensor | torch.dtype | None, dtypes: Collection[torch.dtype]) -> None:
    dtype = given.dtype if isinstance(given, Tensor) else given
    if dtype is not None and dtype not in dtypes:
        raise TypeError(f"{name} is {dtype}, but must be {_alternatives(dtypes)}")


def expect_choice(name: str, given: object, choices: Collection[object]) -> None:
    if given not in choices:
        raise ValueError(f"{name} is {given!r}, but must be {_alternatives(choices)}")


def expect_shape(name: str, given: Tensor | Sequence[int] | None, wanted: Sequence[int | str]) -> None:
    """A string in `wanted` names a size that may be anything."""
    shape = given.shape if isinstance(given, Tensor) else given
    if shape is None:
        return
    pairs = zip(shape, wanted, strict=False)
    if len(shape) != len(wanted) or any(not isinstance(size, str) and found != size for found, size in pairs):
        raise ValueError(f"{name} has shape {list(shape)}, but must have shape [{', '.join(map(str, wanted))}]")


def expect_block(name: str, block: Sequence[int] | None) -> None:
    if block is not None and (len(block) != 2 or min(block) < 0):
        raise ValueError(f"{name} is {tuple(block)}, but must be (rows, columns), where 0 means all")


def expect_scale(name: str, scale: Tensor) -> None:
    if scale.dtype == torch.uint8:
        raise TypeError(f"{name} is torch.uint8, but must be a float; view MXFP4's exponents as torch.float8_e8m0fnu")
    expect_dtype(name, scale, SCALES)


def expect_by_rows(name: str, factor: Tensor | None, shape: Sequence[int], *, in_runs: bool = True) -> None:
    """For a factor that is the same along each row of a tensor of `shape`. Rows may share one only `in_runs`."""
    if factor is None or all(count == 1 for count in factor.shape):
        return
    rows = (*shape[:-1], 1)
    pairs = zip(factor.shape, rows, strict=False)
    if factor.dim() > len(rows) or not all(
        count == 1 or count == size or (in_runs and count > 0 and size % count == 0) for count, size in pairs
    ):
        runs = ", or sizes that divide those" if in_runs else ""
        raise ValueError(
            f"{name} has shape {list(factor.shape)}, but must be a scalar or have shape {list(shape[:-1])}{runs}"
        )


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
define("_invert(str name, Tensor order, bool may_wait) -> Tensor", _invert, lambda name, order, _: order.argsort())


def inverse_of(name: str, order: Tensor) -> Tensor:
    """Of a permutation, which it checks."""
    inverse: Tensor = torch.ops.fusemm._invert(name, order, not torch.compiler.is_compiling())
    return inverse
