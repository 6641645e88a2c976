"""Pointwise operations, with PyTorch's promotion of types."""

import functools
import operator
import struct
from collections.abc import Callable
from typing import Any

import torch

from ... import _core
from ..._core import Value
from .._runtime import TORCH_DTYPES
from .nodes import aten, prims
from .translation import Operand, Site, Unsupported, name_of, rule

_SIGNIFICANT_BITS = {"bf16": 8, "f16": 11}
_LARGEST_MULTIPLIED_POWER = 4


def _loses_bits(operand: Operand, dtype: str) -> bool:
    if isinstance(operand, Value):
        return operand.dtype in ("f32", "f64")
    if dtype == "f16" and operand != 0 and not 2**-14 <= abs(operand) <= 65504:
        return True
    bits: int = struct.unpack("<Q", struct.pack("<d", operand))[0]
    return bits % (1 << (53 - _SIGNIFICANT_BITS[dtype])) != 0


def _compute(site: Site, function: Callable[..., Value], *operands: Operand) -> Value:
    """PyTorch does not round a number, or a scalar of f32, to the 16 bits of the tensor beside it."""
    if site.dtype == "pred":
        raise Unsupported("fusemm lacks arithmetic on booleans")
    in_f32 = site.dtype in _SIGNIFICANT_BITS and any(_loses_bits(operand, site.dtype) for operand in operands)
    return site.cast(function(*(site.cast(operand, "f32" if in_f32 else None) for operand in operands)))


def _arithmetic(function: Callable[..., Value], *operators: Any) -> None:
    rule(*operators)(lambda site, *operands: _compute(site, function, *operands))


for _name in ("abs", "exp", "expm1", "log", "log1p", "tanh", "erf", "erfc", "sqrt", "rsqrt", "sin", "cos", "tan"):
    _arithmetic(functools.partial(_core.unary, _name), getattr(aten, _name))
_arithmetic(functools.partial(_core.unary, "logistic"), aten.sigmoid)
_arithmetic(functools.partial(_core.binary, "maximum"), aten.maximum, aten.clamp_min, aten.max.other)
_arithmetic(functools.partial(_core.binary, "minimum"), aten.minimum, aten.clamp_max, aten.min.other)
_arithmetic(functools.partial(_core.binary, "atan2"), aten.atan2)
_arithmetic(lambda x: _core.binary("power", 2, x), aten.exp2)
_arithmetic(lambda x, exponent: x * _core.binary("power", 2, exponent), aten.ldexp)
_arithmetic(operator.neg, aten.neg)
_arithmetic(operator.mul, aten.mul)
_arithmetic(lambda x: 1 / x, aten.reciprocal)
_arithmetic(lambda x: _core.binary("maximum", x, 0), aten.relu)
_arithmetic(lambda x: _core.select(x > 0, 1, _core.select(x < 0, -1, _core.full_like(x, 0))), aten.sign)


def _rounding(function: Callable[[Value], Value], target: Any) -> None:
    rule(target)(lambda site, x: function(x) if site.is_float else x)


_rounding(functools.partial(_core.unary, "floor"), aten.floor)
_rounding(functools.partial(_core.unary, "ceil"), aten.ceil)
_rounding(functools.partial(_core.unary, "round_even"), aten.round.default)
_rounding(lambda x: _core.select(x < 0, _core.unary("ceil", x), _core.unary("floor", x)), aten.trunc)


def _sum(combine: Callable[[Value, Value], Value], target: Any) -> None:
    @rule(target)
    def _(site: Site, x: Operand, y: Operand, alpha: float = 1) -> Value:
        if alpha == 1:
            return _compute(site, combine, x, y)
        return _compute(site, lambda x, y, alpha: combine(x, y * alpha), x, y, alpha)


_sum(operator.add, aten.add)
_sum(operator.sub, aten.sub)


