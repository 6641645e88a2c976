"""Rounds a weight to 4 bits with no calibration data: each group tries several scales, and keeps the best.

It is plain PyTorch, on a few rows at a time, and never waits for the device.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from ..._formats.layer import E8M0
from .._runtime import TORCH_DTYPES
from .._tensors.quantized import Quantized
from .._tensors.stored import powers_of_two
from .._tensors.tables import E2M1

_AT_ONCE = {"cpu": 1 << 17, "cuda": 1 << 24}
"""Weights. A CPU keeps so many in its cache, and on a GPU their temporaries take about half a GiB."""
_PRIOR_ROWS = 32
"""A column's spread counts as if it had so many average rows more, since a few rows tell little."""
_COLUMN_POWER = -1.5
"""Of a column's mean square. In trials SmolLM2 did best with -2, and Pythia with -1."""
_INT4_SHARES = tuple(1 - index / 40 for index in range(10))
"""Of a group's range, for the codes to span."""
_TINY = torch.finfo(torch.float32).tiny
_LARGEST_E2M1, _LARGEST_E4M3, _LARGEST_E4M3_BYTE = 6.0, 448.0, 0x7E


def _power_of_two(values: Tensor) -> Tensor:
    """The largest that does not exceed each magnitude."""
    return (values.view(torch.int32) & 0x7F80_0000).view(torch.float32)


class _Choice(NamedTuple):
    """Each has a value for each group."""

    step: Tensor  # What a code of 1 stands for.
    scale: Tensor  # As it is stored, but bytes for an 8-bit float.
    zero: Tensor | None = None


class _Grid(Protocol):
    """The values that a format offers a group of weights, which are float32 [experts, rows, groups, size]."""

    def choices(self, groups: Tensor) -> Iterator[_Choice]:
        """The first is the plain choice, which wins a tie."""

    def nearest(self, steps: Tensor, choice: _Choice) -> Tensor: ...

    def codes(self, nearest: Tensor, choice: _Choice) -> Tensor: ...


class _Int4(NamedTuple):
    dtype: torch.dtype

    def choices(self, groups: Tensor) -> Iterator[_Choice]:
        low, high = groups.amin(-1, keepdim=True).clamp(max=0), groups.amax(-1, keepdim=True).clamp(min=0)
        whole = (high / 2 - low / 2) / 7.5  # Halved, since the range of finite weights need not be finite.
        for share in _INT4_SHARES:
            scale = (whole * share).to(self.dtype)
            scale = scale.where(scale != 0, 1)
            yield _Choice(scale.float(), scale, (low * -share / scale).round().clamp(0, 15))

    def nearest(self, steps: Tensor, choice: _Choice) -> Tensor:
        assert choice.zero is not None
        return steps.round().clamp_(-choice.zero, 15 - choice.zero)

    def codes(self, nearest: Tensor, choice: _Choice) -> Tensor:
        assert choice.zero is not None
        return (nearest + choice.zero).to(torch.uint8)


class _Fp4:
    def nearest(self, steps: Tensor, choice: _Choice) -> Tensor:
        """Beside 1.5 * 2**22 times its power of two, a float32 keeps one bit of mantissa."""
        clipped = steps.clamp(-_LARGEST_E2M1, _LARGEST_E2M1)
        large = _power_of_two(clipped).clamp_(min=1).mul_(3 << 21)
        return clipped.add_(large).sub_(large)

    def codes(self, nearest: Tensor, choice: _Choice) -> Tensor:
        size = nearest.abs()
        return (2 * size).minimum(size + 2).minimum(size / 2 + 4).to(torch.uint8) + (nearest < 0).to(torch.uint8) * 8


class _Mxfp4(_Fp4):
    def choices(self, groups: Tensor) -> Iterator[_Choice]:
        bits = (groups.abs().amax(-1, keepdim=True) / _LARGEST_E2M1).view(torch.int32)
        above = (bits + (1 << 23) - 1) >> 23
        for less in range(2):
            exponent = (above - less).clamp(1, 252)  # Every code then stands for a finite number.
            yield _Choice((exponent << 23).view(torch.float32), exponent.to(torch.uint8))


class _Nvfp4(_Fp4):
    def __init__(self, divisor: Tensor) -> None:
        self._divisor = divisor

    def choices(self, groups: Tensor) -> Iterator[_Choice]:
        """The codes lie closer together below 4 than below 6, so a larger scale may be the better one."""
        wanted = groups.abs().amax(-1, keepdim=True) * self._divisor / _LARGEST_E2M1
        nearest = wanted.to(torch.float8_e4m3fn).view(torch.uint8).int()
        for more in 0, -1, -2, 1, 2, 3, 4, 5, 6:
            byte = (nearest + more).clamp(1, _LARGEST_E4M3_BYTE).to(torch.uint8)
            yield _Choice(byte.view(torch.float8_e4m3fn).float() / self._divisor, byte)


