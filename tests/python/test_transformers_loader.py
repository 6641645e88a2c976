"""transformers' own `from_pretrained` and `pipeline`, given a `FusemmConfig`."""

import json
from concurrent.futures import ThreadPoolExecutor

import checkpoint_writers as writers
import pytest
import tokenizers
import torch
from checkpoint_writers import edit_tensor
from fusemm import explain
from fusemm.torch import FusemmConfig, QuantizedLinear, from_pretrained, quantize
from fusemm.torch._models.decoder import layer as decoder_layer
from test_architectures import CLASSES, TEXT, build, edit_config, run
from test_package import python_blocks
from tiny_models import count_calls, error, on_hub, reference_of, tiny_model, tokens, transformers

Auto = transformers.AutoModelForCausalLM


def logits(model):
    return model(tokens(model.device)).logits


def quantized_names(model):
    return {name for name, module in model.named_modules() if isinstance(module, QuantizedLinear)}


@pytest.mark.parametrize("architecture", ["qwen2", "mixtral", "gpt2"])
def test_loading_gives_what_quantize_does(architecture, tmp_path, device):
    original = tiny_model(architecture, torch.bfloat16)
    original.save_pretrained(tmp_path, max_shard_size="30KB")
    options = {"group_size": 32, "skip": ["0.*_proj"] if architecture == "gpt2" else ["o_proj"], "head": "int8"}
    settings = FusemmConfig("int4", **options)
    model = Auto.from_pretrained(tmp_path, quantization_config=settings, device_map=device, dtype="auto")
    expected = quantize(Auto.from_pretrained(tmp_path).to(device), "int4", **options)
    assert quantized_names(model) == quantized_names(expected) and torch.equal(logits(model), logits(expected))
    assert explain(model).modules == explain(expected).modules
    assert model.half().dtype == torch.float16


@pytest.mark.parametrize("form", [writers.gptq(), writers.compressed_fp8("channel", None)], ids=["gptq", "fp8"])
def test_a_quantized_checkpoint_on_the_hub_keeps_its_codes(form, tmp_path):
    folder, hub = on_hub(tmp_path)
    folder.mkdir(parents=True)
    plain = Auto.from_pretrained(writers.write(tiny_model(), form, folder), dtype=torch.float32)
    settings = FusemmConfig(device="cpu")
    model = Auto.from_pretrained("someone/model", quantization_config=settings, dtype=torch.float32, **hub)
    assert len(quantized_names(model)) == 7 and error(logits(model), logits(plain)) < 1e-4


def save_tokenizer(folder):
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(n): n for n in range(96)}, unk_token="3"))
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)


def test_the_readmes_model(tmp_path, capsys):
    tiny_model(eos_token_id=None).save_pretrained(tmp_path)
    save_tokenizer(tmp_path)
    code = python_blocks("README.md")[0].replace("HuggingFaceTB/SmolLM2-135M-Instruct", str(tmp_path))
    exec(code.replace("=256", "=8"), names := {})
    assert quantized_names(names["model"]) and len(capsys.readouterr().out.split()) == 9


def test_a_pipeline_loads_a_quantized_checkpoint(tmp_path):
    writers.write(tiny_model(), writers.awq(), tmp_path)
    save_tokenizer(tmp_path)
    settings = {"quantization_config": FusemmConfig()}
    pipeline = transformers.pipeline("text-generation", str(tmp_path), model_kwargs=settings)
    (got,) = pipeline("7", max_new_tokens=3, do_sample=False, return_tensors=True)
    model = from_pretrained(tmp_path)
    expected = model.generate(torch.tensor([[7]], device=model.device), max_new_tokens=3)
    assert quantized_names(pipeline.model) and got["generated_token_ids"] == expected[0].tolist()


def test_layers_that_transformers_splits_as_it_loads_them(tmp_path):
    original = build("NomicBertModel", TEXT)
    original.save_pretrained(tmp_path)
    settings = FusemmConfig("int8", skip="k_proj", device="cpu")
    model = transformers.AutoModel.from_pretrained(tmp_path, quantization_config=settings, dtype=torch.float32)
    assert any(name.endswith("v_proj") for name in quantized_names(model))
    assert error(run(model), run(reference_of(original, model))) < 1e-4 < error(run(model), run(original)) < 0.01


