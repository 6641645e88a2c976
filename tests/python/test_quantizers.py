import fusemm.torch as ft
import pytest
import torch
from layers import BLOCKS, E4M3, ROWS, assert_close, assert_same_bits, exact, randn


@pytest.mark.parametrize("dtype, largest", [(E4M3, 448), (torch.float8_e5m2, 57344), (torch.int8, 127)])
@pytest.mark.parametrize("block, counts", [(None, ()), ((1, 0), (2, 5, 1)), ((1, 128), (2, 5, 2)), ((4, 0), (2, 2, 1))])
def test_dynamic_scales_take_each_block_to_the_largest_code(dtype, largest, block, counts, device):
    x = randn(2, 5, 200, device=device)
    got = ft.quantize_tensor(x, ft.Quantization(dtype, block=block))
    assert (got.codes.dtype, got.scale.shape) == (dtype, counts)
    rows, columns = (size or None for size in block or (0, 0))
    first = x[0, :rows, :columns] if block else x
    assert got.scale.flatten()[0].item() == pytest.approx(first.abs().max().item() / largest, rel=1e-6)
    assert_close(got, exact(x), {448: 0.035, 57344: 0.07, 127: 0.012}[largest])


def test_a_static_scale_rounds_as_pytorch_does(device):
    x, scale = randn(7, 96, device=device), torch.tensor(2.0**-8, device=device)
    got = ft.quantize_tensor(x, ft.Quantization(scale=scale))
    assert_same_bits(got.codes, (x.float() / scale).clamp(-448, 448).to(E4M3))


@pytest.mark.parametrize("symmetric", [True, False])
@pytest.mark.parametrize("group_size, groups", [(64, 3), (0, 1)])
def test_int4_is_within_half_a_step(symmetric, group_size, groups, device):
    weight = randn(2, 6, 160, device=device)
    got = ft.quantize_int4(weight, group_size=group_size, symmetric=symmetric, scale_dtype=torch.float32)
    assert got.scale.shape == (2, 6, groups)
    step = got.scale.repeat_interleave(group_size or 160, -1)[..., :160]
    assert ((got.dequantize() - weight).abs() <= 0.5001 * step).all()


def test_dequantize_follows_gptqs_group_indices():
    groups = torch.tensor([1, 0, 0, 1])
    codes, scale = torch.tensor([[1, 2, 3, 4]], dtype=torch.uint8), torch.tensor([[10.0, 100.0]])
    weight = ft.Quantized(codes, scale, zero=codes[:, :2], order=groups.argsort(stable=True))
    assert weight.dequantize().tolist() == [[-100, 10, 20, 200]]


@pytest.mark.parametrize("quantize, tolerance", [(None, None), (ROWS, 0.035), (BLOCKS, 0.035)])
def test_rms_norm(quantize, tolerance, device):
    x, weight = randn(2, 3, 256, device=device) / 8, randn(256, device=device)
    want = torch.nn.functional.rms_norm(exact(x), [256], exact(weight), eps=1e-2)
    assert_close(ft.rms_norm(x, weight, eps=1e-2, quantize=quantize), want, tolerance)
