"""Quantized tensors in their logical form, and how to make them."""

import dataclasses
import json
from dataclasses import KW_ONLY, dataclass

import torch
from torch import Tensor
from torch.fx._pytree import register_pytree_flatten_spec
from torch.utils import _pytree

from .._runtime import FP4_PAIRS
from .checks import INDICES, expect_block, expect_by_rows, expect_dtype, expect_scale, expect_shape, inverse_of
from .tables import E2M1, expect_table, from_pairs, look_up, require_places

PARTS = ("codes", "scale", "zero", "offset", "order", "global_scale")
NIBBLES = {torch.int8: "s4", torch.uint8: "u4"}


def device_of(device: torch.device | str | int) -> torch.device:
    """With its index. `Tensor.to` would also take a type, and convert the codes."""
    if not isinstance(device, torch.device | str | int):
        raise TypeError(f"to: device must be a torch.device, a string or an index, not {type(device).__name__}")
    return torch.empty(0, device=device).device


@dataclass(eq=False)
class Quantized:
    """A tensor whose value is `(codes - zero) * scale + offset`.

    MXFP4 is `table=E2M1` with a float8_e8m0fnu scale and `block=(1, 32)`. NVFP4 is `table=E2M1` with a float8_e4m3fn
    scale, `block=(1, 16)` and a `global_scale`.

    Attributes:
        codes: `[..., N, K]`, of FP8, int8 or uint8. 4-bit codes take a byte each here, but for
            float4_e2m1fn_x2, which is `[..., N, K / 2]` and needs no table.
        scale: A float for each block, as `[..., ceil(N / rows), ceil(K / columns)]`, or one for all. Dimensions missing
            at the end count as 1.
        zero: Like `scale`, in the type of the codes or a float.
        offset: Like `scale`.
        block: `(rows, columns)`, where 0 means all. It may be left out if there is one scale, or each row has its own
            and they divide K evenly.
        order: `[K]` integers: the columns in the order in which they make up the blocks. For GPTQ it is
            `g_idx.argsort(stable=True)`.
        bits: 4 if integer codes and zero points fit in 4 bits, which `pack` then stores two to a byte.
        table: 16 numbers, such as `E2M1` or `NF4`. The codes, uint8 from 0 to 15, then stand for `table[codes]`.
        global_scale: A float that multiplies `scale`, in float32: one for all, or one for each of equal runs of whole
            rows, such as `[N]`, or `[G]`, `[G, 2]` or `[G, N]` for experts.
        global_scale_divides: It divides `scale` instead, as in compressed-tensors.
    """

    codes: Tensor
    scale: Tensor
    _: KW_ONLY
    zero: Tensor | None = None
    offset: Tensor | None = None
    block: tuple[int, int] | None = None
    order: Tensor | None = None
    bits: int | None = None
    table: tuple[float, ...] | None = None
    global_scale: Tensor | None = None
    global_scale_divides: bool = False

    @property
    def shape(self) -> torch.Size:
        if self.codes.dtype in FP4_PAIRS and self.codes.dim() > 0:
            return torch.Size([*self.codes.shape[:-1], 2 * self.codes.shape[-1]])
        return self.codes.shape

    @property
    def device(self) -> torch.device:
        return self.codes.device

    def to(self, device: torch.device | str | int) -> "Quantized":
        target = device_of(device)
        return _pytree.tree_map_only(Tensor, lambda tensor: tensor.to(target), self)  # type: ignore[no-any-return]

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """The value, computed by plain PyTorch in at least float32."""
        expect_block("dequantize: block", self.block)
        expect_dtype("dequantize: order", self.order, INDICES)
        expect_shape("dequantize: order", self.order, self.shape[-1:])
        places = None if self.order is None else inverse_of("dequantize: order", self.order)
        value = self._decoded().to(torch.float64 if dtype == torch.float64 else torch.float32)
        if self.zero is not None:
            value = value - self._spread(self.zero, "zero", places, self.block)
        value = value * self._whole_scale(places)
        if self.offset is not None:
            value = value + self._spread(self.offset, "offset", places, self.block)
        return value.to(dtype)

    def _decoded(self) -> Tensor:
        expect_table("dequantize: ", self.table, self.codes)
        if self.codes.dtype in FP4_PAIRS:
            return look_up(E2M1, from_pairs(self.codes))
        if self.table is None:
            return self.codes
        if not torch.compiler.is_compiling():  # There the lookup checks its indices.
            require_places("dequantize: codes", self.codes)
        return look_up(self.table, self.codes)

    def _whole_scale(self, places: Tensor | None) -> Tensor:
        scale = self._spread(self.scale, "scale", places, self.block)
        if self.scale.dtype != torch.float64:
            expect_scale("dequantize: scale", self.scale)
        if self.global_scale is None:
            return scale
        second = self._spread(self.global_scale, "global_scale", None, None)
        expect_by_rows("dequantize: global_scale", self.global_scale, self.shape)
        return scale / second if self.global_scale_divides else scale * second

    def _spread(self, factor: Tensor, name: str, places: Tensor | None, block: tuple[int, int] | None) -> Tensor:
        """`places` is the inverse of `order`."""
        if not isinstance(factor, Tensor):
            raise TypeError(f"dequantize: {name} must be a tensor, not {type(factor).__name__}")
        rank = self.codes.dim()
        factor = factor.float().reshape([*factor.shape, *[1] * (rank - factor.dim())])
        for axis in range(-rank, 0):
            size, count = self.shape[axis], factor.shape[axis]
            if count == 1 or size == 0:
                continue
            length = block[axis] if block is not None and axis >= -2 else size // max(count, 1)
            if length <= 0 or count != (size + length - 1) // length:
                raise ValueError(
                    f"dequantize: {name} has shape {list(factor.shape)}, which does not fit codes of shape "
                    f"{list(self.shape)} with block={block}"
                )
            if length > 1:
                factor = factor.repeat_interleave(length, axis).narrow(axis, 0, size)
        if places is not None and factor.shape[-1] != 1:
            factor = factor.index_select(-1, places)
        return factor