def test_towers_are_quantized_only_on_request(tmp_path):
    original = build(name := "Gemma3ForConditionalGeneration", CLASSES["Gemma3ForConditionalGeneration"])
    original.save_pretrained(tmp_path)
    for towers in False, True:
        names = quantized_names(from_pretrained(tmp_path, device="cpu", towers=towers))
        assert any("vision_tower" in key for key in names) == towers
        assert quantized_names(quantize(build(name), "fp8", towers=towers)) == names
    whole = quantize(build(name), "int8", towers=True)
    quantize(original, "int8").load_state_dict(whole.state_dict())
    assert torch.equal(*(model.model.vision_tower.encoder.layers[0].mlp.fc1.weight for model in (original, whole)))


def test_kimi_k2_needs_no_code_of_its_own(tmp_path):
    sizes = {"n_routed_experts": 4, "n_group": 1, "topk_group": 1, "num_key_value_heads": 4, "head_dim": None}
    sizes |= {"q_lora_rank": 32, "kv_lora_rank": 32, "qk_rope_head_dim": 16, "qk_nope_head_dim": 16, "v_head_dim": 16}
    tiny_model("deepseek_v3", **sizes).save_pretrained(tmp_path)
    expected = logits(from_pretrained(tmp_path, device="cpu"))
    edit_config(tmp_path, model_type="kimi_k2", auto_map={"AutoConfig": "configuration_deepseek.DeepseekV3Config"})
    assert torch.equal(logits(Auto.from_pretrained(tmp_path, quantization_config=FusemmConfig(device="cpu"))), expected)


def test_the_options_of_transformers_are_followed(tmp_path):
    tiny_model().save_pretrained(tmp_path / "inner")
    tuned = tiny_model(seed=1)
    tuned.save_pretrained(tmp_path / "inner", variant="tuned", max_shard_size="30KB")
    options = {"subfolder": "inner", "variant": "tuned", "attn_implementation": "sdpa", "use_cache": False}
    model = from_pretrained(tmp_path, device_map="cpu", dtype="float16", **options)
    assert (model.config._attn_implementation, model.config.use_cache) == ("sdpa", False)
    assert torch.equal(model.lm_head.weight, tuned.lm_head.weight.half())
    assert from_pretrained(tmp_path / "inner", device="cpu", dtype="auto").dtype == torch.bfloat16
    with pytest.raises(FileNotFoundError, match=r"model\.other\.safetensors is missing"):
        from_pretrained(tmp_path / "inner", variant="other")


def test_the_callers_config_comes_before_the_files(tmp_path):
    folder, hub = on_hub(tmp_path)
    (original := tiny_model()).save_pretrained(folder)
    edit_config(folder, attn_implementation="unknown")
    assert quantized_names(from_pretrained(folder, device="cpu", attn_implementation="sdpa"))
    original.config.rms_norm_eps = 0.5
    model = from_pretrained("someone/model", device="cpu", config=original.config, use_safetensors=True, **hub)
    assert model.model.norm.variance_epsilon == 0.5


def test_threads_load_at_once(tmp_path):
    tiny_model("qwen2").save_pretrained(tmp_path)
    with ThreadPoolExecutor(2) as pool:
        models = list(pool.map(lambda _: from_pretrained(tmp_path, device="cpu", progress=False), range(4)))
    assert all(model.lm_head.weight is model.model.embed_tokens.weight for model in models)
    assert torch.get_default_dtype() == torch.float32


