"""Reads and writes a layer's tensors as a `LayerFormat` describes them, with no rounding."""

import math
import warnings
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ..._formats import saved
from ..._formats.layer import (
    E2M1,
    E4M3,
    E8M0,
    EXPONENTS,
    FLOATS,
    WORDS,
    CodedScales,
    LayerFormat,
    Site,
    Stored,
    ceil_div,
    is_integer,
)
from .._runtime import FP4_PAIRS, TORCH_DTYPES
from . import tables
from .quantized import Quantized
from .slicing import LinearParams, block_of, by_row, repeats, stored_codes, with_blocks, with_zero


def aligned(tensor: Tensor) -> Tensor:
    """A tensor may lie at any byte of a mapped file: older safetensors writers did not pad the header."""
    return tensor.clone() if tensor.data_ptr() % tensor.element_size() else tensor


def powers_of_two(exponents: Tensor) -> Tensor:
    """From the bytes of E8M0, where 127 stands for 1 and 255 for NaN."""
    return (exponents.double() - 127).exp2().float().masked_fill(exponents == 255, torch.nan)


def _exponents_of(powers: Tensor) -> Tensor:
    return (powers.view(torch.int32) >> 23).byte()


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


@dataclass(frozen=True)
class LayerTensors:
    """A layer's tensors by name, checked as they are read."""

    store: Mapping[str, Tensor]
    prefix: str
    device: torch.device | str
    describe: Callable[[str], str] = str
    """Where a key is or should be, to begin a message with."""

    def __contains__(self, name: str) -> bool:
        return self.prefix + name in self.store

    def dtype_of(self, name: str) -> str | None:
        return dtype_name(self.store[self.prefix + name].dtype) if name in self else None

    def shape_of(self, name: str) -> tuple[int, ...]:
        if name not in self:
            raise self.error(name, "is missing")
        return tuple(self.store[self.prefix + name].shape)

    def holds_only(self, name: str, value: int) -> bool:
        return bool((self.store[self.prefix + name].float() == value).all())

    def error(self, name: str, problem: str) -> ValueError:
        return ValueError(f"{self.describe(self.prefix + name)} {problem}")

    def read(self, name: str, dtypes: Collection[str], shape: tuple[int, ...] | None, why: str = "") -> Tensor:
        """`why` names what, beside the layer's size, calls for this type and shape."""
        if name not in self:
            raise self.error(name, "is missing")
        tensor = self.store[self.prefix + name]
        if dtype_name(tensor.dtype) == "float8_e8m0fnu":
            tensor = powers_of_two(tensor.view(torch.uint8))
        if tensor.dtype in FP4_PAIRS:
            tensor = tensor.view(torch.uint8)
        if dtypes == EXPONENTS and tensor.dtype == torch.float32:  # As a file's own F8_E8M0 is read.
            exponents = _exponents_of(tensor)
            tensor = exponents if powers_of_two(exponents).allclose(tensor, 0, 0, equal_nan=True) else tensor
        cause = f"the config ({why})" if why else "the config"
        if dtype_name(tensor.dtype) not in dtypes:
            raise self.error(name, f"is {tensor.dtype}, but {cause} calls for torch.{' or torch.'.join(dtypes)}")
        if shape is not None and tensor.shape != shape:
            # Tools differ on whether they write dimensions of size 1.
            if tensor.squeeze().shape != tuple(size for size in shape if size != 1):
                raise self.error(name, f"has the shape {list(tensor.shape)}, but {cause} calls for {list(shape)}")
            tensor = tensor.reshape(shape)
        return tensor.to(self.device)

    def read_float(self, name: str, shape: tuple[int, ...] | None) -> Tensor:
        return self.read(name, FLOATS, shape)

    def as_scale(self, name: str, values: Tensor, problem: str = "holds NaN or infinity") -> Tensor:
        scale = values if values.element_size() == 2 else values.float()
        if not scale.isfinite().all():
            raise self.error(name, problem)
        return scale


def _split(words: Tensor, bits: int) -> Tensor:
    """The fields of integer words, lowest first, along the last dimension."""
    # Flat, because a last dimension of one element may have any stride, which `view` refuses.
    each_byte = words.contiguous().flatten().view(torch.uint8).view(*words.shape[:-1], -1)
    return torch.stack([each_byte >> shift & 2**bits - 1 for shift in range(0, 8, bits)], dim=-1).flatten(-2)


