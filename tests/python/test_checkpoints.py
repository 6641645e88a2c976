import json

import checkpoint_writers as writers
import pytest
import torch
from checkpoint_writers import add_tensor, edit_config, edit_tensor
from fusemm.torch import from_pretrained
from safetensors.torch import load_file, save_file
from tiny_models import error, matmuls, on_hub, reference_of, tiny_model, tokens, transformers

FORMATS = {
    "gptq-v1": writers.gptq(),
    "gptq-v1-symmetric": writers.gptq(symmetric=True),
    "gptq-v2-ordered": writers.gptq(version=2, group=64, shuffled=True),
    "gptq-rows": writers.gptq(group=-1),
    "gptq-8-bits": writers.gptq(symmetric=True, bits=8),
    "gptq-8-bits-ordered": writers.gptq(shuffled=True, bits=8),
    "awq": writers.awq(),
    "compressed-int4": writers.compressed_packed(),
    "compressed-int4-ordered": writers.compressed_packed(symmetric=False, shuffled=True),
    "compressed-8-bits": writers.compressed_packed(symmetric=False, bits=8),
    "compressed-int8": writers.compressed_int8("channel", "token"),
    "compressed-int8-tensor": writers.compressed_int8("tensor", "tensor"),
    "compressed-int8-asymmetric": writers.compressed_int8("channel", "token", symmetric=False),
    "compressed-8-bits-in-bytes": writers.compressed_int8("tensor", None, symmetric=False),
    "compressed-fp8-tensor": writers.compressed_fp8("tensor", "tensor"),
    "compressed-fp8-channel": writers.compressed_fp8("channel", "token"),
    "compressed-fp8-weights-only": writers.compressed_fp8("channel", None),
    "compressed-fp8-block": writers.compressed_fp8("block", "group"),
    "fp8-block": writers.block_fp8(),
    "fp8-tensor": writers.tensor_fp8(),
    "fp8-inverse-rows": writers.inverse_fp8("row"),
    "fp8-inverse-block": writers.inverse_fp8("block"),
    "fp8-inverse-tensor": writers.inverse_fp8("tensor"),
}
Q = "model.layers.0.self_attn.q_proj."
DOWN = "model.layers.0.mlp.down_proj."


def load_both(folder, architecture, form, device, dtype, **options):
    plain = writers.write(tiny_model(architecture), FORMATS[form], folder, **options)
    plain = transformers.AutoModelForCausalLM.from_pretrained(plain, dtype=torch.float32).to(device)
    return from_pretrained(folder, device=device, dtype=dtype), plain


def assert_same_weights(model, plain):
    for (key, got), expected in zip(reference_of(plain, model).named_parameters(), plain.parameters(), strict=True):
        assert torch.equal(got, expected), key


@pytest.mark.parametrize("form", FORMATS)
def test_a_format_loads_without_loss_and_computes_what_it_means(form, tmp_path, device):
    model, plain = load_both(tmp_path, "qwen2", form, device, torch.float16, shards=3)
    assert len(matmuls(model)) == 4
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert_same_weights(model, plain)
    tolerance = 0.06 if "fp8" in form or "int8" in form else 0.01
    assert error(model(tokens(device)).logits, reference_of(plain, model)(tokens(device)).logits) < tolerance


@pytest.mark.parametrize(
    ("architecture", "form"),
    [
        ("mixtral", "gptq-v2-ordered"),
        ("mixtral", "fp8-tensor"),
        ("qwen2_moe", "awq"),
        ("qwen3_moe", "fp8-block"),
        ("qwen3_moe", "compressed-int8"),
        ("mixtral", "gptq-8-bits"),
        ("phi3", "fp8-block"),
        ("phi3", "compressed-int8-tensor"),
        ("llama", "compressed-int8-asymmetric"),
        ("llama", "gptq-8-bits-ordered"),
        ("gpt_neox", "gptq-v1"),
    ],
)
@pytest.mark.filterwarnings("ignore:.*asks for less precision")
def test_other_architectures_load_and_save(architecture, form, tmp_path, device):
    model, plain = load_both(tmp_path, architecture, form, device, torch.float16)
    assert_same_weights(model, plain)
    logits = model(tokens(device)).logits
    tolerance = 0.1 if "fp8" in form or "int8" in form else 0.01
    assert error(logits, reference_of(plain, model)(tokens(device)).logits) < tolerance
    model.save_pretrained(tmp_path / "saved")
    assert torch.equal(from_pretrained(tmp_path / "saved", device=device)(tokens(device)).logits, logits)


