"""fusemm.jax.jit."""

import functools
import warnings
import weakref
from collections.abc import Callable, Hashable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from typing import Any, Literal, cast

import jax
import numpy as np

from .. import _core, _settings
from .._settings import Settings
from .._warm_up import AddGraph, compile_ahead
from ._ffi import Loaded, is_concrete, load, options_of, platform_of
from ._lowering import Lowered, lower, type_of
from ._packed import Format, Packed


@dataclass
class _Packings:
    """What has been packed from one set of arrays. Token counts share a packing; the activations' type may not."""

    by_digest: dict[str, list[tuple[list[Any], jax.Array]]] = field(default_factory=dict)
    by_call: dict[Hashable, Packed] = field(default_factory=dict)

    def data_for(self, lowered: Lowered, loaded: Loaded) -> jax.Array:
        """The bytes also hold what the function captured, and another trace may capture other arrays."""
        candidates = self.by_digest.setdefault(loaded.packing, [])
        for captured, data in candidates:
            if len(captured) == len(lowered.captured) and all(map(_are_same, captured, lowered.captured)):
                return data
        data = _pack(loaded, lowered)
        candidates.append((lowered.captured, data))
        return data


def _are_same(first: Any, second: Any) -> bool:
    return first is second or np.asarray(first).tobytes() == np.asarray(second).tobytes()