def _in_groups(rows: Tensor, size: int) -> Tensor:
    """Every group's range holds 0, so zeros can fill up the last one."""
    return torch.nn.functional.pad(rows.float(), (0, -rows.shape[-1] % size)).reshape(*rows.shape[:-1], -1, size)


def _relative(values: Tensor) -> Tensor:
    """Magnitudes, as shares of the largest in the last dimension, so that their squares are finite."""
    sizes = values.abs().float()
    return sizes.div_(sizes.amax(-1, keepdim=True).clamp(min=_TINY))


def _column_importance(chunks: Sequence[Tensor]) -> Tensor:
    """Training leaves small weights in the columns that meet large inputs, and there an error costs most."""
    total = torch.full_like(chunks[0][:, :1], _PRIOR_ROWS, dtype=torch.float32)
    for chunk in chunks:
        squares = _relative(chunk).square_()
        total += squares.div_(squares.mean(-1, keepdim=True).clamp(min=_TINY)).sum(-2, keepdim=True)
    return total.div(sum(chunk.shape[-2] for chunk in chunks) + _PRIOR_ROWS).pow(_COLUMN_POWER)


def _best(groups: Tensor, columns: Tensor, grid: _Grid) -> _Choice:
    # Large weights count for more, since the plain squared error would clip them further than a model can bear.
    sizes = _relative(groups)
    importance = sizes.add_(sizes.square().mean(-1, keepdim=True).sqrt()).mul_(columns)
    choices, errors = list(grid.choices(groups)), []
    for choice in choices:
        steps = groups / choice.step
        error = grid.nearest(steps, choice).sub_(steps).square_().mul_(importance).sum(-1, keepdim=True)
        errors.append(error * (choice.step / choices[0].step).square())
    winner = torch.stack(errors).argmin(0, keepdim=True)
    fields = zip(*choices, strict=True)
    return _Choice(*(torch.stack(field).gather(0, winner)[0] for field in fields if field[0] is not None))


def _search_rows(chunk: Tensor, size: int, columns: Tensor, grid: _Grid) -> list[Tensor]:
    groups = _in_groups(chunk, size)
    best = _best(groups, columns, grid)
    codes = grid.codes(grid.nearest(groups / best.step, best), best).flatten(-2)[..., : chunk.shape[-1]]
    return [codes, best.scale[..., 0], *([] if best.zero is None else [best.zero[..., 0].byte()])]


def _joined(pieces: Iterable[list[Tensor]], dim: int) -> list[Tensor]:
    return [torch.cat(parts, dim) for parts in zip(*pieces, strict=True)]


def _search(weight: Tensor, group_size: int, grid_of: Callable[[slice], _Grid]) -> list[Tensor]:
    """The codes, the scales and any zero points of [N, K] or [experts, N, K]. `grid_of` takes a run of experts."""
    *_, n, k = weight.shape
    size, rows = min(group_size or k, k), max(_AT_ONCE[weight.device.type] // k, 1)
    experts, count, pieces = weight if weight.dim() == 3 else weight[None], max(rows // n, 1), []
    for start in range(0, len(experts), count):
        run = slice(start, start + count)
        chunks, grid = experts[run].split(rows, dim=1), grid_of(run)
        columns = _in_groups(_column_importance(chunks), size)
        pieces.append(_joined((_search_rows(chunk, size, columns, grid) for chunk in chunks), dim=1))
    return [part.view(*weight.shape[:-1], -1) for part in _joined(pieces, dim=0)]


def to_int4(weight: Tensor, group_size: int) -> Quantized:
    codes, scale, zero = _search(weight, group_size, lambda _: _Int4(weight.dtype))
    return Quantized(codes, scale, zero=zero, block=(1, group_size), bits=4)


def to_mxfp4(weight: Tensor) -> Quantized:
    codes, exponents = _search(weight, 32, lambda _: _Mxfp4())
    scale = exponents.view(TORCH_DTYPES[E8M0]) if E8M0 in TORCH_DTYPES else powers_of_two(exponents)
    return Quantized(codes, scale, block=(1, 32), bits=4, table=E2M1)


def largest_of(weight: Tensor) -> Tensor:
    """The largest magnitude of each matrix, with no temporary of its size."""
    return weight.amax((-2, -1)).maximum(-weight.amin((-2, -1))).float()


def to_nvfp4(weight: Tensor, largest: Tensor) -> Quantized:
    """The global scale suits magnitudes up to `largest`. As a power of two it adds no rounding, whoever applies it."""
    divisor = _power_of_two((4 * _LARGEST_E4M3 / largest.to(weight.device)).clamp(max=2.0**100))
    codes, scale = _search(weight, 16, lambda run: _Nvfp4(divisor.view(-1, 1, 1, 1)[run]))
    scale = scale.view(torch.float8_e4m3fn)
    return Quantized(codes, scale, block=(1, 16), bits=4, table=E2M1, global_scale=divisor, global_scale_divides=True)
