"""The back end fuses packed weights, norms, RoPE and argmax as the planner sees fit."""

import fusemm
import fusemm.torch as ft
import pytest
import torch
import torch.nn.functional as F
from compiling import assert_near, compiled
from layers import BLOCKS, assert_close, assert_same_bits, randn
from torch import nn

pytestmark = pytest.mark.usefixtures("fresh_dynamo")
BF16 = torch.bfloat16
WIDTH, HEAD = 256, 128


def linear(rows, scheme, device):
    layers = nn.Sequential(nn.Linear(WIDTH, rows, device=device, dtype=BF16))
    return (layers if scheme is None else ft.quantize(layers, scheme, progress=False))[0]


def spelled_norm(x, weight):
    wide = x.float()
    return weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


def by_halves(x, cos, sin):
    first, second = x.chunk(2, -1)
    return x * torch.cat([cos, cos], -1) + torch.cat([-second, first], -1) * torch.cat([sin, sin], -1)


def interleaved(x, cos, sin):
    even, odd = x[..., 0::2], x[..., 1::2]
    return torch.stack([even * cos - odd * sin, odd * cos + even * sin], -1).flatten(-2)


def plan_of(model, *inputs):
    explanation = fusemm.explain(model, *inputs, target="sm_90")
    return [step["kind"] for step in explanation.steps], [line.split()[0] for line in explanation.outside]


def test_a_packed_weight_takes_an_epilogue(device):
    layer, (x, residual) = linear(WIDTH, "int4", device), randn(2, 2, 80, WIDTH, device=device)

    def model(x, residual):
        return F.gelu(layer(x) * 2) + residual

    assert plan_of(model, x, residual) == (["matmul"], [])
    ours = compiled(model, strict=True, dynamic=True, pack=True, fallback="inductor", **{"cpp.vec_isa_ok": False})
    for count in 3, 5:
        inputs = x[:, :count].clone(), residual[:, :count].clone()
        assert_near(ours(*inputs), model(*inputs))


def test_an_epilogue_quantizes_for_the_next_packed_weight(device):
    first, second = (linear(WIDTH, "fp8-block", device) for _ in range(2))

    def model(x):
        return second(first(x).relu())

    x = randn(160, WIDTH, device=device)
    assert plan_of(model, x) == (["map", "matmul", "matmul"], [])
    assert_close(compiled(model)(x[:4]), model(x[:4]), 0.04)


def test_a_packed_weight_is_never_read_in_another_layout(device):
    both, gate, up = (linear(rows, "int4", device) for rows in (2 * WIDTH, WIDTH, WIDTH))

    def model(x):
        first, second = both(x).chunk(2, -1)
        return F.silu(first) * second, F.silu(gate(x)) * up(x)

    x = randn(3, WIDTH, device=device)
    assert_near(compiled(model)(x), model(x))


def test_operators_with_nothing_to_fuse_stay_as_they_are(device):
    weight, x = ft.pack(ft.quantize_int4(randn(WIDTH, WIDTH, device=device))), randn(3, WIDTH, device=device)

    def model(x):
        quantized, stream = ft.rms_norm(x, residual=x, quantize=BLOCKS)
        return quantized.codes, quantized.scale, stream, ft.linear(x, weight).T

    for ours, theirs in zip(compiled(model, strict=True)(x), model(x), strict=True):
        assert_same_bits(ours, theirs)


NORMS = {
    "spelled": lambda x, residual, gain: (spelled_norm(h := x + residual, gain), h),
    "functional": lambda x, residual, gain: (F.rms_norm(h := x + residual, [WIDTH], 1 + gain, 1e-6), h),
    "operator": lambda x, residual, gain: ft.rms_norm(x, gain, residual=residual),
}


@pytest.mark.parametrize(("spelling", "scheme"), [("spelled", None), ("functional", "int4"), ("operator", "fp8")])
def test_a_residual_and_a_norm_are_a_prologue(spelling, scheme, device):
    layer, gain = linear(WIDTH, scheme, device), randn(WIDTH, device=device)

    def model(x, residual):
        normed, stream = NORMS[spelling](x, residual, gain)
        return layer(normed), stream

    x, residual = randn(2, 4, WIDTH, device=device)
    for ours, theirs in zip(compiled(model)(x, residual), model(x, residual), strict=True):
        assert_close(ours, theirs, 0.04 if scheme == "fp8" else 0.02)
    assert plan_of(model, x, residual) == (["matmul"], [])


def test_a_residual_belongs_to_the_matmul_before_it(device):
    layers, gain = [linear(WIDTH, "int4", device) for _ in range(3)], randn(WIDTH, device=device)

    def model(x):
        for layer in layers:
            x = x + layer(spelled_norm(x, gain))
        return x

    x = randn(4, WIDTH, device=device)
    assert_near(compiled(model)(x), model(x))
    assert plan_of(model, x) == (["matmul"] * 3, [])


def test_a_residual_that_leaves_and_comes_back_makes_no_cycle():
    def model(x, w):
        stream = x + x.flip(0)
        return spelled_norm(stream, w[0]) @ w + stream.cumsum(0), stream

    x, w = randn(4, WIDTH), randn(WIDTH, WIDTH) / 16
    assert_near(compiled(model)(x, w), model(x, w))


@pytest.mark.parametrize(("rotate", "scheme"), [(by_halves, "int4"), (interleaved, None)])
def test_head_norms_and_rope_are_an_epilogue(rotate, scheme, device):
    layer, gain = linear(4 * HEAD, scheme, device), randn(HEAD, device=device)

    def model(x, angles):
        q, k, v = layer(x).unflatten(-1, (-1, HEAD)).split([2, 1, 1], -2)
        cos, sin = angles.cos().to(x.dtype)[:, None], angles.sin().to(x.dtype)[:, None]
        return rotate(spelled_norm(q, gain), cos, sin), rotate(spelled_norm(k, gain), cos, sin), v

    inputs = randn(4, WIDTH, device=device), torch.rand(4, HEAD // 2, device=device) * 7
    assert_near(compiled(model)(*inputs), model(*inputs))
    assert plan_of(model, *inputs) == (["matmul"], [])


def test_argmax_is_an_epilogue(device):
    weight = torch.randint(-8, 9, (1000, WIDTH), device=device).to(BF16)
    x = weight[[999, 0, 412]]

    def model(x):
        return F.linear(x, weight).argmax(-1)

    assert_same_bits(compiled(model)(x), model(x))
    assert plan_of(model, x) == (["matmul"], [])
