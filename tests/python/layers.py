"""Operands in every format, and what plain PyTorch makes of them in float64."""

import dataclasses

import fusemm.torch as ft
import torch
import torch.nn.functional as F

E4M3 = torch.float8_e4m3fn
ROWS, BLOCKS, TILES = (ft.Quantization(block=block) for block in [(1, 0), (1, 128), (128, 128)])
# Of the relative error in the Euclidean norm. One rounding to bfloat16 alone gives up to 0.4%.
TOLERANCE = {torch.bfloat16: 6e-3, torch.float16: 1.5e-3, torch.float32: 1e-3}
ACTIVATIONS = {
    None: lambda y: y,
    "relu": F.relu,
    "relu2": lambda y: F.relu(y) ** 2,
    "gelu": F.gelu,
    "gelu_tanh": lambda y: F.gelu(y, approximate="tanh"),
    "silu": F.silu,
}


def randn(*shape, device="cpu", dtype=torch.bfloat16):
    return torch.randn(shape).to(device, dtype)


def same(x):
    return x


def _with_order(weight):
    order = torch.randperm(weight.shape[-1]).to(weight.device, torch.int32)
    quantized = ft.quantize_int4(weight[..., order], group_size=64, symmetric=False)
    return dataclasses.replace(quantized, codes=quantized.codes[..., order.argsort()], order=order)


def _with_offset(weight):
    quantized = ft.quantize_int4(weight, group_size=32)
    return dataclasses.replace(quantized, offset=quantized.scale / 2)


def _with_one_zero(weight):
    quantized = ft.quantize_int4(weight)
    eight = torch.tensor(8, dtype=torch.uint8, device=weight.device)
    return dataclasses.replace(quantized, codes=(quantized.codes + 8).to(torch.uint8), zero=eight)


def _with_bf16_scales(weight):
    quantized = ft.quantize_tensor(weight, TILES)
    return dataclasses.replace(quantized, scale=quantized.scale.bfloat16())


def _in_table(table, size, scales, **more):
    """Random codes in the place of a weight's, under `scales(shape)`."""

    def make(weight):
        codes = torch.randint(16, weight.shape, dtype=torch.uint8)
        scale = scales((*weight.shape[:-1], -(-weight.shape[-1] // size)))
        return ft.Quantized(codes, scale, block=(1, size), bits=4, table=table, **more).to(weight.device)

    return make


def _exponents(shape):
    return torch.randint(120, 123, shape, dtype=torch.uint8).view(torch.float8_e8m0fnu)


def _fp8_scales(shape):
    return (torch.rand(shape) * 448).to(E4M3)


def _static(x):
    return ft.quantize_tensor(x, ft.Quantization(scale=torch.tensor(0.02, device=x.device)))


def _quantizer(quantization):
    return lambda x: ft.quantize_tensor(x, quantization)


_INT8_ROWS = _quantizer(ft.Quantization(torch.int8, block=(1, 0)))

# name: (how x is made from bfloat16, how the weight is)
FORMATS = {
    "bf16": (same, same),
    "f16": (torch.Tensor.half, torch.Tensor.half),
    "fp8": (ft.quantize_tensor, ft.quantize_tensor),
    "fp8-static": (_static, _quantizer(ROWS)),
    "fp8-rows": (_quantizer(ROWS), _quantizer(ROWS)),
    "fp8-blocks": (_quantizer(BLOCKS), _quantizer(TILES)),
    "fp8-blocks-bf16-scales": (_quantizer(BLOCKS), _with_bf16_scales),
    "fp8-weight-only": (same, _quantizer(ROWS)),
    "int8": (_INT8_ROWS, _INT8_ROWS),
    "int4": (same, ft.quantize_int4),
    "int4-f16-zero": (torch.Tensor.half, lambda w: ft.quantize_int4(w.half(), group_size=64, symmetric=False)),
    "int4-one-zero": (same, _with_one_zero),
    "int4-order": (same, _with_order),
    "int4-offset": (same, _with_offset),
    "int4-fp8": (_quantizer(ROWS), ft.quantize_int4),
    "int4-fp8-order": (_quantizer(ROWS), _with_order),
    "mxfp4": (same, _in_table(ft.E2M1, 32, _exponents)),
    "nvfp4": (same, _in_table(ft.E2M1, 16, _fp8_scales, global_scale=torch.tensor(1e-4))),
    "nf4": (same, _in_table(ft.NF4, 64, lambda shape: torch.rand(shape) / 5)),
}


def operands(name, x_shape, weight_shape, device="cpu"):
    make_x, make_weight = FORMATS[name]
    return make_x(randn(*x_shape, device=device)), make_weight(randn(*weight_shape, device=device) / 16)


def dtype_of(x):
    return x.codes.dtype if isinstance(x, ft.Quantized) else x.dtype


def exact(x):
    return x.dequantize(torch.float64) if isinstance(x, ft.Quantized) else x.double()


def finish(y, activation=None, gate=None):
    if gate is None:
        return ACTIVATIONS[activation](y)
    first, second = y.chunk(2, -1) if gate == "halves" else (y[..., 0::2], y[..., 1::2])
    return ACTIVATIONS[activation](first) * second


def assert_close(got, want, tolerance=None):
    """In norm, and each element as `fusemm run --check` bounds it, since a norm hides a few wrong ones."""
    tolerance = tolerance or TOLERANCE[got.dtype]
    got, want = exact(got), want.double()
    root_mean_square = want.norm().item() / max(want.numel(), 1) ** 0.5
    torch.testing.assert_close(got, want, rtol=6 * tolerance, atol=6 * tolerance * root_mean_square)
    assert (got - want).norm() <= tolerance * want.norm()


def assert_same_bits(got, want):
    if isinstance(want, ft.Quantized):
        assert (got.block, got.bits) == (want.block, want.bits)
        assert (got.table, got.global_scale_divides) == (want.table, want.global_scale_divides)
        for part in "codes", "scale", "zero", "offset", "order", "global_scale":
            assert_same_bits(getattr(got, part), getattr(want, part))
    elif want is None:
        assert got is None
    else:
        assert (got.dtype, got.shape, got.device) == (want.dtype, want.shape, want.device)
        assert torch.equal(*(t.flatten().contiguous().view(torch.uint8) for t in (got, want)))


def kernels_of(function, *arguments):
    function(*arguments)
    torch.cuda.synchronize()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        function(*arguments)
        torch.cuda.synchronize()
    return [event.name for event in profile.events() if event.device_type == torch.autograd.DeviceType.CUDA]
