"""FP4, tables and global scales in `Quantized`, and the clamped SwiGLU that comes with them in gpt-oss."""

import dataclasses

import fusemm
import fusemm.torch as ft
import pytest
import torch
from fusemm.torch._tensors import slicing
from layers import E4M3, assert_close, assert_same_bits, exact, operands, randn

GPT_OSS = {"activation": "silu", "limit": 7.0, "alpha": 1.702, "beta": 1.0}


def every_code(rows, k):
    return ((torch.arange(rows)[:, None] + torch.arange(k)) % 16).to(torch.uint8)


def e2m1(codes):
    """From the bits: a sign, two of exponent with a bias of 1, and one of mantissa."""
    exponent, half = (codes >> 1 & 3).double(), (codes & 1) / 2
    return torch.where(exponent == 0, half, (1 + half) * 2 ** (exponent - 1)) * (1 - 2 * (codes >> 3).double())


def in_pairs(weight):
    pairs = (weight.codes[..., 0::2] + 16 * weight.codes[..., 1::2]).view(torch.float4_e2m1fn_x2)
    return dataclasses.replace(weight, codes=pairs, table=None, bits=None)


def forms(weight):
    return weight, ft.pack(weight), in_pairs(weight), ft.pack(in_pairs(weight))


def test_nf4_holds_quantiles_of_the_normal_distribution():
    outermost = 1 - (1 / 30 + 1 / 32) / 2
    below, above = (torch.special.ndtri(torch.linspace(0.5, outermost, count)) for count in (8, 9))
    torch.testing.assert_close(torch.tensor(ft.NF4), torch.cat([-below[1:].flip(0), above]) / above[-1])


@pytest.mark.parametrize("name", ["mxfp4", "nvfp4"])
def test_every_code_decodes_exactly_under_every_scale(name, device):
    if name == "mxfp4":  # Those whose products are normal numbers.
        size, scale = 32, torch.arange(2, 253).to(torch.uint8).view(torch.float8_e8m0fnu)
    else:
        size, scale = 16, torch.arange(127).to(torch.uint8).view(E4M3)
    codes = every_code(len(scale), size)
    want = (e2m1(codes) * scale.double()[:, None]).float().to(device)
    weight = ft.Quantized(codes, scale[:, None], block=(1, size), table=ft.E2M1).to(device)
    assert_same_bits(weight.dequantize(), want)
    assert_same_bits(in_pairs(weight).dequantize(), want)
    identity = torch.eye(size, dtype=torch.bfloat16, device=device)
    for form in forms(weight):
        assert torch.equal(ft.linear(identity, form, out_dtype=torch.float32).T, want)


def test_a_scale_of_nan_reaches_only_its_row(device):
    x, weight = operands("mxfp4", (3, 128), (64, 128), device)
    weight.scale.view(torch.uint8)[5, 2] = 255
    for form in forms(weight):
        assert torch.equal(ft.linear(x, form).isnan(), (torch.arange(64, device=device) == 5).expand(3, 64))


def test_pairs_come_back_as_pairs(device):
    weight = in_pairs(operands("nvfp4", (1, 64), (2, 32, 64), device)[1])
    assert weight.shape == ft.pack(weight).shape == (2, 32, 64)
    assert_same_bits(ft.pack(weight).unpack(), weight)


@pytest.mark.parametrize("name, bits", [("mxfp4", 4.25), ("nvfp4", 4.5), ("nf4", 4.5)])
def test_packed_weights_take_little_more_than_their_stored_bytes(name, bits, device):
    weight = dataclasses.replace(operands(name, (1, 64), (256, 2880), device)[1], bits=None)
    assert ft.pack(weight).data.numel() <= 1.03 * 256 * 2880 * bits / 8


