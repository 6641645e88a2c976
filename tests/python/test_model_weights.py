"""Writes to a quantized layer count or raise, and weights that rounding would harm stay as they are."""

import copy
import ctypes
import pickle

import fusemm.torch as ft
import numpy as np
import pytest
import torch
from fusemm.torch import QuantizedLinear, quantize
from fusemm.torch._models.schemes.adapters import adapter_layers
from tiny_models import count_calls, error, matmuls, quantized_and_reference, tiny_model, tokens, transformers
from torch import nn

WEIGHT_WRITES = {
    "in place": lambda layer: layer.weight.mul_(2),
    "data": lambda layer: layer.weight.data.zero_(),
    "view": lambda layer: layer.weight.detach().T[1:].chunk(2)[0].fill_(1),
    "row of a loop": lambda layer: next(iter(layer.weight)).zero_(),
    "item": lambda layer: layer.weight.__setitem__(0, 1),
    "out": lambda layer: torch.neg(torch.ones(16, 32), out=layer.weight),
    "foreach": lambda layer: torch._foreach_add_([layer.weight], 1),
    "numpy": lambda layer: layer.weight.numpy().fill(0),
    "init": lambda layer: nn.init.normal_(layer.weight),
    "reset": lambda layer: layer.reset_parameters(),
    "new data": lambda layer: setattr(layer.weight, "data", torch.ones(16, 32)),
    "new parameter": lambda layer: setattr(layer, "weight", nn.Parameter(torch.ones(16, 32))),
    "state": lambda layer: layer.load_state_dict({"weight": torch.ones(16, 32)}, strict=False),
    "dlpack": lambda layer: torch.from_dlpack(layer.weight).zero_(),
    "dlpack of a view": lambda layer: np.from_dlpack(layer.weight.data[1:]).fill(0),
    "capsule": lambda layer: torch.from_dlpack(torch.utils.dlpack.to_dlpack(layer.weight)).zero_(),
    "storage": lambda layer: layer.weight.untyped_storage().fill_(0),
    "address": lambda layer: ctypes.memset(layer.weight.data_ptr(), 0, 4),
    "constructor": lambda layer: torch.Tensor(layer.weight).zero_(),
    "variable": lambda layer: torch.autograd.Variable(layer.weight).zero_(),
    "set": lambda layer: torch.empty(0).set_(layer.weight).zero_(),
    "apply": lambda layer: layer.weight.apply_(abs),
    "reshape": lambda layer: layer.weight.contiguous().float().reshape(-1).zero_(),
    "swap": lambda layer: torch.utils.swap_tensors(layer.weight, torch.ones(16, 32)),
}


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("write", WEIGHT_WRITES)
def test_a_write_to_a_weight_raises(write, mode):
    layer = quantize(nn.Linear(32, 16), "int4")
    with mode(), pytest.raises((RuntimeError, ValueError), match="read-only"):
        WEIGHT_WRITES[write](layer)


def test_a_weight_is_not_handed_to_another_cuda_library(gpu):
    with pytest.raises(RuntimeError, match="read-only"):
        _ = quantize(nn.Linear(32, 16, device=gpu), "int4").weight.__cuda_array_interface__


def test_a_write_to_a_weight_raises_in_compiled_code():
    layer = quantize(nn.Linear(32, 16), "int4")
    with pytest.raises(RuntimeError, match="read-only"):
        torch.compile(lambda x: layer.weight.add_(x), backend="eager")(torch.ones(32))


def test_a_weight_can_be_read_and_its_copies_are_plain():
    original = nn.Linear(32, 16)
    weight = quantize(original, "fp8").weight
    assert type(original) is nn.Linear and error(weight, original.weight) < 0.03
    assert torch.equal(torch.tensor(weight.numpy()), weight) and weight.shape.numel() == 512
    for other in weight.clone(), weight * 1, weight.double(), copy.deepcopy(weight), pickle.loads(pickle.dumps(weight)):
        assert type(other) is torch.Tensor and torch.equal(other.float(), weight)
    original.weight.data = weight
    assert torch.equal(original.weight, weight)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_a_weight_is_an_operand_like_any_other(mode, device):
    layer, x = quantize(nn.Linear(32, 16, bias=False, device=device), "int4"), torch.randn(2, 32, device=device)
    with mode():
        weight, expected = layer.weight, layer(x.detach())
        for y in x @ weight.T, ft.linear(x, weight), x @ torch.from_dlpack(weight, copy=True).T:
            assert error(y, expected) < 1e-5
        assert torch.equal(torch.as_tensor(weight, dtype=torch.float64), weight.double()) and weight.numel() == 512
        assert weight.tolist() == weight.clone().tolist() and weight[0, 0].item() == weight.tolist()[0][0]
        assert repr(weight) == repr(weight.clone()) and f"{weight[0, 0]:.3f}" == f"{weight.tolist()[0][0]:.3f}"
    (x.requires_grad_() @ weight.T).sum().backward()
    assert error(x.grad[0], weight.sum(0)) < 1e-5