def parts_of(value: Tensor | Quantized) -> dict[str, Tensor]:
    """Those that it has. A plain tensor counts as its codes."""
    if not isinstance(value, Quantized):
        return {"codes": value}
    return {name: part for name in PARTS if (part := getattr(value, name)) is not None}


@dataclass(eq=False)
class Quantization:
    """How to quantize: to the nearest code, after dividing by a scale and clamping.

    Attributes:
        dtype: torch.float8_e4m3fn, torch.float8_e5m2 or torch.int8.
        block: The `(rows, columns)` that share a scale, where 0 means all: `(1, 0)`, `(1, 128)` or `(128, 128)`, say.
            Without it the whole tensor has one.
        scale: A static scale. Without it each block gets the float32 scale that takes its largest magnitude to the
            largest code.
    """

    dtype: torch.dtype = torch.float8_e4m3fn
    _: KW_ONLY
    block: tuple[int, int] | None = None
    scale: Tensor | None = None


def register_pytree(kind: type, tensors: tuple[str, ...]) -> None:
    """Lets instances cross the boundaries of exported and graphed functions, with their other fields as constants."""
    others = [field.name for field in dataclasses.fields(kind) if field.name not in tensors]

    def flatten(value: object) -> tuple[list[object], tuple[object, ...]]:
        return [getattr(value, name) for name in tensors], tuple(getattr(value, name) for name in others)

    def flatten_with_keys(value: object) -> tuple[list[tuple[_pytree.KeyEntry, object]], tuple[object, ...]]:
        return [(_pytree.GetAttrKey(name), getattr(value, name)) for name in tensors], flatten(value)[1]

    _pytree.register_pytree_node(
        kind,
        flatten,
        lambda values, rest: kind(**dict(zip((*tensors, *others), (*values, *rest), strict=True))),
        serialized_type_name=f"fusemm.torch.{kind.__name__}",
        to_dumpable_context=json.dumps,
        from_dumpable_context=lambda text: tuple(tuple(x) if isinstance(x, list) else x for x in json.loads(text)),
        flatten_with_keys_fn=flatten_with_keys,
    )
    register_pytree_flatten_spec(kind, lambda value, spec: flatten(value)[0])  # Older releases of PyTorch need both.


register_pytree(Quantized, PARTS)
register_pytree(Quantization, ("scale",))