class Function:
    """A function that runs as one fusemm program. `jit` and `expert_layer` make one."""

    def __init__(
        self,
        _function: Callable[..., Any],
        _constants: tuple[int, ...],
        _strict: bool,
        _precision: str | None,
        _lowering: Callable[..., Lowered] = lower,
    ) -> None:
        functools.update_wrapper(self, _function, updated=())
        self._function = _function
        self._lowering = _lowering
        self._constants = _constants
        self._strict = _strict
        self._precision = _precision
        self._packings: dict[Hashable, _Packings] = {}
        self._run = jax.jit(self._stage, static_argnums=(0, 1))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Takes the function's arguments, or one `Packed` in the place of all the constant ones."""
        settings, platform = self._settings(), platform_of(jax.tree.leaves((args, kwargs)))
        if self._constants and not any(isinstance(arg, Packed) for arg in args):
            args = self._with_packed(args, kwargs, settings, platform)
        return self._run(settings, platform, args, kwargs)

    def pack(self, *args: Any, **kwargs: Any) -> Packed:
        """Packs the constant ones of these arguments. Of the others only the types count, and not their token count.

        It works inside `jax.jit` and `shard_map`. The result does not refer to the originals, so they may be deleted.
        """
        lowered = self._lower(args, kwargs)
        loaded = load(lowered, self._settings(), platform_of(lowered.values))
        return Packed(_pack(loaded, lowered), self._format(args, loaded))

    def warm_up(
        self, arguments: Callable[[int], Sequence[Any]], tokens: int | Iterable[int], *, progress: bool = True
    ) -> None:
        """Compiles, in parallel, the kernels for these token counts, or for 1 to `tokens`. It runs nothing.

        `arguments(m)` gives the arguments for m tokens: arrays, or `jax.ShapeDtypeStruct`.
        """
        settings = self._settings()

        def add_graphs(count: int, add: AddGraph) -> None:
            args = arguments(count)
            if not isinstance(args, Sequence):
                raise TypeError(f"warm_up: arguments must return a tuple, not {type(args).__name__}")
            lowered = self._lower(args, {})
            add(lowered.graph(), self._options(lowered, settings))

        compile_ahead(add_graphs, tokens, progress)

    def _explain(self, args: Sequence[Any], target: str) -> _core.Explanation:
        lowered = self._lower(args, {})
        relaxed = replace(self._settings(), strict=False)  # The plan is what tells why strict mode raises.
        return _core.explain(lowered.graph(), self._options(lowered, relaxed, target))

    def _settings(self) -> Settings:
        return _settings.current().tightened(self._strict, self._precision)

    def _options(self, lowered: Lowered, settings: Settings, target: str = "") -> _core.Options:
        device = "auto" if target else platform_of(lowered.values)
        return options_of(settings, device=device, target=target, constants=lowered.constants)

    def _constant_args(self, args: Sequence[Any]) -> list[Any]:
        if self._constants and self._constants[-1] >= len(args):
            raise TypeError(
                f"argument {self._constants[-1]} is constant, but the call has {len(args)} positional arguments"
            )
        return [args[position] for position in self._constants]

    def _format(self, args: Sequence[Any], loaded: Loaded) -> Format:
        leaves, tree = jax.tree.flatten(self._constant_args(self._unpacked(args)))
        return Format(self._constants, tree, tuple(map(type_of, leaves)), loaded.packing)

    def _unpacked(self, args: Sequence[Any]) -> Sequence[Any]:
        """The function's own arguments. Types stand for those that are packed."""
        packed = _packed_among(args)
        if packed is None:
            return args
        if packed._format.positions != self._constants:
            raise ValueError(
                f"the packed weights stand for the arguments {packed._format.positions}, "
                f"but this function's constants are {self._constants}"
            )
        return packed._format.restore([arg for arg in args if arg is not packed])

    def _lower(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Lowered:
        args = self._unpacked(args)
        self._constant_args(args)
        return self._lowering(self._function, args, kwargs, self._constants)

    def _with_packed(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], settings: Settings, platform: str
    ) -> tuple[Any, ...]:
        """Packs each set of arrays once. JAX's arrays never change, so their identity tells them apart."""
        weights = jax.tree.leaves(self._constant_args(args))
        if not all(is_concrete(weight) or isinstance(weight, int | float) for weight in weights):
            warnings.warn(
                "the constant arguments are traced or are NumPy arrays, so fusemm reads them as they are, which is "
                "slower; call the function's `pack` once, and pass its result in their place",
                stacklevel=3,
            )
            return args
        identity = tuple(id(weight) if isinstance(weight, jax.Array) else repr(weight) for weight in weights)
        packings = self._packings.get(identity)
        if packings is None:
            packings = self._packings[identity] = _Packings()
            for weight in filter(is_concrete, weights):
                weakref.finalize(weight, _forget, weakref.ref(self), identity)

        leaves, tree = jax.tree.flatten((args, kwargs))
        call = settings, platform, tree, *map(jax.typeof, leaves)
        packed = packings.by_call.get(call)
        if packed is None:
            lowered = self._lower(args, kwargs)
            loaded = load(lowered, settings, platform)
            packed = packings.by_call[call] = Packed(packings.data_for(lowered, loaded), self._format(args, loaded))
        return (*(arg for position, arg in enumerate(args) if position not in self._constants), packed)

    def _stage(self, settings: Settings, platform: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        packed = _packed_among(args)
        lowered = self._lowering(self._function, args, kwargs, ()) if packed is None else self._lower(args, kwargs)
        loaded = load(lowered, settings, platform)
        data = _pack(loaded, lowered) if packed is None else _checked_data(packed, loaded)
        return lowered.result_tree.unflatten(loaded.run(lowered.variable_values(), data, lowered.results))


def _forget(function: "weakref.ref[Function]", identity: Hashable) -> None:
    if (alive := function()) is not None:
        alive._packings.pop(identity, None)


def _packed_among(args: Sequence[Any]) -> Packed | None:
    packed = [arg for arg in args if isinstance(arg, Packed)]
    if len(packed) > 1:
        raise TypeError(f"one Packed stands for all the constant arguments, but the call has {len(packed)}")
    return packed[0] if packed else None


def _checked_data(packed: Packed, loaded: Loaded) -> Any:
    if loaded.packed_bytes == 0:  # As for no tokens.
        return packed._data
    if packed._format.packing != loaded.packing:
        raise ValueError(
            f"{packed!r} was packed for another function, device or options, or for arguments of other types"
        )
    if packed._data.shape != (loaded.packed_bytes,) or packed._data.dtype != "uint8":
        raise ValueError(
            f"{packed!r} should hold {loaded.packed_bytes} bytes, but holds {packed._data.dtype}"
            f"{list(packed._data.shape)}; split it as it was joined or stacked"
        )
    return packed._data


def _pack(loaded: Loaded, lowered: Lowered) -> jax.Array:
    constants = [lowered.values[index] for index in lowered.constants]
    if any(isinstance(constant, jax.ShapeDtypeStruct) for constant in constants):
        raise TypeError("pack needs the values of the constant arguments, not only their types")
    if loaded.packed_bytes == 0 or any(isinstance(constant, jax.core.Tracer) for constant in constants):
        return loaded.pack(constants)
    device = cast(Any, jax.config).jax_default_device
    if platform_of(()) != loaded.platform:
        device = jax.local_devices(backend=loaded.platform)[0]

    def pack_now() -> jax.Array:
        with jax.default_device(device):
            return loaded.pack(constants)

    # Another thread is outside the caller's traces and meshes, which would put the packing into every call.
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(pack_now).result()


def jit(
    function: Callable[..., Any],
    /,
    *,
    constants: int | Iterable[int] = (),
    strict: bool = False,
    precision: Literal["fast", "precise"] | None = None,
) -> Function:
    """Compiles a JAX function with fusemm. The result can be called as it is, or inside `jax.jit` and `shard_map`.

    Args:
        function: Takes and returns pytrees of arrays. An operation that fusemm lacks is named in an error.
        constants: The positions of the arguments that are weights, which are packed once.
        strict: Raise if any work is left outside the matmul, attention and route steps.
        precision: How all FP8 matmuls are summed. By default each as JAX says, which unless told is "fast".
    """
    if not callable(function):
        raise TypeError(f"function must be callable, not {type(function).__name__}")
    positions = tuple(constants) if isinstance(constants, Iterable) else (constants,)
    if not all(isinstance(position, int) for position in positions):
        raise TypeError(f"constants must be positions of arguments, not {constants!r}")
    if any(position < 0 for position in positions):
        raise ValueError(f"constants must not be negative, and are {constants!r}")
    if not isinstance(strict, bool):
        raise TypeError(f"strict must be True or False, not {strict!r}")
    if precision not in (None, "fast", "precise"):
        raise ValueError(f"precision must be 'fast', 'precise' or None, not {precision!r}")
    return Function(function, tuple(sorted(set(positions))), strict, precision)
