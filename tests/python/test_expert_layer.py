"""The routed layer is one program, which takes two weights that were each packed alone."""

import dataclasses

import fusemm
import fusemm.torch as ft
import pytest
import torch
from fusemm import _core
from fusemm.torch import _runtime
from fusemm.torch._tensors.packed import matmul_of, parse
from layers import BLOCKS, E4M3, FORMATS, ROWS, assert_close, assert_same_bits, dtype_of, randn

# How the tokens are quantized, for the formats that take no 16-bit floats.
QUANTIZATIONS = {
    "fp8": ft.Quantization(),
    "fp8-static": ft.Quantization(scale=torch.tensor([0.02])),
    "fp8-rows": ROWS,
    "fp8-blocks": BLOCKS,
    "fp8-blocks-bf16-scales": BLOCKS,
    "int8": ft.Quantization(torch.int8, block=(1, 0)),
    "int4-fp8": ROWS,
    "int4-fp8-order": ROWS,
}


def experts(name, device="cpu", model=128, inner=128):
    return [FORMATS[name][1](randn(3, *shape, device=device) / 16) for shape in [(2 * inner, model), (model, inner)]]


def packed(name, gate_up, down, gate="halves"):
    dtype = dtype_of(FORMATS[name][0](randn(1, 128)))
    return ft.pack(gate_up, input_dtype=dtype, gate=gate), ft.pack(down, input_dtype=dtype)


def tokens(name, count, device="cpu", model=128):
    x = randn(count, model, device=device, dtype=torch.float16 if "f16" in name.split("-") else torch.bfloat16)
    return x, torch.randint(3, (count, 2)).to(device), torch.rand(count, 2).to(device)


def quantization(name, device="cpu"):
    chosen = QUANTIZATIONS.get(name)
    return (
        chosen if chosen is None or chosen.scale is None else dataclasses.replace(chosen, scale=chosen.scale.to(device))
    )


