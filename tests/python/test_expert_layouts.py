"""Each way in which transformers keeps experts: rounded, read, saved, and held against its own code."""

import copy
import inspect
import json
import re

import checkpoint_writers as writers
import fusemm
import pytest
import torch
from fusemm.torch import from_pretrained, quantize
from fusemm.torch._models.analysis.experts import layout_of
from fusemm.torch._models.decoder import routed
from safetensors.torch import save_file
from tiny_models import count_calls, error, quantized_and_reference, tiny_model, tokens, transformers
from torch import nn

SIZES = {"num_experts_per_tok": 2, "moe_intermediate_size": 32, "intermediate_size": 32, "num_local_experts": 3}
MAMBA = {"mamba_num_heads": 4, "mamba_head_dim": 16, "n_groups": 1, "ssm_state_size": 8, "chunk_size": 8}
MODELS = {
    "llama4_text": {"intermediate_size_mlp": 32},
    "nemotron_h": MAMBA
    | {
        "num_hidden_layers": None,
        "layers_block_type": ["mamba", "moe", "full_attention"],
        "num_local_experts": None,
        "n_routed_experts": 3,
        "moe_shared_expert_intermediate_size": 32,
    },
    "granitemoe": {},
    "qwen3_moe": {"num_local_experts": None},
    "gpt_oss": {},
}
pytestmark = pytest.mark.filterwarnings("ignore:Only fusemm will load", "ignore:.*the experts' input_scale")


def original(architecture, **changes):
    return tiny_model(architecture, **SIZES | MODELS[architecture] | changes)


def experts_of(model):
    return next((name, module) for name, module in model.named_modules() if name.endswith(".experts"))


def logits(model):
    return model(tokens(model.device), use_cache=False).logits


def load(folder, device):
    return from_pretrained(folder, device=device, dtype=torch.float32, progress=False)


def assert_comes_back(model, folder):
    model.save_pretrained(folder)
    assert torch.equal(logits(load(folder, model.device)), logits(model))


@pytest.mark.parametrize("architecture", ["llama4_text", "nemotron_h"])
def test_experts_are_rounded_saved_and_loaded(architecture, device, tmp_path):
    model, reference = quantized_and_reference(original(architecture).to(device), "int4")
    assert not list(experts_of(model)[1].parameters())
    assert error(logits(model), logits(reference)) < 1e-4
    assert_comes_back(model, tmp_path)


@pytest.mark.parametrize("architecture", ["llama4_text", "nemotron_h", "gpt_oss"])
def test_experts_that_version_1_left_unquantized_load_whole(architecture, device, tmp_path):
    plain = original(architecture).to(device)
    older, model = quantize(copy.deepcopy(plain), "int4", skip=["experts"]), quantize(plain, "int4")
    with pytest.warns(UserWarning, match="Experts becomes unquantized"):
        model.load_state_dict(state := older.state_dict())
    assert torch.equal(logits(model), logits(older)) and model.state_dict().keys() == state.keys()
    config = json.loads(older.config.to_json_string()) | {
        "quantization_config": {"quant_method": "fusemm", "version": 1}
    }
    (tmp_path / "config.json").write_text(json.dumps(config))
    save_file(state, tmp_path / "model.safetensors")
    assert torch.equal(logits(load(tmp_path, device)), logits(older))


def test_llama_4_computes_only_the_chosen_experts_unless_it_is_watched(device, monkeypatch):
    model, reference = quantized_and_reference(original("llama4_text").to(device), "int4")
    calls = count_calls(monkeypatch, routed, "routed_expert_layer")
    blocks, x = [each.model.layers[0].feed_forward for each in (model, reference)], torch.randn(2, 5, 64).to(device)

    def check(text):
        torch.testing.assert_close(blocks[0](x), blocks[1](x), rtol=1e-4, atol=1e-4)
        assert text in fusemm.explain(model).modules["model.layers.0.feed_forward"] and len(calls) == 1

    check("routed_expert_layer")
    for block in blocks:
        block.experts.act_fn = nn.Tanh()
    check("choose_experts and grouped matmuls")
    for block in blocks:
        block.router.register_forward_hook(lambda _, x, y: (y[0] + 0.5, y[1]))
    check("router has a hook")


CLAMPED = {
    "deepseek_v4.DeepseekV4Experts": ("deepseek_v4", {"swiglu_limit": 0.5}, "silu"),
    "minimax_m3_vl.MiniMaxM3VLExperts": ("minimax_m3_vl_text", {"swiglu_limit": 0.5}, "silu"),
    "openai_privacy_filter.OpenAIPrivacyFilterExperts": ("openai_privacy_filter", {}, "silu"),
    "step3p7.Step3p7Experts": ("step3p5", {}, None),
}


