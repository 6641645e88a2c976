"""Formulas over tensors, which compare equal in whatever order their sums and products were written."""

import math
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from ..._ops.matmul import Activation, Glu
from .reading import Unproven


@dataclass(frozen=True)
class Term:
    operation: str
    operands: Any = None
    width: int | None = field(default=None, compare=False)
    """The last dimension, of a layer's result or a part of it."""

    def _join(self, operation: str, other: "Term | float") -> "Term":
        """Nothing is folded or multiplied out, since terms that cancel on paper need not do so in floats."""
        operands: Counter[object] = Counter()
        for operand in self, other:
            if isinstance(operand, Term):
                operands.update(dict(operand.operands) if operand.operation == operation else [operand])
            elif type(operand) in (int, float):
                operands.update([f"{operand:.6e}"])  # As exact as float32.
            else:
                raise Unproven
        return Term(operation, frozenset(operands.items()))

    def __add__(self, other: "Term | float") -> "Term":
        return self._join("add", other)

    def __mul__(self, other: "Term | float") -> "Term":
        return self._join("multiply", other)

    __radd__, __rmul__ = __add__, __mul__

    def __truediv__(self, divisor: float) -> "Term":
        return self * (1 / divisor)

    def __pow__(self, exponent: float) -> "Term":
        if exponent not in (2, 3):
            raise Unproven
        return self * self if exponent == 2 else self * self * self

    def __matmul__(self, other: "Term") -> "Term":
        return Term("matmul", (self, other))

    def clamp(self, min: float | None = None, max: float | None = None) -> "Term":
        bounds = None if min == -math.inf else min, None if max == math.inf else max
        return self if bounds == (None, None) else Term("clamp", (self, *bounds))

    def columns(self, start: int | None, stop: int | None, step: int | None = None) -> "Term":
        if self.width is None:
            raise Unproven
        columns = range(self.width)[start:stop:step]
        return Term("columns", (self, columns), len(columns))

    def split_in_two(self) -> tuple["Term", "Term"]:
        half = (self.width or 0) // 2
        return self.columns(None, half), self.columns(half, None)


def spellings(activation: Activation, x: Term) -> list[Term]:
    slope = math.sqrt(2 / math.pi)
    return {
        "relu": [Term("relu", x)],
        "relu2": [Term("relu", x) ** 2],
        "silu": [x * Term("sigmoid", x)],
        "gelu": [0.5 * x * (1 + Term("erf", x / math.sqrt(2)))],
        "gelu_tanh": [
            0.5 * x * (1 + Term("tanh", slope * (x + 0.044715 * x**3))),
            0.5 * x * (1 + Term("tanh", slope * x * (1 + 0.044715 * x * x))),
        ],
    }[activation]


def glu_spellings(activation: Activation, glu: Glu, gate: Term, up: Term) -> list[Term]:
    gate, up = gate.clamp(max=glu.limit), up.clamp(glu.limit and -glu.limit, glu.limit)
    terms = spellings(activation, gate) if glu.alpha == 1 else []
    terms += [gate * Term("sigmoid", glu.alpha * gate)] if activation == "silu" else []
    return [term * (up + glu.beta if glu.beta else up) for term in terms]


def linear(input: Term, weight: Term, bias: Term | None = None) -> Term:
    product = input @ Term("transpose", weight)
    return product if bias is None else product + bias
