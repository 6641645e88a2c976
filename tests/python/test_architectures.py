"""`from_pretrained` builds the class that a checkpoint names, with all its parts."""

import json

import pytest
import torch
from fusemm.torch import QuantizedLinear, from_pretrained, quantize
from safetensors.torch import save_file
from tiny_models import VOCABULARY, error, reference_of, tiny_model, tokens, transformers

TEXT = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
VISION = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1, "num_attention_heads": 2}
VISION |= {"image_size": 8, "patch_size": 4}
QWEN_VISION = {"hidden_size": 32, "intermediate_size": 48, "depth": 1, "num_heads": 2, "out_hidden_size": 64}
QWEN_VISION |= {"patch_size": 2, "num_position_embeddings": 4}
SEQ2SEQ = {"vocab_size": VOCABULARY, "d_model": 32, "pad_token_id": 0, "decoder_start_token_id": 0}
BART = {
    f"{side}_{key}": size
    for side in ("encoder", "decoder")
    for key, size in {"layers": 1, "ffn_dim": 48, "attention_heads": 2}.items()
}
CLASSES = {
    "LlamaModel": TEXT,
    "LlamaForSequenceClassification": TEXT,
    "BertForMaskedLM": TEXT,
    "T5ForConditionalGeneration": SEQ2SEQ | {"num_layers": 1, "d_ff": 48, "d_kv": 8, "num_heads": 2},
    "MarianMTModel": SEQ2SEQ | BART,
    "MllamaForCausalLM": TEXT | {"cross_attention_layers": []},
    "Emu3ForCausalLM": TEXT,
    "Gemma3ForConditionalGeneration": {"text_config": TEXT, "vision_config": VISION, "mm_tokens_per_image": 4},
    "Mistral3ForConditionalGeneration": {"text_config": TEXT, "vision_config": VISION},
    "Qwen3_5ForConditionalGeneration": {
        "text_config": TEXT | {"layer_types": ["full_attention"]},
        "vision_config": QWEN_VISION,
    },
}


def build(name, settings=None):
    kind = getattr(transformers, name)
    return kind(kind.config_class(**json.loads(json.dumps(settings or CLASSES[name])))).eval().requires_grad_(False)


def run(model):
    extra = {"decoder_input_ids": tokens()} if model.config.is_encoder_decoder else {}
    return model(tokens(), **extra)[0]


def load(folder, **options):
    return from_pretrained(folder, device="cpu", dtype=torch.float32, **options)


def edit_config(folder, **changes):
    file = folder / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


@pytest.mark.parametrize("name", CLASSES)
def test_a_checkpoint_loads_whole_and_its_towers_stay_unquantized(name, tmp_path):
    original = build(name)
    original.save_pretrained(tmp_path)
    model = load(tmp_path, scheme="int4")
    assert type(model) is type(original)
    quantized = [key for key, module in model.named_modules() if isinstance(module, QuantizedLinear)]
    assert quantized and ("vision_config" not in CLASSES[name] or all("language_model" in key for key in quantized))
    for key, parameter in model.named_parameters():
        assert torch.equal(parameter, original.get_parameter(key)), key
    assert error(run(model), run(reference_of(original, model))) < 1e-4


@pytest.mark.parametrize("name", CLASSES)
def test_a_version_1_folder_of_any_class_loads(name, tmp_path):
    model = quantize(build(name), "int4")
    save_file({key: part.clone() for key, part in model.state_dict().items()}, tmp_path / "model.safetensors")
    model.config.save_pretrained(tmp_path)
    edit_config(tmp_path, architectures=[name], quantization_config={"quant_method": "fusemm", "version": 1})
    loaded = load(tmp_path)
    assert type(loaded) is type(model) and torch.equal(run(loaded), run(model))


def test_a_version_1_folder_of_a_partly_quantized_model_loads(tmp_path):
    model = tiny_model()
    model.save_pretrained(tmp_path)
    quantize(model.model.layers, "int4")
    save_file(model.state_dict(), tmp_path / "model.safetensors")
    assert torch.equal(run(load(tmp_path)), run(model))


@pytest.mark.parametrize(
    ("name", "architectures"),
    [("Qwen3_5ForConditionalGeneration", None), ("LlamaForSequenceClassification", ["LLaMAForSequenceClassification"])],
)
def test_the_model_type_makes_up_for_a_missing_or_unknown_name(name, architectures, tmp_path):
    build(name).save_pretrained(tmp_path)
    edit_config(tmp_path, architectures=architectures)
    assert type(load(tmp_path)).__name__ == name


def test_a_quantized_layer_may_be_saved_under_the_name_of_a_tied_one(tmp_path):
    original = build("BlipForConditionalGeneration", {"text_config": TEXT, "vision_config": VISION})
    original.save_pretrained(tmp_path)
    got, expected = (model.text_decoder.cls.predictions.decoder for model in (load(tmp_path), original))
    assert error(got.weight, expected.weight) < 0.05


def test_tensors_may_lie_at_any_offset_of_their_file(tmp_path):
    tiny_model().save_pretrained(tmp_path)
    expected, file = run(load(tmp_path)), tmp_path / "model.safetensors"
    data = file.read_bytes()
    size = int.from_bytes(data[:8], "little")
    file.write_bytes((size + 1).to_bytes(8, "little") + data[8 : 8 + size] + b" " + data[8 + size :])
    assert torch.equal(run(load(tmp_path)), expected)
    assert torch.equal(run(quantize(transformers.AutoModelForCausalLM.from_pretrained(tmp_path), "fp8")), expected)


def test_json_files_may_have_a_byte_order_mark(tmp_path):
    tiny_model().save_pretrained(tmp_path, max_shard_size="50KB")
    expected = run(load(tmp_path))
    for file in tmp_path.glob("*.json"):
        file.write_text(file.read_text(), encoding="utf-8-sig")
    assert torch.equal(run(load(tmp_path)), expected)
