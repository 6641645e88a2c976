"""Attention for decoding."""

from dataclasses import dataclass
from typing import Literal, TypedDict, overload

import torch
from torch import Tensor
from typing_extensions import Unpack

from ... import _core
from ..._core import Value
from .._runtime import DTYPES, Trace
from .._tensors.checks import FLOATS, INDICES, expect_choice, expect_dtype, expect_shape
from .operands import Result
from .operators import Arguments, operator

_16_BITS = (torch.bfloat16, torch.float16)
_INDICES = ("lengths", "slots", "page_table")
_SCALES = ("query_scale", "key_scale", "value_scale")


@dataclass
class DecodeAttention(Arguments):
    query: Tensor
    keys: Tensor
    values: Tensor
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

    def results(self) -> list[Result]:
        expect_choice("layout", self.layout, ("NHD", "HND"))
        for name in "query", "keys", "values":
            expect_dtype(name, getattr(self, name), (*_16_BITS, torch.float8_e4m3fn))
        for name in _INDICES:
            expect_dtype(name, getattr(self, name), INDICES)
        for name in *_SCALES, "out_dtype":
            expect_dtype(name, getattr(self, name), FLOATS)
        shape = self.query.shape
        expect_shape("query", shape, ["B", "H", "D"] if len(shape) < 4 else ["B", "T", "H", "D"])
        expect_shape("keys", self.keys, ["pages", *(["S", "Hkv"] if self.layout == "NHD" else ["Hkv", "S"]), shape[-1]])
        expect_shape("values", self.values, self.keys.shape)
        expect_shape("lengths", self.lengths, shape[:1])
        expect_shape("slots", self.slots, shape[:1])
        expect_shape("page_table", self.page_table, [shape[0], "N"])
        output = Result(shape, self._result_type())
        return [output, Result(shape[:-1], torch.float32)] if self.return_lse else [output]

    def _result_type(self) -> torch.dtype:
        wide = (tensor.dtype for tensor in (self.query, self.keys, self.values) if tensor.dtype in _16_BITS)
        return self.out_dtype or next(wide, torch.bfloat16)

    def build(self, trace: Trace) -> list[Value]:
        query, keys, values = (trace.input(getattr(self, name), name) for name in ("query", "keys", "values"))
        return _core.decode_attention(
            query,
            keys,
            values,
            layout=self.layout,
            scale=self.scale,
            window=self.window,
            soft_cap=self.soft_cap,
            result_type=DTYPES[self._result_type()],
            log_sum_exp=self.return_lse,
            **{name: trace.optional(getattr(self, name), name) for name in (*_INDICES, *_SCALES)},
        )


_decode_attention = operator("decode_attention", DecodeAttention)


class _Options(TypedDict, total=False):
    """The keywords that do not bear on the type of the result."""

    lengths: Tensor | None
    slots: Tensor | None
    page_table: Tensor | None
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
    query: Tensor, keys: Tensor, values: Tensor, *, return_lse: Literal[False] = False, **options: Unpack[_Options]
) -> Tensor: ...
@overload
def decode_attention(
    query: Tensor, keys: Tensor, values: Tensor, *, return_lse: Literal[True], **options: Unpack[_Options]
) -> tuple[Tensor, Tensor]: ...
def decode_attention(
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    *,
    lengths: Tensor | None = None,
    slots: Tensor | None = None,
    page_table: Tensor | None = None,
    layout: Literal["NHD", "HND"] = "NHD",
    scale: float | None = None,
    query_scale: Tensor | None = None,
    key_scale: Tensor | None = None,
    value_scale: Tensor | None = None,
    window: int = 0,
    soft_cap: float = 0.0,
    out_dtype: torch.dtype | None = None,
    return_lse: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """`softmax(scale * query . keys) . values` for the last tokens of B requests, in the shape of the query.

    Args:
        query: `[B, H, D]`, or `[B, T, H, D]` with T up to 8, where each token sees the keys up to its own. D is 64, 128
            or 256. It and the cache are bfloat16, float16 or E4M3.
        keys: `[pages, S, Hkv, D]` for the layout "NHD", and `[pages, Hkv, S, D]` for "HND". So are the values.
        lengths: `[B]`: each request's keys, those of its query included. By default all that it has room for.
        slots: `[B]`: each request's one page. Without this or a page table, request b has page b.
        page_table: `[B, N]`: each request's pages, in order. S must then be a multiple of 16, up to 256.
        scale: By default `1 / sqrt(D)`.
        query_scale: What the query is multiplied by: `[]`, `[Hkv]` or `[B, Hkv]`. Likewise for keys and values.
        window: Unless 0, a token sees only this many keys.
        soft_cap: Unless 0, a score s becomes `soft_cap * tanh(s / soft_cap)`.
        return_lse: Also return `log(sum(exp(scores)))`, in float32.
    """
    tensors = query, keys, values, lengths, slots, page_table, query_scale, key_scale, value_scale
    results = _decode_attention(*tensors, layout, scale, window, soft_cap, out_dtype, return_lse)
    return (results[0], results[1]) if return_lse else results[0]
