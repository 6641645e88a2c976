"""What `save_pretrained` writes comes back as it was, and what could not is refused."""

import copy
import json
import pickle
import subprocess
import sys

import pytest
import torch
from fusemm.torch import from_pretrained, parallelize, quantize
from tiny_models import error, tiny_model, tokens, transformers
from torch import nn

SIZES = {
    "vocab_size": 96,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
}
TEXT = SIZES | {"num_key_value_heads": 2, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
VISION = SIZES | {"image_size": 8, "patch_size": 4}
SEQUENCES = {"vocab_size": 96, "d_model": 64, "d_kv": 16, "d_ff": 128, "num_layers": 1, "num_heads": 4}
CLASSES = {
    "LlamaModel": ("llama", TEXT),
    "LlamaForSequenceClassification": ("llama", TEXT),
    "BertForMaskedLM": ("bert", SIZES),
    "T5ForConditionalGeneration": ("t5", SEQUENCES),
    "ViTForImageClassification": ("vit", VISION | {"num_labels": 32}),
    "LlavaForConditionalGeneration": ("llava", {"text_config": TEXT, "vision_config": VISION}),
    "MllamaForCausalLM": ("mllama", {"text_config": TEXT | {"cross_attention_layers": []}}),
    "Emu3ForCausalLM": ("emu3", {"text_config": TEXT}),
}
LOW_RANKS = {"q_lora_rank": 32, "o_lora_rank": 16, "o_groups": 2, "index_n_heads": 2, "index_head_dim": 16}
FEW_EXPERTS = {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
WITH_FLOAT32_PARTS = {
    "xlnet": {"vocab_size": 96, "d_model": 64, "n_layer": 1, "n_head": 4, "d_inner": 128},
    "deepseek_v4": TEXT | LOW_RANKS | FEW_EXPERTS | {"head_dim": 32, "num_key_value_heads": 1},
}

pytestmark = pytest.mark.filterwarnings("ignore:Only fusemm will load")


def outputs(model):
    if model.main_input_name == "pixel_values":
        return model(torch.linspace(-1, 1, 192).view(1, 3, 8, 8).to(model.device, model.dtype))[0]
    ids = tokens(model.device)
    return model(ids, **({"decoder_input_ids": ids} if model.config.is_encoder_decoder else {}))[0]


def assert_comes_back(model, folder, **options):
    model.save_pretrained(folder, **options)
    loaded = from_pretrained(folder, device=model.device, dtype=model.dtype)
    assert type(loaded) is type(model)
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)
    assert torch.equal(outputs(loaded), outputs(model))


def quantization_config(folder):
    return json.loads((folder / "config.json").read_text())["quantization_config"]


@pytest.mark.parametrize("scheme", ["int4", "fp8", "fp8-block"])
@pytest.mark.parametrize("inner", [48, 131, 192, 256])
@pytest.mark.parametrize("architecture", ["llama", "mixtral"])
def test_codes_and_scales_come_back_whether_or_not_groups_divide_k(architecture, inner, scheme, tmp_path, device):
    model = tiny_model(architecture, torch.bfloat16, intermediate_size=inner).to(device)
    assert_comes_back(quantize(model, scheme), tmp_path)


@pytest.mark.parametrize("scheme", ["fp8-weights", "int8", "mxfp4", "nvfp4"])
@pytest.mark.parametrize("architecture, inner", [("llama", 96), ("mixtral", 96), ("mixtral", 50)])
def test_weights_of_8_bits_and_fp4_come_back(architecture, inner, scheme, tmp_path, device):
    model = tiny_model(architecture, torch.bfloat16, intermediate_size=inner).to(device)
    assert_comes_back(quantize(model, scheme), tmp_path)
    is_only_ours = (scheme, inner) == ("mxfp4", 50) or (scheme, architecture) == ("nvfp4", "mixtral")
    assert ("quant_method" not in quantization_config(tmp_path)) == is_only_ours


@pytest.mark.parametrize("name", CLASSES)
def test_a_model_comes_back_as_its_own_class(name, tmp_path):
    model_type, settings = CLASSES[name]
    config = transformers.AutoConfig.for_model(model_type, **copy.deepcopy(settings))
    model = getattr(transformers, name)(config.text_config if name.endswith("ForCausalLM") else config)
    assert_comes_back(quantize(model, "int4"), tmp_path)


def with_float32_parts(architecture):
    config = transformers.AutoConfig.for_model(architecture, **WITH_FLOAT32_PARTS[architecture])
    return transformers.AutoModelForCausalLM.from_config(config).eval()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("architecture", WITH_FLOAT32_PARTS)
def test_a_class_that_makes_float32_tensors_comes_back_in_16_bits(architecture, dtype, tmp_path):
    assert_comes_back(quantize(with_float32_parts(architecture).to(dtype), "int4"), tmp_path)


@pytest.mark.parametrize("architecture", WITH_FLOAT32_PARTS)
def test_such_a_class_runs_in_another_type_than_it_was_saved_in(architecture, tmp_path):
    model = quantize(with_float32_parts(architecture), "int4")
    model.save_pretrained(tmp_path / "float32")
    loaded = from_pretrained(tmp_path / "float32", device="cpu")
    assert loaded.dtype == torch.bfloat16 and error(outputs(loaded), outputs(model)) < 0.02
    assert all(tensor.dtype == torch.float32 for key, tensor in loaded.named_parameters() if key.endswith("sinks"))
    assert_comes_back(loaded, tmp_path / "bfloat16")


@pytest.mark.parametrize("inner", [128, 131], ids=["compressed-tensors", "only fusemm"])
def test_a_tensor_that_the_user_kept_in_float32_is_not_rounded(inner, tmp_path):
    model = quantize(tiny_model("olmo2", torch.bfloat16, intermediate_size=inner), "int4")
    model.model.norm.float().weight.uniform_()
    assert_comes_back(model, tmp_path)


@pytest.mark.parametrize(
    ("architecture", "part"), [("llama", "model.layers"), ("mixtral", "model"), ("gpt2", "transformer.h.0.attn")]
)
def test_a_model_of_which_a_part_was_quantized_comes_back(architecture, part, tmp_path):
    model = tiny_model(architecture)
    quantize(model.get_submodule(part), "int4")
    assert_comes_back(model, tmp_path)


def test_a_model_in_a_wrapper_comes_back_and_so_does_its_base(tmp_path):
    model = tiny_model()
    quantize(nn.ModuleDict({"policy": model, "value": nn.Linear(64, 1)}), "int4")
    assert_comes_back(model, tmp_path / "whole")
    assert_comes_back(model.model, tmp_path / "base")


def test_layers_of_several_schemes_come_back(tmp_path):
    model = tiny_model("qwen2_moe", num_hidden_layers=3)
    quantize(model.model.layers[0], "int4", skip=["k_proj", "shared_expert"])
    quantize(model.model.layers[1], "fp8", skip=["experts"])
    assert_comes_back(model, tmp_path)
    assert quantization_config(tmp_path)["format"] == "mixed-precision"


def test_a_quantized_head_comes_back_though_the_config_ties_it(tmp_path):
    model = tiny_model("qwen2")
    model.lm_head = quantize(model.lm_head, "fp8")
    assert_comes_back(model, tmp_path)


@pytest.mark.parametrize("options", [{"max_shard_size": "10KB"}, {"save_original_format": False}])
def test_options_change_only_the_files(options, tmp_path):
    assert_comes_back(quantize(tiny_model("mixtral"), "fp8"), tmp_path, **options)


def test_a_given_state_dict_is_saved_in_place_of_the_models(tmp_path):
    model, other = (quantize(tiny_model(seed=seed), "int4") for seed in range(2))
    state = other.state_dict()
    model.save_pretrained(tmp_path, state_dict=state)
    torch.testing.assert_close(from_pretrained(tmp_path, device="cpu", dtype=torch.float32).state_dict(), state)


def test_only_the_main_process_writes(tmp_path):
    quantize(tiny_model(), "int4").save_pretrained(tmp_path, is_main_process=False)
    assert not list(tmp_path.iterdir())


def test_the_generation_config_is_saved(tmp_path):
    model = quantize(tiny_model(), "int4")
    model.generation_config.max_new_tokens = 7
    model.save_pretrained(tmp_path)
    assert from_pretrained(tmp_path, device="cpu").generation_config.max_new_tokens == 7


@pytest.mark.parametrize("architecture", ["llama", "gpt2"])
def test_saving_the_config_afterwards_changes_nothing(architecture, tmp_path):
    model = quantize(tiny_model(architecture), "int4")
    model.save_pretrained(tmp_path)
    written = (tmp_path / "config.json").read_text()
    model.config.save_pretrained(tmp_path)
    assert (tmp_path / "config.json").read_text() == written


def test_a_model_that_shares_the_config_stays_unquantized(tmp_path):
    model = tiny_model()
    plain = type(model)(model.config)
    quantize(model, "int4").save_pretrained(tmp_path / "quantized")
    plain.save_pretrained(tmp_path / "plain")
    assert "quantization_config" not in (tmp_path / "plain" / "config.json").read_text()


def test_a_copy_saves_its_own_weights(tmp_path):
    reference = copy.deepcopy(quantize(tiny_model(), "int4"))
    reference.load_state_dict(quantize(tiny_model(seed=1), "int4").state_dict())
    assert_comes_back(reference, tmp_path)


def test_a_process_that_only_unpickles_a_model_runs_and_saves_it(tmp_path):
    model = quantize(tiny_model(), "int4")
    script = "import pickle, sys; m, x = pickle.load(sys.stdin.buffer); m(x); m.save_pretrained(sys.argv[1])"
    pickled = pickle.dumps((model, tokens()))
    subprocess.run([sys.executable, "-c", script, tmp_path / "there"], input=pickled, check=True)
    model.save_pretrained(tmp_path / "here")
    for name in "config.json", "model.safetensors":
        assert (tmp_path / "there" / name).read_bytes() == (tmp_path / "here" / name).read_bytes()


def test_the_hub_gets_the_saved_files_under_the_folders_name(tmp_path, monkeypatch):
    uploads = []

    class Hub:
        def create_repo(self, repo_id, **_):
            self.repo_id = repo_id
            return self

        def save(self, file):
            pass

    def upload(model, folder, repo_id, *_, **__):
        uploads.append((repo_id, {file.name: file.read_bytes() for file in folder.iterdir()}))

    monkeypatch.setattr(transformers.modeling_utils, "hf_api", Hub)
    monkeypatch.setattr(transformers.modeling_utils, "create_and_tag_model_card", lambda *_, **__: Hub())
    monkeypatch.setattr(transformers.PreTrainedModel, "_upload_modified_files", upload)
    assert_comes_back(quantize(tiny_model(), "int4"), tmp_path / "small", push_to_hub=True)
    assert uploads == [("small", {file.name: file.read_bytes() for file in (tmp_path / "small").iterdir()})]


def assert_refused(model, folder, message, **options):
    with pytest.raises(ValueError, match=message):
        model.save_pretrained(folder / "new", **options)
    assert not list(folder.iterdir())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda model: model.add_module("value", nn.Linear(64, 1)), r"no place to value\.bias"),
        (lambda model: model.model.layers.pop(1), r"calls for model\.layers\.1\."),
        (lambda model: setattr(model, "lm_head", nn.Linear(64, 2, bias=False)), r"lm_head\.weight has the shape \[2,"),
        (lambda model: setattr(model, "__class__", type("Mine", (type(model),), {})), "would become LlamaForCausalLM"),
        (lambda model: model.lm_head.to("meta"), "on the meta device"),
        (lambda model: (layer := model.model.layers[0]).add_module("mlp", nn.Sequential(layer.mlp)), r"mlp\.0\."),
    ],
    ids=["new head", "fewer layers", "other shape", "own class", "no values", "wrapped layer"],
)
def test_a_model_that_its_config_does_not_describe_is_refused(change, message, tmp_path):
    model = quantize(tiny_model(num_hidden_layers=2), "int4")
    change(model)
    assert_refused(model, tmp_path, message)


@pytest.mark.parametrize("architecture", ["llama", "gpt_neox", "gpt2"])
def test_a_state_dict_that_lacks_any_tensor_is_refused(architecture, tmp_path):
    model = quantize(tiny_model(architecture, tie_word_embeddings=False), "int4")
    state = model.state_dict()
    for lost in {key.rpartition(".")[2]: key for key in state}.values():
        assert_refused(model, tmp_path, "is missing", state_dict={key: state[key] for key in state if key != lost})


def test_a_variant_is_refused(tmp_path):
    assert_refused(quantize(tiny_model(), "int4"), tmp_path, "variant is 'int4'", variant="int4")


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_split_model_is_refused(ranks, tmp_path):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.testing._internal.distributed.fake_pg import FakeStore

    torch.distributed.init_process_group("fake", store=FakeStore(), rank=ranks - 1, world_size=ranks)
    try:
        model = parallelize(quantize(tiny_model(), "int4"), init_device_mesh("cpu", (ranks,)))
        assert_refused(model, tmp_path, "before it is split")
    finally:
        torch.distributed.destroy_process_group()