def test_layers_that_the_checkpoint_leaves_unquantized_stay_so(tmp_path):
    model, plain = load_both(tmp_path, "mixtral", "awq", "cpu", torch.float32, pattern=r"[qk]_proj\.weight")
    assert type(model.model.layers[0].self_attn.v_proj) is torch.nn.Linear
    assert error(model(tokens()).logits, plain(tokens()).logits) < 1e-4


def test_awq_divides_the_activation_by_its_scales(tmp_path, device):
    plain = writers.write(tiny_model("gpt_neox"), FORMATS["awq"], tmp_path)
    plain = transformers.AutoModelForCausalLM.from_pretrained(plain, dtype=torch.float32).requires_grad_(False)
    scales = (torch.rand(160) * 4 + 0.25).half()
    add_tensor(tmp_path, "gpt_neox.layers.0.mlp.act.scales", scales)
    plain.gpt_neox.layers[0].mlp.dense_4h_to_h.weight /= scales
    model = from_pretrained(tmp_path, device=device, dtype=torch.float16)
    logits = model(tokens(device)).logits
    assert error(logits, plain(tokens()).logits) < 0.01
    model.save_pretrained(tmp_path / "saved")
    assert torch.equal(from_pretrained(tmp_path / "saved", device=device)(tokens(device)).logits, logits)


def test_a_head_that_differs_from_the_embedding_is_not_tied(tmp_path):
    plain = writers.write(tiny_model("qwen2"), FORMATS["awq"], tmp_path)
    head = torch.randn(96, 64)
    for folder in plain, tmp_path:
        add_tensor(folder, "lm_head.weight", head)
    expected = transformers.AutoModelForCausalLM.from_pretrained(plain, dtype=torch.float32)(tokens()).logits
    assert error(from_pretrained(tmp_path, device="cpu", dtype=torch.float32)(tokens()).logits, expected) < 1e-4


def test_a_renaming_that_matches_too_much_spares_the_keys_that_fit(tmp_path):
    plain = transformers.AutoModelForCausalLM.from_pretrained(writers.write(tiny_model(), FORMATS["awq"], tmp_path))
    rules = {"norm.weight": "kv_norm.weight", "q_proj": "q_a_proj"}
    assert_same_weights(from_pretrained(tmp_path, device="cpu", dtype=torch.float32, key_mapping=rules), plain)


def test_tensors_without_a_place_are_named(tmp_path):
    tiny_model("qwen3", attention_bias=True).save_pretrained(tmp_path)
    edit_config(tmp_path, attention_bias=False)
    with pytest.raises(ValueError, match=r"model\.safetensors: the tensor .*k_proj\.bias is not zero"):
        from_pretrained(tmp_path, device="cpu")
    edit_config(tmp_path, attention_bias=True, model_type="llama")
    with pytest.raises(ValueError, match=r"model\.safetensors: the tensor .*k_norm\.weight has no place"):
        from_pretrained(tmp_path, device="cpu")


def test_settings_may_lie_in_their_own_file_and_differ_by_layer(tmp_path):
    narrow, wide = writers.gptq(group=32), writers.gptq(group=64)
    form = writers.Format(wide.config, lambda rows, columns: (narrow if columns == 160 else wide).layer(rows, columns))
    plain = transformers.AutoModelForCausalLM.from_pretrained(writers.write(tiny_model(), form, tmp_path))
    edit_config(tmp_path, quantization_config=None)
    settings = {"bits": 4, "group_size": 64, "dynamic": {r"+:.*\.down_proj": {"group_size": 32}}}
    (tmp_path / "quantize_config.json").write_text(json.dumps(settings), encoding="utf-8-sig")
    assert_same_weights(from_pretrained(tmp_path, device="cpu"), plain)


