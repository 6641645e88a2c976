"""Proves from a module's `forward` that it gives several layers one tensor, and writes to none between their calls.

Nothing at run time could tell: version counters miss writes through `.data` or NumPy, and tracing has none.
"""

import ast
import inspect
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from types import FunctionType, ModuleType
from typing import Any

import torch
from torch import nn

from .reading import Callee, Guards, Known, Reader, Unproven, definition_of, statements_of, undecorated

_PURE_NAMES = """
    abs add bfloat16 cat chunk clamp clip clone concat contiguous cos detach dim div einsum exp expand expand_as flatten
    float gelu group_norm half layer_norm linear logsigmoid matmul mean movedim mul narrow norm normalize ones_like
    permute pow repeat repeat_interleave reshape rms_norm rsqrt sigmoid sin size softmax softplus split sqrt square
    squeeze stack sub sum swapaxes tanh to transpose type type_as unbind unflatten unsqueeze var view view_as zeros_like
""".split()  # noqa: SIM905
"""Methods of tensors and functions of PyTorch that write to no argument."""
_PURE_FUNCTIONS = [
    *(getattr(library, name) for library in (torch, nn.functional) for name in _PURE_NAMES if hasattr(library, name)),
    *(float, hasattr, int, isinstance, len, tuple),
]
_ACTIVATIONS = (nn.functional.relu, nn.functional.silu, torch.relu)
_PURE_SYNTAX = (
    *(ast.Assign, ast.AnnAssign, ast.Expr, ast.If, ast.Pass, ast.Return),
    *(ast.BinOp, ast.BoolOp, ast.Compare, ast.IfExp, ast.UnaryOp, ast.boolop, ast.cmpop, ast.operator, ast.unaryop),
    *(ast.Constant, ast.List, ast.Name, ast.Slice, ast.Starred, ast.Tuple, ast.expr_context),
)
_REPEATING_SYNTAX = (
    *(ast.For, ast.While, ast.FunctionDef, ast.Lambda),
    *(ast.DictComp, ast.GeneratorExp, ast.ListComp, ast.SetComp),
)


def _in_order(*nodes: ast.AST) -> Iterator[ast.AST]:
    """Each node after those that run before it."""
    for node in nodes:
        children = list(ast.iter_child_nodes(node))
        if isinstance(node, ast.Assign | ast.AnnAssign | ast.NamedExpr) and node.value is not None:
            children.sort(key=lambda child: child is not node.value)
        elif isinstance(node, ast.Dict):
            children = [part for item in zip(node.keys, node.values, strict=True) for part in item if part]
        yield from _in_order(*children)
        yield node


def _is_name(node: ast.AST, name: str) -> bool:
    return isinstance(node, ast.Name) and node.id == name


class _PurityCheck(Reader):
    def __init__(self, module: nn.Module, layers: Collection[str]) -> None:
        super().__init__(module)
        self._layers = {("", name) for name in layers}
        self.called_layers: list[str] = []

    def check(self, nodes: list[ast.AST], callee: Callee) -> None:
        for node in nodes:
            match node:
                case ast.Call():
                    self._check_call(node, callee)
                case ast.Attribute(ctx=ast.Load()):
                    self._known(node, callee)  # It refuses a module's properties.
                case ast.Subscript(ctx=ast.Load()):
                    pass
                case ast.keyword("inplace", value):
                    if (flag := self._known(value, callee)) is None or self.constant(flag):
                        raise Unproven
                case ast.keyword(name) if name not in (None, "out"):
                    pass
                case ast.Name(name, ast.Store()) if name == _self_of(callee):
                    raise Unproven
                case _ if not isinstance(node, _PURE_SYNTAX):
                    raise Unproven

    def _known(self, node: ast.expr, callee: Callee) -> Known | None:
        """None for what depends on the call, or is a part of a tensor or a config."""
        code = callee.function.__code__
        match node:
            case ast.Name(name) if name == _self_of(callee):
                return callee.owner
            case ast.Name(name) if name not in (*code.co_varnames, *code.co_cellvars, *code.co_freevars):
                return self.global_name(callee.function, name)
            case ast.Attribute(value, name) if owner := self._known(value, callee):
                is_missing = isinstance(owner.value, nn.Module) and name not in dir(owner.value)
                if isinstance(owner.value, nn.Module | ModuleType) and not is_missing:
                    return self.attribute(owner, name)
        return None

    def _check_call(self, call: ast.Call, caller: Callee) -> None:
        func, target = call.func, self._known(call.func, caller)
        if target is None:
            if not isinstance(func, ast.Attribute) or func.attr not in _PURE_NAMES:
                raise Unproven
        elif target.path in self._layers:
            self.called_layers.append(target.path[-1])
        elif isinstance(target.value, nn.Linear):  # It may be quantized later, and then fail its guard.
            raise Unproven
        else:
            callee = self.callee(target)
            if {"out", "inplace"} & set(callee.keywords or ()):
                raise Unproven
            # A second argument of an activation is `inplace`.
            has_one_argument = len(call.args) == 1 and not isinstance(call.args[0], ast.Starred)
            pure = [None, *_PURE_FUNCTIONS, *(_ACTIVATIONS if has_one_argument else ())]
            if not any(callee.function is function for function in pure):
                self.check(list(_in_order(*statements_of(definition_of(callee.function)))), callee)