def test_a_device_map_is_made_for_the_quantized_size(tmp_path):
    original = tiny_model(dtype=torch.bfloat16, num_hidden_layers=4)
    original.save_pretrained(tmp_path)
    memory = {"device_map": "auto", "max_memory": {"cpu": original.get_memory_footprint() * 2 // 3}}
    assert quantized_names(from_pretrained(tmp_path, scheme="int4", **memory))
    memory["max_memory"]["cpu"] //= 4
    with pytest.raises(ValueError, match="offloads no quantized layer"):
        from_pretrained(tmp_path, scheme="int4", **memory)


def test_layers_stay_fused_across_devices(tmp_path, gpu, monkeypatch):
    tiny_model(dtype=torch.bfloat16, num_hidden_layers=2).save_pretrained(tmp_path)
    expected = from_pretrained(tmp_path)
    # Two names of one GPU count as two devices.
    places = {f"model.{name}": 0 for name in ("layers.0", "rotary_emb")} | {"model.embed_tokens": "cpu"}
    places |= dict.fromkeys(("model.layers.1", "model.norm", "lm_head"), "cuda:0")
    model = from_pretrained(tmp_path, device_map=places)
    plain, calls = logits(expected), count_calls(monkeypatch, decoder_layer, "feed_forward")
    assert error(model(tokens(gpu)).logits, plain) < 0.01 and len(calls) == 2
    assert explain(model).modules["model.layers.1"] == explain(expected).modules["model.layers.1"]
    with pytest.raises(ValueError, match=r"device_map has model\.layers\.1 on 'cpu'"):
        from_pretrained(tmp_path, device_map=places | {"model.layers.1": "cpu"})


def test_an_adapter_is_applied_unless_it_is_a_pickle(tmp_path):
    peft = pytest.importorskip("peft")
    tiny_model().save_pretrained(tmp_path)
    base = from_pretrained(tmp_path, scheme="int8", device="cpu")
    plain = logits(base)
    adapted = peft.get_peft_model(base, peft.LoraConfig(target_modules=["v_proj"], init_lora_weights=False))
    adapted.save_pretrained(tmp_path)
    loaded = from_pretrained(tmp_path, scheme="int8", device="cpu")
    assert error(logits(loaded), logits(adapted)) < 0.02 < error(plain, logits(adapted))
    adapted.save_pretrained(tmp_path / "pickled", safe_serialization=False)
    with pytest.raises((ValueError, FileNotFoundError), match=r"adapter_model\.(bin is a pickle|safetensors)"):
        Auto.from_pretrained(tmp_path / "pickled", quantization_config=FusemmConfig(device="cpu"))


def test_a_checkpoint_may_quantize_no_layer_at_all(tmp_path):
    (original := tiny_model()).save_pretrained(tmp_path)
    edit_config(tmp_path, quantization_config=writers.gptq().config)
    with pytest.warns(UserWarning, match="names a quantized format, but none of the model's linear layers"):
        model = from_pretrained(tmp_path, device="cpu", dtype=torch.float32)
    assert error(logits(model), logits(original)) < 1e-5


@pytest.mark.filterwarnings("ignore:Only fusemm will load")
def test_a_folder_in_fusemms_own_form_loads(tmp_path):
    (model := quantize(tiny_model("gpt2", torch.bfloat16), "int4")).save_pretrained(tmp_path)
    assert json.loads((tmp_path / "config.json").read_text())["quantization_config"]["format"] == "fusemm"
    loaded = Auto.from_pretrained(tmp_path, quantization_config=FusemmConfig(device="cpu"))
    assert torch.equal(logits(loaded), logits(model))


def test_no_layer_is_left_random(tmp_path):
    tiny_model("mixtral").save_pretrained(tmp_path)
    settings = FusemmConfig(device="cpu")
    with pytest.raises(ValueError, match=r"model\.safetensors: the tensor score\.weight is missing"):
        transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path, quantization_config=settings)
    edit_tensor(tmp_path, "model.layers.0.block_sparse_moe.experts.2.w2.weight", None)
    with pytest.raises(ValueError, match=r"model\.safetensors: .*experts\.0\.w2\.weight is one of 2 .*\[3, 64, 160\]"):
        Auto.from_pretrained(tmp_path, quantization_config=settings)


def test_what_is_not_read_is_named(tmp_path):
    model, settings = tiny_model(), FusemmConfig(device="cpu")
    (file := tmp_path / "model-Q4_K_M.gguf").write_bytes(b"GGUF")
    for load in lambda: from_pretrained(tmp_path), lambda: from_pretrained(file):
        with pytest.raises(ValueError, match=r"Q4_K_M\.gguf is in the GGUF format"):
            load()
    with pytest.raises(ValueError, match=r"Q4_K_M\.gguf is in the GGUF format"):
        Auto.from_pretrained(tmp_path, config=model.config, gguf_file=file.name, quantization_config=settings)

    model.config.save_pretrained(tmp_path)
    torch.save(model.state_dict(), tmp_path / "pytorch_model.bin")
    with pytest.raises(ValueError, match=r"pytorch_model\.bin is a pickle"):
        Auto.from_pretrained(tmp_path, quantization_config=settings)
    (tmp_path / "config.json").write_text(
        json.dumps(
            {"model_type": "new", "architectures": ["LlamaForCausalLM"], "auto_map": {"AutoConfig": "own.Config"}}
        )
    )
    with pytest.raises(ValueError, match=r'config\.json: model_type is "new", but .* runs no repository\'s code$'):
        from_pretrained(tmp_path)