@pytest.mark.parametrize("name", CLAMPED)
def test_clamped_experts_match_their_own_code(name, device):
    (home, kind), (model_type, settings, activation) = name.split("."), CLAMPED[name]
    config = transformers.AutoConfig.for_model(model_type, **settings)
    for key, value in {**SIZES, "n_routed_experts": 3, "hidden_size": 64}.items():
        setattr(config, key, value)
    config._experts_implementation = "eager"
    make = getattr(getattr(getattr(transformers.models, home), f"modeling_{home}"), kind)
    plain = make(config, *[0] * ("layer_idx" in inspect.signature(make).parameters)).requires_grad_(False)
    plain.limit = 0.5
    for parameter in plain.parameters():
        parameter.normal_(std=0.2)
    model, reference = quantized_and_reference(nn.ModuleDict({"experts": plain}).to(device), "int4")
    assert model.experts._fusion.form.activation == activation
    inputs = [
        each.to(device) for each in (torch.randn(3, 64), torch.tensor([[2, 0], [1, 2], [0, 1]]), torch.rand(3, 2))
    ]
    assert error(model.experts(*inputs), reference.experts(*inputs)) < 1e-4


def test_experts_of_an_unknown_kind_are_reported():
    with pytest.warns(UserWarning, match="JetMoeParallelExperts stays unquantized"):
        quantize(tiny_model("jetmoe", **SIZES, kv_channels=16, head_dim=None), "int4")


def write(model, folder, config, projection):
    """Only the experts are quantized. `projection` gives a parameter's tensors, and the [experts, N, K] they mean."""
    (name, experts), tensors = experts_of(model), model.state_dict()
    layout = layout_of(experts)
    for key in layout.names:
        del tensors[f"{name}.{key}"]
        parts, weight = projection(layout, key)
        tensors |= {f"{name}.{part}": tensor for part, tensor in parts.items()}
        experts.get_parameter(key).copy_(weight.mT if layout.is_transposed else weight)
    save_file({key: tensor.contiguous().clone() for key, tensor in tensors.items()}, folder / "model.safetensors")
    settings = json.loads(model.config.to_json_string()) | {"quantization_config": config}
    (folder / "config.json").write_text(json.dumps(settings))


