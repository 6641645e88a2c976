import fusemm
import fusemm.torch as ft
import pytest
import torch
from layers import (
    BLOCKS,
    E4M3,
    FORMATS,
    ROWS,
    TILES,
    assert_close,
    assert_same_bits,
    dtype_of,
    exact,
    finish,
    operands,
    randn,
)

# E4M3 keeps 4 significant bits, so that rounding to it costs 2 to 3%.
E4M3_TOLERANCE = 0.035


@pytest.mark.parametrize("name", FORMATS)
def test_linear_in_every_format_packed_or_not(name, device):
    x, weight = operands(name, (5, 256), (192, 256), device)
    want = exact(x) @ exact(weight).T
    assert_close(ft.linear(x, weight), want)
    assert_close(ft.linear(x, ft.pack(weight, input_dtype=dtype_of(x))), want)


@pytest.mark.parametrize("gate", [None, "halves", "interleaved"])
@pytest.mark.parametrize("name", ["bf16", "fp8-blocks", "int4"])
def test_one_packed_weight_serves_every_epilogue(name, gate, device):
    x, weight = operands(name, (2, 3, 256), (512, 256), device)
    packed = ft.pack(weight, input_dtype=dtype_of(x), gate=gate)
    bias, residual = randn(512, device=device), randn(2, 3, 256 if gate else 512, device=device)
    matmul = exact(x) @ exact(weight).T
    want = finish(matmul + bias, "silu", gate) + residual
    options = {"activation": "silu", "residual": residual}

    assert_close(ft.linear(x, packed), finish(matmul, None, gate))
    assert_close(ft.linear(x, packed, bias, **options), want)
    assert_close(ft.linear(x, packed, bias, **options, quantize=BLOCKS), want, E4M3_TOLERANCE)


@pytest.mark.parametrize("activation", ["relu", "gelu", "gelu_tanh", "silu"])
def test_activations(activation, device):
    x, weight = operands("f16", (3, 64), (32, 64), device)
    got = ft.linear(x, weight, activation=activation, out_dtype=torch.float32)
    assert_close(got, finish(exact(x) @ exact(weight).T, activation), 1e-4)


def test_a_static_output_scale_saturates(device):
    x, weight = operands("fp8", (4, 128), (64, 128), device)
    scale = torch.tensor(0.002, device=device)
    got = ft.linear(x, weight, activation="relu", quantize=ft.Quantization(scale=scale))
    assert got.scale is scale and got.codes.dtype == E4M3 and got.codes.float().max() == 448
    assert_close(got, (exact(x) @ exact(weight).T).clamp(0, 448 * 0.002), E4M3_TOLERANCE)


@pytest.mark.parametrize(
    "view",
    [
        lambda x: x[:6, :64],
        lambda x: x[::2, ::2],
        lambda x: x[:6, 1:65],
        lambda x: x.flatten()[3:387].view(6, 64),
        lambda x: x.view(-1, 6)[:64].T,
        lambda x: x[:1, :64].expand(6, 64),
        lambda x: x.view(4, 3, 128)[:, :, :64].transpose(0, 1),
        lambda x: x[0, :64],
        lambda x: torch._neg_view(x[:6, :64]),
    ],
    ids=["padded", "stepped", "unaligned rows", "unaligned", "transposed", "expanded", "permuted", "vector", "negated"],
)
def test_any_view_of_x(view, device):
    x, weight = view(randn(12, 128, device=device)), randn(64, 32, device=device).T
    assert_close(ft.linear(x, weight), exact(x) @ exact(weight).T)


def test_a_tensor_that_came_twice_need_not_again(device):
    a, b = randn(16, 16, device=device), randn(16, 16, device=device)
    ft.linear(a, a)
    assert_close(ft.linear(a, b), exact(a) @ exact(b).T)


@pytest.mark.parametrize("name", ["bf16", "fp8", "fp8-rows", "fp8-blocks", "int4"])
@pytest.mark.parametrize("m, n, k", [(0, 128, 128), (3, 0, 128), (3, 128, 0)])
def test_empty_operands(name, m, n, k, device):
    x, weight = operands(name, (m, k), (n, k), device)
    bias = randn(n, device=device)
    for form in weight, ft.pack(weight, input_dtype=dtype_of(x)):
        assert torch.equal(ft.linear(x, form, bias), bias.expand(m, n))