@pytest.mark.parametrize(
    ("form", "changes", "message"),
    [
        ("gptq-v1", {"bits": 3}, r"config\.json: quantization_config\.bits is 3, but fusemm supports only 4"),
        ("gptq-v1", {"quant_method": "hqq"}, r'config\.json: quantization_config\.quant_method is "hqq"'),
        ("gptq-v1", {"checkpoint_format": "marlin"}, r'config\.json: .*checkpoint_format is "marlin"'),
        ("gptq-v1", {"group_size": "32"}, r'config\.json: .*group_size is "32"'),
        ("gptq-v1", {"group_size": 64}, r"model\.safetensors: .*q_proj\.qzeros has the shape \[2, 8\].*group_size 64"),
        ("gptq-v1", {"sym": True}, r"model\.safetensors: .*q_proj\.qzeros holds zero points other than 8"),
        ("gptq-v1-symmetric", {"checkpoint_format": "gptq_v2"}, r"qzeros .*checkpoint_format gptq_v2"),
        ("gptq-v1", {"intermediate_size": 128}, r"model\.safetensors: .*gate_proj\.qweight has the shape \[8, 160\]"),
        ("gptq-v1", {"num_hidden_layers": 2}, r"model\.safetensors: the tensor model\.layers\.1\..* is missing"),
        ("gptq-v1", {"num_hidden_layers": 0}, r"model\.safetensors: .*layers\.0\..*num_hidden_layers"),
        (
            "gptq-v1",
            {"quant_method": "awq", "checkpoint_format": "gemm"},
            r"model\.safetensors: .*q_proj\.qweight has the shape",
        ),
        ("gptq-v1", {"quantization_config": None}, r"model\.safetensors: .*q_proj\.weight is missing"),
        ("awq", {"hidden_size": "wide"}, r"config\.json gives no model.*hidden_size"),
        ("awq", {"version": "gemv"}, r'config\.json: quantization_config\.version is "gemv"'),
        ("fp8-block", {"weight_block_size": [32, 32]}, r"q_proj\.weight_scale_inv has the shape .*weight_block_size"),
        ("fp8-block", {"quantization_config": None}, r"model\.safetensors: .*q_proj\.weight is torch\.float8_e4m3fn"),
        ("awq", {"bits": 8}, r"config\.json: quantization_config\.bits is 8, but fusemm supports only 4"),
        ("gptq-v1", {"bits": 8}, r"q_proj\.qweight has the shape .*bits 8"),
        ("compressed-int4", {"config_groups__group_0__weights__num_bits": 3}, r"group_0\.weights\.num_bits is 3"),
        ("compressed-int4", {"config_groups__group_0__weights__num_bits": 8}, r"weight_packed has .*num_bits 8"),
        ("compressed-int8", {"config_groups__group_0__weights__num_bits": 4}, "needs more than 4 bits"),
        ("compressed-int4", {"format": "marlin-24"}, r"config\.json: quantization_config\.format is"),
        ("compressed-int4-ordered", {"config_groups__group_0__weights__symmetric": True}, "weight_zero_point holds"),
        ("compressed-fp8-channel", {"config_groups__group_0__weights__strategy": "tensor"}, "strategy tensor"),
    ],
)
def test_a_bad_config_is_named(form, changes, message, tmp_path):
    writers.write(tiny_model(), FORMATS[form], tmp_path)
    edit_config(tmp_path, **changes)
    with pytest.raises(ValueError, match=message):
        from_pretrained(tmp_path, device="cpu")


@pytest.mark.parametrize(
    ("form", "key", "change", "problem"),
    [
        ("gptq-v1", Q + "qweight", None, "is missing"),
        ("gptq-v1", DOWN + "scales", None, "is missing"),
        ("gptq-v1", "model.norm.weight", None, "is missing"),
        ("gptq-v1", Q + "scales", lambda scales: scales / 0, "holds NaN or infinity"),
        ("gptq-v1", Q + "g_idx", torch.zeros_like, "does not give each group 32 columns"),
        ("gptq-v2-ordered", Q + "g_idx", None, "is missing"),
        ("fp8-block", Q + "weight_scale_inv", None, "is missing"),
        ("fp8-block", Q + "weight", lambda codes: codes.bfloat16(), "is torch.bfloat16"),
        ("compressed-fp8-tensor", Q + "input_scale", None, "is missing"),
        ("compressed-int4", Q + "weight_shape", lambda shape: shape - 1, r"is \[63, 63\]"),
    ],
)
def test_a_bad_tensor_is_named(form, key, change, problem, tmp_path):
    writers.write(tiny_model(), FORMATS[form], tmp_path)
    edit_tensor(tmp_path, key, change)
    with pytest.raises(ValueError, match=f"model.safetensors: the tensor {key} {problem}"):
        from_pretrained(tmp_path, device="cpu")