def test_another_layer_can_take_the_weight_and_the_bias_as_its_parameters():
    layer, other, x = quantize(nn.Linear(32, 16), "int4"), nn.Linear(32, 16), torch.randn(2, 32)
    other.weight, other.bias = nn.Parameter(layer.weight), nn.Parameter(layer.bias)
    assert type(other.weight) is nn.Parameter and other.weight.requires_grad
    assert error(other.double()(x.double()), layer(x)) < 1e-5


def describe(weight):
    sizes = weight.shape, weight.size(), weight.size(1), weight.ndim, weight.dim(), weight.numel()
    return *sizes, weight.dtype, weight.device, weight.is_cuda, weight.requires_grad, isinstance(weight, torch.Tensor)


def test_a_weight_is_dequantized_only_for_its_values_and_only_once(monkeypatch, device):
    original = nn.Linear(32, 16, device=device, dtype=torch.float16).requires_grad_(False)
    layer, calls = quantize(original, "int4"), count_calls(monkeypatch, ft.PackedWeight, "unpack")
    weight = layer.weight.requires_grad_(False)
    for view in lambda w: w, lambda w: w.data, lambda w: w.detach().T[:, 2:], lambda w: w.new_zeros(2, 3):
        assert describe(view(weight)) == describe(view(original.weight))
    assert torch.ones(2).to(weight).dtype == torch.zeros_like(weight).dtype == torch.float16 and len(weight) == 16
    transformers.initialization.normal_(weight)
    transformers.initialization.zeros_(layer.bias)
    layer.weight = weight
    assert not calls and torch.equal(layer.bias, original.bias)
    assert torch.equal(weight.T[3], weight[:, 3]) and len(calls) == 1


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_a_weight_that_was_never_read_can_become_the_data_of_another(mode, device):
    layer, other = quantize(nn.Linear(32, 16, device=device), "int4"), nn.Linear(16, 32, device=device)
    weight = layer.weight.T
    with mode():
        other.weight.data = weight
    assert torch.equal(other.weight, layer.weight.T)
    other.weight.data.zero_()
    assert torch.equal(weight, layer.weight.T)


def test_compiled_code_reads_the_form_of_a_weight_without_a_graph_break(monkeypatch, device):
    layer = copy.deepcopy(quantize(nn.Linear(32, 16, device=device), "int4"))
    compiled = torch.compile(lambda x: (x + 1, describe(layer.weight)), backend="eager", fullgraph=True)
    for dtype in torch.float32, torch.float16:
        expected = describe(layer.to(dtype).weight.clone())
        calls = count_calls(monkeypatch, ft.PackedWeight, "unpack")
        assert compiled(torch.ones(1))[1] == expected and not calls


def add_to_data(layer):
    layer.bias.data += 1


@pytest.mark.parametrize(
    "write",
    [
        add_to_data,
        lambda layer: torch.from_dlpack(layer.bias.detach()).fill_(1),
        lambda layer: nn.init.ones_(layer.bias[2:]),
        lambda layer: layer.load_state_dict({"bias": torch.ones(layer.out_features)}, strict=False),
    ],
)
def test_a_write_to_a_bias_counts(write, device):
    original = tiny_model(dtype=torch.float16, attention_bias=True, mlp_bias=True).to(device)
    model, reference = quantized_and_reference(original, "int4")
    model(tokens(device))
    for each in model, reference:
        for name in "self_attn.v_proj", "mlp.up_proj", "mlp.down_proj":
            write(each.model.layers[0].get_submodule(name))
    assert error(model(tokens(device)).logits, reference(tokens(device)).logits) < 0.01


