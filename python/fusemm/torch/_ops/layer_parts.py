"""The parts of a decoder layer: what describes each, its checks, and its piece of a graph."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ... import _core
from ..._core import Value
from .._runtime import DTYPES, Trace
from .._tensors.blocks import in_blocks
from .._tensors.checks import FLOATS, FP8, INDICES, expect_block, expect_dtype, expect_shape
from .._tensors.quantized import Quantization
from .operands import Operand, check_operand, check_own_scales, declare, quantized

_E4M3 = torch.float8_e4m3fn


class Norm(NamedTuple):
    """`x / sqrt(mean(x * x) + eps) * (offset + weight)` over the last dimension. Gemma has an offset of 1."""

    weight: Tensor | None
    eps: float
    offset: float = 0.0


class Projection(NamedTuple):
    """`x @ weight.T + bias`, with `x` first quantized as `inputs` says."""

    weight: Operand
    bias: Tensor | None = None
    inputs: Quantization | None = None


class Rope(NamedTuple):
    """Rotary position embedding of the first R elements of each head.

    Attributes:
        cos: `[..., R / 2]`, for each token. With `positions`, a table `[P, R / 2]`. Likewise `sin`.
        positions: `[...]`: each token's row of the tables. One out of range takes the nearest row.
        interleaved: Element 2i turns with 2i + 1, rather than i with i + R / 2.
    """

    cos: Tensor
    sin: Tensor
    positions: Tensor | None = None
    interleaved: bool = False


class Cache(NamedTuple):
    """A KV cache, and the place in it of each new token.

    Attributes:
        keys: `[pages, page_size, kv_heads, D]`, with any strides: a float or E4M3. Likewise `values`.
        slots: `[...]`: `page * page_size + offset`. One out of range, such as -1, writes nothing.
        key_scale: `[]` or `[kv_heads]`: what keys are divided by before they are stored. Likewise `value_scale`.
    """

    keys: Tensor
    values: Tensor
    slots: Tensor
    key_scale: Tensor | None = None
    value_scale: Tensor | None = None


def widened(x: Value) -> Value:
    return _core.convert(x, "f32")


def check_norm(prefix: str, norm: Norm | None, width: int) -> None:
    if norm is None:
        return
    expect_dtype(f"{prefix}weight", norm.weight, FLOATS)
    expect_shape(f"{prefix}weight", norm.weight, [width])
    if norm.weight is None and norm.offset != 0:
        raise ValueError(f"{prefix}offset is {norm.offset}, but there is no weight to add it to")


def normalize(trace: Trace, prefix: str, norm: Norm | None, x: Value) -> Value:
    if norm is None:
        return x
    gain = trace.optional(norm.weight, f"{prefix}weight")
    if gain is not None and norm.offset != 0:
        gain = widened(gain) + norm.offset
    return _core.rms_norm(widened(x), gain, norm.eps)


def check_projection(name: str, projection: Projection, rows: int | str, columns: int) -> None:
    weight, bias, inputs = projection
    check_operand(f"{name}.weight", weight, is_weight=True)
    expect_shape(f"{name}.weight", weight.shape, [rows, columns])
    expect_dtype(f"{name}.bias", bias, FLOATS)
    expect_shape(f"{name}.bias", bias, weight.shape[:1])
    if inputs is not None:
        expect_dtype(f"{name}.inputs.dtype", inputs.dtype, (*FP8, torch.int8))
        expect_dtype(f"{name}.inputs.scale", inputs.scale, FLOATS)
        expect_block(f"{name}.inputs.block", inputs.block)


def project(trace: Trace, name: str, projection: Projection, x: Value, dtype: str, precision: str) -> Value:
    """In f32. Unless the projection quantizes `x`, it rounds it to `dtype`."""
    weight = declare(trace, f"{name}.weight", projection.weight, is_weight=True)
    tokens: Value | _core.QuantizedValue
    if (inputs := projection.inputs) is None:
        tokens = _core.convert(x, dtype)
    else:
        check_own_scales(trace, f"{name}.inputs", inputs.block, inputs.scale)
        static = trace.optional(inputs.scale, f"{name}.inputs.scale")
        codes, scale = quantized(x, inputs.dtype, inputs.block, static)
        tokens = in_blocks(f"{name}.inputs", {"codes": codes, "scale": scale}, inputs.block, is_weight=False)
    return _core.project(tokens, weight, None, trace.optional(projection.bias, f"{name}.bias"), precision)


def section(x: Value, start: int, stop: int, step: int = 1) -> Value:
    """Of the last dimension."""
    *outer, _ = x.shape
    return _core.slice(x, [*[0] * len(outer), start], [*outer, stop], [*[1] * len(outer), step])


def check_rope(rope: Rope, tokens: Sequence[int], head_size: int) -> None:
    expect_dtype("rope.cos", rope.cos, FLOATS)
    expect_dtype("rope.sin", rope.sin, FLOATS)
    expect_dtype("rope.positions", rope.positions, INDICES)
    expect_shape("rope.positions", rope.positions, tokens)
    expect_shape("rope.cos", rope.cos, [*tokens, "R / 2"] if rope.positions is None else ["P", "R / 2"])
    expect_shape("rope.sin", rope.sin, rope.cos.shape)
    if not 0 < 2 * rope.cos.shape[-1] <= head_size:
        raise ValueError(
            f"rope.cos has {rope.cos.shape[-1]} columns, but must have one for each pair of elements that turn: "
            f"from 1 to {head_size // 2}"
        )
    if rope.positions is not None and rope.cos.shape[0] == 0:
        raise ValueError("rope.cos has no rows for the positions to choose from")


def rotate(trace: Trace, rope: Rope, heads: Sequence[Value]) -> list[Value]:
    """Each of `heads` is f32 `[T, H, D]`."""
    tokens, pairs = heads[0].shape[0], rope.cos.shape[-1]
    factors = [trace.input(rope.cos, "rope.cos"), trace.input(rope.sin, "rope.sin")]
    if rope.positions is not None:
        positions = _core.reshape(trace.input(rope.positions, "rope.positions"), [tokens])
        factors = [_core.take(table, positions, 0) for table in factors]
    cos, sin = (_core.reshape(widened(factor), [tokens, 1, pairs]) for factor in factors)

    def rotated(x: Value) -> Value:
        *outer, size = x.shape
        if rope.interleaved:
            first, second = section(x, 0, 2 * pairs, 2), section(x, 1, 2 * pairs, 2)
        else:
            first, second = section(x, 0, pairs), section(x, pairs, 2 * pairs)
        parts = [first * cos - second * sin, second * cos + first * sin]
        if rope.interleaved:
            stacked = _core.concatenate([_core.reshape(part, [*outer, pairs, 1]) for part in parts], 3)
            parts = [_core.reshape(stacked, [*outer, 2 * pairs])]
        if 2 * pairs < size:
            parts.append(section(x, 2 * pairs, size))
        return parts[0] if len(parts) == 1 else _core.concatenate(parts, 2)

    return list(map(rotated, heads))


def check_cache(cache: Cache, tokens: Sequence[int], kv_heads: int, head_size: int) -> None:
    expect_dtype("cache.keys", cache.keys, (*FLOATS, _E4M3))
    expect_dtype("cache.values", cache.values, (*FLOATS, _E4M3))
    expect_shape("cache.keys", cache.keys, ["pages", "page_size", kv_heads, head_size])
    expect_shape("cache.values", cache.values, cache.keys.shape)
    for name, tensor in ("cache.keys", cache.keys), ("cache.values", cache.values):
        if any(stride == 0 and size > 1 for size, stride in zip(tensor.shape, tensor.stride(), strict=True)):
            raise ValueError(f"{name} has elements that share their memory, so it cannot be written to")
    expect_dtype("cache.slots", cache.slots, INDICES)
    expect_shape("cache.slots", cache.slots, tokens)
    for name, scale in ("cache.key_scale", cache.key_scale), ("cache.value_scale", cache.value_scale):
        expect_dtype(name, scale, FLOATS)
        if scale is not None and scale.numel() != 1:
            expect_shape(name, scale, [kv_heads])


def append(trace: Trace, cache: Cache, key: Value, value: Value) -> None:
    """`key` and `value` are f32 `[T, kv_heads, D]`."""
    tokens, *row = key.shape
    pages, page_size = cache.keys.shape[:2]
    if tokens == 0 or pages * page_size == 0:
        return
    slots = _core.reshape(trace.input(cache.slots, "cache.slots"), [tokens])
    for name, new, tensor, scale in (
        ("key", key, cache.keys, cache.key_scale),
        ("value", value, cache.values, cache.value_scale),
    ):
        if scale is not None:
            new = new / _core.reshape(widened(trace.input(scale, f"cache.{name}_scale")), [1, scale.numel(), 1])
        if tensor.dtype == _E4M3:
            new = _core.clamp(new, torch.finfo(_E4M3).min, torch.finfo(_E4M3).max)
        old = trace.input(tensor, f"cache.{name}s")
        rows = _core.reshape(old, [pages * page_size, *row])
        trace.update(
            tensor, _core.reshape(_core.scatter(rows, slots, _core.convert(new, DTYPES[tensor.dtype])), old.shape)
        )