def _shift_for(site: Site, divisor: Operand) -> int:
    """Dividing and taking the remainder is one more way to take the nibbles out of a byte."""
    if site.is_float or not isinstance(divisor, int) or divisor < 1 or divisor & (divisor - 1):
        raise Unsupported("fusemm rounds down only a division of integers by a power of two")
    if divisor > torch.iinfo(TORCH_DTYPES[site.dtype]).max:
        raise Unsupported("the divisor does not fit the tensor's type")
    return divisor.bit_length() - 1


@rule(aten.div)
def _divide(site: Site, x: Operand, y: Operand, rounding_mode: str | None = None) -> Value:
    if rounding_mode is None:
        return _compute(site, operator.truediv, x, y)
    if rounding_mode != "floor":
        raise Unsupported("fusemm lacks a division that truncates")
    return _shift_right(site, x, _shift_for(site, y))


@rule(aten.remainder)
def _remainder(site: Site, x: Operand, y: Operand) -> Value:
    return site.cast(x) & site.cast((1 << _shift_for(site, y)) - 1)


@rule(aten.pow)
def _power(site: Site, x: Operand, y: Operand) -> Value:
    if not isinstance(y, Value) and y in range(1, _LARGEST_MULTIPLIED_POWER + 1):
        return functools.reduce(operator.mul, [site.cast(x)] * int(y))
    if not site.is_float:
        raise Unsupported("fusemm lacks this power of integers")
    if not isinstance(y, Value) and abs(y) == 0.5:
        return _core.unary("sqrt" if y > 0 else "rsqrt", site.cast(x))
    return _compute(site, functools.partial(_core.binary, "power"), x, y)


def _bitwise(function: Callable[..., Value], *operators: Any) -> None:
    rule(*operators)(lambda site, *operands: function(*map(site.cast, operands)))


_bitwise(operator.and_, aten.bitwise_and, aten.logical_and)
_bitwise(operator.or_, aten.bitwise_or, aten.logical_or)
_bitwise(operator.xor, aten.bitwise_xor, aten.logical_xor)
_bitwise(operator.invert, aten.bitwise_not, aten.logical_not)
_bitwise(functools.partial(_core.binary, "shift_left"), aten.bitwise_left_shift, aten.__lshift__)


@rule(aten.bitwise_right_shift, aten.__rshift__)
def _shift_right(site: Site, x: Operand, count: Operand) -> Value:
    kind = "shift_right_logical" if site.dtype == "u8" else "shift_right_arithmetic"
    return _core.binary(kind, site.cast(x), site.cast(count))


def _common_type(x: Operand, y: Operand) -> torch.dtype:
    def stand_in(operand: Operand) -> Any:
        if not isinstance(operand, Value):
            return operand
        return torch.empty([1] * len(operand.shape), dtype=TORCH_DTYPES[operand.dtype], device="meta")

    return torch.result_type(stand_in(x), stand_in(y))


def _comparison(function: Callable[[Value, Value], Value], target: Any) -> None:
    @rule(target)
    def _(site: Site, x: Operand, y: Operand) -> Value:
        dtype = _common_type(x, y)
        if isinstance(y, int) and dtype != torch.bool and not dtype.is_floating_point:
            limits = torch.iinfo(dtype)
            if not limits.min <= y <= limits.max:
                raise Unsupported("the number does not fit the tensor's type")
        return function(site.cast(x, name_of(dtype)), site.cast(y, name_of(dtype)))


for _name in ("lt", "le", "gt", "ge"):
    _comparison(getattr(operator, _name), getattr(aten, _name))
_comparison(functools.partial(_core.binary, "equal"), aten.eq)
_comparison(functools.partial(_core.binary, "not_equal"), aten.ne)


@rule(aten.isnan)
def _is_nan(site: Site, x: Value) -> Value:
    return _core.binary("not_equal", x, x)


@rule(aten.where.self)
def _where(site: Site, condition: Value, yes: Value, no: Value) -> Value:
    return _core.select(site.cast(condition, "pred"), site.cast(yes), site.cast(no))


@rule(prims.convert_element_type, aten._to_copy, aten.clone, aten.alias, aten.detach, aten.lift_fresh_copy)
def _convert(site: Site, x: Value, *_: object, **__: object) -> Value:
    return site.cast(x)