def test_a_bias_cannot_be_given_other_memory_and_nor_can_experts():
    layer, other = quantize(nn.Linear(32, 16), "int4"), torch.ones(16)
    for owner, name, value in (layer, "bias", nn.Parameter(other)), (layer, "bias", None), (layer.bias, "data", other):
        with pytest.raises(RuntimeError, match="only in place"):
            setattr(owner, name, value)
    down = quantize(tiny_model("mixtral"), "int4").model.layers[0].mlp.experts.down_proj
    with pytest.raises(RuntimeError, match="read-only"):
        down.data = down.weight * 2


def test_a_type_that_the_kernels_lack_is_refused_and_the_layer_stays_whole():
    layer, x = quantize(nn.Linear(32, 16), "int4"), torch.randn(2, 32)
    expected = layer(x)
    with pytest.raises(TypeError, match="float64"):
        layer.double()
    assert torch.equal(layer(x), expected)


class Tied(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Embedding(16, 32), nn.Linear(32, 32), nn.Linear(32, 16, bias=False))
        self[2].weight = self[0].weight


def test_a_layer_that_is_tied_to_an_embedding_stays_tied():
    model = quantize(Tied(), "int4")
    assert isinstance(model[1], QuantizedLinear) and model[2].weight is model[0].weight


def test_a_layer_in_two_places_stays_one_layer():
    layer = nn.Linear(32, 32)
    model = quantize(nn.Sequential(nn.Sequential(layer), nn.Sequential(layer), layer), "int4")
    assert len(matmuls(model)) == 1 and model[0][0] is model[1][0] is model[2]


class ReadsItsLayer(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer, self.other = layer, nn.Linear(32, 32)

    def forward(self, x):
        return self.other(x) @ self.layer.weight + self.layer.bias


@pytest.mark.parametrize("kind", [nn.Linear, transformers.pytorch_utils.Conv1D])
def test_a_module_may_read_the_weight_of_its_layer(kind):
    (model, reference), x = quantized_and_reference(ReadsItsLayer(kind(32, 32)), "int4"), torch.randn(3, 32)
    assert error(model(x), reference(x)) < 1e-5
    assert error(torch.compile(model, backend="aot_eager")(x), reference(x)) < 1e-5


class LoraLinear(nn.Module):
    def __init__(self, names):
        super().__init__()
        for name, shape in zip(names, [(32, 32), (32, 4), (4, 32)], strict=True):
            self.add_module(name, nn.Linear(*shape))


def test_adapters_are_not_rounded():
    by_name = nn.ModuleDict(LoraLinear(["base", "lora_A", "lora_B"])._modules)
    model = quantize(nn.ModuleList([by_name, LoraLinear(["base", "down", "up"])]), "int4")
    assert [name for name, layer in model.named_modules() if isinstance(layer, QuantizedLinear)] == ["0.base", "1.base"]


def pair(rank, inputs=64, outputs=48):
    return nn.Linear(inputs, rank, bias=False), nn.Linear(rank, outputs, bias=False)


def module(parent=None, **children):
    parent = parent or nn.Module()
    for name, child in children.items():
        setattr(parent, name, child)
    return parent


def base():
    return nn.Linear(64, 48)


NAMELESS_ADAPTERS = {
    "siblings": lambda a, b: module(base=base(), a=a, b=b),
    "sequence": lambda a, b: module(base=base(), side=nn.Sequential(a, nn.Dropout(), b)),
    "dicts": lambda a, b: module(base=base(), a=nn.ModuleDict({"x": a}), b=nn.ModuleDict({"x": b})),
    "list of sequences": lambda a, b: module(base=base(), sides=nn.ModuleList([nn.Sequential(a, b)])),
    "in the layer": lambda a, b: module(base=module(base(), a=a, b=b)),
    "first a parameter": lambda a, b: module(base=base(), a=nn.Parameter(a.weight.T), b=b),
    "second a parameter": lambda a, b: module(base=base(), a=a, b=b.weight),
    "conv1d": lambda a, b: module(base=transformers.pytorch_utils.Conv1D(48, 64), a=a, b=b),
}


def rounded_by_quantize(model):
    return [name for name, layer in quantize(model, "int4").named_modules() if isinstance(layer, QuantizedLinear)]


@pytest.mark.parametrize("rank", [1, 4, 24])
@pytest.mark.parametrize("form", NAMELESS_ADAPTERS)
def test_an_adapter_is_known_by_its_shapes(form, rank):
    assert rounded_by_quantize(NAMELESS_ADAPTERS[form](*pair(rank))) == ["base"]


def test_a_narrow_adapter_is_known_anywhere_in_the_model():
    a, b = pair(4)
    hooked = module(body=nn.Sequential(base()), firsts=nn.Sequential(a), seconds=nn.Sequential(b))
    bottleneck = nn.Sequential(base(), nn.Sequential(nn.Linear(48, 6), nn.ReLU(), nn.Linear(6, 48)))
    embedding = module(table=nn.Embedding(99, 64), a=nn.Embedding(99, 4), b=nn.Linear(4, 64), base=base())
    assert [rounded_by_quantize(model) for model in (hooked, bottleneck, embedding)] == [["body.0"], ["0"], ["base"]]


def test_narrow_layers_that_adapt_nothing_are_rounded():
    expert = module(gate=nn.Linear(64, 8), up=nn.Linear(64, 8), down=nn.Linear(8, 64))
    assert len(rounded_by_quantize(module(attention=nn.Linear(64, 64), expert=expert))) == 4
    assert len(rounded_by_quantize(nn.Sequential(*pair(4, 64, 64)))) == 2
    assert len(rounded_by_quantize(nn.Sequential(nn.Linear(64, 64), *pair(16, 64, 64)))) == 3


def test_latent_attention_is_no_adapter():
    with torch.device("meta"):
        a, b = pair(1536, 2816, 8192)
        assert not adapter_layers(dict(module(gate=nn.Linear(2816, 8192), a=a, b=b).named_modules()))


def test_a_state_with_codes_for_layers_that_now_stay_unquantized_loads():
    model = quantize(nn.ModuleDict({"tied": Tied(), "lora_A": nn.Linear(32, 4)}), "int4")
    rounded = {name: quantize(nn.Linear(32, 4), "int4") for name in ["lora_A"]}
    rounded["tied.2"] = quantize(nn.Linear(32, 16, bias=False), "int4")
    state = {key: tensor + 1 for key, tensor in model.state_dict().items() if key == "tied.0.weight"}
    state |= model["tied"][1].state_dict(prefix="tied.1.")
    for name, layer in rounded.items():
        state |= layer.state_dict(prefix=f"{name}.")
    model.load_state_dict(state)
    assert torch.equal(model["lora_A"].weight, rounded["lora_A"].weight)
    assert torch.equal(model["tied"][2].weight, state["tied.0.weight"])


def with_lora(model, targets):
    peft = pytest.importorskip("peft")
    torch.manual_seed(1)
    return peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules=targets, init_lora_weights=False)).eval()


