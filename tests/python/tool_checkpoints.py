"""Has the formats' own tools write the folders in checkpoints/, from a tiny random model.

    python tests/python/tool_checkpoints.py [NAME ...]

It needs gptqmodel, autoawq, auto-round, bitsandbytes, compressed-tensors and nvidia-modelopt. Beside each checkpoint,
weights.json holds a digest of each weight as the tool dequantizes it.
"""

import contextlib
import hashlib
import json
import os
import shutil
import sys
import tempfile
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import torch
from safetensors.torch import load_file, save_file
from tiny_models import VOCABULARY, gpt_oss, tiny_model, tokens, transformers

FOLDER = Path(__file__).parent / "checkpoints"
E4M3 = torch.float8_e4m3fn


def projections(model):
    return {name: module for name, module in model.named_modules() if name.endswith("_proj")}


def digest(weight):
    """Of the values, with no regard to the sign of zero."""
    return hashlib.sha256((weight.detach().float() + 0).contiguous().numpy()).hexdigest()[:16]


def llama(dtype):
    return tiny_model(dtype=dtype, intermediate_size=96, tie_word_embeddings=True)


def save(folder, model, tensors, quantization):
    tensors = {key: tensor.contiguous() for key, tensor in tensors.items() if key != "lm_head.weight"}
    save_file(tensors, folder / "model.safetensors")
    config = model.config.to_diff_dict() | {"quantization_config": quantization}
    (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")


def save_plain(dtype):
    import tokenizers

    model = llama(dtype)
    for layer in projections(model).values():
        layer.weight[::3].abs_()  # Gives zero points of 0, whose borrows cross the fields in GPTQ's version 1.
    model.save_pretrained("plain")
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(n): n for n in range(VOCABULARY)}, unk_token="3"))
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="0", eos_token="2").save_pretrained("plain")


def gptqmodel(folder, **settings):
    os.environ["GPTQMODEL_CPU_WORKERS"] = "2"  # Its default is too few for its own loader on two cores.
    import gptqmodel as tool

    save_plain(torch.float16)
    quantizer = tool.GPTQModel.load("plain", tool.QuantizeConfig(device="cpu", offload_to_disk=False, **settings))
    texts = [{"input_ids": ids, "attention_mask": torch.ones_like(ids)} for ids in tokens(batch=8, length=48)]
    quantizer.quantize(texts)
    quantizer.save(str(folder))
    # Its loader would round FP8's float32 scales to a 16-bit model's type.
    options = {"dtype": torch.float32} if settings.get("method") == "fp8" else {}
    theirs = tool.GPTQModel.load(str(folder), device="cpu", backend="torch", **{"dtype": torch.float16} | options).model
    return {name: layer.dequantize_weight(**options).T.half() for name, layer in projections(theirs).items()}


def autoawq(folder):
    from awq.models._config import AwqConfig
    from awq.modules.linear import gemm
    from awq.quantize.quantizer import AwqQuantizer

    model, weights = llama(torch.float16), {}
    settings = SimpleNamespace(group_size=32, zero_point=True, w_bit=4)
    for name, layer in projections(model).items():
        layer.weight.data, scales, zeros = AwqQuantizer.pseudo_quantize_tensor(settings, layer.weight.data)
        packed = gemm.WQLinear_GEMM.from_linear(layer, 4, 32, scales=scales.T, zeros=zeros.T)
        model.set_submodule(name, packed)
        weights[name] = gemm.dequantize_gemm(packed.qweight, packed.qzeros, packed.scales, 4, 32).T
    save(folder, model, model.state_dict(), AwqConfig(q_group_size=32).to_transformers_dict())
    return weights


