"""Finds the formula that a module's code computes for every input.

It interprets the source on terms, which have no type and no values to branch on, and it knows only the few operations
that make up linear layers and activations. Whatever else it meets, it gives up.
"""

import ast
import inspect
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from types import FunctionType
from typing import Any

import torch
from torch import nn

from .formulas import Term, linear, spellings
from .reading import CONSTANTS, Callee, Guards, Known, Reader, Unproven, definition_of, home_of, statements_of

INPUT = Term("input")


def _gelu(input: Term, approximate: str = "none") -> Term:
    return spellings("gelu" if approximate == "none" else "gelu_tanh", input)[0]


def _dropout(input: Term, p: float = 0.5, training: bool = True, inplace: bool = False) -> Term:
    if training and p != 0:
        raise Unproven
    return input


def _split(input: Term, sizes: int | Sequence[int], dim: int = 0) -> tuple[Term, Term]:
    half = (input.width or 0) / 2
    if dim != -1 or sizes not in (half, (half, half)):
        raise Unproven
    return input.split_in_two()


_OPERATIONS: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "chunk": lambda input, chunks, dim=0: _split(input, input.width / chunks, dim),
    "clamp": Term.clamp,
    "dropout": _dropout,
    "erf": lambda input: Term("erf", input),
    "gelu": _gelu,
    "linear": linear,
    "matmul": operator.matmul,
    "mul": operator.mul,
    "pow": operator.pow,
    "relu": lambda input, inplace=False: spellings("relu", input)[0],
    "sigmoid": lambda input: Term("sigmoid", input),
    "silu": lambda input, inplace=False: spellings("silu", input)[0],
    "split": _split,
    "square": lambda input: input**2,
    "t": lambda input: Term("transpose", input),
    "tanh": lambda input: Term("tanh", input),
}
_FUNCTIONS = {
    id(getattr(library, name)): operation
    for library in (torch, nn.functional)
    for name, operation in _OPERATIONS.items()
    if hasattr(library, name)
} | {id(math.sqrt): math.sqrt}
_OPERATORS: dict[type, Callable[[Any, Any], Any]] = {
    ast.Add: operator.add,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Pow: operator.pow,
    ast.MatMult: operator.matmul,
    ast.Eq: operator.eq,
    ast.Gt: operator.gt,
}


def _memory_of(term: Term) -> Term:
    return _memory_of(term.operands[0]) if term.operation == "columns" else term


