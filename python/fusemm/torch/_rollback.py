"""Puts back what a trial call of the user's function has changed in their model."""

import ctypes
import functools
import sys
import types
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .. import _core
from ._backup import Backups, HoldsPacked, Memory, storage_of
from ._tensors.quantized import Quantization, Quantized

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
    generators = torch.random.fork_rng({*gpus, torch.cuda.current_device()} if torch.cuda.is_initialized() else [])
    with Backups() as backups, generators:
        for memory in snapshot.memories:
            is_packed = storage_of(memory.bytes) in snapshot.packed
            backups.save_before_write(memory) if is_packed else backups.save(memory)
        try:
            yield
        finally:
            snapshot.restore()


class _Place(NamedTuple):
    """Something that can change, other than a tensor's elements."""

    has_changed: Callable[[], bool]
    restore: Callable[[], object]


class _Snapshot:
    def __init__(self, function: object, arguments: tuple[object, ...]) -> None:
        self._state: list[_Place] = []  # In objects and arguments, and wherever a tensor is kept.
        self._variables: list[_Place] = []  # The functions' own. They count only beside a change of state.
        self._by_storage: dict[int, list[Tensor]] = {}
        self._home = _home_of(function)
        self.packed: set[int] = set()
        with torch._C.DisableTorchFunctionSubclass():
            self._walk(function, arguments)
        groups = sorted(self._by_storage.values(), key=lambda tensors: _rank_for_copying(tensors[0]))
        self.memories = list(map(Memory, groups))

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
                state += self._add_tensor(value)
            elif isinstance(value, torch.Generator):
                self._state.append(_generator_place(value))
            elif _is_array(value):
                state += self._add_array(value)
            elif isinstance(value, (*_CONTAINERS, tuple)):
                elements = list(value.values() if isinstance(value, dict) else value)
                is_state = is_state or any(isinstance(element, Tensor) for element in elements)
                (state if is_state else variables).extend(elements)
                # A function's own list is likely its log.
                if isinstance(value, _CONTAINERS) and (is_state or not isinstance(value, list)):
                    (self._state if is_state else self._variables).append(_container_place(value))
            elif _is_users_object(value):
                self._state.append(_named_place(value, "__class__"))  # A lazy module changes it.
                state += [getattr(value, "__dict__", None), *self._watch(value, _slots_of(type(value)), is_state=True)]
                if isinstance(value, HoldsPacked):
                    self.packed.add(storage_of(value.packed))
                variables += type(value).__mro__
            elif isinstance(value, type):
                variables += self._enter_class(value)
            else:
                variables += self._enter_function(value)

    def _add_tensor(self, tensor: Any) -> list[object]:
        """Returns the tensors that it is made of, if it is a wrapper such as a DTensor."""
        if type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__:
            names = tensor.__tensor_flatten__()[0] if hasattr(tensor, "__tensor_flatten__") else list(vars(tensor))
            return self._watch(tensor, names, is_state=True)
        if tensor.layout != torch.strided:
            self._state += [_sparse_place(tensor)] if "sparse" in str(tensor.layout) else []
        elif not tensor.is_meta:
            data = tensor.data
            self._by_storage.setdefault(storage_of(data), []).append(tensor if _is_plain(tensor) else data)
            self._state += [_data_place(tensor, data), _named_place(tensor, "__class__")]
        return []

    def _add_array(self, array: Any) -> list[object]:
        if array.dtype.hasobject:
            self._state.append(_object_array_place(array))
            return list(array.flat)
        return [_bytes_of(array)] if array.flags.writeable and array.nbytes else []

    def _is_users_own(self, module: str, file: str | None) -> bool:
        """The globals and the classes of an installed library are its own affair, unless the function is from there."""
        return not _is_machinery(module) and ("-packages" not in (file or "") or _package_of(module) == self._home)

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
        if not self._is_users_own(kind.__module__, getattr(sys.modules.get(kind.__module__), "__file__", None)):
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
        module = value.__globals__.get("__name__", "")
        if _is_machinery(module):
            return [getattr(value, "__wrapped__", None)]
        is_own = self._is_users_own(module, value.__code__.co_filename)
        found = self._watch_globals(value.__globals__, _names_in(value.__code__)) if is_own else []
        for cell in value.__closure__ or ():
            found += self._watch(cell, ["cell_contents"])
        return [*found, value.__defaults__, value.__kwdefaults__]

    def _watch_globals(self, scope: dict[str, Any], names: set[str]) -> list[object]:
        """And those that the code reaches through a module, as in `state.cache`."""
        found = self._watch(scope, names & scope.keys())
        for name in names & scope.keys():
            if isinstance(scope[name], types.ModuleType):
                inner = vars(scope[name])
                if self._is_users_own(inner.get("__name__", ""), inner.get("__file__")):
                    found += self._watch_globals(inner, names - {name})
        return found

    def restore(self) -> None:
        written = [memory for memory in self.memories if memory.has_changed()]
        if lost := [len(memory.bytes) for memory in written if not memory.can_restore]:
            raise _core.Error(
                f"the function's changes to its model cannot be put back, so load the model again: it wrote to "
                f"{sum(lost)} bytes that have no copy. Let TMPDIR name a disk with room for twice the model, "
                "and change packed weights only by load_state_dict"
            )
        if written or any(place.has_changed() for place in self._state):
            for memory in written:
                memory.restore()
            for place in (*self._state, *self._variables):
                if place.has_changed():
                    place.restore()


