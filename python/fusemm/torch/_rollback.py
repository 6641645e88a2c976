"""Puts back what a trial call of the user's function has changed in their model."""

import functools
import sys
import types
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

_MOST_BYTES_COPIED = 1 << 30
_CONTAINERS = (dict, list, set, deque)
# Their objects, such as locks, loggers and compilers, are no part of a model.
_MACHINERY = {*sys.stdlib_module_names, "torch", "fusemm", "tqdm"}


@contextmanager
def rolled_back(function: object, *arguments: object) -> Iterator[None]:
    """On leaving, what the function and its arguments lead to is as it was, and so are PyTorch's generators.

    It puts back everything or nothing, since a flag without the change that it stands for would give wrong results.
    """
    snapshot = _Snapshot(function, arguments)
    gpus = {memory.bytes.device.index for memory in snapshot.memories if memory.bytes.is_cuda}
    with torch.random.fork_rng({*gpus, torch.cuda.current_device()} if torch.cuda.is_initialized() else []):
        try:
            yield
        finally:
            snapshot.restore()


class _Place(NamedTuple):
    """Something that can change, other than a tensor's elements."""

    has_changed: Callable[[], bool]
    restore: Callable[[], object]


class _Memory:
    """The elements of all the tensors on one storage. Where they are too many to copy, it only notices a change."""

    def __init__(self, tensors: list[Tensor], room: int) -> None:
        self._tensors = tensors
        self.bytes = torch.empty(0, dtype=torch.uint8, device=tensors[0].device).set_(tensors[0].untyped_storage())
        self._was_zero = not self.bytes.any()  # As a new KV cache is, however large.
        self.copy = None if self._was_zero or len(self.bytes) > room else self.bytes.to("cpu", copy=True)
        self.can_restore = self._was_zero or self.copy is not None
        self._signature = None if self.can_restore else self._sign()

    def _sign(self) -> object:
        words = self.bytes[: len(self.bytes) // 8 * 8].view(torch.int64)
        return words.sum().item(), [tensor._version for tensor in self._tensors if not tensor.is_inference()]

    def has_changed(self) -> bool:
        if self.copy is not None:
            return not torch.equal(self.bytes.cpu(), self.copy)
        return bool(self.bytes.any()) if self._was_zero else self._sign() != self._signature

    def restore(self) -> None:
        with torch.inference_mode():  # The only mode in which every tensor may be written.
            self.bytes.zero_() if self.copy is None else self.bytes.copy_(self.copy)
        torch.autograd.graph.increment_version([tensor for tensor in self._tensors if not tensor.is_inference()])


class _Snapshot:
    def __init__(self, function: object, arguments: tuple[object, ...]) -> None:
        self._state: list[_Place] = []  # In objects and arguments.
        self._variables: list[_Place] = []  # The functions' own. They count only beside a change of state.
        self._classes: list[tuple[object, type]] = []
        self._by_storage: dict[int, list[Tensor]] = {}
        self._walk(function, arguments)
        self.memories: list[_Memory] = []
        room = _MOST_BYTES_COPIED
        for tensors in sorted(self._by_storage.values(), key=lambda tensors: tensors[0].untyped_storage().nbytes()):
            self.memories.append(memory := _Memory(tensors, room))
            room -= 0 if memory.copy is None else len(memory.copy)

    def _walk(self, function: object, arguments: tuple[object, ...]) -> None:
        seen: dict[int, object] = {}
        state, variables = list(arguments), [function]
        while state or variables:
            is_state = bool(state)
            value = (state or variables).pop()
            if id(value) in seen:
                continue
            seen[id(value)] = value
            if isinstance(value, Tensor):
                self._add_tensor(value)
            elif isinstance(value, torch.Generator):
                self._state.append(_generator_place(value))
            elif isinstance(value, (*_CONTAINERS, tuple)):
                (state if is_state else variables).extend(value.values() if isinstance(value, dict) else value)
                # A function's own list is likely its log.
                if isinstance(value, _CONTAINERS) and (is_state or not isinstance(value, list)):
                    (self._state if is_state else self._variables).append(_container_place(value))
            elif _is_users_object(value):
                self._classes.append((value, type(value)))
                state.append(vars(value))
                variables += [member for kind in type(value).__mro__ for member in _methods_of(kind, seen)]
            else:
                variables += self._enter_function(value)

    def _add_tensor(self, tensor: Tensor) -> None:
        if type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided and not tensor.is_meta:
            self._by_storage.setdefault(tensor.untyped_storage()._cdata, []).append(tensor)
            data = tensor.detach()
            self._state.append(_Place(lambda: not tensor.is_set_to(data), lambda: setattr(tensor, "data", data)))

    def _enter_function(self, value: Any) -> list[object]:
        """What a callable refers to."""
        if isinstance(value, functools.partial):
            return [value.func, value.args, value.keywords]
        if isinstance(value, types.MethodType):
            return [value.__self__, value.__func__]
        if isinstance(value, functools._lru_cache_wrapper):
            misses = value.cache_info().misses
            self._variables.append(_Place(lambda: value.cache_info().misses != misses, value.cache_clear))
            return [value.__wrapped__]
        if not isinstance(value, types.FunctionType):
            return []
        if not _is_users_code(value):
            return [getattr(value, "__wrapped__", None)]
        names = [name for name in _names_in(value.__code__) if name in value.__globals__]
        variables: list[tuple[Any, Any]] = [(value.__globals__, name) for name in names]
        variables += [(_Cell(cell), None) for cell in value.__closure__ or ()]
        self._variables += [_variable_place(scope, name) for scope, name in variables]
        return [*(scope[name] for scope, name in variables), value.__defaults__, value.__kwdefaults__]

    def restore(self) -> None:
        written = [memory for memory in self.memories if memory.has_changed()]
        if not all(memory.can_restore for memory in written):
            message = "fusemm: the function wrote to a tensor that is too large to put back, so all its changes stay"
            warnings.warn(message, RuntimeWarning, stacklevel=5)
            return
        if any(type(value) is not kind for value, kind in self._classes):
            return  # A lazy module has made its parameters, and cannot be made lazy again.
        if written or any(place.has_changed() for place in self._state):
            for memory in written:
                memory.restore()
            for place in (*self._state, *self._variables):
                if place.has_changed():
                    place.restore()


class _Cell:
    """A closure's variable, as a scope of one."""

    def __init__(self, cell: types.CellType) -> None:
        self._cell = cell

    def __getitem__(self, name: None) -> object:
        try:
            return self._cell.cell_contents
        except ValueError:  # It is not yet assigned.
            return None

    def __setitem__(self, name: None, value: object) -> None:
        self._cell.cell_contents = value


def _variable_place(scope: Any, name: str | None) -> _Place:
    old = scope[name]
    return _Place(lambda: scope[name] is not old, lambda: scope.__setitem__(name, old))


def _generator_place(generator: torch.Generator) -> _Place:
    old = generator.get_state()
    return _Place(lambda: not torch.equal(generator.get_state(), old), lambda: generator.set_state(old))


def _container_place(container: Any) -> _Place:
    old = dict(container) if isinstance(container, dict) else list(container)

    def identities(elements: Any) -> list[int]:
        return list(map(id, [*elements, *elements.values()] if isinstance(elements, dict) else elements))

    def restore() -> None:
        container.clear()
        container.update(old) if isinstance(container, dict | set) else container.extend(old)

    return _Place(lambda: identities(container) != identities(old), restore)


def _is_users_object(value: object) -> bool:
    if isinstance(value, nn.Module | types.SimpleNamespace):
        return True
    has_attributes = type(value).__dictoffset__ != 0
    return (
        has_attributes and not isinstance(value, type | types.ModuleType) and not _is_machinery(type(value).__module__)
    )


def _is_machinery(module: str) -> bool:
    return module.partition(".")[0] in _MACHINERY


def _is_users_code(function: types.FunctionType) -> bool:
    """The globals of an installed library are its own affair."""
    module = function.__globals__.get("__name__", "")
    return not _is_machinery(module) and "-packages" not in function.__code__.co_filename


def _methods_of(kind: type, seen: dict[int, object]) -> Iterable[object]:
    if id(kind) in seen or _is_machinery(kind.__module__):
        return ()
    seen[id(kind)] = kind
    return [member for member in vars(kind).values() if callable(member)]


def _names_in(code: types.CodeType) -> set[str]:
    inner = (_names_in(constant) for constant in code.co_consts if isinstance(constant, types.CodeType))
    return set(code.co_names).union(*inner)
