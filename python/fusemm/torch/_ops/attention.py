"""Attention for decoding."""

from dataclasses import dataclass
from typing import Any, Literal, TypedDict, overload

import torch
from torch import Tensor
from typing_extensions import Unpack

from ... import _core
from ..._core import Value
from .._runtime import DTYPES, Run, Trace
from .._tensors.checks import FLOATS, INDICES, expect_choice, expect_dtype, expect_shape
from .operands import Result
from .operators import Arguments, operator

_16_BITS = (torch.bfloat16, torch.float16)
_INDICES = ("lengths", "starts", "query_starts", "slots", "page_table")
_FACTORS = ("query_scale", "key_scale", "value_scale", "sinks")


@dataclass
class DecodeAttention(Arguments):
    query: Tensor
    keys: Tensor
    values: Tensor | None
    lengths: Tensor | None
    slots: Tensor | None
    page_table: Tensor | None
    query_scale: Tensor | None
    key_scale: Tensor | None
    value_scale: Tensor | None
    layout: str
    scale: float | None
    window: int
    soft_cap: float
    out_dtype: torch.dtype | None
    return_lse: bool
    starts: Tensor | None
    query_starts: Tensor | None
    max_tokens: int | None
    sinks: Tensor | None
    ring: bool
    value_size: int | None

    def results(self) -> list[Result]:
        expect_choice("layout", self.layout, ("NHD", "HND"))
        for name in "query", "keys", "values":
            expect_dtype(name, getattr(self, name), (*_16_BITS, torch.float8_e4m3fn))
        for name in _INDICES:
            expect_dtype(name, getattr(self, name), INDICES)
        for name in *_FACTORS, "out_dtype":
            expect_dtype(name, getattr(self, name), FLOATS)
        shape, requests = self.query.shape, self._requests()
        expect_shape("keys", self.keys, ["pages", *(["S", "Hkv"] if self.layout == "NHD" else ["Hkv", "S"]), shape[-1]])
        for name in "lengths", "starts", "slots":
            expect_shape(name, getattr(self, name), [requests])
        expect_shape("page_table", self.page_table, [requests, "N"])
        expect_shape("sinks", self.sinks, [shape[-2]])
        output = Result([*shape[:-1], self._value_size()], self._result_type())
        return [output, Result(shape[:-1], torch.float32)] if self.return_lse else [output]

    def _requests(self) -> int:
        """How many there are, after a check of the query's shape."""
        shape = self.query.shape
        if (self.query_starts is None) != (self.max_tokens is None):
            raise ValueError("query_starts and max_tokens must be given together")
        if self.query_starts is None or self.max_tokens is None:
            expect_shape("query", shape, ["B", "H", "D"] if len(shape) < 4 else ["B", "T", "H", "D"])
            return shape[0]
        expect_shape("query", shape, ["N", "H", "D"])
        expect_shape("query_starts", self.query_starts, ["B + 1"])
        if self.query_starts.shape[0] == 0:
            raise ValueError("query_starts is empty, but must have one entry more than there are requests")
        if self.max_tokens < 1:
            raise ValueError(f"max_tokens is {self.max_tokens}, but must be at least 1")
        return self.query_starts.shape[0] - 1

    def _value_size(self) -> int:
        if self.values is not None and self.value_size is None:
            expect_shape("values", self.values, [*self.keys.shape[:-1], "Dv"])
            return self.values.shape[-1]
        if self.values is not None or self.value_size is None:
            raise ValueError("exactly one of values and value_size must be given")
        if not 0 < self.value_size <= self.keys.shape[-1]:
            raise ValueError(f"value_size is {self.value_size}, but must be 1 to the keys' {self.keys.shape[-1]}")
        return self.value_size

    def _result_type(self) -> torch.dtype:
        operands = self.query, self.keys, self.values
        wide = (tensor.dtype for tensor in operands if tensor is not None and tensor.dtype in _16_BITS)
        return self.out_dtype or next(wide, torch.bfloat16)

    @staticmethod
    def supervise(caller: str, given: dict[str, Any], run: Run) -> list[Tensor] | None:
        """Values that are a view of the keys' first elements are read with them. Only the addresses tell."""
        keys, values = given["keys"], given["values"]
        if given["value_size"] is not None or not _could_lie_in(values, keys):
            return None
        if values.data_ptr() == keys.data_ptr():
            given = {**given, "values": None, "value_size": values.shape[-1]}
        return run(*given.values())

    def build(self, trace: Trace) -> list[Value]:
        query, keys = trace.input(self.query, "query"), trace.input(self.keys, "keys")
        if self.values is None:
            values = _core.slice(keys, [0] * 4, [*self.keys.shape[:-1], self._value_size()])
        else:
            values = trace.input(self.values, "values")
        return _core.decode_attention(
            query,
            keys,
            values,
            max_tokens=self.max_tokens or 0,
            ring=self.ring,
            layout=self.layout,
            scale=self.scale,
            window=self.window,
            soft_cap=self.soft_cap,
            result_type=DTYPES[self._result_type()],
            log_sum_exp=self.return_lse,
            **{name: trace.optional(getattr(self, name), name) for name in (*_INDICES, *_FACTORS)},
        )