@pytest.mark.parametrize("gate", ["halves", "interleaved", None])
@pytest.mark.parametrize("name", FORMATS)
def test_the_layer_is_two_grouped_matmuls_of_the_sorted_tokens(name, gate, device):
    (x, indices, shares), quantize = tokens(name, 5, device), quantization(name, device)
    gate_up, down = experts(name, device) if gate is None else packed(name, *experts(name, device), gate)
    biases = randn(3, 256, device=device) / 4, randn(3, 128, device=device) / 4
    options = {"activation": "gelu", "quantize": quantize}
    got = ft.expert_layer(x, indices, shares, gate_up, down, gate_up_bias=biases[0], down_bias=biases[1], **options)

    places, counts = indices.flatten().argsort(stable=True), indices.flatten().bincount(minlength=3)
    rows = x[places // 2] if quantize is None else ft.quantize_tensor(x[places // 2], quantize)
    hidden = ft.grouped_linear(rows, gate_up, counts, biases[0], gate=gate or "halves", **options)
    y = ft.grouped_linear(hidden, down, counts, biases[1], out_dtype=x.dtype)
    assert_close(got, (y[places.argsort()].view(5, 2, -1).double() * shares[..., None]).sum(1))


@pytest.mark.parametrize("model, inner", [(128, 128), (256, 128)])
@pytest.mark.parametrize("name", FORMATS)
def test_on_a_gpu_each_weight_is_read_as_it_is_packed_alone(name, model, inner):
    def packing_of(trace, target):
        return _core.packing_of(trace.graph, trace.options(device="auto", target=target))

    weights = packed(name, *experts(name, model=model, inner=inner))
    with _runtime.recording() as records:
        for count in 1, 40:
            ft.expert_layer(*tokens(name, count, model=model), *weights, quantize=quantization(name))
    assert len(records) == 2
    for target in "sm_80", "sm_90":
        alone = "".join(packing_of(matmul_of(parse(weight.format), torch.device("cpu")), target) for weight in weights)
        assert {packing_of(record.trace(), target) for record in records} == {alone}


@pytest.mark.parametrize("name", ["bf16", "int4", "int4-order", "fp8-blocks"])
def test_few_tokens_take_three_steps(name):
    weights = packed(name, *experts(name, model=256))

    def layer(*routed):
        return ft.expert_layer(*routed, *weights, quantize=quantization(name))

    kinds = [step["kind"] for step in fusemm.explain(layer, *tokens(name, 4, model=256), target="sm_90").steps]
    assert kinds == ["route", "matmul", "matmul"]


def test_one_weight_may_be_packed_and_the_other_not(device):
    routed, plain = tokens("int4", 5, device), experts("int4", device)
    gate_up, down = packed("int4", *plain)
    want = ft.expert_layer(*routed, gate_up, down)
    assert_close(ft.expert_layer(*routed, plain[0], down), want)
    assert_close(ft.expert_layer(*routed, gate_up, plain[1]), want)


def test_a_warm_call_reads_the_weights_that_it_is_given(device):
    routed, first, second = tokens("int4", 5, device), experts("int4", device), experts("int4", device)
    for pair in first, second, (first[0], second[1]):
        assert_close(ft.expert_layer(*routed, *packed("int4", *pair)), ft.expert_layer(*routed, *pair))


def test_the_weight_that_does_not_fit_is_named():
    routed, (gate_up, down) = tokens("int4", 5), packed("int4", *experts("int4"))
    other = ft.PackedWeight(down.data, str(parse(down.format)._replace(digest=parse(gate_up.format).digest)))
    with pytest.raises(ValueError, match="down was packed for x of torch.bfloat16"):
        ft.expert_layer(*routed, gate_up, other)
    with pytest.raises(ValueError, match=r"gate_up\.data must be"):
        ft.expert_layer(*routed, ft.PackedWeight(down.data, gate_up.format), down)


def test_each_call_checks_the_order_of_a_weight_that_is_not_packed():
    routed, (gate_up, down) = tokens("int4-order", 5), experts("int4-order")
    ft.expert_layer(*routed, gate_up, down)
    down.order[0] = down.order[1]
    with pytest.raises(ValueError, match=r"expert_layer: down\.order must hold each column once"):
        ft.expert_layer(*routed, gate_up, down)


def test_strict_mode_exempts_only_the_routing(device):
    routed, weights = tokens("fp8-blocks", 5, device), packed("fp8-blocks", *experts("fp8-blocks", device))
    want = ft.expert_layer(*routed, *weights, quantize=BLOCKS)
    with fusemm.options(strict=True):
        assert_same_bits(ft.expert_layer(*routed, *weights, quantize=BLOCKS), want)
        with pytest.raises(fusemm.Error, match="strict: .* left outside a matmul"):
            ft.expert_layer(*routed, *weights, quantize=ft.Quantization(E4M3))


@pytest.mark.parametrize("strict", [False, True])
def test_a_single_scale_serves_every_block(strict, device):
    routed, weights = tokens("fp8", 5, device), packed("fp8", *experts("fp8", device))
    scale = torch.tensor(0.02, device=device)
    want = ft.expert_layer(*routed, *weights, quantize=ft.Quantization(scale=scale))
    with fusemm.options(strict=strict):
        got = ft.expert_layer(*routed, *weights, quantize=ft.Quantization(block=(1, 0), scale=scale.view(1, 1)))
    assert_same_bits(got, want)


def test_an_exported_layer_takes_any_token_count():
    class Layer(torch.nn.Module):
        def forward(self, x, indices, shares, gate_up, down):
            return ft.expert_layer(x, indices, shares, gate_up, down)

    weights, count = packed("int4", *experts("int4")), {0: torch.export.Dim("tokens", max=4096)}
    shapes = count, count, count, [None], [None]
    exported = torch.export.export(Layer(), (*tokens("int4", 5), *weights), dynamic_shapes=shapes).module()
    routed = tokens("int4", 9)
    assert_same_bits(exported(*routed, *weights), ft.expert_layer(*routed, *weights))


@pytest.mark.parametrize("name", ["int4", "fp8-blocks"])
def test_a_cuda_graph_replays_on_new_choices(name, gpu):
    routed, weights = tokens(name, 7, gpu), packed(name, *experts(name, gpu))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        got = ft.expert_layer(*routed, *weights, quantize=quantization(name))
    for _ in range(2):
        for old, new in zip(routed, tokens(name, 7, gpu), strict=True):
            old.copy_(new)
        graph.replay()
        assert_same_bits(got, ft.expert_layer(*routed, *weights, quantize=quantization(name)))