def join_fields(fields: Tensor, bits: int, word: torch.dtype) -> Tensor:
    """The inverse of `_split`. Only the lowest bits of each byte count, so they may be signed."""
    padded = torch.nn.functional.pad(fields, (0, -fields.shape[-1] % (8 * word.itemsize // bits)))
    each_byte: Tensor = padded[..., :: 8 // bits] & 2**bits - 1
    for place in range(1, 8 // bits):
        each_byte |= (padded[..., place :: 8 // bits] & 2**bits - 1) << place * bits
    return each_byte.flatten().view(word).view(*fields.shape[:-1], -1)


def _is_overwritten(words: Tensor, bits: int) -> bool:
    """AutoGPTQ stores a zero point of 0 as a -1 that fills the rest of its word. All full fields then do so."""
    is_full = _split(words.unsqueeze(-1), bits) == 2**bits - 1
    return bool(is_full[..., :-1].any() and (is_full[..., :-1] <= is_full[..., 1:]).all())


def _read_flat(tensors: LayerTensors, layer: LayerFormat, part: Stored, shape: tuple[int, ...]) -> Tensor:
    count, words = math.prod(shape), tensors.read(part.name, part.dtypes, None, layer.why).flatten()
    if len(words) != (expected := ceil_div(count * layer.bits, 8 * words.element_size())):
        raise tensors.error(part.name, f"has {len(words)} elements, but a weight of {list(shape)} calls for {expected}")
    return _in_order(_split(words, layer.bits), part)[:count].view(shape)


def _in_order(fields: Tensor, part: Stored) -> Tensor:
    return fields.unflatten(-1, (-1, len(part.fields)))[..., part.fields].flatten(-2) if part.fields else fields


def _read_part(tensors: LayerTensors, layer: LayerFormat, part: Stored, shape: tuple[int, ...]) -> Tensor:
    """With one element for each value, and N before K."""
    if part.is_flat:
        return _read_flat(tensors, layer, part, shape)
    bits = layer.bits
    tensor = tensors.read(part.name, part.dtypes, (*shape[:-2], *part.shape(shape[-2], shape[-1], bits)), layer.why)
    tensor = tensor.flatten(-2) if part.run else tensor.mT if part.axes == "kn" else tensor
    if not part.packed:
        return tensor.view(torch.uint8) + part.bias if part.bias else tensor
    axis = -2 if part.packed == "n" else -1
    words = tensor.movedim(axis, -1)
    if part.may_be_overwritten and _is_overwritten(words, bits):
        raise tensors.error(part.name, "lacks zero points: AutoGPTQ wrote over those that follow one of 0")
    if part.bias:
        words = words + sum(part.bias << shift for shift in range(0, 8 * words.element_size(), bits))
    return _in_order(_split(words, bits), part)[..., : shape[axis]].movedim(-1, axis)


def _unless_neutral(tensors: LayerTensors, part: Stored, values: Tensor, neutral: Tensor | int) -> Tensor | None:
    if (values == neutral).all():
        return None
    if part.ruled_out:
        raise tensors.error(part.name, part.ruled_out)
    return values


def _read_zero(tensors: LayerTensors, layer: LayerFormat, blocks: tuple[int, ...]) -> Tensor | None:
    if (part := layer.zero) is None or layer.weight.zero is None:
        return None
    zero, bits = _read_part(tensors, layer, part, blocks), int(layer.weight.zero.dtype[1:])
    if int(zero.max()) >> bits:
        raise tensors.error(part.name, f"holds a value that needs more than {bits} bits")
    return zero if layer.is_verbatim else _unless_neutral(tensors, part, zero, 2 ** (bits - 1))


def _read_order(tensors: LayerTensors, layer: LayerFormat, shape: tuple[int, ...]) -> Tensor | None:
    if (part := layer.order or layer.groups) is None or (part.is_optional and part.name not in tensors):
        return None
    values, size = _read_part(tensors, layer, part, shape), layer.block[1] or shape[-1]
    (ascending, order), natural = values.sort(stable=True), torch.arange(shape[-1], device=values.device)
    if layer.order:
        if (ascending != natural).any():
            raise tensors.error(part.name, "is not a permutation of the columns")
        return values
    if (ascending != natural // size).any():
        raise tensors.error(part.name, f"does not give each group {size} columns, as group_size calls for")
    return _unless_neutral(tensors, part, order.int(), natural)


def _fp4_scale(tensors: LayerTensors, layer: LayerFormat, scale: Tensor) -> Tensor:
    """It stays a byte. Both types have a code for NaN, which MX defines as the value of its block."""
    codes = scale.view(torch.uint8)
    if ((codes | 0x80 if layer.scale_type == E4M3 else codes) == 0xFF).any():
        where = tensors.describe(tensors.prefix + layer.scale.name)
        warnings.warn(f"{where} holds NaN, and so will the results of those rows", stacklevel=1)
    return codes.view(TORCH_DTYPES[layer.scale_type]) if layer.scale_type in TORCH_DTYPES else powers_of_two(codes)


def _read_global_scale(tensors: LayerTensors, layer: LayerFormat, part: Stored, shape: tuple[int, ...]) -> Tensor:
    scale = tensors.as_scale(part.name, _read_part(tensors, layer, part, shape)).float()
    if part.is_inverse and not scale.all():
        raise tensors.error(part.name, "holds 0, but it is a divisor")
    return scale


def _decoded_scales(tensors: LayerTensors, coded: CodedScales, codes: Tensor) -> Tensor:
    table = tensors.as_scale(coded.table, tensors.read_float(coded.table, (256,))).float()
    scale = tensors.as_scale(coded.scale, tensors.read_float(coded.scale, (ceil_div(len(codes), coded.block),)))
    return table[codes.int()] * scale[torch.arange(len(codes), device=codes.device) // coded.block] + coded.offset


def _read_flat_scale(tensors: LayerTensors, layer: LayerFormat, blocks: tuple[int, ...]) -> Tensor:
    groups, copies = math.prod(blocks), layer.flat_block // layer.block[1]
    scale = tensors.read(layer.scale.name, layer.scale.dtypes, (ceil_div(groups, copies),), layer.why)
    scale = _decoded_scales(tensors, layer.coded_scales, scale) if layer.coded_scales else scale
    return scale[torch.arange(groups, device=scale.device) // copies]


def _read_table(tensors: LayerTensors, layer: LayerFormat) -> tuple[float, ...] | None:
    table = tables.OF_CODES.get(layer.weight.codes)
    if table and layer.table and layer.table in tensors:
        found = tensors.read_float(layer.table, (len(table),))
        if not found.allclose(found.new_tensor(table)):
            raise tensors.error(layer.table, f"is {found.tolist()}, but such codes stand for {list(table)}")
    return table


def _read_scale(tensors: LayerTensors, layer: LayerFormat, blocks: tuple[int, ...]) -> Tensor:
    name = layer.scale.name
    if layer.flat_block:
        scale = _read_flat_scale(tensors, layer, blocks).view(blocks)
    else:
        scale = _read_part(tensors, layer, layer.scale, blocks).reshape(blocks)
    if layer.weight.codes == E2M1 and scale.element_size() == 1:
        return _fp4_scale(tensors, layer, scale)
    scale = powers_of_two(scale) if layer.scale_type == E8M0 else tensors.as_scale(name, scale)
    scale = 1 / scale.float() if layer.scale.is_inverse else scale
    scale = scale.float() / layer.scale.of_code if layer.scale.of_code != 1 else scale
    return tensors.as_scale(name, scale, "gives a scale that is NaN or infinite")


def _in_own_blocks(weight: Quantized, uncut: int) -> Quantized:
    """From the blocks that a format can hold to those that a layer is to have."""
    height, width = block_of(weight)
    if height == 0:  # Each row gets a copy of the one scale, so that the layer can merge with others.
        return with_blocks(weight, (1, width), lambda values: values.repeat(weight.shape[-2], 1))
    if 0 < width < uncut and uncut % width == 0:
        count = uncut // width
        if all(values is None or repeats(values, count, dim=-1) for values in (weight.scale, weight.zero)):
            return with_blocks(weight, (height, uncut), lambda values: values[:, ::count])
    return weight


def read(tensors: LayerTensors, layer: LayerFormat, shape: tuple[int, ...]) -> LinearParams:
    """`shape` is the weight's."""
    blocks = (*shape[:-2], *(ceil_div(size, step or size) for size, step in zip(shape[-2:], layer.block, strict=True)))
    codes = _read_part(tensors, layer, layer.codes, shape)
    if not layer.codes.packed and layer.bits < 8 and int(codes.max()) >> layer.bits:
        raise tensors.error(layer.codes.name, f"holds a value that needs more than {layer.bits} bits")
    for name, expected in layer.constants.items():
        if name in tensors and (found := tensors.read(name, WORDS, (len(expected),)).tolist()) != expected:
            raise tensors.error(name, f"is {found}, but the config calls for {expected}")
    zero = _read_zero(tensors, layer, blocks)
    order, scale = _read_order(tensors, layer, shape), _read_scale(tensors, layer, blocks)
    if is_integer(layer.weight.codes) and zero is None:  # Signed, so that no kernel reads a zero point for them.
        codes = (codes - 2 ** (layer.bits - 1)).view(torch.int8)
    weight = Quantized(codes, scale, zero=zero, block=layer.block, order=order, bits=4 if layer.bits == 4 else None)
    weight = replace(weight, table=_read_table(tensors, layer))
    if part := layer.global_scale:
        second = _read_global_scale(tensors, layer, part, shape)
        weight = replace(weight, global_scale=second, global_scale_divides=part.is_inverse)
    bias, input_scale = tensors.read_float("bias", shape[:-1]) if layer.has_bias else None, None
    if part := layer.input_scale:
        input_scale = tensors.as_scale(part.name, tensors.read(part.name, part.dtypes, (), "a static scale"))
        input_scale = input_scale if layer.is_verbatim else input_scale.float()
    weight = _in_own_blocks(weight, layer.uncut_group)
    return LinearParams(weight, bias, layer.input_block, input_scale, layer.input_codes)


def _global_scale_for(weight: Quantized, part: Stored | None) -> Tensor | None:
    values = by_row(weight).global_scale
    if values is None or part is None:
        assert values is None and part is None
        return None
    assert part.is_inverse == weight.global_scale_divides and (part.axes == "n" or repeats(values, len(values), dim=0))
    return values if part.axes == "n" else values[0]


def write(params: LinearParams, layer: LayerFormat, device: torch.device | str) -> dict[str, Tensor]:
    """What `read` reads, for the formats that fusemm writes. Copies, since safetensors refuses views."""
    assert not (layer.scale.is_inverse or layer.scale.of_code != 1 or layer.flat_block)
    weight = with_zero(params.weight)

    def spread(values: Tensor) -> Tensor:
        for dim, size, old, new in zip((-2, -1), weight.shape[-2:], block_of(weight), layer.block, strict=True):
            values = values.index_select(dim, torch.arange(0, size, new or size, device=values.device) // (old or size))
        return values

    weight = with_blocks(weight, layer.block, spread)
    tensors = {name: torch.tensor(numbers) for name, numbers in layer.constants.items()}
    scale, second = weight.scale, _global_scale_for(weight, layer.global_scale)
    if layer.scale_type == E8M0:  # Where PyTorch has no such type, they are the exponents of float32.
        scale = (scale if scale.element_size() == 1 else _exponents_of(scale)).view(torch.uint8)
    parts = layer.codes, layer.scale, layer.zero, layer.order, Stored("bias"), layer.input_scale, layer.global_scale
    values = weight.codes, scale, weight.zero, weight.order, params.bias, params.input_scale, second
    for part, tensor in zip(parts, values, strict=True):
        if part is None or tensor is None:
            continue
        assert not ((part.bias and part.packed) or part.fields or part.run or part.axes == "kn")
        if part.bias:
            tensor = (tensor - part.bias).view(torch.int8)
        if part.packed:
            axis = -2 if part.packed == "n" else -1
            tensor = join_fields(tensor.movedim(axis, -1), layer.bits, getattr(torch, part.dtypes[0])).movedim(-1, axis)
        tensors[part.name] = tensor.reshape(1) if part.axes == "1" else tensor
    return {name: each.to(device, memory_format=torch.contiguous_format, copy=True) for name, each in tensors.items()}


def read_state(state: Mapping[str, Tensor], prefix: str, shape: tuple[int, ...], device: torch.device) -> LinearParams:
    tensors = LayerTensors(state, prefix, device)
    return read(tensors, saved.Saved.layer(Site(tensors, shape)), shape)


def write_state(params: LinearParams) -> dict[str, Tensor]:
    weight, bias, input_block, input_scale, input_codes = params
    optional = zip(saved.OPTIONAL, (weight.zero, weight.order, bias, input_scale, weight.global_scale), strict=True)
    has = [name for name, tensor in optional if tensor is not None] + ["divides"] * weight.global_scale_divides
    layer = saved.layer_format(stored_codes(weight), block_of(weight), input_block, input_codes, has)
    return write(params, layer, weight.device)
