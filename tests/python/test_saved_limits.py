"""Where transformers raises on a saved folder, or gives other logits, the folder is not the cause."""

import pytest
import torch
from fusemm.torch import quantize
from test_architectures import VISION, build
from test_saved_for_others import OTHER_ROUNDING
from tiny_models import error, tiny_model, tokens
from torch import nn

tool = pytest.importorskip("compressed_tensors.quantization")
compressors = pytest.importorskip("compressed_tensors.compressors")


def moe():
    return tiny_model("qwen3_moe", hidden_size=128, moe_intermediate_size=256, head_dim=32)


def save_with_the_tool(model, preset, folder):
    """It quantizes only linear layers, so experts are taken apart first."""
    for name, module in list(model.named_modules()):
        if name.endswith(".experts"):
            count, outer, inner = module.down_proj.shape
            sizes = {"gate_proj": (outer, inner), "up_proj": (outer, inner), "down_proj": (inner, outer)}
            experts = [{key: nn.Linear(*size, bias=False) for key, size in sizes.items()} for _ in range(count)]
            model.set_submodule(name, nn.ModuleList(map(nn.ModuleDict, experts)))
    scheme = tool.preset_name_to_scheme(preset, ["Linear"])
    scheme.weights.group_size = scheme.weights.group_size and 16
    tool.apply_quantization_config(model, tool.QuantizationConfig(config_groups={preset: scheme}, ignore=["lm_head"]))
    for key, parameter in model.named_parameters():
        if key.endswith(".weight_scale"):
            parameter.data.fill_(0.01)
    compressor = compressors.ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder, save_original_format=False)
    compressor.update_config(folder)


@pytest.mark.parametrize("preset", ["W4A16", "FP8_DYNAMIC"])
def test_transformers_reads_the_tools_other_experts(preset, tmp_path):
    save_with_the_tool(model := moe(), preset, tmp_path)
    assert not type(model).from_pretrained(tmp_path, output_loading_info=True)[1]["missing_keys"]


@pytest.mark.parametrize(
    ("make", "scheme", "preset", "message"),
    [
        (moe, "int4", "W4A16_ASYM", "automatic conversion"),
        (moe, "fp8-block", "FP8_BLOCK", "automatic conversion"),
        (lambda: tiny_model("falcon"), "int4", "W4A16", "no attribute .weight"),
        (lambda: build("T5ForConditionalGeneration"), "int4", "W4A16", "no attribute .weight"),
        (lambda: build("SiglipVisionModel", VISION), "int4", "W4A16", "no attribute .weight"),
    ],
    ids=["experts with zero points", "experts in blocks", "Falcon", "T5", "SigLIP"],
)
def test_transformers_raises_alike_on_the_folder_of_compressed_tensors(make, scheme, preset, message, tmp_path):
    model = quantize(make(), scheme)
    model.save_pretrained(tmp_path / "ours")
    save_with_the_tool(make(), preset, tmp_path / "theirs")
    for writer in "ours", "theirs":
        with pytest.raises((RuntimeError, AttributeError), match=message):
            type(model).from_pretrained(tmp_path / writer)


@pytest.mark.parametrize("seed", range(4))
def test_fp8_experts_arrive_exactly_and_give_our_logits_on_the_same_routes(seed, tmp_path):
    """A token near a tie between two experts takes the other after any change in rounding, and is then far off."""
    model = quantize(tiny_model("mixtral", torch.bfloat16, seed, num_hidden_layers=2), "fp8")
    model.save_pretrained(tmp_path)
    theirs, routes = type(model).from_pretrained(tmp_path), []
    for layer, reference in zip(model.model.layers, theirs.model.layers, strict=True):
        for name, weight in reference.mlp.experts.named_parameters():
            assert torch.equal(weight, getattr(layer.mlp.experts, name).weight)
        layer.mlp.experts.register_forward_pre_hook(lambda _, inputs: routes.append(inputs[1:]))
        reference.mlp.experts.register_forward_pre_hook(lambda _, inputs: (inputs[0], *routes.pop(0)))
    expected = model(tokens()).logits
    assert error(theirs(tokens()).logits, expected) < OTHER_ROUNDING
