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
_UNASSIGNED = object()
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
        self._state: list[_Place] = []  # In objects and arguments, and wherever a tensor is kept.
        self._variables: list[_Place] = []  # The functions' own. They count only beside a change of state.
        self._classes: list[tuple[object, type]] = []
        self._by_storage: dict[int, list[Tensor]] = {}
        self._walk(function, arguments)
        self.memories: list[_Memory] = []
        room = _MOST_BYTES_COPIED
        for tensors in sorted(self._by_storage.values(), key=lambda tensors: _rank_for_copying(tensors[0])):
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
            elif _is_array(value):
                self._state.append(_array_place(value))
            elif isinstance(value, (*_CONTAINERS, tuple)):
                elements = list(value.values() if isinstance(value, dict) else value)
                is_state = is_state or any(isinstance(element, Tensor) for element in elements)
                (state if is_state else variables).extend(elements)
                # A function's own list is likely its log.
                if isinstance(value, _CONTAINERS) and (is_state or not isinstance(value, list)):
                    (self._state if is_state else self._variables).append(_container_place(value))
            elif _is_users_object(value):
                self._classes.append((value, type(value)))
                state += [getattr(value, "__dict__", None), *self._watch(value, _slots_of(type(value)), is_state=True)]
                variables += type(value).__mro__
            elif isinstance(value, type):
                variables += self._enter_class(value)
            else:
                variables += self._enter_function(value)

    def _add_tensor(self, tensor: Tensor) -> None:
        if type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided and not tensor.is_meta:
            self._by_storage.setdefault(tensor.untyped_storage()._cdata, []).append(tensor)
            data = tensor.detach()
            self._state.append(_Place(lambda: not tensor.is_set_to(data), lambda: setattr(tensor, "data", data)))

    def _watch(self, owner: object, names: Iterable[str], *, is_state: bool = False) -> list[object]:
        """Notes these attributes, or entries of a dict, and returns their values."""
        values = []
        for name in names:
            values.append(value := _read(owner, name))
            places = self._state if is_state or isinstance(value, Tensor) else self._variables
            places.append(_named_place(owner, name))
        return values

    def _enter_class(self, kind: type) -> list[object]:
        if _is_machinery(kind.__module__):
            return []
        methods = [member for member in vars(kind).values() if callable(member)]
        if not _is_users_file(getattr(sys.modules.get(kind.__module__), "__file__", None) or ""):
            return methods
        data = [name for name, member in vars(kind).items() if not hasattr(member, "__get__") and name[:2] != "__"]
        return methods + self._watch(kind, data)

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
        found = self._watch(value.__globals__, _names_in(value.__code__) & value.__globals__.keys())
        for cell in value.__closure__ or ():
            found += self._watch(cell, ["cell_contents"])
        return [*found, value.__defaults__, value.__kwdefaults__]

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


def _rank_for_copying(tensor: Tensor) -> tuple[bool, int]:
    """Weights, packed or not, are seldom written, and would leave no room for a large model's state."""
    return isinstance(tensor, nn.Parameter) or tensor.dtype == torch.uint8, tensor.untyped_storage().nbytes()


def _read(owner: Any, name: str) -> object:
    try:
        return owner[name] if type(owner) is dict else getattr(owner, name)
    except (AttributeError, KeyError, ValueError):  # The last is from a closure's variable.
        return _UNASSIGNED


def _named_place(owner: Any, name: str) -> _Place:
    old = _read(owner, name)

    def restore() -> None:
        if type(owner) is dict:
            owner[name] = old
        elif old is _UNASSIGNED:
            delattr(owner, name)
        else:
            setattr(owner, name, old)

    return _Place(lambda: _read(owner, name) is not old, restore)


def _is_array(value: Any) -> bool:
    """One of NumPy, and small enough that nobody minds its copy."""
    numpy = sys.modules.get("numpy")
    return numpy is not None and type(value) is numpy.ndarray and value.nbytes <= _MOST_BYTES_COPIED // 16


def _array_place(array: Any) -> _Place:
    old = array.copy()
    return _Place(lambda: array.tobytes() != old.tobytes(), lambda: array.__setitem__(..., old))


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
    has_attributes = type(value).__dictoffset__ != 0 or hasattr(type(value), "__slots__")
    return (
        has_attributes and not isinstance(value, type | types.ModuleType) and not _is_machinery(type(value).__module__)
    )


def _is_machinery(module: str) -> bool:
    return module.partition(".")[0] in _MACHINERY


def _is_users_file(file: str) -> bool:
    """The globals and the classes of an installed library are its own affair."""
    return "-packages" not in file


def _is_users_code(function: types.FunctionType) -> bool:
    return not _is_machinery(function.__globals__.get("__name__", "")) and _is_users_file(function.__code__.co_filename)


def _slots_of(kind: type) -> list[str]:
    members = [member for base in kind.__mro__ if "__slots__" in vars(base) for member in vars(base).values()]
    return [member.__name__ for member in members if isinstance(member, types.MemberDescriptorType)]


def _names_in(code: types.CodeType) -> set[str]:
    inner = (_names_in(constant) for constant in code.co_consts if isinstance(constant, types.CodeType))
    return set(code.co_names).union(*inner)
