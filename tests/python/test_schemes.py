"""How `quantize` rounds a weight in each scheme."""

import pytest
import torch
from fusemm.torch import E2M1, from_pretrained, quantize, quantize_int4
from fusemm.torch._ops import search
from fusemm.torch._ops.schemes import SCHEMES, rounded
from layers import assert_same_bits, randn
from tiny_models import error, tiny_model, tokens
from torch import nn

SEARCHED = ["int4", "mxfp4", "nvfp4"]


def weight_in(scheme, weight):
    return rounded(weight, SCHEMES[scheme]).weight


def nearest_fp4(weight, scale):
    """By comparing with all 16 values."""
    values = (
        torch.tensor(E2M1, device=weight.device)
        * scale.repeat_interleave(weight.shape[-1] // scale.shape[-1], -1)[..., None]
    )
    return values.gather(-1, (values - weight[..., None]).abs().argmin(-1, keepdim=True))[..., 0]


def from_extremes(scheme, weight):
    """With the scales that take each group's largest weight to the largest code, or as MX defines them."""
    if scheme == "int4":
        return quantize_int4(weight, symmetric=False).dequantize()
    largest = weight.float().unflatten(-1, (-1, SCHEMES[scheme].block[1])).abs().amax(-1)
    if scheme == "mxfp4":
        return nearest_fp4(weight, (largest.log2().floor() - 2).exp2())
    return nearest_fp4(
        weight, (largest / largest.max() * 448).to(torch.float8_e4m3fn).float() * largest.max() / 448 / 6
    )


@pytest.mark.parametrize("scheme, gain", [("int4", 0.97), ("mxfp4", 0.99), ("nvfp4", 0.9)])
def test_the_search_beats_scales_from_the_extremes(scheme, gain, device):
    weight = randn(256, 512, device=device)
    assert error(weight_in(scheme, weight).dequantize(), weight) < gain * error(from_extremes(scheme, weight), weight)


def test_columns_of_small_weights_are_rounded_with_more_care(device):
    """They are taken to meet large inputs."""
    spread = torch.tensor([0.25] + [1.0] * 7, device=device).repeat(64)
    weight = randn(512, 512, device=device, dtype=torch.float32) * spread
    ours, plain = weight_in("int4", weight).dequantize(), from_extremes("int4", weight)
    assert error(ours[:, ::8], weight[:, ::8]) < 0.87 * error(plain[:, ::8], weight[:, ::8])


@pytest.mark.parametrize("scheme", ["mxfp4", "nvfp4"])
def test_each_weight_takes_the_nearest_code_under_its_scale(scheme, device):
    weight = randn(64, 128, device=device, dtype=torch.float32)
    got = weight_in(scheme, weight)
    scale = got.scale.float() / (1 if got.global_scale is None else got.global_scale)
    assert torch.equal(got.dequantize(), nearest_fp4(weight, scale))


@pytest.mark.parametrize("scheme", SEARCHED)
def test_what_a_scheme_holds_exactly_stays_as_it_is(scheme, device):
    values = torch.arange(-3.0, 13) if scheme == "int4" else torch.tensor(E2M1)
    weight = (values.repeat(4, 8) * torch.tensor([0.25, 1, 0, 2])[:, None]).to(device)
    assert torch.equal(weight_in(scheme, weight).dequantize(), weight)


@pytest.mark.parametrize("scheme", SEARCHED)
@pytest.mark.parametrize("dtype, size", [(torch.float32, 1e-25), (torch.float32, 1e37), (torch.float16, 1e4)])
def test_weights_of_any_magnitude_round_as_well(scheme, dtype, size, device):
    weight = (torch.randn(64, 128) * size).to(device, dtype)
    assert error(weight_in(scheme, weight).dequantize(), weight) < 0.125


@pytest.mark.parametrize("scheme", SEARCHED)
def test_experts_round_alone_however_the_work_is_cut(scheme, monkeypatch):
    experts = randn(3, 12, 80) * torch.tensor([1, 100, 0.01], dtype=torch.bfloat16)[:, None, None]
    alone = torch.stack([weight_in(scheme, expert).dequantize() for expert in experts])
    for count in 5 * 80, 2 * 12 * 80:
        monkeypatch.setitem(search._AT_ONCE, "cpu", count)
        assert_same_bits(weight_in(scheme, experts).dequantize(), alone)


def test_the_search_needs_little_memory_beside_its_results(gpu):
    weight = randn(16384, 8192, device=gpu)
    for scheme in SEARCHED:
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        weight_in(scheme, weight)
        assert torch.cuda.max_memory_allocated() - before < 2**30


def test_layers_that_other_programs_merge_share_their_global_scale():
    model = tiny_model("qwen2_moe")
    for name, parameter in model.named_parameters():
        parameter *= 16 if name.endswith(("k_proj.weight", "up_proj.weight")) else 1
    model.model.layers[0].mlp.experts.gate_up_proj[0, 0] *= 16
    state = quantize(model, "nvfp4").state_dict()

    def distinct(*names):
        return len(torch.cat([state[f"model.layers.0.{name}.global_scale"].flatten() for name in names]).unique())

    assert distinct("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj") == 1
    assert distinct("self_attn.q_proj", "self_attn.o_proj") == 2
    assert distinct("mlp.shared_expert.gate_proj", "mlp.shared_expert.up_proj") == 1
    experts = state["model.layers.0.mlp.experts.gate_up_proj.global_scale"]
    assert (experts == experts[:, :1]).all() and experts[0, 0] < experts[1, 0]


@pytest.mark.parametrize(
    "scheme, size, groups", [("int4", 32, 5), ("int4", 0, 1), ("int8", 64, 3), ("fp8-weights", 32, 5)]
)
def test_a_group_size_is_kept_through_a_save(scheme, size, groups, tmp_path, device):
    original = tiny_model(dtype=torch.bfloat16).to(device)
    original.save_pretrained(tmp_path / "plain")
    model = quantize(original, scheme, group_size=size)
    state = model.state_dict()
    assert state["model.layers.0.mlp.down_proj.scale"].shape == (64, groups)
    model.save_pretrained(tmp_path / "rounded")
    for other in (
        from_pretrained(tmp_path / "plain", scheme=scheme, group_size=size, device=device),
        from_pretrained(tmp_path / "rounded", device=device),
    ):
        torch.testing.assert_close(other.state_dict(), state, rtol=0, atol=0)
        assert torch.equal(other(tokens(device)).logits, model(tokens(device)).logits)


@pytest.mark.parametrize(
    "scheme, size, kind, message",
    [
        ("mxfp4", 16, ValueError, "group_size is 16, but 'mxfp4' always has 32"),
        ("fp8", 128, ValueError, "only int4, fp8-weights, int8 take any"),
        ("int4", -1, ValueError, "group_size is -1"),
        ("int8", 1, ValueError, "group_size is 1, but must be two or more"),
        ("int4", 32.0, TypeError, "group_size must be an integer, not float"),
    ],
)
def test_a_bad_group_size_is_named(scheme, size, kind, message):
    with pytest.raises(kind, match=message):
        quantize(nn.Linear(64, 8), scheme, group_size=size)


def test_a_group_size_needs_a_scheme(tmp_path):
    with pytest.raises(ValueError, match="group_size needs a scheme"):
        from_pretrained(tmp_path, group_size=32)