def _self_of(callee: Callee) -> str | None:
    code = callee.function.__code__
    return code.co_varnames[0] if callee.owner is not None and code.co_argcount else None


def _names_in_methods(kind: type, names: Collection[str], seen: set[str]) -> set[str]:
    """All that these methods of the class mention, and the methods that they mention."""
    found: set[str] = set()
    for name in set(names) - seen:
        seen.add(name)
        method: Any = inspect.getattr_static(kind, name, None)
        if isinstance(function := inspect.unwrap(getattr(method, "fget", method)), FunctionType):
            found |= {*function.__code__.co_names, *_names_in_methods(kind, function.__code__.co_names, seen)}
    return found


def _calls_of(nodes: list[ast.AST], owner: str, keys: Collection[str]) -> tuple[list[ast.Call], str]:
    """The one call of each layer, in their order, and the variable that they all take."""
    calls, variables, called = [], set(), []
    for node in nodes:
        match node:
            case ast.Call(ast.Attribute(value, key), [ast.Name(name)], []) if key in keys and _is_name(value, owner):
                calls.append(node)
                variables.add(name)
                called.append(key)
    if sorted(called) != sorted(keys) or len(variables) != 1:
        raise Unproven
    return calls, variables.pop()


def _check_no_other_calls(
    nodes: list[ast.AST], calls: list[ast.Call], keys: Collection[str], owner: str, x: str
) -> None:
    """Code that has the module or a layer in hand could call it too, at a time that the proof does not cover."""
    end = nodes.index(calls[-1])
    for place, node in enumerate(nodes):
        children = [
            getattr(child, "value", child) if isinstance(child, ast.keyword) else child
            for child in ast.iter_child_nodes(node)
        ]
        if isinstance(node, _REPEATING_SYNTAX) and any(inner in calls for inner in ast.walk(node)):
            raise Unproven
        if isinstance(node, ast.Compare | ast.keyword) or node in calls:
            continue
        if any(isinstance(child, ast.Attribute) and child.attr in keys for child in children):
            if not (isinstance(node, ast.Attribute) and node.attr in ("weight", "bias", "in_features", "out_features")):
                raise Unproven
        elif any(_is_name(child, owner) for child in children) and not isinstance(node, ast.Attribute):
            only_looks = isinstance(node, ast.Call) and any(_is_name(node.func, f) for f in ("getattr", "hasattr"))
            if not only_looks and (place < end or any(_is_name(child, x) for child in children)):
                raise Unproven


@dataclass
class Proof:
    groups: list[list[str]] = field(default_factory=list)
    """The layers with one input, in the order of their calls."""
    layers: list[str] = field(default_factory=list)
    """All that are called from the first of a group to its last."""
    guards: Guards = field(default_factory=Guards)
    """On all else that runs there."""


def _check_group(module: nn.Module, keys: Collection[str], layers: Collection[str]) -> _PurityCheck:
    purity = _PurityCheck(module, layers)
    forward = Callee(undecorated(type(module).forward), purity.root)
    nodes = list(_in_order(*statements_of(definition_of(forward.function))))
    owner, mentioned = _self_of(forward) or "", forward.function.__code__.co_names
    calls, x = _calls_of(nodes, owner, keys)
    _check_no_other_calls(nodes, calls, keys, owner, x)
    if "super" in mentioned or not _names_in_methods(type(module), mentioned, set()).isdisjoint(keys):
        raise Unproven
    between = nodes[nodes.index(calls[0]) : nodes.index(calls[-1]) + 1]
    if any(isinstance(node, ast.Name) and node.id == x and isinstance(node.ctx, ast.Store) for node in between):
        raise Unproven
    purity.check(between, forward)
    return purity


def prove(module: nn.Module, groups: Iterable[Collection[str]], layers: Collection[str]) -> Proof | None:
    """For those of the groups that allow it. `layers` are the module's children that will be quantized."""
    proof = Proof()
    for keys in groups:
        with suppress(Unproven, RecursionError):
            purity = _check_group(module, keys, layers)
            proof.groups.append([name for name in purity.called_layers if name in keys])
            proof.layers += purity.called_layers
            proof.guards += purity.guards
    return proof if proof.groups else None
