"""FP8 as Mistral and DeepSeek publish it, held against what transformers makes of the same folder."""

import json
import re

import checkpoint_writers as writers
import pytest
import torch
from fusemm.torch import from_pretrained
from safetensors.torch import load_file, save_file
from tiny_models import error, tiny_model, tokens, transformers

DEEPSEEKS_NAMES = {"model.": "", "embed_tokens": "embed", "hc_head.hc_": "hc_head_", "attn.norm": "attn.kv_norm"}
"""Where transformers does not save under them."""


def rewrite(folder, tensors_of, **settings):
    """`tensors_of` gives what stands for a key and its tensor."""
    stored = load_file(file := folder / "model.safetensors")
    tensors = {name: part.clone() for key, tensor in stored.items() for name, part in tensors_of(key, tensor).items()}
    save_file(tensors, file, {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | settings))


def test_static_scales_in_a_mistral_3(tmp_path):
    text = tiny_model("ministral3").config.to_dict()
    tower = {"model_type": "pixtral", "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "head_dim": 8}
    config = transformers.Mistral3Config(text_config=text, vision_config=tower | {"num_attention_heads": 2})
    transformers.Mistral3ForConditionalGeneration(config).save_pretrained(tmp_path)

    def tensors_of(key, tensor):
        if not re.match(r"language_model\..*_proj\.weight", key):
            return {key: tensor}
        scale, layer = (tensor.abs().max() / 440).bfloat16(), key.removesuffix("weight")
        codes = (tensor / scale).to(torch.float8_e4m3fn)
        return {key: codes, f"{key}_scale_inv": scale, f"{layer}activation_scale": torch.tensor(0.03125).bfloat16()}

    settings = {"quant_method": "fp8", "activation_scheme": "static", "dequantize": False, "weight_block_size": None}
    settings["modules_to_not_convert"] = ["model.vision_tower", "model.multi_modal_projector", "lm_head"]
    rewrite(tmp_path, tensors_of, quantization_config=settings)
    ours = from_pretrained(tmp_path, device="cpu", dtype=torch.float32)
    options = {"quantization_config": transformers.FineGrainedFP8Config(dequantize=True), "dtype": torch.float32}
    theirs = transformers.Mistral3ForConditionalGeneration.from_pretrained(tmp_path, **options)
    layers = [name for name, _ in theirs.named_modules() if re.search(r"language_model.*_proj$", name)]
    assert len(layers) == 7
    for name in layers:
        assert torch.equal(ours.get_submodule(name).weight, theirs.get_submodule(name).weight)
        assert ours.state_dict()[f"{name}.input_scale"] == 0.03125


@pytest.mark.skipif(not hasattr(torch, "float8_e8m0fnu"), reason="transformers needs this type for the scales")
@pytest.mark.parametrize("experts", ["fp4", "fp8"])
def test_deepseek_v4(experts, tmp_path):
    sizes = {"head_dim": 32, "num_key_value_heads": 1, "q_lora_rank": 32, "o_lora_rank": 32, "o_groups": 2}
    sizes |= {"n_routed_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 64, "sliding_window": 4}
    sizes |= {"index_n_heads": 2, "index_head_dim": 32, "layer_types": ["compressed_sparse_attention"]}
    tiny_model("deepseek_v4", mlp_layer_types=["moe"], swiglu_limit=0.5, **sizes).save_pretrained(tmp_path)

    def tensors_of(key, tensor):
        for saved, published in DEEPSEEKS_NAMES.items():
            key = key.replace(saved, published)
        scale_key = key.removesuffix("weight") + "scale"
        if not re.search(r"(\.w[123]|\.attn\.w(q_a|q_b|kv|o_a|o_b)|indexer\.wq_b)\.weight$", key):
            return {key: tensor}
        if experts == "fp4" and ".experts." in key:
            pairs, exponents, _ = writers.to_fp4(tensor, 32)
            return {key: pairs.view(torch.int8), scale_key: exponents.view(torch.float8_e8m0fnu)}
        scale = 2.0 ** torch.randint(-10, -8, (len(tensor) // 32, tensor.shape[1] // 32))
        codes = (tensor / scale.kron(torch.ones(32, 32))).clamp(-448, 448).to(torch.float8_e4m3fn)
        return {key: codes, scale_key: scale.to(torch.float8_e8m0fnu) if experts == "fp4" else scale}

    settings = {"quant_method": "fp8", "activation_scheme": "dynamic", "fmt": "e4m3", "scale_fmt": "ue8m0"}
    settings |= {"weight_block_size": [32, 32], "dequantize": True}  # So that neither rounds its activations.
    rewrite(tmp_path, tensors_of, quantization_config=settings, expert_dtype=experts)
    writers.add_tensor(tmp_path, "mtp.0.ffn.experts.0.w1.weight", torch.ones(2, 16, dtype=torch.int8))
    ours = from_pretrained(tmp_path, device="cpu", dtype=torch.float32)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32)
    assert error(ours(tokens(length=9)).logits, theirs(tokens(length=9)).logits) < 1e-5
    codes = ours.state_dict()["model.layers.0.mlp.experts.down_proj.codes"]
    assert codes.dtype == (torch.uint8 if experts == "fp4" else torch.float8_e4m3fn)
