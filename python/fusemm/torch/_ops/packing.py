"""Between a weight's logical form and its packed one."""

import dataclasses
import functools
from typing import Any

import torch
from torch import Tensor

from ... import _core, _settings
from .._runtime import DTYPES, TORCH_DTYPES, Trace, on_device, stream_of
from .._tensors import format as _format
from .._tensors.checks import CODES, FLOATS, expect_choice, expect_dtype, expect_shape
from .._tensors.format import Format, Part
from .._tensors.packed import PackedWeight
from .._tensors.quantized import Quantized
from .._tensors.values import require_permutation
from .matmul import GATES, Gate, Linear
from .operands import Operand, check_packing, flat_operand, flat_output
from .operators import Arguments, Result, Signature

_NIBBLES = {torch.int8: ("s4", -8, 7), torch.uint8: ("u4", 0, 15)}
_LOGICAL_DTYPES = {**TORCH_DTYPES, "s4": torch.int8, "u4": torch.uint8}
_TOKENS = 16  # Any count gives the same packing.


@dataclasses.dataclass
class _Pack(Arguments):
    weight: Operand
    bits: int | None = dataclasses.field(metadata={"name": "weight.bits"})
    input_dtype: torch.dtype
    gate: str | None

    def results(self) -> list[Result]:
        if self.weight.format is not None:
            raise TypeError("weight is packed already")
        self.weight.check("weight", is_weight=True)
        expect_shape("weight", self.weight.shape, ["N", "K"] if len(self.weight.shape) < 3 else ["G", "N", "K"])
        expect_choice("weight.bits", self.bits, (None, 4, 8))
        if self.bits == 4:
            expect_dtype("weight.codes", self.weight.data, _NIBBLES)
        expect_dtype("input_dtype", self.input_dtype, (*FLOATS, *CODES))
        expect_choice("gate", self.gate, GATES)
        if self.gate and self.weight.shape[-2] % 2 != 0:
            raise ValueError(f"weight has {self.weight.shape[-2]} rows, but gate needs an even number")
        if self.weight.data.is_meta:
            raise ValueError("weight is on the meta device, and so has nothing to pack")
        return []


_PACK = Signature("pack", _Pack)
_LINEAR = Signature("pack", Linear)


def layer_of(packing: Format, device: torch.device) -> Trace:
    """The plainest layer that uses such a weight. Its prepare steps are those of every other."""
    *experts, _, depth = packing.parts[0].shape
    x = torch.empty(_TOKENS, depth, dtype=TORCH_DTYPES[packing.input_dtype], device="meta")
    counts = torch.empty(experts, dtype=torch.int32, device="meta") if experts else None
    weight = PackedWeight(x, str(packing))
    flat = *flat_operand(x), *flat_operand(weight), counts, None, None, None, None, "precise", *flat_output(None, None)
    trace = Trace(device)
    trace.graph.output(_LINEAR.build(trace, *flat)[0])
    return trace


@functools.lru_cache(maxsize=256)
def _program(packing: Format, device: torch.device, settings: _settings.Settings) -> _core.Program:
    trace = layer_of(packing, device)
    with on_device(device):
        return _core.compile(trace.graph, trace.options(strict=False))


def _stored(name: str, tensor: Tensor, has_nibbles: bool) -> tuple[Part, Tensor]:
    """A part as the library reads it: dense, aligned, and with 4-bit codes two to a byte."""
    shape = tuple(tensor.shape)
    if not (has_nibbles and tensor.dtype in _NIBBLES):
        dense = tensor.detach().resolve_neg().contiguous()
        is_usable = type(dense) is Tensor and dense.data_ptr() % 16 == 0  # A quantized layer's weight has no address.
        return Part(name, DTYPES[tensor.dtype], shape), dense if is_usable else dense.clone()
    dtype, least, most = _NIBBLES[tensor.dtype]
    if tensor.numel() > 0:
        low, high = map(int, tensor.aminmax())
        if low < least or high > most:
            if name == "zero":  # GPTQ's first format can hold a zero point of 16.
                return _stored(name, tensor, has_nibbles=False)
            raise ValueError(f"pack: weight.codes go from {low} to {high}, but 4 bits hold only {least} to {most}")
    flat = tensor.reshape(-1).view(torch.uint8)
    pairs = flat[0::2] & 15
    pairs[: flat.numel() // 2] |= flat[1::2] << 4
    return Part(name, dtype, shape), pairs


def pack(
    weight: Tensor | Quantized, *, input_dtype: torch.dtype = torch.bfloat16, gate: Gate | None = None
) -> PackedWeight:
    """Copies a weight into the form that the kernels of its device read. It waits for the current stream.

    Args:
        weight: `[N, K]` for `linear`, or `[G, N, K]` for `grouped_linear` and `expert_layer`.
        input_dtype: That of the `x`, or of the codes of the `x`, that it will meet. The layout of 4-bit codes differs
            between 8-bit and 16-bit inputs.
        gate: As for `linear`, which then always gates.
    """
    bits = weight.bits if isinstance(weight, Quantized) else None
    flat: Any = flat_operand(weight)
    _PACK.results(*flat, bits, input_dtype, gate)
    device = weight.device
    with on_device(device):
        if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            raise _core.Error("pack: the stream is being captured; pack the weights before the capture begins")
        operand = Operand(*flat)
        require_permutation("pack: weight.order", operand.order, may_wait=True)
        named = zip(_format.PARTS, flat, strict=False)
        stored = [_stored(name, tensor, bits == 4) for name, tensor in named if tensor is not None]
        block = operand.block
        packing = Format(tuple(part for part, _ in stored), tuple(block) if block else None, gate, DTYPES[input_dtype])
        program = _program(packing, device, _settings.current())
        data = torch.empty(program.packed_bytes, dtype=torch.uint8, device=device)
        addresses = [tensor.data_ptr() for _, tensor in stored]
        others = [0] * (len(program.parameter_bytes) - len(stored))
        program.pack(addresses + others, data.data_ptr(), stream_of(device))
    return PackedWeight(data, str(dataclasses.replace(packing, digest=program.packing)))


def unpack(weight: PackedWeight) -> Tensor | Quantized:
    packing, device = _format.parse(weight.format), weight.device
    program = _program(dataclasses.replace(packing, digest=""), device, _settings.current())
    check_packing(weight.data, packing, program.packing, program.packed_bytes)
    tensors: dict[str, Any] = {}
    for index, (name, dtype, shape) in enumerate(packing.parts):
        with on_device(device):
            data = program.unpack(weight.data.data_ptr(), index, stream_of(device))
        elements = torch.frombuffer(data, dtype=torch.uint8) if data else torch.empty(0, dtype=torch.uint8)
        tensors[name] = elements.to(device, copy=True).view(_LOGICAL_DTYPES[dtype]).view(shape)
    if "scale" not in tensors:
        codes: Tensor = tensors["codes"]
        return codes
    block = (packing.block[0], packing.block[1]) if packing.block else None
    return Quantized(**tensors, block=block, bits=4 if packing.parts[0].dtype in ("s4", "u4") else None)


def move(weight: PackedWeight, device: torch.device) -> PackedWeight:
    if device == weight.device:
        return weight
    packing = _format.parse(weight.format)
    gate: Any = packing.gate
    return pack(unpack(weight).to(device), input_dtype=TORCH_DTYPES[packing.input_dtype], gate=gate)