def compressed_tensors(folder, preset):
    from compressed_tensors import quantization as tool
    from compressed_tensors.compressors import ModelCompressor

    model, scheme = llama(torch.bfloat16), tool.preset_name_to_scheme(preset, ["Linear"])
    for rounding in filter(None, (scheme.weights, scheme.input_activations)):
        rounding.group_size = rounding.group_size and min(rounding.group_size, 32)
        rounding.block_structure = rounding.block_structure and [32, 32]
    tool.apply_quantization_config(model, tool.QuantizationConfig(config_groups={preset: scheme}, ignore=["lm_head"]))
    for layer in projections(model).values():
        layer.weight_scale.data.uniform_(0.5, 1).mul_(0.05 if preset.startswith("W4") else 0.002)
        if preset.startswith("MXFP4"):
            layer.weight_scale.data = 2.0 ** torch.randint(-6, -3, layer.weight_scale.shape).bfloat16()
        if preset.startswith("NVFP4"):
            layer.weight_scale.data = torch.empty(layer.weight_scale.shape).uniform_(100, 448).to(E4M3).bfloat16()
            layer.weight_global_scale.data.uniform_(4000, 8000)
        if hasattr(layer, "input_global_scale"):
            layer.input_global_scale.data.fill_(200)
        if preset.endswith("ASYM"):
            layer.weight_zero_point.data.random_(-8, 8)
        if hasattr(layer, "input_scale"):
            layer.input_scale.data.fill_(0.02)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)
    compressor.decompress_model(model)
    return {name: layer.weight for name, layer in projections(model).items()}


def transformers_fp8(folder, scale_format):
    from transformers.integrations.finegrained_fp8 import Fp8Quantize

    model = llama(torch.bfloat16)
    config = transformers.FineGrainedFP8Config(weight_block_size=(32, 32), scale_fmt=scale_format)
    weights = {f"{name}.weight": layer.weight for name, layer in projections(model).items()}
    tensors = model.state_dict() | Fp8Quantize(SimpleNamespace(quantization_config=config)).convert(weights)
    save(folder, model, tensors, config.to_dict())
    config.dequantize = True
    theirs = transformers.AutoModelForCausalLM.from_pretrained(folder, quantization_config=config)
    return {name: layer.weight for name, layer in projections(theirs).items()}