def _rank_for_copying(tensor: Tensor) -> tuple[bool, int]:
    """Weights are seldom written, so they come last where there is no room for all."""
    return isinstance(tensor, nn.Parameter) or tensor.dtype == torch.uint8, tensor.untyped_storage().nbytes()


def _is_plain(tensor: Tensor) -> bool:
    return type(tensor) in (Tensor, nn.Parameter)


def _data_place(tensor: Tensor, data: Tensor) -> _Place:
    def has_changed() -> bool:
        with torch._C.DisableTorchFunctionSubclass():
            return tensor.device != data.device or tensor.dtype != data.dtype or not tensor.is_set_to(data)

    return _Place(has_changed, lambda: setattr(tensor, "data", data))


def _sparse_place(tensor: Tensor) -> _Place:
    old, version = tensor.detach().clone(), None if tensor.is_inference() else tensor._version

    @torch.inference_mode()
    def restore() -> None:
        (tensor if tensor.is_sparse else tensor.resize_as_sparse_(old)).copy_(old)

    return _Place(lambda: version is None or tensor._version != version, restore)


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
        else:  # Even where a dataclass is frozen.
            (setattr if isinstance(owner, type) else object.__setattr__)(owner, name, old)

    return _Place(lambda: _read(owner, name) is not old, restore)


def _is_array(value: Any) -> bool:
    """One of NumPy. A write to a mapped one is output, like any other to a file."""
    numpy = sys.modules.get("numpy")
    return numpy is not None and isinstance(value, numpy.ndarray) and not isinstance(value, numpy.memmap)


def _bytes_of(array: Any) -> Tensor:
    """From its lowest address to its highest. PyTorch lacks some of NumPy's types, and negative strides."""
    reaches = [(size - 1) * stride for size, stride in zip(array.shape, array.strides, strict=True)]
    kind = ctypes.c_uint8 * (sum(map(abs, reaches)) + array.itemsize)
    memory: Any = kind.from_address(array.ctypes.data + sum(min(reach, 0) for reach in reaches))
    memory.owner = array
    return torch.frombuffer(memory, dtype=torch.uint8)


def _object_array_place(array: Any) -> _Place:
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
    if isinstance(value, nn.Module | types.SimpleNamespace | Quantized | Quantization):
        return True
    has_attributes = type(value).__dictoffset__ != 0 or hasattr(type(value), "__slots__")
    return (
        has_attributes and not isinstance(value, type | types.ModuleType) and not _is_machinery(type(value).__module__)
    )


def _package_of(module: str) -> str:
    return module.partition(".")[0]


def _home_of(function: object) -> str | None:
    """The package that the user's program is in. A model's own may well be a library."""
    function = getattr(function, "func", function)
    is_model = isinstance(getattr(function, "__self__", function), nn.Module)
    return None if is_model else _package_of(getattr(function, "__module__", None) or "")


def _is_machinery(module: str) -> bool:
    return _package_of(module) in _MACHINERY


def _slots_of(kind: type) -> list[str]:
    members = [member for base in kind.__mro__ if "__slots__" in vars(base) for member in vars(base).values()]
    return [member.__name__ for member in members if isinstance(member, types.MemberDescriptorType)]


def _names_in(code: types.CodeType) -> set[str]:
    inner = (_names_in(constant) for constant in code.co_consts if isinstance(constant, types.CodeType))
    return set(code.co_names).union(*inner)
