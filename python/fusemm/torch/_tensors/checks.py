"""Checks of one argument. They add no guard on a symbolic size that the operator would not need anyway."""

from collections.abc import Collection, Sequence

import torch
from torch import Tensor

FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)
FLOATS = (torch.bfloat16, torch.float16, torch.float32)
CODES = (*FP8, torch.int8, torch.uint8)
INDICES = (torch.int32, torch.int64)


def _alternatives(choices: Collection[object]) -> str:
    *others, last = (repr(choice) for choice in choices)
    return f"{', '.join(others)} or {last}" if others else last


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