def listed(layer_of):
    """`layer_of` gives the `layer` of a format, for a name such as "1.up_proj"."""

    def projection(layout, key):
        (_, rows, columns), layers = layout.shape(key), ["gate_proj", "up_proj"] if key == "gate_up_proj" else [key]
        names = [f"{expert}.{layer}" for expert in range(layout.count) for layer in layers]
        written = {name: layer_of(name)(rows // len(layers), columns) for name in names}
        tensors = {f"{name}.{part}": each for name, (parts, _) in written.items() for part, each in parts.items()}
        return tensors, torch.stack([weight for _, weight in written.values()]).view(layout.shape(key))

    return projection


def unquantized(rows, columns):
    weight = 0.1 * torch.randn(rows, columns)
    return {"weight": weight}, weight


def check_checkpoint(reference, folder, device, tolerance=1e-4):
    model = load(folder, device)
    assert not list(experts_of(model)[1].parameters())
    assert error(logits(model), logits(reference.to(device))) < tolerance
    return model


@pytest.mark.parametrize("architecture", ["llama4_text", "nemotron_h"])
def test_each_expert_may_have_linear_layers(architecture, device, tmp_path):
    form, reference = writers.compressed_packed(shuffled=architecture == "llama4_text"), original(architecture)
    write(reference, tmp_path, form.config, listed(lambda _: form.layer))
    check_checkpoint(reference, tmp_path, device)


def test_layers_of_experts_that_a_tool_took_apart_and_then_spared_are_joined(device, tmp_path):
    form, reference = writers.compressed_packed(), original("llama4_text")
    write(reference, tmp_path, form.config, listed(lambda _: unquantized))
    parts, weight = form.layer(64, 64)
    reference.model.layers[0].self_attn.q_proj.weight.copy_(weight)
    writers.edit_tensor(tmp_path, "model.layers.0.self_attn.q_proj.weight", None)
    for name, part in parts.items():
        writers.add_tensor(tmp_path, f"model.layers.0.self_attn.q_proj.{name}", part)
    assert error(logits(load(tmp_path, device)), logits(reference.to(device))) < 1e-4


def stacked(layer, ends, *, is_transposed=False, in_halves=False):
    """`ends` gives the end of the key for each of a layer's tensors."""

    def projection(layout, key):
        (count, rows, columns), each = layout.shape(key), layout.layers_in(key) if in_halves else 1
        written = [layer(rows // each, columns) for _ in range(count * each)]
        tensors = {key + end: torch.stack([parts[name] for parts, _ in written]) for name, end in ends.items()}
        for name, tensor in tensors.items():
            if tensor.ndim == 3:
                tensor = tensor.view(count, -1, tensor.shape[-1])
                tensors[name] = tensor.mT if is_transposed and name != "down_proj_scale" else tensor  # As in fbgemm.
        return tensors, torch.stack([weight for _, weight in written]).view(count, rows, columns)

    return projection


def fp8(block, **settings):
    return {"quant_method": "fp8", "weight_block_size": block, "dequantize": True} | settings


def fp8_layer(*block):
    return lambda rows, columns: writers.fp8_layer(rows, columns, block, static=True)


INVERSE, SCALE = {"weight": "", "weight_scale": "_scale_inv"}, {"weight": "", "weight_scale": "_scale"}
STATIC = fp8(None, activation_scheme="static", dequantize=False)
MODELOPT = {"weight": ""} | {name: f"_{name}" for name in ("weight_scale", "weight_scale_2", "input_scale")}
ROUNDED_INPUTS = 0.05
STACKED = {
    # A block of 24 rows has some of the gate's 32 and some of up's.
    "blocks across gate and up": ("qwen3_moe", fp8([24, 24]), stacked(fp8_layer(24, 24), INVERSE), 1e-4),
    "blocks of each half": ("qwen3_moe", fp8([24, 24]), stacked(fp8_layer(24, 24), INVERSE, in_halves=True), 1e-4),
    "Qwen3-VL": ("qwen3_moe", fp8([32, 32]), stacked(fp8_layer(32, 32), INVERSE, is_transposed=True), 1e-4),
    "Mistral 4": (
        "qwen3_moe",
        STATIC,
        stacked(fp8_layer(0, 0), INVERSE | {"input_scale": "_activation_scale"}),
        ROUNDED_INPUTS,
    ),
    "fbgemm": (
        "llama4_text",
        {"quant_method": "fbgemm_fp8"},
        stacked(fp8_layer(1, 0), SCALE, is_transposed=True),
        ROUNDED_INPUTS,
    ),
    "ModelOpt": (
        "llama4_text",
        writers.fp4_config("modelopt"),
        stacked(writers.fp4("modelopt").layer, MODELOPT, is_transposed=True),
        1e-4,
    ),
}


@pytest.mark.filterwarnings("ignore:.*activations")
@pytest.mark.parametrize("case", STACKED)
def test_all_experts_may_share_each_tensor(case, device, tmp_path):
    architecture, config, projection, tolerance = STACKED[case]
    write(reference := original(architecture), tmp_path, config, projection)
    model = check_checkpoint(reference, tmp_path, device, tolerance)
    own, want = experts_of(model)[1].down_proj.weight, experts_of(reference)[1].down_proj
    assert error(own, want.mT if architecture == "llama4_text" else want) < 1e-6


@pytest.mark.parametrize(
    ("key", "change", "problem"),
    [
        ("down_proj_scale_inv", None, "is missing"),
        ("gate_up_proj_scale_inv", lambda scale: scale[:2], "calls for 3 experts"),
        ("gate_up_proj_scale_inv", lambda scale: scale[:, :1].contiguous(), "has the shape"),
    ],
)
def test_a_bad_tensor_of_all_experts_is_named(key, change, problem, tmp_path):
    architecture, config, projection, _ = STACKED["blocks across gate and up"]
    write(original(architecture), tmp_path, config, projection)
    writers.edit_tensor(tmp_path, key := f"model.layers.0.mlp.experts.{key}", change)
    with pytest.raises(ValueError, match=rf"{re.escape(key)}\b.*{problem}"):
        load(tmp_path, "cpu")


def test_experts_of_mixed_schemes_keep_their_codes(device, tmp_path):
    usual, reference = writers.gptq(), original("qwen3_moe")
    others = {
        "0.gate_proj": writers.gptq(shuffled=True).layer,
        "1.up_proj": writers.gptq(bits=8).layer,
        "2.gate_proj": unquantized,
        "0.down_proj": unquantized,
    }
    config = usual.config | {"desc_act": True, "dynamic": {r"+:.*\.1\.up_proj": {"bits": 8}}}
    write(reference, tmp_path, config, listed(lambda name: others.get(name, usual.layer)))
    model = check_checkpoint(reference, tmp_path, device)
    state, prefix = model.state_dict(), "model.layers.0.mlp.experts.gate_up_proj"
    assert [state[f"{prefix}.{number}.codes"].dtype for number in (0, 3)] == [torch.uint8, torch.int8]
    assert_comes_back(model, tmp_path / "again")

    other = copy.deepcopy(model)
    other.load_state_dict(
        {key: 2 * each if key.endswith((".scale", "4.weight")) else each for key, each in state.items()}
    )
    experts_of(reference)[1].gate_up_proj.mul_(2)
    experts_of(reference)[1].down_proj[1:].mul_(2)
    assert error(logits(other), logits(reference)) < 1e-4
    with pytest.raises(RuntimeError, match=r"Missing key.*gate_up_proj\.4\.weight"):
        other.load_state_dict({key: each for key, each in state.items() if key != f"{prefix}.4.weight"})


def test_an_expert_may_have_a_bias(device, tmp_path):
    form, reference = writers.gptq(), original("qwen3_moe")
    write(reference, tmp_path, form.config, listed(lambda _: form.layer))
    writers.add_tensor(tmp_path, "model.layers.0.mlp.experts.1.down_proj.bias", bias := torch.randn(64))

    def add_bias(_, inputs, y):
        return y + (inputs[2] * (inputs[1] == 1)).sum(1, keepdim=True) * bias.to(y)

    experts_of(reference)[1].register_forward_hook(add_bias)
    assert_comes_back(check_checkpoint(reference, tmp_path, device), tmp_path / "again")
