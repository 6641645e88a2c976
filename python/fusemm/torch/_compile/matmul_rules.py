"""Matmuls."""

from collections.abc import Sequence
from dataclasses import replace

from ... import _core
from ..._core import Value
from .._tensors.blocks import block_count
from .nodes import GROUPED_MM, SCALED_GROUPED_MM, SCALED_MM_V2, aten
from .translation import Site, Unsupported, rule

_BLOCK = 128
_LARGEST = {name: _core.TYPES[name][2] for name in ("f8e4m3fn", "f8e5m2")}
# torch.nn.functional.ScalingType
_TENSOR_WISE, _ROW_WISE, _BLOCKS_1X128, _BLOCKS_128X128 = 0, 1, 4, 5


def _dot(site: Site, a: Value, b: Value, dtype: str, *, fast: bool = False) -> Value:
    batch = list(range(len(a.shape) - 2))
    return _core.dot_general(
        a,
        b,
        lhs_batch=batch,
        rhs_batch=batch,
        lhs_contracting=[len(batch) + 1],
        rhs_contracting=[len(batch)],
        result_type=dtype,
        precision="fast" if fast else "highest" if site.keeps_f32 and a.dtype == "f32" else "precise",
    )


@rule(aten.mm, aten.bmm, aten._int_mm)
def _matmul(site: Site, a: Value, b: Value, out_dtype: object = None) -> Value:
    return _dot(site, a, b, site.dtype)


@rule(aten.addmm, aten.baddbmm)
def _matmul_with_addend(
    site: Site, addend: Value, a: Value, b: Value, out_dtype: object = None, *, beta: float = 1, alpha: float = 1
) -> Value:
    dtype = "f32" if site.dtype in ("f16", "bf16") and (alpha, beta) != (1, 1) else site.dtype
    total = _dot(site, a, b, dtype)
    if alpha != 1:
        total = total * site.cast(alpha, dtype)
    if beta != 0:  # Otherwise not even a NaN of the addend counts.
        addend = site.cast(addend, dtype)
        total = total + (addend if beta == 1 else addend * site.cast(beta, dtype))
    return site.cast(total)


def _spread(scale: Value, shape: Sequence[int]) -> Value:
    """A scale for each element of a matrix. Along each dimension there is one for each element, or for each block."""
    counts = scale.shape
    pairs = zip(counts, shape, strict=True)
    if len(counts) != 2 or any(count not in (size, block_count(size, _BLOCK)) for count, size in pairs):
        raise Unsupported(f"scales of the shape {counts} are not those of blocks of {list(shape)}")
    rows, columns = (1 if count == size else _BLOCK for count, size in zip(counts, shape, strict=True))
    repeated = _core.broadcast_in_dim(scale, [counts[0], rows, counts[1], columns], [0, 2])
    return _core.slice(_core.reshape(repeated, [counts[0] * rows, counts[1] * columns]), [0, 0], list(shape))


def _scaled(
    site: Site, a: Value, b: Value, a_scale: Value, b_scale: Value, bias: Value | None, fast: bool, blocked: bool
) -> Value:
    if a.dtype not in _LARGEST or b.dtype not in _LARGEST or {a_scale.dtype, b_scale.dtype} != {"f32"}:
        raise Unsupported("fusemm takes FP8 operands with scales of f32")
    if blocked:
        a, b = (site.cast(x, "f32") * _spread(scale, x.shape) for x, scale in ((a, a_scale), (b, b_scale)))
        total = _dot(replace(site, keeps_f32=False), a, b, "f32", fast=fast)
    else:
        rows, columns = _core.reshape(a_scale, [-1, 1]), _core.reshape(b_scale, [1, -1])
        total = _dot(site, a, b, "f32", fast=fast) * rows * columns
    if bias is not None:
        total = total + _core.reshape(site.cast(bias, "f32"), [1, -1])
    if site.dtype in _LARGEST:  # cuBLAS saturates.
        total = _core.clamp(total, -_LARGEST[site.dtype], _LARGEST[site.dtype])
    return site.cast(total)


