"""Programs as XLA's foreign functions. python/bindings/xla.cpp has the handlers."""

import functools
import hashlib
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

import jax
import numpy as np

from .. import _core
from .._settings import Settings
from ._lowering import Lowered

_OLDEST_JAX = (0, 6, 2)
_HOST = -1
_WORKSPACE_ALIGNMENT = 256


def _check_version() -> None:
    """XLA looks at a handler only when a back end starts, and a refusal then would take the back end with it."""
    if jax.__version_info__ < _OLDEST_JAX:
        raise ImportError(f"fusemm.jax needs JAX {'.'.join(map(str, _OLDEST_JAX))} or later, not {jax.__version__}")
    if _core.xla_version is None:
        raise ImportError("this fusemm was built without jaxlib's headers; install jaxlib and build it again")
    header = Path(jax.ffi.include_dir(), "xla/ffi/api/c_api.h")
    found = re.search(r"#define XLA_FFI_API_MAJOR (\d+)", header.read_text()) if header.exists() else None
    if found and int(found[1]) != _core.xla_version[0]:
        raise ImportError(
            f"fusemm was built for version {_core.xla_version[0]} of XLA's FFI, and JAX {jax.__version__} has "
            f"version {found[1]}; build fusemm again with this jaxlib"
        )


_check_version()
for _name, _platform, _handler in _core.xla_handlers():
    jax.ffi.register_ffi_target(_name, _handler, platform=_platform)


def platform_of(arrays: Iterable[Any]) -> str:
    """Where these arrays are, or else where JAX runs by default: "cpu" or "cuda"."""
    concrete = [array for array in arrays if is_concrete(array)]
    placed = next((array for array in concrete if array.committed), None)
    device = cast(Any, jax.config).jax_default_device if placed is None else next(iter(placed.devices()))
    platform = jax.default_backend() if device is None else getattr(device, "platform", device)
    if platform not in ("cpu", "gpu", "cuda"):
        raise ValueError(f"fusemm runs on the CPU and on NVIDIA GPUs, not on {platform}")
    return "cpu" if platform == "cpu" else "cuda"


def is_concrete(value: object) -> bool:
    return isinstance(value, jax.Array) and not isinstance(value, jax.core.Tracer)


@dataclass(frozen=True)
class Loaded:
    """A program that the handlers know, on each of a platform's devices."""

    key: int
    platform: str
    packing: str
    packed_bytes: int
    workspace_bytes: int
    overlaps: bool
    aliases: tuple[tuple[int, int], ...]  # Each operand that is updated in place, and the result that it becomes.

    def pack(self, constants: Sequence[Any]) -> jax.Array:
        if self.packed_bytes == 0:
            return jax.numpy.zeros(0, np.uint8)
        return self._call("fusemm_pack", [_bytes(self.packed_bytes)], constants)[0]

    def run(self, inputs: Sequence[Any], packed: Any, results: Sequence[jax.ShapeDtypeStruct]) -> list[jax.Array]:
        workspace = [_bytes(self.workspace_bytes + _WORKSPACE_ALIGNMENT)] if self.workspace_bytes else []
        operands = [*inputs, packed] if self.packed_bytes else inputs
        handler = "fusemm_run_capturable" if self.platform == "cuda" and not self.overlaps else "fusemm_run"
        return self._call(handler, [*results, *workspace], operands, dict(self.aliases))[: len(results)]

    def _call(
        self,
        handler: str,
        results: Sequence[jax.ShapeDtypeStruct],
        operands: Sequence[Any],
        aliases: dict[int, int] | None = None,
    ) -> list[jax.Array]:
        if not results:
            return []
        call = jax.ffi.ffi_call(handler, results, vmap_method="sequential", input_output_aliases=aliases)
        return [_varying_like(operands, result) for result in call(*operands, program=np.int64(self.key))]


def _bytes(count: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct((count,), np.uint8)


def _varying_axes(value: Any) -> frozenset[str]:
    kind = jax.typeof(value)
    return frozenset(kind.mat.varying if hasattr(kind, "mat") else kind.vma)


def _varying_like(operands: Sequence[Any], result: jax.Array) -> jax.Array:
    """Tells shard_map that a result differs along each mesh axis along which an operand does."""
    axes = tuple(sorted(frozenset().union(*map(_varying_axes, operands)) - _varying_axes(result)))
    if not axes:
        return result
    lax: Any = jax.lax  # Older versions have only pvary.
    varying: jax.Array = lax.pcast(result, axes, to="varying") if hasattr(lax, "pcast") else lax.pvary(result, axes)
    return varying


def options_of(settings: Settings, **more: Any) -> _core.Options:
    """XLA's kernel before a call may have written its packed weights, and the one after may load its results before
    its own wait, unless XLA knows that it is released early. So PDL is only for the kernels within a call.
    """
    return settings.core(overlap_neighbours=False, **more)


def load(lowered: Lowered, settings: Settings, platform: str) -> Loaded:
    return _load(lowered.text, lowered.name, lowered.constants, settings, platform)


@functools.lru_cache(maxsize=1024)
def _load(text: str, name: str, constants: tuple[int, ...], settings: Settings, platform: str) -> Loaded:
    # The key depends only on the program, so JAX's persistent cache finds the executable in a later process.
    digest = hashlib.sha256(repr((text, constants, settings, platform)).encode()).digest()
    key = int.from_bytes(digest[:8], "little", signed=True)
    graph = _core.Graph.parse(text, name)
    options = options_of(settings, device=platform, constants=constants)
    devices = [_HOST] if platform == "cpu" else [gpu.local_hardware_id for gpu in jax.local_devices(backend="cuda")]
    programs = [_core.xla_load(key, graph, options, device) for device in devices]
    first = programs[0]
    if any(program.packing != first.packing for program in programs):
        raise _core.Error("the GPUs pack weights differently; show JAX only those of one kind")
    workspace_bytes = 0 if platform == "cpu" else max(program.workspace_bytes for program in programs)
    aliases = tuple(
        (parameter - sum(constant < parameter for constant in constants), result)  # Constants are no operands.
        for result, parameter in enumerate(first.updated_parameters)
        if parameter is not None
    )
    return Loaded(key, platform, first.packing, first.packed_bytes, workspace_bytes, settings.overlap, aliases)
