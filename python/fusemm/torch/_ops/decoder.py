"""A decoder layer around its attention, as two operators, and the output head as a third."""

import math
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from ... import _core
from ..._core import Value
from .._runtime import Run, Trace
from .._tensors.checks import FLOATS, expect_dtype, expect_shape
from .._tensors.packed import PackedWeight
from .._tensors.quantized import Quantization
from . import layer_parts as parts
from .layer_parts import Cache, Norm, Projection, Rope
from .matmul import Activation, check_options, gate_of, supervise_operands
from .operands import OPERAND_FIELDS, Flat, Result, flat_operand
from .operators import Arguments, operator

__all__ = [
    "Cache",
    "FeedForward",
    "Norm",
    "ProjectArgmax",
    "ProjectQkv",
    "Projection",
    "Qkv",
    "Rope",
    "feed_forward",
    "project_argmax",
    "project_qkv",
]


class Qkv(NamedTuple):
    """What `project_qkv` returns."""

    query: Tensor
    key: Tensor | None
    value: Tensor | None
    residual: Tensor | None


def _check_tokens(x: Tensor, residual: Tensor | None) -> None:
    expect_dtype("x", x, FLOATS)
    expect_dtype("residual", residual, FLOATS)
    expect_shape("x", x, [*x.shape[:-1], "K"])


def _check_ungated(name: str, projection: Projection, rows: int | str, columns: int) -> None:
    parts.check_projection(name, projection, rows, columns)
    if gate_of(f"{name}.weight", projection.weight, None):
        raise ValueError(f"{name}.weight was packed with a gate, but must have none")


def _keep_to_native(trace: Trace) -> None:
    """A library's call would need a program for each token count."""
    if trace.device.type == "cuda":
        trace.settings = replace(trace.settings, backend="native")


def _rows(trace: Trace, name: str, tensor: Tensor) -> Value:
    return _core.reshape(trace.input(tensor, name), [math.prod(tensor.shape[:-1]), tensor.shape[-1]])


def _stream(trace: Trace, x: Value, residual: Tensor | None, dtype: str) -> Value:
    """The residual stream, rounded as the next layer will find it."""
    if residual is not None:
        x = parts.widened(x) + parts.widened(_rows(trace, "residual", residual))
    return _core.convert(x, dtype)


def _as_results(values: list[Value], x: Tensor, dtype: str) -> list[Value]:
    return [_core.reshape(_core.convert(value, dtype), [*x.shape[:-1], *value.shape[1:]]) for value in values]


@dataclass
class ProjectQkv(Arguments):
    by_token: ClassVar[tuple[str, ...]] = ("x", "residual", "rope.positions", "cache.slots")
    updates = ("cache.keys", "cache.values")
    most_results = 4

    x: Tensor
    projection: Projection
    _: KW_ONLY
    heads: int
    kv_heads: int
    head_size: int
    residual: Tensor | None = None
    norm: Norm | None = None
    q_norm: Norm | None = None
    k_norm: Norm | None = None
    rope: Rope | None = None
    cache: Cache | None = None
    precision: str = "precise"

    def results(self) -> list[Result]:
        _check_tokens(self.x, self.residual)
        expect_shape("residual", self.residual, self.x.shape)
        for name in "heads", "kv_heads", "head_size":
            if (size := getattr(self, name)) < 1:
                raise ValueError(f"{name} is {size}, but must be positive")
        *tokens, width = self.x.shape
        _check_ungated("projection", self.projection, (self.heads + 2 * self.kv_heads) * self.head_size, width)
        parts.check_norm("norm.", self.norm, width)
        parts.check_norm("q_norm.", self.q_norm, self.head_size)
        parts.check_norm("k_norm.", self.k_norm, self.head_size)
        if self.rope is not None:
            parts.check_rope(self.rope, tokens, self.head_size)
        if self.cache is not None:
            parts.check_cache(self.cache, tokens, self.kv_heads, self.head_size)
        counts = [self.heads, self.kv_heads, self.kv_heads] if self.cache is None else [self.heads]
        results = [Result([*tokens, count, self.head_size], self.x.dtype) for count in counts]
        return results if self.residual is None else [*results, Result(self.x.shape, self.x.dtype)]

    def build(self, trace: Trace) -> list[Value]:
        _keep_to_native(trace)
        x = _rows(trace, "x", self.x)
        stream = _stream(trace, x, self.residual, x.dtype)
        normed = parts.normalize(trace, "norm.", self.norm, stream)
        qkv = parts.project(trace, "projection", self.projection, normed, x.dtype, self.precision)
        qkv = parts.widened(_core.convert(qkv, x.dtype))  # For many tokens it passes through memory.
        query = parts.normalize(trace, "q_norm.", self.q_norm, self._heads(qkv, 0, self.heads))
        key = parts.normalize(trace, "k_norm.", self.k_norm, self._heads(qkv, self.heads, self.kv_heads))
        value = self._heads(qkv, self.heads + self.kv_heads, self.kv_heads)
        if self.rope is not None:
            query, key = parts.rotate(trace, self.rope, [query, key])
        if self.cache is not None:
            parts.append(trace, self.cache, key, value)
        results = [query, key, value] if self.cache is None else [query]
        return _as_results(results if self.residual is None else [*results, stream], self.x, x.dtype)

    def _heads(self, qkv: Value, first: int, count: int) -> Value:
        columns = parts.section(qkv, first * self.head_size, (first + count) * self.head_size)
        return _core.reshape(columns, [qkv.shape[0], count, self.head_size])

    @staticmethod
    def supervise(caller: str, given: dict[str, Any], run: Run) -> list[Tensor] | None:
        return supervise_operands(caller, given, run, "x", "projection.weight")


