"""What 4-bit codes stand for, where they are places in a table of 16 values."""

import math
from array import array
from collections.abc import Sequence

import torch
from torch import Tensor

from ..._formats import layer
from .checks import expect_dtype, require

E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0, -0.0, -0.5, -1.0, -1.5, -2.0, -3.0, -4.0, -6.0)
"""The 4-bit floats of MXFP4 and NVFP4."""

NF4 = (
    *(-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453),
    *(-0.28444138169288635, -0.18477343022823334, -0.09105003625154495, 0.0),
    *(0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224),
    *(0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0),
)
"""QLoRA's quantiles of the normal distribution."""

_TWELFTHS = (0, 0.0625, 8, 12, 4, 6, 2, 3, 0, -0.0625, -8, -12, -4, -6, -2, -3)
OF_CODES = {
    layer.E2M1: E2M1,
    layer.NF4: NF4,
    layer.BNB_FP4: tuple(array("f", (value / 12 for value in _TWELFTHS))),
}
"""By the type of a checkpoint's codes."""

_LARGEST = torch.finfo(torch.float32).max


def expect_table(name: str, table: Sequence[float] | None, codes: Tensor) -> None:
    """`name` starts the names of both, as "weight." does."""
    if table is None:
        return
    if not isinstance(table, tuple | list):
        raise TypeError(f"{name}table must be a tuple of numbers, not {type(table).__name__}")
    if len(table) != len(E2M1):
        raise ValueError(f"{name}table has {len(table)} values, but must have 16, one for each 4-bit code")
    if not all(math.fabs(value) <= _LARGEST for value in table):
        raise ValueError(f"{name}table is {tuple(table)}, but its values must be finite in float32")
    expect_dtype(f"{name}codes", codes, [torch.uint8])


def require_places(name: str, codes: Tensor) -> None:
    """It waits for the device. Bytes that hold two codes are the likely mistake."""
    if codes.numel() > 0:
        message = f"{name} go above 15, but each byte must hold one place in the table"
        require(codes.amax() < len(E2M1), ValueError, message, may_wait=True)


def from_pairs(pairs: Tensor) -> Tensor:
    """A byte for each code of a `torch.float4_e2m1fn_x2`."""
    both = pairs.view(torch.uint8)
    return torch.stack([both & 15, both >> 4], dim=-1).flatten(-2)


def to_pairs(codes: Tensor, dtype: torch.dtype) -> Tensor:
    return (codes[..., 0::2] | codes[..., 1::2] << 4).view(dtype)


def look_up(table: Sequence[float], codes: Tensor) -> Tensor:
    return torch.tensor(table, dtype=torch.float32, device=codes.device)[codes.int()]