@rule(aten._scaled_mm.default)
def _scaled_mm(
    site: Site,
    a: Value,
    b: Value,
    scale_a: Value,
    scale_b: Value,
    bias: Value | None = None,
    scale_result: Value | None = None,
    out_dtype: object = None,
    use_fast_accum: bool = False,
) -> Value:
    if scale_result is not None and site.dtype in _LARGEST:
        raise Unsupported("PyTorch's devices do not agree on what scale_result does; scale and convert the result")
    a_counts, b_counts = ([1, 1, *scale.shape][-2:] for scale in (scale_a, scale_b))
    blocked = a_counts not in ([1, 1], [a.shape[0], 1]) or b_counts not in ([1, 1], [1, b.shape[1]])
    return _scaled(site, a, b, scale_a, scale_b, bias, use_fast_accum, blocked)


def _by_recipe(scale: Value, recipe: int, k: int) -> Value:
    """Block scales as [rows, K], from the layouts that scaled_mm prescribes."""
    if recipe == _BLOCKS_1X128:
        return scale
    if recipe != _BLOCKS_128X128 or len(scale.shape) != 2:
        raise Unsupported("fusemm lacks this recipe of scales")
    return _core.transpose(_core.slice(scale, [0, 0], [block_count(k, _BLOCK), scale.shape[1]]), [1, 0])


@rule(*SCALED_MM_V2)
def _scaled_mm_with_recipes(
    site: Site,
    a: Value,
    b: Value,
    scale_a: list[Value],
    recipe_a: list[int],
    swizzle_a: list[int],
    scale_b: list[Value],
    recipe_b: list[int],
    swizzle_b: list[int],
    bias: Value | None,
    out_dtype: object,
    contraction_dim: Sequence[int] = (),
    use_fast_accum: bool = False,
) -> Value:
    if len(scale_a) != 1 or len(scale_b) != 1 or any(swizzle_a + swizzle_b) or contraction_dim:
        raise Unsupported("fusemm lacks swizzled scales, several scales for one operand, and contraction_dim")
    if {recipe_a[0], recipe_b[0]} <= {_TENSOR_WISE, _ROW_WISE}:
        return _scaled(site, a, b, scale_a[0], scale_b[0], bias, use_fast_accum, blocked=False)
    rows, columns = _by_recipe(scale_a[0], recipe_a[0], a.shape[1]), _by_recipe(scale_b[0], recipe_b[0], a.shape[1])
    return _scaled(site, a, b, rows, _core.transpose(columns, [1, 0]), bias, use_fast_accum, blocked=True)


def _counts(a: Value, b: Value, ends: Value | None, *unsupported: Value | None) -> Value:
    if ends is None or (len(a.shape), len(b.shape)) != (2, 3) or any(each is not None for each in unsupported):
        raise Unsupported("fusemm takes a grouped matmul only of [M, K] and [G, K, N], with offs and no bias")
    return ends - _core.pad(_core.slice(ends, [0], [max(ends.shape[0] - 1, 0)]), 0, [1], [0])


@rule(*GROUPED_MM)
def _grouped_mm(
    site: Site, a: Value, b: Value, offs: Value | None = None, bias: Value | None = None, out_dtype: object = None
) -> Value:
    counts, precision = _counts(a, b, offs, bias), "highest" if site.keeps_f32 and a.dtype == "f32" else "precise"
    return site.cast(_core.project(a, _core.transpose(b, [0, 2, 1]), counts, None, precision))


@rule(*SCALED_GROUPED_MM)
def _scaled_grouped_mm(
    site: Site,
    a: Value,
    b: Value,
    scale_a: Value,
    scale_b: Value,
    offs: Value | None = None,
    bias: Value | None = None,
    scale_result: Value | None = None,
    out_dtype: object = None,
    use_fast_accum: bool = False,
) -> Value:
    counts = _counts(a, b, offs, bias, scale_result)
    (m, _), (groups, _, n) = a.shape, b.shape
    if {scale_a.dtype, scale_b.dtype} != {"f32"} or (scale_a.shape, scale_b.shape) != ([m], [groups, n]):
        raise Unsupported("fusemm takes a grouped matmul only with a scale of f32 for each row and each column")
    x = _core.QuantizedValue(a, _core.reshape(scale_a, [m, 1]), [])
    weights = _core.QuantizedValue(_core.transpose(b, [0, 2, 1]), _core.reshape(scale_b, [groups, n, 1]), [])
    return site.cast(_core.project(x, weights, counts, None, "fast" if use_fast_accum else "precise"))
