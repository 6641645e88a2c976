"""Weights in the form that the kernels read: bytes, and a line of text that describes them to the operators."""

import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ... import _core, _settings
from .._runtime import DTYPES, FP4_PAIRS, TORCH_DTYPES, Trace, on_device, pack_into, stream_of, wait_for_weights
from .blocks import in_blocks
from .checks import FLOATS, require_permutation
from .quantized import NIBBLES, PARTS, Quantized, device_of, parts_of, register_pytree
from .stored import join_fields
from .tables import to_pairs

_VERSION = "fusemm-2"
_FP4 = "f4e2m1fn"
_LOGICAL_DTYPES = {**TORCH_DTYPES, **{name: dtype for dtype, name in NIBBLES.items()}, _FP4: torch.uint8}
_FIRST_PART = 7  # Among the fields of the text.
_TOKENS = 16  # Any count gives the same packing.


def _sizes(text: str) -> tuple[int, ...]:
    return tuple(int(size) for size in text.split(",") if size)


class Packing(NamedTuple):
    """All that the program which packs a weight depends on, and that program's digest."""

    gate: str | None
    block: tuple[int, ...] | None
    input_dtype: str
    digest: str
    parts: tuple[tuple[str, str, tuple[int, ...]], ...]  # Name, stored type and shape. The codes come first.
    table: tuple[float, ...] | None = None
    global_scale_divides: bool = False

    def __str__(self) -> str:
        block, table = (",".join(map(str, numbers or ())) for numbers in (self.block, self.table))
        divides = "divides" if self.global_scale_divides else ""
        parts = (f"{name}:{dtype}:{','.join(map(str, shape))}" for name, dtype, shape in self.parts)
        return ";".join([_VERSION, self.gate or "", block, self.input_dtype, self.digest, table, divides, *parts])

    def declare(self, trace: Trace, name: str, data: Tensor | None) -> _core.Value | _core.QuantizedValue:
        """The weight in a graph, which reads it from `data`."""
        trace.start_weight(data)
        parts = {part: trace.constant(dtype, shape, f"{name}.{part}") for part, dtype, shape in self.parts}
        return in_blocks(name, parts, self.block, True, self.table, self.global_scale_divides)

    def check(self, name: str, data: Tensor, wanted: _core.WeightSpec) -> None:
        if (size := wanted.packed_bytes) == 0:
            return
        if wanted.packing != self.digest:
            raise ValueError(
                f"{name} was packed for x of {TORCH_DTYPES[self.input_dtype]}, and this call reads another layout. "
                "Pack it with the input_dtype of x, on this device and under the same options; "
                "PackedWeight.to moves one"
            )
        if data.dtype != torch.uint8 or data.shape != (size,) or not data.is_contiguous():
            raise ValueError(f"{name}.data must be the {size} contiguous bytes that pack returned")


@functools.lru_cache(maxsize=1024)
def parse(text: str, name: str = "weight") -> Packing:
    try:
        version, gate, block, input_dtype, digest, table, divides, *rest = text.split(";")
        parts = tuple((part, dtype, _sizes(shape)) for part, dtype, shape in (each.split(":") for each in rest))
        names = [part for part, _, _ in parts]
        if version == _VERSION and names[:1] == ["codes"] and names == [part for part in PARTS if part in names]:
            values = tuple(map(float, table.split(","))) if table else None
            return Packing(gate or None, _sizes(block) or None, input_dtype, digest, parts, values, bool(divides))
    except ValueError:
        pass
    raise ValueError(f"{name}.format is not that of a weight that this release has packed: {text!r}")


def matmul_of(packing: Packing, device: torch.device) -> Trace:
    """The smallest graph that reads such a weight. It prepares the weight as every other graph does."""
    *experts, _, k = packing.parts[0][2]
    trace = Trace(device)
    weight = packing.declare(trace, "weight", None)
    counts = trace.graph.parameter("s32", experts) if experts else None
    y = _core.project(trace.graph.parameter(packing.input_dtype, [_TOKENS, k]), weight, counts)
    y = _core.glu(y, "none", packing.gate == "interleaved") if packing.gate else y
    trace.graph.output(_core.convert(y, packing.input_dtype if TORCH_DTYPES[packing.input_dtype] in FLOATS else "bf16"))
    return trace


@functools.lru_cache(maxsize=256)
def _program(text: str, device: torch.device, settings: _settings.Settings) -> _core.Program:
    """By the text of a `Packing`, which tells a table's -0 from 0."""
    try:
        trace = matmul_of(parse(text), device)
    except (ValueError, _core.Error) as error:
        raise ValueError(f"pack: {error}") from None
    with on_device(device):
        return _core.compile(trace.graph, trace.options(strict=False))