class _ProjectQkvByAngles(ProjectQkv):
    """For a `Rope` without positions. Shapes cannot tell, since a table may have as many rows as there are tokens."""

    by_token = ("x", "residual", "rope.cos", "rope.sin", "cache.slots")


@dataclass
class FeedForward(Arguments):
    by_token = ("x", "residual")

    x: Tensor
    gate_up: Projection
    down: Projection
    _: KW_ONLY
    activation: str | None
    norm: Norm | None
    residual: Tensor | None = None
    output: Projection | None = None
    output_norm: Norm | None = None
    down_norm: Norm | None = None
    adds_residual: bool = True
    precision: str = "precise"

    def results(self) -> list[Result]:
        _check_tokens(self.x, self.residual)
        check_options(self.activation, None, self.precision)
        *tokens, width = self.x.shape
        if self.output is not None:
            _check_ungated("output", self.output, "N", width)
            width = self.output.weight.shape[0]
        expect_shape("residual", self.residual, [*tokens, width])
        parts.check_projection("gate_up", self.gate_up, "N", width)
        if self._gate() is None:
            raise ValueError("gate_up.weight was packed without a gate; pack it with gate='halves' or 'interleaved'")
        _check_ungated("down", self.down, width, self.gate_up.weight.shape[0] // 2)
        for name in "output_norm", "norm", "down_norm":
            parts.check_norm(f"{name}.", getattr(self, name), width)
        return [Result([*tokens, width], self.x.dtype)] * (2 if self._returns_stream() else 1)

    def _gate(self) -> str | None:
        weight = self.gate_up.weight
        return gate_of("gate_up.weight", weight, None if isinstance(weight, PackedWeight) else "halves")

    def _returns_stream(self) -> bool:
        """Not where it is `x` itself."""
        return not self.adds_residual and any(
            part is not None for part in (self.residual, self.output, self.output_norm)
        )

    def build(self, trace: Trace) -> list[Value]:
        _keep_to_native(trace)
        x = _rows(trace, "x", self.x)
        dtype = x.dtype
        if self.output is not None:
            x = parts.project(trace, "output", self.output, x, dtype, self.precision)
        stream = _stream(trace, parts.normalize(trace, "output_norm.", self.output_norm, x), self.residual, dtype)
        normed = parts.normalize(trace, "norm.", self.norm, stream)
        pairs = parts.project(trace, "gate_up", self.gate_up, normed, dtype, self.precision)
        hidden = _core.glu(pairs, self.activation or "none", self._gate() == "interleaved")
        if _scales_whole_rows(self.down.inputs):  # No tile knows such a scale, so the values wait in memory for it.
            hidden = _core.convert(hidden, dtype)
        y = parts.project(trace, "down", self.down, hidden, dtype, self.precision)
        y = parts.normalize(trace, "down_norm.", self.down_norm, y)
        if self.adds_residual:
            y = y + parts.widened(stream)
        return _as_results([y, stream] if self._returns_stream() else [y], self.x, dtype)

    @staticmethod
    def supervise(caller: str, given: dict[str, Any], run: Run) -> list[Tensor] | None:
        return supervise_operands(caller, given, run, "x", "output.weight", "gate_up.weight", "down.weight")


@dataclass
class ProjectArgmax(Arguments):
    by_token = ("x", "residual")

    x: Tensor
    projection: Projection
    _: KW_ONLY
    residual: Tensor | None = None
    norm: Norm | None = None
    precision: str = "precise"

    def results(self) -> list[Result]:
        _check_tokens(self.x, self.residual)
        expect_shape("residual", self.residual, self.x.shape)
        _check_ungated("projection", self.projection, "N", self.x.shape[-1])
        if self.projection.weight.shape[0] == 0:
            raise ValueError("projection.weight has no rows to choose from")
        parts.check_norm("norm.", self.norm, self.x.shape[-1])
        return [Result(self.x.shape[:-1], torch.int32)]

    def build(self, trace: Trace) -> list[Value]:
        _keep_to_native(trace)
        x = _rows(trace, "x", self.x)
        normed = parts.normalize(trace, "norm.", self.norm, _stream(trace, x, self.residual, x.dtype))
        logits = parts.project(trace, "projection", self.projection, normed, x.dtype, self.precision)
        return _as_results([_core.argmax(logits, 1)], self.x, "s32")

    @staticmethod
    def supervise(caller: str, given: dict[str, Any], run: Run) -> list[Tensor] | None:
        return supervise_operands(caller, given, run, "x", "projection.weight")


def _scales_whole_rows(inputs: Quantization | None) -> bool:
    return inputs is not None and inputs.scale is None and (inputs.block is None or inputs.block[1] == 0)


_project_qkv = operator("project_qkv", ProjectQkv)
_project_qkv_by_angles = operator("project_qkv_by_angles", _ProjectQkvByAngles, "project_qkv")
_feed_forward = operator("feed_forward", FeedForward)
_project_argmax = operator("project_argmax", ProjectArgmax)

_NO_INPUTS = (None,) * 3
NO_PROJECTION = (None,) * (2 + len(OPERAND_FIELDS)) + _NO_INPUTS


def _expect_type(name: str, part: object, kind: type) -> None:
    if not isinstance(part, kind):
        raise TypeError(f"{name} must be a {kind.__name__}, not {type(part).__name__}")


def _flat(name: str, part: Flat | None, kind: type[Norm | Rope | Cache]) -> Flat:
    if part is None:
        return (None,) * len(kind._fields)
    _expect_type(name, part, kind)
    return part


def flat_projection(name: str, projection: Projection) -> Flat:
    _expect_type(name, projection, Projection)
    weight, bias, inputs = projection
    if inputs is None:
        return *flat_operand(weight), bias, *_NO_INPUTS
    _expect_type(f"{name}.inputs", inputs, Quantization)
    return *flat_operand(weight), bias, inputs.dtype, inputs.block, inputs.scale


def project_qkv(
    x: Tensor,
    projection: Projection,
    *,
    heads: int,
    kv_heads: int,
    head_size: int,
    residual: Tensor | None = None,
    norm: Norm | None = None,
    q_norm: Norm | None = None,
    k_norm: Norm | None = None,
    rope: Rope | None = None,
    cache: Cache | None = None,
) -> Qkv:
    """All of a decoder layer that comes before attention: `projection(norm(x + residual))`, head norms and RoPE.

    Args:
        x: `[..., K]`.
        projection: Its rows are the query's heads, then the key's, then the value's.
        residual: In the shape of `x`. The sum is rounded to the type of `x`, and returned.
        q_norm: Of each head of the query, before RoPE. Likewise `k_norm`.
        cache: Takes the keys and the values, in place. They are then not returned.

    Returns:
        The query as `[..., heads, head_size]`, the key and the value likewise, and `x + residual`.
    """
    flat = (
        *(x, *flat_projection("project_qkv: projection", projection), heads, kv_heads, head_size, residual),
        *_flat("project_qkv: norm", norm, Norm),
        *_flat("project_qkv: q_norm", q_norm, Norm),
        *_flat("project_qkv: k_norm", k_norm, Norm),
        *_flat("project_qkv: rope", rope, Rope),
        *_flat("project_qkv: cache", cache, Cache),
    )
    run = _project_qkv_by_angles if rope is not None and rope.positions is None else _project_qkv
    results = run(*flat, "precise")
    if cache is None:
        return Qkv(results[0], results[1], results[2], None if residual is None else results[3])
    return Qkv(results[0], None, None, None if residual is None else results[1])


def feed_forward(
    x: Tensor,
    gate_up: Projection,
    down: Projection,
    *,
    activation: Activation | None,
    norm: Norm | None,
    residual: Tensor | None = None,
    output: Projection | None = None,
    output_norm: Norm | None = None,
    down_norm: Norm | None = None,
    adds_residual: bool = True,
) -> tuple[Tensor, Tensor | None]:
    """All of a decoder layer that comes after attention. A part that is None is left out.

        h = residual + output_norm(output(x))  # Rounded to the type of x.
        gate, up = gate_up(norm(h))
        m = down_norm(down(activation(gate) * up))

    Args:
        x: `[..., K]`: the result of attention with its heads side by side, or without `output`, its projection.
        gate_up: Packed with a gate. A weight that is not packed has the gate as its first half.
        adds_residual: Return `(h + m, None)`. Otherwise `(m, h)`, so that an all-reduce can come before the sum.
    """
    results = _feed_forward(
        x,
        *flat_projection("feed_forward: gate_up", gate_up),
        *flat_projection("feed_forward: down", down),
        activation,
        *_flat("feed_forward: norm", norm, Norm),
        residual,
        *(NO_PROJECTION if output is None else flat_projection("feed_forward: output", output)),
        *_flat("feed_forward: output_norm", output_norm, Norm),
        *_flat("feed_forward: down_norm", down_norm, Norm),
        adds_residual,
        "precise",
    )
    if adds_residual:
        return results[0], None
    return results[0], results[1] if len(results) > 1 else x


def project_argmax(
    x: Tensor, projection: Projection, *, residual: Tensor | None = None, norm: Norm | None = None
) -> Tensor:
    """Greedy decoding's output head: where `projection(norm(x + residual))` is largest, as int32 `[...]`.

    The logits are compared in float32, and the first of equal ones wins.
    """
    weight = flat_projection("project_argmax: projection", projection)
    return _project_argmax(x, *weight, residual, *_flat("project_argmax: norm", norm, Norm), "precise")[0]