@pytest.mark.parametrize("targets", [["q_proj", "v_proj"], "all-linear"], ids=["attention", "all"])
def test_peft_adds_lora_to_a_quantized_model_and_takes_it_off(targets, device):
    model, reference = quantized_and_reference(tiny_model(dtype=torch.float16, mlp_bias=True).to(device), "int4")
    before = model(tokens(device)).logits
    model, reference = with_lora(model, targets), with_lora(reference, targets)
    assert error(model(tokens(device)).logits, reference(tokens(device)).logits) < 0.01
    with pytest.raises(RuntimeError, match="merge adapters into it, before quantize"):
        model.merge_adapter()
    assert torch.equal(model.unload()(tokens(device)).logits, before)


def test_quantize_rounds_only_the_base_layers_under_pefts_lora():
    model = quantize(with_lora(tiny_model(), ["q_proj", "up_proj", "lm_head"]), "int4")
    rounded = [name for name, layer in model.named_modules() if isinstance(layer, QuantizedLinear)]
    assert len(rounded) == 7 and not any("lora_" in name or "lm_head" in name for name in rounded)


def test_the_operators_take_a_quantized_layers_weight(device):
    layer = quantize(nn.Linear(128, 16, bias=False, device=device, dtype=torch.bfloat16), "int4")
    x, copied = torch.randn(4, 128).to(device, torch.bfloat16), layer.weight.clone()
    assert torch.equal(ft.linear(x, layer.weight), ft.linear(x, copied))
    assert torch.equal(ft.linear(x, ft.pack(layer.weight)), ft.linear(x, ft.pack(copied)))
    assert torch.equal(ft.quantize_int4(layer.weight).codes, ft.quantize_int4(copied).codes)