def test_partial_blocks(device):
    x, weight = operands("fp8-blocks", (3, 208), (144, 208), device)
    assert weight.scale.shape == (2, 2)
    assert_close(ft.linear(x, ft.pack(weight, input_dtype=E4M3)), exact(x) @ exact(weight).T)


def test_highest_precision_keeps_float32(device):
    x, weight = (randn(8, 64, device=device, dtype=torch.float32) for _ in range(2))
    assert_close(ft.linear(x, weight, precision="highest"), exact(x) @ exact(weight).T, 1e-6)


@pytest.mark.parametrize("batches", [(3, 3), (1, 3), (3, 1)])
def test_batch_matmul(batches, device):
    a, b = randn(batches[0], 5, 128, device=device), randn(batches[1], 128, 48, device=device)
    assert_close(ft.batch_matmul(a, b, activation="relu"), (exact(a) @ exact(b)).relu())


def test_batch_matmul_of_fp8(device):
    a = ft.quantize_tensor(randn(2, 5, 128, device=device), ROWS)
    b = ft.quantize_tensor(randn(2, 128, 48, device=device), ft.Quantization(block=(0, 1)))
    assert_close(ft.batch_matmul(a, b), exact(a) @ exact(b))


@pytest.mark.parametrize("name", ["bf16", "fp8-blocks", "int4"])
def test_grouped_linear_contiguous_and_masked(name, device):
    x, weight = operands(name, (9, 128), (3, 256, 128), device)
    packed = ft.pack(weight, input_dtype=dtype_of(x), gate="halves")
    bias, counts = randn(3, 256, device=device), torch.tensor([4, 0, 5], device=device)
    experts = torch.repeat_interleave(counts)
    want = torch.einsum("mk,mnk->mn", exact(x), exact(weight)[experts]) + bias[experts]
    assert_close(ft.grouped_linear(x, packed, counts, bias, activation="silu"), finish(want, "silu", "halves"))

    x = FORMATS[name][0](randn(3, 6, 128, device=device))
    is_kept = torch.arange(6, device=device) < counts[:, None]
    want = finish(exact(x) @ exact(weight).mT, None, "halves")
    assert_close(ft.grouped_linear(x, packed, counts)[is_kept], want[is_kept])


@pytest.mark.parametrize(
    "name, quantize, tolerance", [("bf16", None, 8e-3), ("int4", None, 8e-3), ("fp8-blocks", BLOCKS, 0.06)]
)
def test_expert_layer(name, quantize, tolerance, device):
    x = randn(5, 128, device=device)
    gate_up, down = (FORMATS[name][1](randn(4, rows, 128, device=device) / 16) for rows in (256, 128))
    biases = {"gate_up_bias": randn(4, 256, device=device) / 4, "down_bias": randn(4, 128, device=device) / 4}
    indices = torch.tensor([[0, 3], [3, 1], [1, -1], [3, 0], [7, 1]], device=device)
    weights = torch.rand(5, 2).to(device)

    chosen = indices.clamp(0, 3)
    first = torch.einsum("th,tknh->tkn", exact(x), exact(gate_up)[chosen]) + biases["gate_up_bias"][chosen]
    second = torch.einsum("tki,tkhi->tkh", finish(first, "silu", "halves"), exact(down)[chosen])
    want = ((second + biases["down_bias"][chosen]) * (weights * (chosen == indices))[..., None]).sum(1)

    dtype = E4M3 if quantize else torch.bfloat16
    packed = ft.pack(gate_up, input_dtype=dtype, gate="halves"), ft.pack(down, input_dtype=dtype)
    assert_close(ft.expert_layer(x, indices, weights, *packed, **biases, quantize=quantize), want, tolerance)
    assert ft.expert_layer(x[:0], indices[:0], weights[:0], *packed, quantize=quantize).shape == (0, 128)


def test_strict_mode_raises_for_what_stays_unfused(device):
    x, weight = operands("fp8-blocks", (4, 128), (256, 128), device)
    loose = ft.linear(x, weight, quantize=TILES)
    with fusemm.options(strict=True):
        ft.quantize_tensor(randn(4, 128, device=device), BLOCKS)
        ft.linear(x, weight, activation="relu")
        with pytest.raises(fusemm.Error, match="strict"):
            ft.linear(x, weight, quantize=TILES)
    assert_same_bits(ft.linear(x, weight, quantize=TILES), loose)