@pytest.mark.parametrize("divides", [False, True])
@pytest.mark.parametrize("shape", [(), (1,), (3,), (3, 2), (3, 64), (3, 64, 1)])
def test_a_global_scale_serves_runs_of_rows(shape, divides, device):
    x, plain = operands("nvfp4", (6, 64), (3, 64, 64), device)
    second = (torch.rand(shape) + 0.5).to(device)
    weight = dataclasses.replace(plain, global_scale=second, global_scale_divides=divides)
    by_row = second.flatten().repeat_interleave(3 * 64 // second.numel()).view(3, 64, 1)
    scale = plain.scale.float() / by_row if divides else plain.scale.float() * by_row
    want = e2m1(plain.codes).float() * scale.repeat_interleave(16, -1)
    assert_same_bits(weight.dequantize(), want)

    packed, counts = ft.pack(weight), torch.tensor([2, 1, 3], device=device)
    assert_same_bits(packed.unpack(), weight)
    for form in weight, packed:
        got = ft.grouped_linear(x, form, counts)
        assert_close(got, torch.einsum("mk,mnk->mn", exact(x), want.double()[torch.repeat_interleave(counts)]))


def test_cutting_and_joining_keep_each_rows_global_scale(device):
    first, second = (operands("nvfp4", (1, 64), (rows, 64), device)[1] for rows in (8, 6))
    second.global_scale = torch.tensor([0.5, 3.0], device=device)
    whole, want = slicing.concatenate([first, second]), torch.cat([first.dequantize(), second.dequantize()])
    assert_same_bits(whole.dequantize(), want)
    assert_same_bits(slicing.take_rows(whole, range(7, 12)).dequantize(), want[7:12])
    part = slicing.take_columns(whole, range(20, 48)).dequantize()
    assert torch.equal(part, torch.nn.functional.pad(want[:, 20:48], (4, 0)))
    experts = slicing.LinearParams(slicing.stack([whole, whole])).chunk(1, 2).experts()
    assert_same_bits(experts[1].weight.dequantize(), want[7:])
    dividing = dataclasses.replace(second, global_scale_divides=True)
    assert not slicing.can_merge([slicing.LinearParams(first), slicing.LinearParams(dividing)])


def test_a_warm_call_tells_tables_apart_and_checks_codes_on_the_cpu():
    x, weight = operands("nf4", (3, 64), (32, 64))
    for table in ft.NF4, ft.E2M1, list(range(16)):
        weight.table = table
        assert_close(ft.linear(x, weight), exact(x) @ exact(weight).T)
    weight.codes[3, 3] = 16
    with pytest.raises(ValueError, match=r"linear: weight\.codes go above 15"):
        ft.linear(x, weight)


def clamped_swiglu(y):
    gate, up = y[..., 0::2].clamp(max=7), y[..., 1::2].clamp(-7, 7)
    assert (gate == 7).any() and (up == -7).any()
    return gate * torch.sigmoid(1.702 * gate) * (up + 1)


def test_the_clamped_swiglu_is_one_step(device):
    x, weight = operands("mxfp4", (5, 192), (128, 192), device)
    packed, bias = ft.pack(weight, gate="interleaved"), randn(128, device=device) * 8
    assert_close(ft.linear(x, packed, bias, **GPT_OSS), clamped_swiglu(exact(x) @ exact(weight).T + bias))
    plan = fusemm.explain(lambda x: ft.linear(x, weight, bias, gate="interleaved", **GPT_OSS), x, target="sm_90")
    assert [step["kind"] for step in plan.steps] == ["matmul"]


@pytest.mark.parametrize("strict", [False, True])
def test_the_experts_of_gpt_oss(strict, device):
    x, gate_up = operands("mxfp4", (5, 96), (3, 128, 96), device)
    down = operands("mxfp4", (1, 64), (3, 96, 64), device)[1]
    biases = {"gate_up_bias": randn(3, 128, device=device) * 8, "down_bias": randn(3, 96, device=device)}
    chosen, shares = torch.randint(3, (5, 2)).to(device), torch.rand(5, 2).to(device)
    first = torch.einsum("th,tknh->tkn", exact(x), exact(gate_up)[chosen]) + biases["gate_up_bias"][chosen]
    second = torch.einsum("tki,tkhi->tkh", clamped_swiglu(first), exact(down)[chosen]) + biases["down_bias"][chosen]
    packed = ft.pack(gate_up, gate="interleaved"), ft.pack(down)
    with fusemm.options(strict=strict):
        got = ft.expert_layer(x, chosen, shares, *packed, **biases, **GPT_OSS)
    assert_close(got, (second * shares[..., None]).sum(1), 8e-3)


@pytest.mark.parametrize("make", [lambda weight: weight, in_pairs, lambda weight: ft.pack(weight, gate="halves")])
def test_dynamo_traces_the_call(make, fresh_dynamo):
    def layer(x, weight):
        return ft.linear(x, weight, gate="halves", **GPT_OSS)

    x, weight = operands("nvfp4", (3, 64), (32, 64))
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    assert_same_bits(compiled(x, make(weight)), layer(x, make(weight)))


def test_a_file_keeps_the_table_and_the_global_scale(tmp_path):
    weight = dataclasses.replace(operands("nvfp4", (1, 64), (32, 64))[1], global_scale_divides=True)
    torch.save(weight, tmp_path / "weight.pt")
    assert_same_bits(torch.load(tmp_path / "weight.pt"), weight)