def test_bad_files_are_named(tmp_path):
    writers.write(tiny_model(), FORMATS["awq"], tmp_path, shards=2)
    with pytest.raises(ValueError, match="scheme='int4' is for checkpoints that are not quantized"):
        from_pretrained(tmp_path, scheme="int4")

    shard = tmp_path / "model-1.safetensors"
    shard.write_bytes(shard.read_bytes()[:-9])
    with pytest.raises(ValueError, match=r"model-1\.safetensors is not a whole safetensors file"):
        from_pretrained(tmp_path)
    shard.unlink()
    with pytest.raises(FileNotFoundError, match=r"model-1\.safetensors is missing, but .* holds the tensor model\."):
        from_pretrained(tmp_path)

    for file in tmp_path.glob("model*"):
        file.unlink()
    torch.save({}, tmp_path / "pytorch_model.bin")
    with pytest.raises(FileNotFoundError, match=r"model\.safetensors is missing.*never pickles"):
        from_pretrained(tmp_path)
    (tmp_path / "config.json").write_text("{")
    with pytest.raises(ValueError, match=r"config\.json is not valid JSON"):
        from_pretrained(tmp_path)


def test_a_folder_that_was_saved_to_again_gives_the_last_model(tmp_path):
    folder, hub = on_hub(tmp_path)

    def save(seed, **options):
        model = tiny_model(dtype=torch.bfloat16, seed=seed)
        model.save_pretrained(folder, **options)
        return model.lm_head.weight

    save(0, max_shard_size="20KB")
    head = save(1)
    for name in folder, "someone/model":
        assert torch.equal(from_pretrained(name, device="cpu", **hub).lm_head.weight, head)
    head = save(2, max_shard_size="20KB")
    with pytest.warns(UserWarning, match=r"model\.safetensors is ignored for the shards"):
        assert torch.equal(from_pretrained(folder, device="cpu").lm_head.weight, head)


@pytest.mark.parametrize("named", ["tuned.safetensors", "tuned.safetensors.index.json"])
def test_the_weights_that_the_config_names_are_read(named, tmp_path):
    (folder, hub), tuned = on_hub(tmp_path), tiny_model(dtype=torch.bfloat16, seed=1)
    tiny_model().save_pretrained(folder)
    save_file(tuned.state_dict(), folder / "tuned.safetensors")
    index = {"metadata": {}, "weight_map": dict.fromkeys(tuned.state_dict(), "tuned.safetensors")}
    (folder / "tuned.safetensors.index.json").write_text(json.dumps(index))
    config = json.loads((folder / "config.json").read_text())

    def name_weights(name):
        (folder / "config.json").write_text(json.dumps(config | {"transformers_weights": name}))

    name_weights(named)
    for name in folder, "someone/model":
        assert torch.equal(from_pretrained(name, device="cpu", **hub).lm_head.weight, tuned.lm_head.weight)
    for bad in f"../model/{named}", f"other_{named}", "tuned.bin":
        name_weights(bad)
        with pytest.raises(ValueError, match="transformers_weights is"):
            from_pretrained(folder, device="cpu")


def test_hidden_files_are_not_weights(tmp_path):
    plain = transformers.AutoModelForCausalLM.from_pretrained(writers.write(tiny_model(), writers.gptq(), tmp_path))
    (tmp_path / "model.safetensors").rename(tmp_path / "gptq_model-4bit-32g.safetensors")
    (tmp_path / "._gptq_model-4bit-32g.safetensors").write_bytes(bytes(64))
    assert_same_weights(from_pretrained(tmp_path, device="cpu"), plain)