def _stored(name: str, tensor: Tensor, has_nibbles: bool) -> tuple[str, Tensor]:
    """A part as the library reads it, with its type. 4-bit codes are two to a byte."""
    if tensor.dtype in FP4_PAIRS:
        return _FP4, tensor.view(torch.uint8)
    if not (has_nibbles and tensor.dtype in NIBBLES):
        return DTYPES[tensor.dtype], tensor
    least, most = map(int, _core.TYPES[NIBBLES[tensor.dtype]][1:])
    if tensor.numel() > 0:
        low, high = map(int, tensor.aminmax())
        if low < least or high > most:
            if name == "zero":  # GPTQ's first format can hold a zero point of 16.
                return _stored(name, tensor, has_nibbles=False)
            raise ValueError(f"pack: weight.codes go from {low} to {high}, but 4 bits hold only {least} to {most}")
    return NIBBLES[tensor.dtype], join_fields(tensor.reshape(-1).view(torch.uint8), 4, torch.uint8)


@dataclass(eq=False)
class PackedWeight:
    """What `pack` returns: one copy of a weight, for every token count and epilogue.

    Both fields are private to one release and one kind of device, so save what `unpack` returns instead. A module may
    keep `data` as a buffer and make the pair again on each call. Do not write to it.
    """

    data: Tensor
    format: str

    # These two do not call `parse`, so that Dynamo can trace them.
    @property
    def shape(self) -> torch.Size:
        return torch.Size([int(size) for size in self.format.split(";")[_FIRST_PART].split(":")[2].split(",")])

    @property
    def gate(self) -> str | None:
        return self.format.split(";")[1] or None

    @property
    def device(self) -> torch.device:
        return self.data.device

    def unpack(self) -> Tensor | Quantized:
        """What was packed, bit for bit but for NaNs, on the same device."""
        packing, device = parse(self.format), self.device
        program = _program(str(packing._replace(digest="")), device, _settings.current())
        packing.check("weight", self.data, program.weights[0])
        tensors: dict[str, Any] = {}
        for index, (name, dtype, shape) in enumerate(packing.parts):
            with on_device(device):
                part = program.unpack(self.data.data_ptr(), index, stream_of(device))
            elements = torch.frombuffer(part, dtype=torch.uint8) if part else torch.empty(0, dtype=torch.uint8)
            tensors[name] = elements.to(device, copy=True).view(_LOGICAL_DTYPES[dtype]).view(shape)
        if "scale" not in tensors:
            codes: Tensor = tensors["codes"]
            return codes
        block = (packing.block[0], packing.block[1]) if packing.block else None
        if (stored := packing.parts[0][1]) == _FP4:
            tensors["codes"] = to_pairs(tensors["codes"], *FP4_PAIRS)
        bits, divides = 4 if stored in NIBBLES.values() else None, packing.global_scale_divides
        return Quantized(**tensors, block=block, bits=bits, table=packing.table, global_scale_divides=divides)

    def to(self, device: torch.device | str | int) -> "PackedWeight":
        """Packs the weight anew for another device."""
        if (target := device_of(device)) == self.device:
            return self
        return pack_checked(self.unpack().to(target), parse(self.format).input_dtype, self.gate)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Ends a copy or an unpickling."""
        vars(self).update(state)
        wait_for_weights(self.data)


register_pytree(PackedWeight, ("data",))


def pack_checked(weight: Tensor | Quantized, input_dtype: str, gate: str | None) -> PackedWeight:
    device, parts = weight.device, parts_of(weight)
    if device.type not in ("cpu", "cuda"):
        raise ValueError(f"pack: weight is on the {device.type} device, but only the CPU and CUDA devices can pack")
    with on_device(device):
        if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            raise _core.Error("pack: the stream is being captured; pack the weights before the capture begins")
        require_permutation("pack: weight.order", parts.get("order"), may_wait=True)
    has_nibbles = isinstance(weight, Quantized) and (weight.bits == 4 or weight.table is not None)
    stored = {name: _stored(name, tensor, has_nibbles) for name, tensor in parts.items()}
    shapes = {name: tuple(tensor.shape) for name, tensor in parts.items()} | {"codes": tuple(weight.shape)}
    types = tuple((name, dtype, shapes[name]) for name, (dtype, _) in stored.items())
    packing = Packing(gate, None, input_dtype, "", types)
    if isinstance(weight, Quantized):
        block, table = weight.block and tuple(weight.block), weight.table and tuple(map(float, weight.table))
        packing = packing._replace(block=block, table=table, global_scale_divides=weight.global_scale_divides)
    program = _program(str(packing), device, _settings.current())
    data = torch.empty(program.packed_bytes, dtype=torch.uint8, device=device)
    pack_into(data, program, [tensor for _, tensor in stored.values()])
    return PackedWeight(data, str(packing._replace(digest=program.packing)))