def _could_lie_in(values: object, keys: object) -> bool:
    if not isinstance(values, Tensor) or not isinstance(keys, Tensor) or values.dim() != 4:
        return False
    if (values.dtype, values.device, values.layout) != (keys.dtype, keys.device, keys.layout):
        return False
    is_narrower = values.shape[:-1] == keys.shape[:-1] and 0 < values.shape[-1] < keys.shape[-1]
    return is_narrower and keys.layout == torch.strided and values.stride() == keys.stride()


_decode_attention = operator("decode_attention", DecodeAttention)


class _Options(TypedDict, total=False):
    """The keywords that do not bear on the type of the result."""

    lengths: Tensor | None
    starts: Tensor | None
    query_starts: Tensor | None
    max_tokens: int | None
    slots: Tensor | None
    page_table: Tensor | None
    ring: bool
    value_size: int | None
    sinks: Tensor | None
    layout: Literal["NHD", "HND"]
    scale: float | None
    query_scale: Tensor | None
    key_scale: Tensor | None
    value_scale: Tensor | None
    window: int
    soft_cap: float
    out_dtype: torch.dtype | None


@overload
def decode_attention(
    query: Tensor,
    keys: Tensor,
    values: Tensor | None = None,
    *,
    return_lse: Literal[False] = False,
    **options: Unpack[_Options],
) -> Tensor: ...
@overload
def decode_attention(
    query: Tensor, keys: Tensor, values: Tensor | None = None, *, return_lse: Literal[True], **options: Unpack[_Options]
) -> tuple[Tensor, Tensor]: ...
def decode_attention(
    query: Tensor,
    keys: Tensor,
    values: Tensor | None = None,
    *,
    lengths: Tensor | None = None,
    starts: Tensor | None = None,
    query_starts: Tensor | None = None,
    max_tokens: int | None = None,
    slots: Tensor | None = None,
    page_table: Tensor | None = None,
    ring: bool = False,
    value_size: int | None = None,
    layout: Literal["NHD", "HND"] = "NHD",
    scale: float | None = None,
    query_scale: Tensor | None = None,
    key_scale: Tensor | None = None,
    value_scale: Tensor | None = None,
    window: int = 0,
    soft_cap: float = 0.0,
    sinks: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    return_lse: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """`softmax(scale * query . keys) . values` for the last tokens of B requests, as `[..., H, Dv]`.

    On a GPU, T is at most 16, and D and Dv are multiples of 16, up to 576 and 512.

    Args:
        query: `[B, H, D]`, or `[B, T, H, D]`, where each token sees the keys up to its own. It and the cache are
            bfloat16, float16 or E4M3.
        keys: `[pages, S, Hkv, D]` for the layout "NHD", and `[pages, Hkv, S, D]` for "HND".
        values: Like the keys, with Dv for D. If they are the view `keys[..., :Dv]`, the cache is read once.
        lengths: `[B]`: each request's keys, those of its query included. By default all that it has room for.
        starts: `[B]`: each request's first key. Those before it are padding.
        query_starts: `[B + 1]`: the query is `[N, H, D]`, and request b has the rows from `query_starts[b]` to
            `query_starts[b + 1]`, which are at most `max_tokens`. Rows of no request give zeros.
        slots: `[B]`: each request's one page. Without this or a page table, request b has page b.
        page_table: `[B, N]`: each request's pages, in order. On a GPU, S must then be a multiple of 16.
        ring: Key i lies at position i modulo the capacity, so a length may exceed that.
        value_size: Instead of `values`: they are the first so many elements of the keys, as in latent attention.
        scale: By default `1 / sqrt(D)`.
        query_scale: What the query is multiplied by: `[]`, `[Hkv]` or `[B, Hkv]`. Likewise for keys and values.
        window: Unless 0, a token sees only this many keys.
        soft_cap: Unless 0, a score s becomes `soft_cap * tanh(s / soft_cap)`.
        sinks: `[H]`: for each head, one more score in the softmax, which has no value.
        return_lse: Also return `log(sum(exp(scores)))`, in float32.
    """
    tensors = query, keys, values, lengths, slots, page_table, query_scale, key_scale, value_scale
    options = layout, scale, window, soft_cap, out_dtype, return_lse
    results = _decode_attention(*tensors, *options, starts, query_starts, max_tokens, sinks, ring, value_size)
    return (results[0], results[1]) if return_lse else results[0]
