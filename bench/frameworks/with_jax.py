"""The contenders that run in JAX. XLA makes its own CUDA graphs and lends no stream, so these go by the wall clock."""

import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any

import fusemm.jax
import jax
import jax.numpy as jnp
import torch
from jax import Array

from .cases import GROUP, LARGEST_E4M3, Case, Data
from .with_torch import REST_SECONDS

_REPEATS = 15
_SHORT_LAUNCHES = 48  # Kernels for few tokens need so many to outlast the host's work on the next call.
_FEW_TOKENS = 256


def fp8_relu_requant(x: Array, w: Array, sx: Array, sw: Array, bias: Array, so: Array) -> tuple[Array, Array]:
    half = jnp.bfloat16
    y = jax.nn.relu((x.astype(half) * sx.astype(half)) @ (w.astype(half) * sw.astype(half)).T + bias)
    codes = jnp.clip(y * so.astype(half), -LARGEST_E4M3, LARGEST_E4M3).astype(jnp.float8_e4m3fn)
    return codes, jnp.abs(y).max().astype(jnp.float32)


def w4a16(x: Array, codes: Array, scale: Array) -> tuple[Array]:
    groups = codes.astype(x.dtype).reshape(*scale.shape, GROUP) * scale[..., None]
    return (x @ groups.reshape(codes.shape).T,)


_LAYERS: dict[str, Callable[..., Any]] = {layer.__name__: layer for layer in (fp8_relu_requant, w4a16)}


def _to_jax(tensor: torch.Tensor) -> Array:
    """A copy. int8 holds int4 here."""
    data = jnp.from_dlpack(tensor.flatten().view(torch.uint8))
    dtype = jnp.dtype(str(tensor.dtype).removeprefix("torch."))
    array = jnp.array(data, copy=True).view(dtype).reshape(tensor.shape)
    return (array.astype(jnp.int4) if dtype == jnp.int8 else array).block_until_ready()


def _time(layer: Callable[..., Any], calls: list[tuple[Any, ...]]) -> tuple[float, Array]:
    """Two calls of an executable with all the launches, less one, leaves the launches without the host's part."""
    # Each launch has arguments of its own, or XLA would merge those that read the same arrays.
    executable = jax.jit(lambda calls: [layer(*arguments) for arguments in calls]).lower(calls).compile()

    def seconds(count: int) -> float:
        time.sleep(REST_SECONDS)
        start = time.perf_counter()
        results = [executable(calls) for _ in range(count)]
        results[-1][-1][0].block_until_ready()
        return time.perf_counter() - start

    result = jax.block_until_ready(executable(calls))[0][0]
    once, twice = zip(*((seconds(1), seconds(2)) for _ in range(_REPEATS)), strict=True)
    return 1e6 * (statistics.median(twice) - statistics.median(once)) / len(calls), result


def measure(case: Case, data: Data) -> Iterator[tuple[str, float, torch.Tensor]]:
    """Each contender's name, microseconds and first result."""
    if case.family not in _LAYERS:
        return
    layer = _LAYERS[case.family]
    x, rest, ring = jax.tree.map(_to_jax, (data.x, data.rest, data.ring))
    ours = fusemm.jax.jit(layer, constants=range(1, 1 + len(ring[0])), strict=True)
    packed = [(ours.pack(x, *weights, *rest),) for weights in ring]
    turns = data.turns(_SHORT_LAUNCHES) if case.m <= _FEW_TOKENS and data.x.is_cuda else data.turns()
    for name, function, copies in (("fusemm.jax.jit", ours, packed), ("XLA", layer, ring)):
        us, result = _time(function, [(x, *copies[turn], *rest) for turn in turns])
        yield name, us, torch.from_dlpack(result.astype(jnp.float32).block_until_ready())
