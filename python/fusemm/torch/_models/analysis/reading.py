"""Reads a module's code without running it, and keeps what the reading rests on as guards for each later call."""

import ast
import builtins
import functools
import hashlib
import importlib
import inspect
import sys
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

from torch import nn
from torch.nn.modules import module as all_modules

Definition = ast.FunctionDef | ast.Lambda
Path = tuple[str, ...]
"""The name of a Python module, or "" for the module that is being read, and then attributes."""

CONSTANTS = (bool, int, float, str, type(None))
_LIBRARIES = ("builtins", "math", "torch")
"""What their names mean is taken for granted."""
_NOT_CODE = ("annotation", "ctx", "kind", "type_comment")
_CALL_THROUGH = ("transformers.modeling_layers", "transformers.utils.deprecation", "kernels._internals.layer.layer")
"""Their decorators call the function once. They checkpoint in training, rename a keyword, or choose hub kernels."""
_RENAMED = {"cache": "past_key_values"}
"""transformers has renamed this parameter throughout, which makes no function another."""


class Unproven(Exception):
    """The code does something that the proof does not cover."""


def _codes_in(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _codes_in(constant)


@functools.lru_cache(maxsize=4)
def _parsed(text: str) -> tuple[list[Definition], set[CodeType]]:
    tree = ast.parse(text)
    definitions = [node for node in ast.walk(tree) if isinstance(node, Definition)]
    return definitions, set(_codes_in(compile(tree, "", "exec", dont_inherit=True)))


@functools.lru_cache(maxsize=1024)
def _definition(code: CodeType) -> Definition | None:
    try:
        definitions, codes = _parsed("".join(inspect.findsource(code)[0]))
    except (OSError, SyntaxError):
        return None
    found = [
        node for node in definitions if [*getattr(node, "decorator_list", ()), node][0].lineno == code.co_firstlineno
    ]
    # The file may have changed since it was imported.
    return found[0] if len(found) == 1 and code in codes else None


def undecorated(function: Any, homes: Collection[str] = ()) -> Any:
    """Without the decorators that change nothing in inference, and those that were written in `homes`."""
    while hasattr(function, "__wrapped__") and home_of(function) in (*_CALL_THROUGH, *homes):
        function = function.__wrapped__
    return function


def definition_of(function: object) -> Definition:
    if not isinstance(function, FunctionType) or (definition := _definition(function.__code__)) is None:
        raise Unproven
    return definition


def home_of(function: object) -> str:
    """Where it was written. `functools.wraps` gives a patch the `__module__` of what it replaces."""
    return str(getattr(function, "__globals__", {}).get("__name__"))


def statements_of(definition: Definition) -> list[ast.stmt]:
    return [ast.Return(definition.body)] if isinstance(definition, ast.Lambda) else definition.body


def _spelled(node: object, renamed: dict[str, str]) -> object:
    if isinstance(node, list):
        return [_spelled(part, renamed) for part in node]
    if not isinstance(node, ast.AST):
        return renamed.get(node, node) if isinstance(node, str) else node
    fields = [value for name, value in ast.iter_fields(node) if name not in _NOT_CODE]
    return type(node).__name__, _spelled(fields, renamed)


@functools.lru_cache(maxsize=256)
def digest_of(function: object) -> str:
    """Of its parameters and statements. Its name, comments, annotations and layout do not count."""
    definition = definition_of(undecorated(function))
    renamed = {each.arg: _RENAMED[each.arg] for each in definition.args.args if each.arg in _RENAMED}
    has_docstring = isinstance(definition, ast.FunctionDef) and ast.get_docstring(definition) is not None
    code = _spelled([definition.args, *statements_of(definition)[has_docstring:]], renamed)
    return hashlib.sha256(repr(code).encode()).hexdigest()[:12]


def is_plain(module: nn.Module) -> bool:
    """Whether a call runs the `forward` of its class, with no patch and no hook."""
    return "forward" not in module.__dict__ and not module._forward_hooks and not module._forward_pre_hooks


def has_usual_call(module: nn.Module) -> bool:
    kind = type(module)
    return kind.__call__ is nn.Module.__call__ and kind._call_impl is nn.Module._call_impl


def forward_aliases(module: nn.Module) -> list[str]:
    """The attributes in which a patch, such as accelerate's, keeps the `forward` that it wraps."""
    own = MethodType(type(module).forward, module)
    return [name for name, value in vars(module).items() if isinstance(value, MethodType) and value == own]


def change_class(module: nn.Module, kind: type[nn.Module]) -> None:
    aliases = forward_aliases(module)
    module.__class__ = kind
    vars(module).update(dict.fromkeys(aliases, MethodType(kind.forward, module)))


def follow(module: nn.Module | None, path: Path) -> Any:
    """`Unproven` where it leads nowhere."""
    value: Any = sys.modules[path[0]] if path[0] else module
    try:
        for name in path[1:]:
            value = getattr(value, name)  # Given a default, Dynamo takes it for a method's attributes.
    except AttributeError:
        return Unproven
    return value


def _origin(function: Any) -> tuple[str, str]:
    return home_of(function), getattr(function, "__qualname__", "")


def _dotted(path: Path) -> str:
    return ".".join([name for name in path if name and not name.startswith("__")])


def _equals(value: Any, expected: Any) -> bool:
    if expected is None or callable(expected):
        return value is expected
    return isinstance(value, (*CONSTANTS, tuple, list, dict)) and value == expected


def is_same(a: nn.Module, b: nn.Module) -> bool:
    """torch.export puts a new proxy around a module at each access."""
    return a is b or a._buffers is b._buffers


@dataclass
class Guards:
    """They hold paths and no modules, so that one graph of torch.compile serves all layers of a model."""

    values: list[tuple[Path, Any]] = field(default_factory=list)
    forwards: list[tuple[Path, Callable[..., Any]]] = field(default_factory=list)

    aliases: list[Path] = field(default_factory=list)
    """They lead back to the module."""

    def __add__(self, other: "Guards") -> "Guards":
        return Guards(self.values + other.values, self.forwards + other.forwards, self.aliases + other.aliases)

    def __getstate__(self) -> dict[str, Any]:
        """A global module's class may be local to a function. Pickle cannot name its `forward`, but the path does."""
        forwards = [(path, _origin(forward) if path[0] else forward) for path, forward in self.forwards]
        return vars(self) | {"forwards": forwards}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        for place, (path, origin) in enumerate(state["forwards"]):
            if path[0]:
                importlib.import_module(path[0])
                forward: Any = getattr(type(follow(None, path)), "forward", None)
                self.forwards[place] = path, forward if _origin(forward) == origin else Unproven

    def hold(self, module: nn.Module) -> bool:
        return self.failure(module) is None

    def failure(self, module: nn.Module) -> str | None:
        """Why they do not hold."""
        if all_modules._global_forward_hooks or all_modules._global_forward_pre_hooks:
            return "a hook is registered for all modules"
        for path, forward in self.forwards:
            child = follow(module, path)
            if not (isinstance(child, nn.Module) and type(child).forward is forward and is_plain(child)):
                return f"{_dotted(path)} has a hook, or was patched or replaced"
        for path, expected in self.values:
            if not _equals(follow(module, path), expected):
                return f"{_dotted(path)} has changed"
        for path in self.aliases:
            if follow(module, path) is not module:
                return f"{_dotted(path)} has changed"
        return None


class Known(NamedTuple):
    """An object that the code reaches by names alone. A part of a library has no path."""

    value: Any
    path: Path | None


class Callee(NamedTuple):
    function: Any
    owner: Known | None = None
    keywords: dict[str, Any] | None = None


class Reader:
    def __init__(self, module: nn.Module) -> None:
        self.root, self.guards = Known(module, ("",)), Guards()

    def global_name(self, function: FunctionType, name: str) -> Known:
        if name in function.__code__.co_freevars:  # No path leads to a closure.
            raise Unproven
        if name not in function.__globals__:
            return self.attribute(Known(builtins, None), name)
        home = sys.modules.get(home_of(function))
        if home is None or vars(home) is not function.__globals__:
            raise Unproven
        return self.attribute(Known(home, (home.__name__,)), name)

    def attribute(self, owner: Known, name: str) -> Known:
        """Only stored values and methods, since a property may do anything."""
        holder = owner.value
        is_library = isinstance(holder, ModuleType) and holder.__name__.partition(".")[0] in _LIBRARIES
        tables = [getattr(holder, table, {}) for table in ("__dict__", "_modules", "_parameters", "_buffers")]
        value = inspect.getattr_static(holder, name, Unproven)
        if value is Unproven:
            value = next((table[name] for table in tables if name in table), Unproven)
        elif isinstance(value, FunctionType) and name not in tables[0]:
            value = MethodType(value, holder)
        elif name not in tables[0] and hasattr(value, "__get__"):
            raise Unproven
        if value is Unproven:
            raise Unproven
        return Known(value, None if is_library or owner.path is None else (*owner.path, name))

    def constant(self, known: Known) -> Any:
        """Its value, on which the proof rests from here on."""
        if known.path is not None and (entry := (known.path, known.value)) not in self.guards.values:
            self.guards.values.append(entry)
        return known.value

    def callee(self, known: Known) -> Callee:
        """The function that a call of this object runs."""
        value, path = known
        if path is None:
            return Callee(value)
        if isinstance(value, nn.Module):
            forward = type(value).forward
            if not is_plain(value) or not has_usual_call(value):
                raise Unproven
            self.guards.forwards.append((path, forward))
            return Callee(forward, known)
        if isinstance(value, MethodType):
            function = self.constant(Known(value.__func__, (*path, "__func__")))
            if value.__self__ is not self.root.value:
                return Callee(function, Known(value.__self__, (*path, "__self__")))
            self.guards.aliases.append((*path, "__self__"))
            return Callee(function, self.root)
        if type(value) is functools.partial:
            if value.args or not all(type(option) in CONSTANTS for option in value.keywords.values()):
                raise Unproven
            self.constant(Known((), (*path, "args")))
            keywords = self.constant(Known(dict(value.keywords), (*path, "keywords")))
            return Callee(self.constant(Known(value.func, (*path, "func"))), keywords=keywords)
        return Callee(self.constant(known))
