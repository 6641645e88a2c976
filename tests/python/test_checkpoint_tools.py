"""Checkpoints from the formats' own tools, whose dequantized weights ours must equal. Each test needs its tool."""

import json
from types import SimpleNamespace

import pytest
import torch
from fusemm.torch import from_pretrained
from safetensors.torch import save_file
from tiny_models import VOCABULARY, tiny_model, tokens, transformers

pytestmark = pytest.mark.filterwarnings("ignore")


def llama(dtype=torch.float16):
    return tiny_model(dtype=dtype, hidden_size=128, intermediate_size=256, head_dim=64)


def projections(model):
    return {name: module for name, module in model.named_modules() if name.endswith("_proj")}


def assert_loads_as(folder, expected):
    ours = projections(from_pretrained(folder, device="cpu", dtype=next(iter(expected.values())).dtype))
    assert ours.keys() == expected.keys()
    for name, weight in expected.items():
        assert ours[name].weight.dtype == weight.dtype and torch.equal(ours[name].weight, weight), name


def save(folder, model, tensors, quantization):
    save_file({key: tensor.contiguous() for key, tensor in tensors.items()}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(model.config.to_diff_dict() | {"quantization_config": quantization}))


@pytest.mark.parametrize(
    "settings",
    [
        {"format": "gptq", "sym": True, "desc_act": False, "group_size": 128},
        {"format": "gptq", "sym": False, "desc_act": True, "group_size": 32},
        {"format": "gptq_v2", "sym": True, "desc_act": True, "group_size": 64},
        {"format": "gptq_v2", "sym": False, "desc_act": False, "group_size": -1},
    ],
    ids=str,
)
def test_gptqmodel(settings, tmp_path, monkeypatch):
    monkeypatch.setenv("GPTQMODEL_CPU_WORKERS", "2")  # Its default is too few for its own loader on two cores.
    gptqmodel, tokenizers = pytest.importorskip("gptqmodel"), pytest.importorskip("tokenizers")
    monkeypatch.chdir(tmp_path)  # It writes logs.
    model = llama()
    for layer in projections(model).values():
        layer.weight[::3].abs_()  # Gives zero points of 0, whose borrows cross the fields in version 1.
    model.save_pretrained("plain")
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(n): n for n in range(VOCABULARY)}, unk_token="3"))
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="0", eos_token="2").save_pretrained("plain")

    config = gptqmodel.QuantizeConfig(bits=4, device="cpu", act_group_aware=False, offload_to_disk=False, **settings)
    tool = gptqmodel.GPTQModel.load("plain", config)
    tool.quantize([{"input_ids": ids, "attention_mask": torch.ones_like(ids)} for ids in tokens(batch=8, length=48)])
    tool.save("quantized")
    theirs = gptqmodel.GPTQModel.load("quantized", device="cpu", backend="torch", dtype=torch.float16).model
    assert_loads_as("quantized", {name: layer.dequantize_weight().T for name, layer in projections(theirs).items()})


def test_autoawq(tmp_path):
    gemm = pytest.importorskip("awq.modules.linear.gemm")
    from awq.models._config import AwqConfig
    from awq.quantize.quantizer import AwqQuantizer

    model, expected = llama(), {}
    settings = SimpleNamespace(group_size=64, zero_point=True, w_bit=4)
    for name, layer in projections(model).items():
        layer.weight.data, scales, zeros = AwqQuantizer.pseudo_quantize_tensor(settings, layer.weight.data)
        packed = gemm.WQLinear_GEMM.from_linear(layer, 4, 64, scales=scales.T, zeros=zeros.T)
        model.set_submodule(name, packed)
        expected[name] = gemm.dequantize_gemm(packed.qweight, packed.qzeros, packed.scales, 4, 64).T
    save(tmp_path, model, model.state_dict(), AwqConfig(q_group_size=64).to_transformers_dict())
    assert_loads_as(tmp_path, expected)


@pytest.mark.parametrize("preset", ["W4A16", "W4A16_ASYM", "FP8", "FP8_DYNAMIC", "FP8_BLOCK"])
def test_compressed_tensors(preset, tmp_path):
    tool = pytest.importorskip("compressed_tensors.quantization")
    from compressed_tensors.compressors import ModelCompressor

    model = llama(torch.bfloat16)
    tool.apply_quantization_config(
        model, tool.QuantizationConfig(config_groups={preset: ["Linear"]}, ignore=["lm_head"])
    )
    for layer in projections(model).values():
        layer.weight_scale.data.uniform_(0.5, 1).mul_(0.05 if preset.startswith("W4") else 0.002)
        if preset.endswith("ASYM"):
            layer.weight_zero_point.data.random_(-8, 8)
        if hasattr(layer, "input_scale"):
            layer.input_scale.data.fill_(0.02)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(tmp_path, max_shard_size="100KB")
    compressor.update_config(tmp_path)
    compressor.decompress_model(model)
    assert_loads_as(tmp_path, {name: layer.weight for name, layer in projections(model).items()})


@pytest.mark.parametrize("scale_format", ["float", "ue8m0"])
def test_transformers_block_fp8(scale_format, tmp_path):
    from transformers.integrations.finegrained_fp8 import Fp8Quantize

    model, config = llama(torch.bfloat16), transformers.FineGrainedFP8Config(scale_fmt=scale_format)
    tensors = model.state_dict()
    weights = {f"{name}.weight": layer.weight for name, layer in projections(model).items()}
    tensors |= Fp8Quantize(SimpleNamespace(quantization_config=config)).convert(weights)
    save(tmp_path, model, tensors, config.to_dict())
    dequantize = transformers.FineGrainedFP8Config(dequantize=True)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=dequantize)
    assert_loads_as(tmp_path, {name: layer.weight for name, layer in projections(theirs).items()})