class _Tracer(Reader):
    def __init__(self, module: nn.Module, leaves: Mapping[str, Any]) -> None:
        super().__init__(module)
        self._leaves = {("", name): leaf for name, leaf in leaves.items()}
        self.overwritten: set[Term] = set()

    def call(self, callee: Callee, *args: Any, **keywords: Any) -> Any:
        function, keywords = callee.function, (callee.keywords or {}) | keywords
        if id(function) in _FUNCTIONS and callee.owner is None:
            return self._apply(_FUNCTIONS[id(function)], args, keywords)
        definition = definition_of(function)
        owner = () if callee.owner is None else (callee.owner,)
        arguments = inspect.signature(function, follow_wrapped=False).bind(*owner, *args, **keywords)
        arguments.apply_defaults()
        return self._run(statements_of(definition), function, dict(arguments.arguments))

    def _apply(self, operation: Callable[..., Any], args: Sequence[Any], keywords: dict[str, Any]) -> Any:
        self.check_intact(*args, *keywords.values())
        arguments = inspect.signature(operation).bind(*args, **keywords).arguments
        result = operation(*args, **keywords)
        if arguments.get("inplace") and result != arguments["input"]:
            self.overwritten.add(_memory_of(arguments["input"]))
        return result

    def check_intact(self, *values: Any) -> None:
        for value in values:
            is_intact = isinstance(value, Term) and _memory_of(value) not in self.overwritten
            if isinstance(value, tuple) and not isinstance(value, Known):
                self.check_intact(*value)
            elif not is_intact and type(value) not in CONSTANTS:
                raise Unproven

    def _run(self, statements: list[ast.stmt], function: FunctionType, names: dict[str, Any]) -> Any:
        evaluate = partial(self._evaluate, function, names)
        for place, statement in enumerate(statements, 1):
            match statement:
                case ast.Return(value=ast.expr() as value):
                    return evaluate(value)
                case ast.Assign([ast.Name(name)], value) | ast.AnnAssign(ast.Name(name), value=ast.expr() as value):
                    names[name] = evaluate(value)
                case ast.Assign([ast.Tuple([ast.Name(first), ast.Name(second)])], value):
                    self.check_intact(pair := evaluate(value))
                    names[first], names[second] = pair
                case ast.AugAssign(ast.Name(name), op, value) if isinstance(old := names[name], Term):
                    names[name] = evaluate(ast.BinOp(ast.Name(name), op, value))
                    self.overwritten.add(_memory_of(old))
                case ast.If(ast.Compare(left, [op], [ast.Constant(right)]), body, orelse):
                    branch = body if self._decide(function, evaluate(left), op, right) else orelse
                    return self._run(branch + statements[place:], function, names)
                case ast.Expr(ast.Constant()):
                    pass
                case _:
                    raise Unproven
        raise Unproven

    def _decide(self, function: FunctionType, left: Any, op: ast.cmpop, right: object) -> bool:
        """Whether an optional part is there, or how transformers has configured a class, as in Gemma 3n."""
        if isinstance(op, ast.Is | ast.IsNot) and right is None:
            if isinstance(left, Known) and not isinstance(self.constant(left), FunctionType):
                raise Unproven
            return (left is None) == isinstance(op, ast.Is)
        if type(left) not in CONSTANTS or not home_of(function).startswith("transformers.models."):
            raise Unproven
        return bool(_OPERATORS[type(op)](left, right))

    def _evaluate(self, function: FunctionType, names: dict[str, Any], node: ast.expr | None) -> Any:
        evaluate = partial(self._evaluate, function, names)
        match node:
            case None:
                return None
            case ast.Constant(constant):
                return constant
            case ast.UnaryOp(ast.USub(), operand) if type(number := evaluate(operand)) in (int, float):
                return -number
            case ast.Tuple(elements) | ast.List(elements):
                return tuple(map(evaluate, elements))
            case ast.Name(name) if name in (*function.__code__.co_varnames, *function.__code__.co_cellvars):
                return names[name]
            case ast.NamedExpr(ast.Name(name), value):
                names[name] = evaluate(value)
                return names[name]
            case ast.Name(name):
                return self._settled(self.global_name(function, name))
            case ast.Attribute(value, name):
                return self._attribute(evaluate(value), name)
            case ast.BinOp(left, op, right):
                return self._apply(_OPERATORS[type(op)], (evaluate(left), evaluate(right)), {})
            case ast.Subscript(value, ast.Tuple([ast.Constant(rest), ast.Slice(start, stop, step)])) if rest is ...:
                return self._apply(Term.columns, (evaluate(value), *map(evaluate, (start, stop, step))), {})
            case ast.Subscript(value, ast.Constant(int(index))) if type(pair := evaluate(value)) is tuple:
                return pair[index]
            case ast.Call(func, args, keywords) if all(keyword.arg for keyword in keywords):
                target, values = evaluate(func), [evaluate(arg) for arg in args]
                options = {str(keyword.arg): evaluate(keyword.value) for keyword in keywords}
                if isinstance(target, Known):
                    return self.call(self.callee(target), *values, **options)
                if isinstance(target, _Operation):
                    return self._apply(target.func, (*target.args, *values), options)
        raise Unproven

    def _attribute(self, owner: Any, name: str) -> Any:
        if isinstance(owner, Known):
            return self._settled(self.attribute(owner, name))
        if isinstance(owner, Term) and name == "T":
            return self._apply(_OPERATIONS["t"], (owner,), {})
        if isinstance(owner, Term) and hasattr(torch.Tensor, name):
            return _Operation(_OPERATIONS[name], owner)
        raise Unproven

    def _settled(self, known: Known) -> Any:
        if known.path in self._leaves:
            leaf = self._leaves[known.path]
            return _Operation(leaf) if callable(leaf) else leaf
        return self.constant(known) if type(known.value) in CONSTANTS else known


class _Operation(partial[Any]):
    """A tensor's method or a leaf, as opposed to a function of the traced code's own."""


def trace(module: nn.Module, method: str, leaves: Mapping[str, Any], x: Term = INPUT) -> tuple[Term, Guards] | None:
    """What the class's method gives for `x`, while the guards hold. `leaves` stand for attributes of the module."""
    tracer = _Tracer(module, leaves)
    try:
        owner = tracer.root
        is_forward = method == "forward"  # A fusion checks that one itself.
        callee = Callee(type(module).forward, owner) if is_forward else tracer.callee(tracer.attribute(owner, method))
        y = tracer.call(callee, x)
        tracer.check_intact(x, y, *(leaf for leaf in leaves.values() if isinstance(leaf, Term)))
    except (Unproven, LookupError, TypeError, ValueError, ArithmeticError, AttributeError, RecursionError):
        return None  # The built-in errors come from operations on operands that they are not made for.
    return (y, tracer.guards) if isinstance(y, Term) else None