def test_the_language_model_of_a_larger_one_loads(tmp_path):
    original = tiny_model("llama4_text", intermediate_size_mlp=48, moe_layers=[])
    plain = transformers.AutoModelForCausalLM.from_pretrained(writers.write(original, FORMATS["awq"], tmp_path))
    tensors = {f"language_model.{key}": part.clone() for key, part in load_file(tmp_path / "model.safetensors").items()}
    save_file(tensors, tmp_path / "model.safetensors")
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "llama4", "text_config": config}))
    assert_same_weights(from_pretrained(tmp_path, device="cpu"), plain)


def test_experts_with_no_gate_are_rounded_as_they_load(tmp_path):
    sizes = {"n_routed_experts": 3, "moe_intermediate_size": 48, "moe_shared_expert_intermediate_size": 48}
    original = tiny_model("nemotron_h", num_hidden_layers=None, layers_block_type=["moe"], **sizes)
    original.save_pretrained(tmp_path)
    model = from_pretrained(tmp_path, scheme="int8", device="cpu", dtype=torch.float32)
    for key in ("model.layers.0.mixer.experts.up_proj", "model.layers.0.mixer.experts.down_proj"):
        assert 0 < error(model.get_submodule(key).weight, original.get_parameter(key)) < 0.01


@pytest.mark.parametrize("dropped", [-1, 3])
@pytest.mark.parametrize("form", ["gptq-v1", "gptq-v2-ordered"])
def test_a_choice_of_no_expert_is_dropped(form, dropped, tmp_path, device):
    experts = load_both(tmp_path, "mixtral", form, device, torch.float16)[0].model.layers[0].mlp.experts
    x = torch.randn(3, experts.down_proj.out_features).to(device, torch.float16)
    choices, weights = torch.tensor([[2, 0], [1, 2], [0, 1]], device=device), torch.rand(3, 2).to(device)
    is_dropped = choices == 2
    got = experts(x, choices.masked_fill(is_dropped, dropped), weights.masked_fill(is_dropped, torch.nan))
    assert error(got, experts(x, choices, weights.masked_fill(is_dropped, 0))) < 1e-3


def test_an_experts_bias_counts_only_if_it_is_not_zero(tmp_path):
    writers.write(tiny_model("qwen3_moe"), writers.gptq(), tmp_path)
    key = "model.layers.0.mlp.experts.1.down_proj.bias"
    for value in 0, 1:
        add_tensor(tmp_path, key, torch.full((64,), float(value)))
        bias = from_pretrained(tmp_path, device="cpu").model.layers[0].mlp.experts.down_proj.bias
        assert bias.sum(1).tolist() == [0, 64, 0] if value else bias is None


@pytest.mark.parametrize("form", ["gptq-v1", "compressed-int4", "compressed-fp8-weights-only"])
@pytest.mark.parametrize(
    ("changes", "pattern"),
    [({}, r"(_proj|gate)\.weight"), ({}, r"(_proj|embed_tokens)\.weight"), ({"hidden_act": "mish"}, r"_proj\.weight")],
    ids=["router", "embedding", "unknown experts"],
)
@pytest.mark.filterwarnings("ignore:.*stays unquantized")
def test_a_quantized_layer_that_fits_no_kernel_is_dequantized(form, changes, pattern, tmp_path):
    original = tiny_model("qwen3_moe", num_experts=8, **changes)
    plain = writers.write(original, FORMATS[form], tmp_path, pattern=pattern)
    plain = transformers.AutoModelForCausalLM.from_pretrained(plain, dtype=torch.float32)
    model = from_pretrained(tmp_path, device="cpu", dtype=torch.float32)
    assert_same_weights(model, plain)
    assert error(model(tokens()).logits, plain(tokens()).logits) < 1e-4


def test_settings_for_generation_may_lie_in_either_file(tmp_path):
    tiny_model().save_pretrained(tmp_path)
    config, own = tmp_path / "config.json", tmp_path / "generation_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"repetition_penalty": 1.25}))
    own.write_text('{"repetition_penalty": 1.5}')
    assert from_pretrained(tmp_path, device="cpu").generation_config.repetition_penalty == 1.5
    own.write_text('{"max_new_tokens": -1}')
    with pytest.raises(ValueError, match=r"generation_config\.json has a bad setting.*max_new_tokens"):
        from_pretrained(tmp_path, device="cpu")
    own.unlink()
    settings = from_pretrained(tmp_path, device="cpu").generation_config
    assert (settings.repetition_penalty, settings.eos_token_id) == (1.25, 2)
