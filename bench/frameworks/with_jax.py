"""The contenders that run in JAX, timed by events on XLA's stream."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import fusemm.jax
import jax
import jax.numpy as jnp
import torch
from jax import Array
from jax.experimental.buffer_callback import buffer_callback

from .cases import GROUP, LARGEST_E4M3, Case, Data
from .timing import time_on_host, time_replays

_ALONG_ROWS = (((1,), (1,)), ((), ()))


def fp8_relu_requant(x: Array, w: Array, sx: Array, sw: Array, bias: Array, so: Array) -> tuple[Array, Array]:
    """In f32, for which XLA calls cuBLASLt's FP8 matmul. Spelled in bf16, it may multiply in bf16."""
    y = jax.lax.dot_general(x.astype(jnp.float32) * sx, w.astype(jnp.float32) * sw, _ALONG_ROWS)
    y = jnp.maximum(y + bias.astype(jnp.float32), 0)
    return jnp.clip(y * so, -LARGEST_E4M3, LARGEST_E4M3).astype(jnp.float8_e4m3fn), jnp.abs(y).max()


def w4a16(x: Array, codes: Array, scale: Array) -> tuple[Array]:
    groups = codes.astype(x.dtype).reshape(*scale.shape, GROUP) * scale[..., None]
    return (jax.lax.dot_general(x, groups.reshape(codes.shape), _ALONG_ROWS),)


_LAYERS: dict[str, Callable[..., Any]] = {layer.__name__: layer for layer in (fp8_relu_requant, w4a16)}


def _to_jax(tensor: torch.Tensor) -> Array:
    """A copy. int8 holds int4 here."""
    data = jnp.from_dlpack(tensor.flatten().view(torch.uint8))
    dtype = jnp.dtype(str(tensor.dtype).removeprefix("torch."))
    array = jnp.array(data, copy=True).view(dtype).reshape(tensor.shape)
    return (array.astype(jnp.int4) if dtype == jnp.int8 else array).block_until_ready()


@functools.cache
def _stream_of_xla() -> torch.cuda.Stream:
    streams = []
    number = jnp.zeros(())
    note = buffer_callback(lambda context, *buffers: streams.append(context.stream), jax.typeof(number))
    jax.block_until_ready(jax.jit(note)(number))
    return torch.cuda.ExternalStream(streams[0])


def _time(layer: Callable[..., Any], data: Data, calls: list[tuple[Any, ...]]) -> tuple[float, torch.Tensor]:
    # Each launch has arguments of its own, or XLA would merge those that read the same arrays.
    executable = jax.jit(lambda calls: [layer(*arguments) for arguments in calls]).lower(calls).compile()
    replay = functools.partial(executable, calls)
    result = torch.utils.dlpack.from_dlpack(
        jax.block_until_ready(replay())[0][0].astype(jnp.float32).block_until_ready()
    )
    if not data.x.is_cuda:
        return time_on_host(lambda: jax.block_until_ready(replay())) / len(calls), result
    with torch.cuda.stream(_stream_of_xla()):
        return time_replays(replay, hold=True) / len(calls), result


def measure(case: Case, data: Data) -> Iterator[tuple[str, float, torch.Tensor]]:
    """Each contender's name, microseconds and first result."""
    if case.family not in _LAYERS:
        return
    x, rest, rotation = jax.tree.map(_to_jax, (data.x, data.rest, data.rotation))
    layer = _LAYERS[case.family]
    yield "XLA", *_time(layer, data, [(x, *rotation[turn], *rest) for turn in data.turns()])

    ours = fusemm.jax.jit(layer, constants=range(1, 1 + len(rotation[0])), strict=True)
    packed = [ours.pack(x, *weights, *rest) for weights in rotation]
    yield "fusemm.jax.jit", *_time(ours, data, [(x, packed[turn], *rest) for turn in data.turns()])
