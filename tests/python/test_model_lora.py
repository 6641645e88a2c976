"""PEFT's LoRA on a quantized model, held against a plain model with the same weights."""

import copy

import pytest
import torch
from fusemm.torch import PackedWeight, QuantizedLinear, quantize
from fusemm.torch._models import layers
from tiny_models import count_calls, error, gpt_oss, quantized_and_reference, reference_of, tiny_model, tokens

peft = pytest.importorskip("peft")
hotswap = pytest.importorskip("peft.utils.hotswap")
pytestmark = pytest.mark.filterwarnings("ignore:fan_in_fan_out|Already found|Adapter two was active")

QV = ["q_proj", "v_proj"]


@pytest.fixture(autouse=True)
def _no_gradients():
    with torch.no_grad():
        yield


def config(targets=QV, **options):
    return peft.LoraConfig(r=4, target_modules=targets, init_lora_weights=False, **options)


def adapted(model, targets=QV, seed=1, **options):
    torch.manual_seed(seed)
    result = peft.get_peft_model(model, config(targets, **options)).eval()
    for name, parameter in result.named_parameters():
        if "modules_to_save" in name or "magnitude" in name:
            parameter.mul_(1.5)
    return result


def saved(reference, folder, *arguments, **options):
    adapted(copy.deepcopy(reference), *arguments, **options).save_pretrained(folder)
    return str(folder)


def pair(device, kind="llama"):
    return quantized_and_reference(tiny_model(kind, torch.float16).to(device), "int4")


def logits(model, **options):
    return model(tokens(model.device), **options).logits


def swaps_by_peft(model, first, second, third):
    model = peft.PeftModel.from_pretrained(model, first, "one")
    model.load_adapter(second, "two")
    yield logits(model)
    model.set_adapter("two")
    yield logits(model)
    with model.disable_adapter():
        yield logits(model)
    yield logits(model, adapter_names=["two", "one"])
    model.delete_adapter("two")
    hotswap.hotswap_adapter(model, third, "one")
    yield logits(model)
    yield logits(model.unload())


def swaps_by_transformers(model, first, second, third):
    model.load_adapter(first, "one")
    yield logits(model.eval())
    model.load_adapter(second, "two")
    model.set_adapter("two")
    yield logits(model.eval())
    model.disable_adapters()
    yield logits(model)
    model.enable_adapters()
    model.load_adapter(third, "one", hotswap=True)
    model.set_adapter("one")
    yield logits(model.eval())


@pytest.mark.parametrize("swaps", [swaps_by_peft, swaps_by_transformers])
def test_adapters_are_swapped_and_no_weight_is_unpacked(swaps, device, tmp_path, monkeypatch):
    model, reference = pair(device)
    folders = [saved(reference, tmp_path / str(i), each, seed=i) for i, each in enumerate([QV, "all-linear", QV])]
    calls = count_calls(monkeypatch, PackedWeight, "unpack")
    results = list(swaps(model, *folders))
    assert not calls and error(results[0], results[1]) > 0.1
    for got, expected in zip(results, swaps(reference, *folders), strict=True):
        assert error(got, expected) < 0.01


@pytest.mark.parametrize(
    ("kind", "targets", "options"),
    [
        ("llama", r".*(q|down)_proj.*", {"use_dora": True}),
        ("llama", ["q_proj"], {"modules_to_save": ["k_proj", "mlp"]}),
        ("gpt2", "all-linear", {"use_dora": True}),
        ("qwen3_moe", QV, {"target_parameters": ["gate.weight"]}),
    ],
)
def test_a_saved_adapter_loads(kind, targets, options, device, tmp_path):
    model, reference = pair(device, kind)
    folder = saved(reference, tmp_path, targets, **options)
    got, expected = (logits(peft.PeftModel.from_pretrained(each, folder)) for each in (model, reference))
    assert error(got, expected) < 0.01


def test_gpt2_is_quantized_under_its_adapter(device):
    original = adapted(tiny_model("gpt2", torch.float16).to(device), "all-linear", use_dora=True)
    model = quantize(copy.deepcopy(original), "int4")
    assert sum(isinstance(layer, QuantizedLinear) for layer in model.modules()) == 4
    assert model.config._attn_implementation == "fusemm"
    assert error(logits(model), logits(reference_of(original, model))) < 0.01


def test_plain_lora_keeps_q_k_and_v_one_matmul(monkeypatch):
    model, calls = adapted(quantize(tiny_model(), "int4")), count_calls(monkeypatch, layers, "linear")

    def projections(**options):
        calls.clear()
        logits(model, **options)
        return len(calls) - 3  # Those of o_proj and the MLP.

    assert projections() == projections(adapter_names=["default", "__base__"]) == 1
    wrapper = model.get_base_model().model.layers[0].self_attn.q_proj
    for part in wrapper, wrapper.lora_A["default"], wrapper.base_layer:
        with part.register_forward_pre_hook(lambda _, inputs: inputs[0].mul_(2)):
            assert projections() == 3


def test_an_adapter_for_quantized_experts_is_refused():
    model = quantize(tiny_model("qwen3_moe"), "int4")
    with pytest.raises(ValueError, match=r"experts\.down_proj, which is quantized.*skip=\['experts'\]"):
        adapted(model, target_parameters=["experts.down_proj"])
    with pytest.raises(ValueError, match=r"modules_to_save holds .* with quantized experts"):
        adapted(model, modules_to_save=["mlp"])


def test_experts_that_have_an_adapter_stay_unquantized():
    original = adapted(tiny_model("qwen3_moe"), target_parameters=["experts.gate_up_proj", "experts.down_proj"])
    with pytest.warns(UserWarning, match="experts with an adapter stay unquantized"):
        model, reference = quantized_and_reference(original, "int4")
    assert error(logits(model), logits(reference)) < 1e-5


def test_the_name_of_a_layer_matches_no_projection_of_experts():
    model = adapted(quantize(gpt_oss(), "int4"), ["q_proj", "down_proj"])
    assert [name.rpartition(".")[2] for name in model.targeted_module_names] == ["q_proj"]
