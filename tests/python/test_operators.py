"""What PyTorch asks of a custom operator."""

import fusemm.torch as ft
import pytest
import torch
from layers import BLOCKS, E4M3, ROWS, assert_same_bits, operands, randn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode


class Calls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.namespace == "fusemm":
            self.seen.append((operator, args))
        return operator(*args, **kwargs or {})


class Block(torch.nn.Module):
    """Calls every operator that takes tokens."""

    def __init__(self, device, quantize=BLOCKS):
        super().__init__()
        self.quantize = quantize
        self.norm = torch.nn.Parameter(randn(128, device=device))
        self.gate_up = ft.pack(operands("fp8-blocks", (1, 128), (256, 128), device)[1], input_dtype=E4M3, gate="halves")
        down = ft.pack(operands("int4", (1, 128), (128, 128), device)[1])
        self.register_buffer("down", down.data, persistent=False)
        self.down_format = down.format
        self.experts = ft.pack(randn(2, 64, 128, device=device), gate="halves"), randn(2, 128, 32, device=device)
        self.cache = randn(1, 32, 2, 64, device=device)

    def forward(self, x):
        tokens = x.shape[0]
        hidden = ft.linear(ft.rms_norm(x, self.norm, quantize=self.quantize), self.gate_up, activation="silu")
        x = ft.linear(hidden, ft.PackedWeight(self.down, self.down_format), residual=x)
        slots = torch.zeros(tokens, dtype=torch.int32, device=x.device)
        x = ft.decode_attention(x.view(tokens, 2, 64), self.cache, self.cache, slots=slots).flatten(1)
        x = ft.expert_layer(x, (x[:, :2] > 0).long(), x[:, 2:4], *self.experts)
        return ft.batch_matmul(ft.quantize_tensor(x[None], self.quantize), self.experts[1][:1])[0]


@pytest.fixture(autouse=True)
def _fresh_dynamo():
    torch.compiler.reset()


def test_every_operator_passes_opcheck(device, monkeypatch):
    # opcheck looks for changed inputs with allclose, which PyTorch lacks for FP8. Their bytes tell as much.
    allclose = torch.allclose
    monkeypatch.setattr(
        torch,
        "allclose",
        lambda *pair, **options: allclose(*(t.view(torch.uint8) if t.dtype == E4M3 else t for t in pair), **options),
    )
    block, x = Block(device, ROWS), randn(3, 128, device=device)
    with Calls() as calls:
        block(x)
        ft.grouped_linear(x, block.experts[0], torch.tensor([1, 2], device=device))
        ft.quantize_int4(x, group_size=48, symmetric=False)
    names = {"linear", "grouped_linear", "batch_matmul", "decode_attention", "expert_layer", "rms_norm"}
    assert {operator._opname for operator, _ in calls.seen} == names | {"quantize_tensor", "quantize_int4"}
    for operator, args in calls.seen:
        torch.library.opcheck(operator, [arg.detach() if isinstance(arg, torch.Tensor) else arg for arg in args])


def test_one_full_graph_serves_every_token_count(device):
    block = Block(device)
    backend = CompileCounterWithBackend("inductor" if device == "cuda" else "aot_eager")
    compiled = torch.compile(block, fullgraph=True, backend=backend)
    for tokens in 3, 7, 130:
        x = randn(tokens, 128, device=device)
        torch._dynamo.mark_dynamic(x, 0)
        with torch.no_grad():
            assert_same_bits(compiled(x), block(x))
    assert backend.frame_count == 1


def test_quantized_tensors_cross_an_exported_program():
    class Layer(torch.nn.Module):
        def forward(self, x, weight):
            return ft.linear(x, weight, quantize=BLOCKS)

    x, weight = operands("fp8-blocks", (3, 128), (128, 128))
    weight = ft.pack(weight, input_dtype=E4M3)
    assert_same_bits(
        torch.export.export(Layer(), (x, weight)).module()(x, weight), ft.linear(x, weight, quantize=BLOCKS)
    )


def test_a_tracer_of_real_tensors_sees_the_operator():
    x, weight = operands("bf16", (3, 32), (16, 32))
    ft.linear(x, weight)
    traced = make_fx(lambda x: ft.linear(x, weight))(x)
    assert_same_bits(traced(-x), ft.linear(-x, weight))


def test_meta_tensors_give_shapes():
    y = ft.linear(randn(2, 5, 256, device="meta"), randn(512, 256, device="meta"), gate="halves", quantize=BLOCKS)
    assert (y.device.type, y.codes.shape, y.scale.shape) == ("meta", (2, 5, 256), (2, 5, 2))


@pytest.mark.parametrize("is_compiled", [False, True])
def test_only_running_a_backward_pass_is_an_error(is_compiled):
    x, weight = operands("bf16", (3, 32), (16, 32))
    bias = torch.nn.Parameter(randn(16))
    linear = torch.compile(ft.linear, fullgraph=True, backend="aot_eager") if is_compiled else ft.linear
    y = linear(x, weight, bias)
    assert_same_bits(y.detach(), ft.linear(x, weight, bias.detach()))
    with pytest.raises(RuntimeError, match="linear is for inference only"):
        y.sum().backward()


@pytest.mark.parametrize("is_compiled", [False, True])
def test_integer_codes_do_not_hide_a_backward_pass(is_compiled):
    def layer(x, weight):
        return ft.linear(ft.quantize_tensor(x, ft.Quantization(torch.int8, scale=torch.tensor(0.1))), weight) + x

    x, weight = operands("bf16", (3, 32), (32, 32))
    expected = layer(x, weight)
    layer = torch.compile(layer, fullgraph=True, backend="aot_eager") if is_compiled else layer
    y = layer(x.requires_grad_(), weight)
    assert_same_bits(y.detach(), expected)
    with pytest.raises(RuntimeError, match="is for inference only"):
        y.sum().backward()


@pytest.mark.parametrize("records_gradients", [False, True])
def test_a_tangent_is_an_error_and_is_not_dropped(records_gradients):
    x, weight = operands("bf16", (3, 32), (16, 32))
    expected = ft.linear(x, weight)
    with forward_ad.dual_level(), torch.set_grad_enabled(records_gradients):
        dual = forward_ad.make_dual(x, torch.ones_like(x))
        with pytest.raises(RuntimeError, match="linear is for inference only, and takes no tangent"):
            ft.linear(dual, weight)
        assert_same_bits(ft.linear(dual.detach(), weight), expected)


def test_inference_mode(device):
    block, x = Block(device), randn(3, 128, device=device)
    with torch.inference_mode():
        got = block(x.clone())
    assert_same_bits(got, block(x).detach())