def transformers_mxfp4(folder):
    """Its quantizer needs a GPU, so the blocks are random bytes. Its loader says what they mean."""
    model = gpt_oss(torch.bfloat16, tie_word_embeddings=True)
    tensors, config = model.state_dict(), transformers.Mxfp4Config()
    for key in [key for key in tensors if key.endswith("_proj")]:
        experts, columns, rows = tensors.pop(key).shape
        tensors[f"{key}_blocks"] = torch.randint(256, (experts, rows, columns // 32, 16), dtype=torch.uint8)
        tensors[f"{key}_scales"] = torch.randint(120, 125, (experts, rows, columns // 32), dtype=torch.uint8)
    save(folder, model, tensors, config.to_dict())
    config.dequantize = True
    theirs = transformers.AutoModelForCausalLM.from_pretrained(folder, quantization_config=config)
    (experts,) = (layer.mlp.experts for layer in theirs.model.layers)
    gate_up = torch.cat([experts.gate_up_proj.mT[:, first::2] for first in (0, 1)], dim=1)
    return {
        f"model.layers.0.mlp.experts.{name}_proj": w
        for name, w in [("gate_up", gate_up), ("down", experts.down_proj.mT)]
    }


def modelopt(folder, recipe, cache=None, has_experts=False):
    import modelopt.torch.quantization as tool
    from modelopt.torch.export import export_hf_checkpoint
    from modelopt.torch.quantization.qtensor import FP8QTensor, NVFP4QTensor

    model = tiny_model("qwen3_moe", torch.bfloat16, tie_word_embeddings=True) if has_experts else llama(torch.bfloat16)
    names, config = list(projections(model)), getattr(tool, recipe)
    model.config.architectures = [type(model).__name__]
    if cache:
        config = tool.update_quant_cfg_with_kv_cache_quant(config, getattr(tool, cache)["quant_cfg"])
    export_hf_checkpoint(tool.quantize(model, config, lambda model: model(tokens(length=32))), export_dir=folder)
    tensors = load_file(folder / "model.safetensors")

    def dequantized(name):
        codes, scale, second = (tensors.get(f"{name}.weight{part}") for part in ("", "_scale", "_scale_2"))
        if second is None:
            return FP8QTensor(codes.shape, torch.float32, codes).dequantize(scale=scale.view(-1, 1))
        weight = NVFP4QTensor((len(codes), 2 * codes.shape[1]), torch.float32, codes)
        return weight.dequantize(scale=scale, double_scale=second, block_sizes={-1: 16})

    weights, experts = {name: dequantized(name) for name in names}, "model.layers.0.mlp.experts"
    for parts in [("gate", "up"), ("down",)] if has_experts else []:
        each = [torch.cat([dequantized(f"{experts}.{number}.{part}_proj") for part in parts]) for number in range(3)]
        weights[f"{experts}.{'_'.join(parts)}_proj"] = torch.stack(each)
    return weights


def bitsandbytes(folder, **settings):
    import bitsandbytes.functional as tool

    llama(torch.bfloat16).save_pretrained("plain")
    config = transformers.BitsAndBytesConfig(**settings)
    load = partial(transformers.AutoModelForCausalLM.from_pretrained, device_map="cpu")
    load("plain", quantization_config=config).save_pretrained(folder)

    def dequantized(weight):
        if config.load_in_8bit:
            return tool.int8_vectorwise_dequant(weight.data, weight.SCB).bfloat16()
        return tool.dequantize_4bit(weight.data, weight.quant_state)

    layers = {name: layer for name, layer in projections(load(folder)).items() if type(layer) is not torch.nn.Linear}
    return {name: dequantized(layer.weight) for name, layer in layers.items()}


def run_auto_round(folder, dtype, packing, **settings):
    import auto_round as tool

    save_plain(dtype)
    settings |= {"dataset": list(tokens(batch=8, length=32).split(1)), "nsamples": 8, "seqlen": 32}
    quantizer = tool.AutoRound("plain", iters=0, disable_opt_rtn=True, device_map="cpu", **settings)
    quantizer.quantize_and_save("written", format=packing)
    (config,) = Path("written").rglob("config.json")
    shutil.copytree(config.parent, folder, dirs_exist_ok=True)


def auto_round(folder, packing="auto_round", dtype=torch.float16, **settings):
    run_auto_round(folder, dtype, packing, **settings)
    config = transformers.AutoRoundConfig(backend="torch")
    theirs = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, quantization_config=config)

    def dequantized(layer):
        if hasattr(layer, "qweight"):
            return layer(torch.eye(layer.infeatures, dtype=dtype)).T
        return layer.dequant_weight_online().to(dtype)

    layers = {name: layer for name, layer in projections(theirs).items() if type(layer) is not torch.nn.Linear}
    return {name: dequantized(layer) for name, layer in layers.items()}


def auto_round_with_zero_points(folder, packing):
    """Its loader has no kernel for these on a CPU, so the layers that it packs with say what they mean."""
    from auto_round.export.export_to_awq.utils import dequantize_gemm
    from auto_round_extension.torch.qlinear_torch_zp import QuantLinear

    run_auto_round(folder, torch.float16, packing, group_size=32, sym=False, disable_model_free=True)
    tensors, weights = load_file(folder / "model.safetensors"), {}
    for name, plain in projections(llama(torch.float16)).items():
        parts = {key: tensors[f"{name}.{key}"] for key in ("qweight", "qzeros", "scales")}
        if "awq" in packing:
            weights[name] = dequantize_gemm(**parts, bits=4, group_size=32).T
        else:
            (layer := QuantLinear(4, 32, plain.in_features, plain.out_features, bias=False)).load_state_dict(parts)
            weights[name] = layer(torch.eye(plain.in_features).half()).T
    return weights


MIXED = {"k_proj": {"bits": 16}, "model.layers.0.mlp.down_proj": {"bits": 8}, ".*(gate|up)_proj": {"group_size": 64}}
nf4 = partial(bitsandbytes, load_in_4bit=True, bnb_4bit_quant_type="nf4")
gptq = partial(gptqmodel, bits=4, act_group_aware=False)
WRITERS = {
    "gptqmodel-v1-ordered": partial(gptq, format="gptq", sym=False, desc_act=True, group_size=32),
    "gptqmodel-v1-dynamic": partial(
        gptq, format="gptq", sym=True, group_size=32, dynamic={".*down": {"group_size": -1}}
    ),
    "gptqmodel-v2-rows": partial(gptq, format="gptq_v2", sym=False, desc_act=False, group_size=-1),
    "gptqmodel-8-bits": partial(gptq, bits=8, format="gptq", sym=False, desc_act=True, group_size=32),
    "gptqmodel-fp8-rows": partial(gptqmodel, bits=8, method="fp8", format="fp8"),
    "gptqmodel-fp8-blocks": partial(
        gptqmodel, bits=8, method="fp8", format="fp8", weight_scale_method="block", weight_block_size=[32, 32]
    ),
    "autoawq": autoawq,
    **{
        f"compressed-tensors-{preset.lower().replace('_', '-')}": partial(compressed_tensors, preset=preset)
        for preset in (
            "W4A16",
            "W4A16_ASYM",
            "W4A8",
            "W8A16",
            "W8A8",
            "FP8",
            "FP8_DYNAMIC",
            "FP8_BLOCK",
            "MXFP4",
            "NVFP4",
            "NVFP4A16",
        )
    },
    "transformers-fp8": partial(transformers_fp8, scale_format="float"),
    "transformers-fp8-ue8m0": partial(transformers_fp8, scale_format="ue8m0"),
    "transformers-mxfp4": transformers_mxfp4,
    "modelopt-fp8": partial(modelopt, recipe="FP8_DEFAULT_CFG", cache="FP8_KV_CFG"),
    "modelopt-fp8-rows": partial(modelopt, recipe="FP8_PER_CHANNEL_PER_TOKEN_CFG"),
    "modelopt-nvfp4": partial(modelopt, recipe="NVFP4_DEFAULT_CFG"),
    "modelopt-nvfp4-experts": partial(modelopt, recipe="NVFP4_DEFAULT_CFG", has_experts=True),
    "bitsandbytes-nf4": partial(nf4, bnb_4bit_use_double_quant=True, llm_int8_skip_modules=["k_proj", "lm_head"]),
    "bitsandbytes-nf4-as-floats": partial(nf4, bnb_4bit_quant_storage="bfloat16"),
    "bitsandbytes-fp4": partial(bitsandbytes, load_in_4bit=True, bnb_4bit_quant_type="fp4"),
    "bitsandbytes-int8": partial(bitsandbytes, load_in_8bit=True),
    "autoround-mixed": partial(auto_round, group_size=32, sym=True, layer_config=MIXED),
    "autoround-own": partial(auto_round, group_size=32, sym=False, layer_config={"up_proj": {"group_size": 64}}),
    "autoround-gptqmodel": partial(auto_round, packing="auto_round:gptqmodel", group_size=32, sym=False),
    "autoround-gptq": partial(auto_round_with_zero_points, packing="auto_round:auto_gptq"),
    "autoround-awq": partial(auto_round_with_zero_points, packing="auto_round:auto_awq"),
    "autoround-mxfp4": partial(auto_round, dtype=torch.bfloat16, scheme="MXFP4"),
    "autoround-nvfp4": partial(auto_round, dtype=torch.bfloat16, scheme="NVFP4"),
}


def write(name):
    target = FOLDER.resolve() / name
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):  # The tools also write logs.
        (folder := Path("quantized")).mkdir()
        weights = WRITERS[name](folder)
        target.mkdir(parents=True, exist_ok=True)
        for file in "config.json", "quantize_config.json", "hf_quant_config.json", "model.safetensors":
            if (folder / file).exists():
                shutil.copyfile(folder / file, target / file)
    (target / "weights.json").write_text(json.dumps({key: digest(w) for key, w in weights.items()}, indent=2) + "\n")


if __name__ == "__main__":
    torch.compiler.set_stance("force_eager")  # GPTQModel would spend minutes compiling its decoder.
    for name in sys.argv[1:] or WRITERS:
        write(name)
