"""Layers that vLLM's loader has read and sharded, against the checkpoint's exact weights. They run on the CPU."""

import dataclasses
import json

import checkpoints
import fusemm.torch
import pytest
import ranks
import torch
from checkpoints import rewritten
from fusemm import _core
from fusemm.torch._tensors.packed import parse
from fusemm.vllm import _slabs
from torch.nn import functional
from transformers import AutoModelForCausalLM, GptOssConfig
from transformers.models.gpt_oss.modeling_gpt_oss import GptOssExperts
from vllm.compilation.caching import aot_compile_hash_factors
from vllm.model_executor.model_loader.reload.layerwise import finalize_layerwise_reload, initialize_layerwise_reload

BLOCK = "model.layers.1."
SMALL = {"hidden_size": 256, "intermediate_size": 512, "vocab_size": 256}
MORE = {
    "gptq_per_row": checkpoints.gptq(-1, True, False, 1),
    "gptq_version_2": checkpoints.gptq(64, False, False, 2),
    "awq_32": checkpoints.awq(32),
    "ct_int4_per_row": checkpoints.compressed_int4(-1, False),
    "gptq_8_bits_asymmetric": checkpoints.gptq(symmetric=False, bits=8),
    "ct_int8_static": checkpoints.compressed_int8(static=True),
    "ct_fp8_tensor": checkpoints.compressed_fp8("tensor"),
    "ct_fp8_block": checkpoints.compressed_fp8("block"),
    "modelopt_fp8_per_row": checkpoints.modelopt_fp8(by_row=True),
    # These three take the places of the usual ones.
    "ct_mxfp4": checkpoints.fp4("mxfp4", rounds_inputs=True),
    "ct_nvfp4": checkpoints.fp4("nvfp4", rounds_inputs=True, own_scales=True),
    "modelopt_nvfp4": checkpoints.fp4("modelopt", own_scales=True),
}
QUANTIZED = {name: form for name, form in (checkpoints.FORMATS | MORE).items() if name != "bf16"}
SHARDABLE = [name for name in QUANTIZED if name != "gptq_ordered"]
PHI_LAYERS = {
    "self_attn.qkv_proj": "qkv",
    "self_attn.o_proj": "o",
    "mlp.gate_up_proj": ("gate", "up"),
    "mlp.down_proj": ("down",),
}


def bound(form):
    """Of the relative error: rounding to bf16, or twice rounding an input to 8 bits."""
    return 0.07 if checkpoints.rounds_inputs(form) else 0.008


def error(y, expected):
    return float((y.float() - expected).norm() / expected.norm())


def project(checkpoint, name, x):
    bias = checkpoint.weights.get(f"{BLOCK}{name}.bias", 0)
    return x.float() @ checkpoint.weights[f"{BLOCK}{name}.weight"].T + bias


def mlp(checkpoint, name, x, activation=functional.silu):
    hidden = activation(project(checkpoint, f"{name}.gate_proj", x)) * project(checkpoint, f"{name}.up_proj", x)
    return project(checkpoint, f"{name}.down_proj", hidden)


def tokens(count, width, dtype=torch.bfloat16):
    return torch.randn(count, width).to(dtype)


def result(layer, x):
    return layer(x)[0] if layer.return_bias else layer(x)


def on_each_rank(checkpoint, count, run, **arguments):
    results = []
    for rank in range(count):
        config = ranks.configure(checkpoint, count, **arguments)
        block = ranks.load(config, rank).model.layers[1]
        with ranks.as_rank(config, rank):
            results.append(run(block, rank))
    return results


def dense_errors(checkpoint, count, dtype=torch.bfloat16, **arguments):
    """Those of the whole layers, put together from the ranks' results."""
    x, heads = tokens(19, SMALL["hidden_size"], dtype), tokens(19, 512, dtype)

    def run(block, rank):
        attention = block.self_attn
        qkv = result(attention.qkv_proj, x).split(attention.qkv_proj.output_partition_sizes, -1)
        return *qkv, result(attention.o_proj, heads.chunk(count, -1)[rank]), block.mlp(x)

    *qkv, output, hidden = zip(*on_each_rank(checkpoint, count, run, **arguments), strict=True)
    errors = {}
    for name, parts in zip("qkv", qkv, strict=True):
        step = 1 if name == "q" else max(count // 2, 1)  # Beyond two ranks, neighbours hold the same KV head.
        errors[name] = error(torch.cat(parts[::step], -1), project(checkpoint, f"self_attn.{name}_proj", x))
    errors["o"] = error(sum(part.float() for part in output), project(checkpoint, "self_attn.o_proj", heads))
    errors["mlp"] = error(sum(part.float() for part in hidden), mlp(checkpoint, "mlp", x))
    return errors


def routing(count):
    """Logits without ties, and the weights and indices of the best two of 8 experts."""
    logits = torch.rand(count, 8).argsort(-1).bfloat16() / 2
    best, ids = logits.float().topk(2)
    return logits, best.softmax(-1), ids


def experts_error(checkpoint, count, **arguments):
    x, (logits, weights, ids) = tokens(19, SMALL["hidden_size"]), routing(19)

    def run(block, rank):
        return block.mlp.experts.routed_experts.forward_monolithic(x, logits).float()

    each = torch.stack([mlp(checkpoint, f"mlp.experts.{expert}", x) for expert in range(8)], 1)
    expected = (each.take_along_dim(ids[..., None], 1) * weights[..., None]).sum(1)
    return error(sum(on_each_rank(checkpoint, count, run, **arguments)), expected)


@pytest.mark.parametrize("form", QUANTIZED)
def test_dense_layers_match_the_checkpoint(tmp_path, form):
    checkpoint = checkpoints.write(tmp_path, "dense", QUANTIZED[form], **SMALL)
    assert max(dense_errors(checkpoint, 1).values()) < bound(form)


@pytest.mark.parametrize("form", SHARDABLE)
def test_shards_add_up_to_the_whole_layer(tmp_path, form):
    checkpoint = checkpoints.write(tmp_path, "dense", QUANTIZED[form], attention_bias=True, mlp_bias=True, **SMALL)
    assert max(dense_errors(checkpoint, 2).values()) < bound(form)


@pytest.mark.parametrize("form", ["awq", "fp8_block", "ct_nvfp4"])
def test_more_ranks_than_kv_heads(tmp_path, form):
    assert max(dense_errors(checkpoints.write(tmp_path, "dense", QUANTIZED[form], **SMALL), 4).values()) < bound(form)


def test_float16(tmp_path):
    checkpoint = checkpoints.write(tmp_path, "dense", "gptq", torch_dtype="float16", **SMALL)
    assert max(dense_errors(checkpoint, 1, torch.float16).values()) < 0.001


@pytest.mark.parametrize("form", SHARDABLE)
def test_experts_under_tensor_parallelism(tmp_path, form):
    assert experts_error(checkpoints.write(tmp_path, "moe", QUANTIZED[form], **SMALL), 2) < bound(form)


@pytest.mark.parametrize(
    "form", ["gptq", "ct_int4_asymmetric", "fp8_static", "fp8_block", "ct_mxfp4", "modelopt_nvfp4"]
)
def test_experts_under_expert_parallelism(tmp_path, form):
    checkpoint = checkpoints.write(tmp_path, "moe", QUANTIZED[form], **SMALL)
    assert experts_error(checkpoint, 2, enable_expert_parallel=True) < bound(form)


@pytest.mark.parametrize(("count", "by_experts"), [(1, False), (2, False), (4, False), (2, True)])
def test_the_experts_of_gpt_oss_match_transformers(tmp_path, count, by_experts):
    """Four ranks do not divide its ten blocks."""
    checkpoint = checkpoints.write(tmp_path, "gpt_oss", "mxfp4", vocab_size=256, num_key_value_heads=4)
    x, (logits, weights, ids) = tokens(7, 576), routing(7)

    def run(block, rank):
        experts = block.mlp.experts.routed_experts
        assert experts.moe_config.hidden_dim == 576
        return experts.forward_monolithic(x, logits).float()

    theirs, prefix = GptOssExperts(GptOssConfig(**checkpoint.config)), f"{BLOCK}mlp.experts."
    theirs.load_state_dict({name: checkpoint.weights[prefix + name] for name in theirs.state_dict()})
    ours = sum(on_each_rank(checkpoint, count, run, enable_expert_parallel=by_experts))
    assert error(ours, theirs(x.float(), ids, weights).detach()) < bound("mxfp4")


@pytest.mark.parametrize(
    ("scheme", "most"),
    [
        (None, 0.09),
        ("fp8-block", 0.09),
        ("int4", 0.2),
        ("fp8-weights", 0.07),
        ("int8", 0.025),
        ("mxfp4", 0.25),
        ("nvfp4", 0.2),
    ],
)
def test_a_16_bit_checkpoint_is_rounded(tmp_path, scheme, most):
    options = {"additional_config": {"fusemm": {"scheme": scheme}}} if scheme else {}
    dense, moe = (checkpoints.write(tmp_path / model, model, "bf16", **SMALL) for model in ("dense", "moe"))
    errors = [*dense_errors(dense, 2, **options).values(), experts_error(moe, 2, **options)]
    assert most / 4 < min(errors) < max(errors) < most


@pytest.mark.parametrize("scheme", ["int4", "fp8", "fp8-block"])
def test_a_folder_that_fusemm_saved(tmp_path, scheme):
    original = checkpoints.write(tmp_path / "bf16", "dense", "bf16", **SMALL)
    model = fusemm.torch.quantize(AutoModelForCausalLM.from_pretrained(original.folder), scheme, progress=False)
    model.save_pretrained(tmp_path / "saved")
    block = ranks.load(ranks.configure(dataclasses.replace(original, folder=tmp_path / "saved"))).model.layers[1]
    x = tokens(3, 256)
    assert error(block.mlp(x), model.model.layers[1].mlp(x).float()) < bound(scheme) / 2


@pytest.mark.parametrize(
    ("model", "form", "scheme"),
    [
        ("gpt_oss", "mxfp4", None),
        ("moe", "ct_nvfp4", None),
        ("dense", "modelopt_nvfp4", None),
        ("moe", "bf16", "nvfp4"),
    ],
)
def test_start_up_compiles_for_the_fp4_weights_that_then_load(tmp_path, model, form, scheme):
    options = {"additional_config": {"fusemm": {"scheme": scheme}}} if scheme else {}
    net = ranks.load(ranks.configure(checkpoints.write(tmp_path, model, form, **SMALL), **options))
    methods = [each.quant_method for each in net.modules() if hasattr(getattr(each, "quant_method", None), "packings")]
    loaded = [parse(text)._replace(digest="") for method in methods for text in method.formats.values()]
    assert loaded and loaded == [packing for method in methods for packing in method.packings()]


def test_the_activation_moves_into_the_epilogue(tmp_path):
    block = ranks.load(ranks.configure(checkpoints.write(tmp_path, "dense", "gptq", **SMALL))).model.layers[1]
    assert result(block.mlp.gate_up_proj, tokens(3, 256)).shape == (3, 512)


def test_with_lora_the_gate_and_up_projections_stay_apart(tmp_path):
    checkpoint, x = checkpoints.write(tmp_path, "dense", "gptq", **SMALL), tokens(3, 256)
    block = ranks.load(ranks.configure(checkpoint, enable_lora=True)).model.layers[1]
    expected = torch.cat([project(checkpoint, f"mlp.{name}_proj", x) for name in ("gate", "up")], -1)
    assert error(result(block.mlp.gate_up_proj, x), expected) < bound("gptq")


@pytest.mark.parametrize(("model", "form"), [("dense", "ct_int4"), ("moe", "fp8_block")])
def test_after_start_up_no_token_count_is_planned(tmp_path, monkeypatch, model, form):
    unfused = {"most_tokens": 20, "additional_config": {"fusemm": {"fuse": False}}}
    block = ranks.load(ranks.configure(checkpoints.write(tmp_path, model, form, **SMALL), **unfused)).model.layers[1]
    monkeypatch.setattr(_core, "compile", lambda *_: pytest.fail("planned a program"))
    for count in range(1, 21):
        x = tokens(count, 256)
        assert result(block.self_attn.qkv_proj, x).shape == (count, 1024)
        if model == "dense":
            assert block.mlp(x).shape == x.shape
        else:
            assert block.mlp.experts.routed_experts.forward_monolithic(x, tokens(count, 8)).shape == x.shape


@pytest.mark.parametrize("form", ["gptq", "awq", "ct_int4", "ct_fp8", "fp8_block", "modelopt_nvfp4"])
def test_only_the_packed_weight_stays(tmp_path, form):
    checkpoint = checkpoints.write(tmp_path, "dense", form, **SMALL)
    layer = ranks.load(ranks.configure(checkpoint)).model.layers[1].mlp.down_proj
    assert [name for name, tensor in layer.named_parameters() if tensor.numel()] == ["weight_packed"]


@pytest.mark.parametrize(("model", "form"), [("dense", "bf16"), ("moe", "ct_fp8")])
def test_packed_weights_share_slabs(tmp_path, monkeypatch, model, form):
    monkeypatch.setattr(_slabs, "_SLAB_BYTES", 400_000)
    checkpoint = checkpoints.write(tmp_path, model, form, **SMALL)
    packed = [each for each in ranks.load(ranks.configure(checkpoint)).parameters() if each.dtype == torch.uint8]
    starts = {each.data_ptr() for each in packed}
    followed = [each for each in packed if each.data_ptr() + len(each) + -len(each) % 512 in starts]
    assert 0 < len(followed) < len(packed) - 1
    assert (dense_errors(checkpoint, 1)["mlp"] if model == "dense" else experts_error(checkpoint, 1)) < 0.09


@pytest.mark.parametrize("form", ["awq", "fp8_static", "fp8_block", "ct_nvfp4"])
def test_one_traced_graph_serves_every_token_count(tmp_path, form):
    layers = ranks.load(config := ranks.configure(checkpoints.write(tmp_path, "dense", form, **SMALL))).model.layers[1]
    torch.compiler.reset()
    compiled = torch.compile(layers.mlp, backend="aot_eager", fullgraph=True, dynamic=True)
    with ranks.as_rank(config), torch._dynamo.config.patch(error_on_recompile=True):
        for x in tokens(5, 256), tokens(37, 256):
            assert torch.equal(compiled(x), layers.mlp(x))


@pytest.mark.parametrize(
    ("model", "form"),
    [
        ("moe", "gptq"),
        ("dense", "ct_int4"),
        ("moe", "fp8_block"),
        ("moe", "fp8_static"),
        ("dense", "bf16"),
        ("dense", "ct_nvfp4"),
        ("moe", "modelopt_nvfp4"),
        ("gpt_oss", "mxfp4"),
    ],
)
def test_new_weights_take_the_place_of_the_old(tmp_path, model, form):
    """As in reinforcement learning. CUDA graphs keep the old addresses."""
    old, new = (checkpoints.write(tmp_path / str(seed), model, form, seed=seed, **SMALL) for seed in (0, 1))
    config, expected = ranks.configure(old), ranks.load(ranks.configure(new)).state_dict()
    net = ranks.load(config)
    addresses = {name: tensor.data_ptr() for name, tensor in net.state_dict().items()}
    with ranks.as_rank(config):
        initialize_layerwise_reload(net)
        net.load_weights(new.tensors.items())
        finalize_layerwise_reload(net, config.model_config)
    assert {name: tensor.data_ptr() for name, tensor in net.state_dict().items()} == addresses
    stale = [name for name, tensor in net.state_dict().items() if not torch.equal(tensor, expected[name])]
    assert [name for name in stale if not name.endswith("attn.sinks")] == []  # vLLM 0.26.0 does not reload those.


@pytest.mark.parametrize("form", ["gptq_ordered", "awq", "ct_int4", "fp8_static", "ct_mxfp4", "ct_nvfp4", "bf16"])
def test_vllms_dummy_weights(tmp_path, form):
    config = ranks.configure(checkpoints.write(tmp_path, "dense", form, **SMALL), load_format="dummy")
    block = ranks.load(config).model.layers[1]
    assert block.mlp(tokens(3, 256)).isfinite().all()


@pytest.mark.parametrize("form", ["gptq_ordered", "awq", "ct_int4_asymmetric", "fp8_static", "fp8_block", "ct_nvfp4"])
def test_projections_that_are_merged_on_disk(tmp_path, form):
    """As Phi-3's are."""
    phi = {"architectures": ["Phi3ForCausalLM"], "model_type": "phi3", "pad_token_id": 0, "num_key_value_heads": 4}
    checkpoint = checkpoints.write(tmp_path, "dense", "bf16", **SMALL | phi | {"head_dim": 64})
    weights, tensors, meant = dict(checkpoint.weights), dict(checkpoint.tensors), {}
    for block in "model.layers.0.", BLOCK:
        for merged, parts in PHI_LAYERS.items():
            names = [f"{block}{merged.partition('.')[0]}.{part}_proj.weight" for part in parts]
            stored, whole = QUANTIZED[form].layer(block + merged, torch.cat([weights[name] for name in names]))
            meant |= dict(zip(names, whole.chunk(len(parts)), strict=True))
            tensors |= dict.fromkeys(names) | {f"{block}{merged}.{key}": t.contiguous() for key, t in stored.items()}
    config = checkpoint.config | {"quantization_config": QUANTIZED[form].config}
    (tmp_path / "config.json").write_text(json.dumps(config))
    checkpoint = dataclasses.replace(rewritten(checkpoint, tensors), weights=meant)
    block, x = ranks.load(ranks.configure(checkpoint)).model.layers[1], tokens(3, 256)
    qkv = torch.cat([project(checkpoint, f"self_attn.{name}_proj", x) for name in "qkv"], -1)
    assert error(result(block.self_attn.qkv_proj, x), qkv) < bound(form)
    assert error(block.mlp(x), mlp(checkpoint, "mlp", x)) < bound(form)


@pytest.mark.parametrize(
    ("form", "tensor"),
    [
        ("gptq", "qweight"),
        ("gptq", "scales"),
        ("awq", "qzeros"),
        ("fp8_static", "input_scale"),
        ("ct_fp8", "weight"),
        ("ct_fp8", "weight_scale"),
        ("ct_mxfp4", "weight_scale"),
        ("ct_nvfp4", "weight_global_scale"),
        ("modelopt_nvfp4", "weight_scale"),
        ("bf16", "weight"),
    ],
)
def test_a_missing_tensor_is_named(tmp_path, form, tensor):
    checkpoint = rewritten(checkpoints.write(tmp_path, "dense", form, **SMALL), {f"{BLOCK}mlp.up_proj.{tensor}": None})
    with pytest.raises(ValueError, match=f"{BLOCK}mlp.gate_up_proj.{tensor} is missing"):
        ranks.load(ranks.configure(checkpoint))


def test_a_missing_expert_is_named(tmp_path):
    name = f"{BLOCK}mlp.experts.5.down_proj.weight_packed"
    with pytest.raises(ValueError, match=f"{BLOCK}mlp.experts.w2_weight_packed is missing"):
        ranks.load(ranks.configure(rewritten(checkpoints.write(tmp_path, "moe", "ct_int4", **SMALL), {name: None})))


@pytest.mark.parametrize(
    ("model", "form", "key", "change", "message"),
    [
        ("dense", "ct_mxfp4", "down_proj.weight_scale", torch.Tensor.float, "down_proj.weight_scale is torch.float32"),
        (
            "dense",
            "ct_nvfp4",
            "down_proj.weight_scale",
            lambda s: s.repeat(1, 2),
            "down_proj.weight_scale has the shape",
        ),
        ("dense", "ct_nvfp4", "up_proj.weight_global_scale", lambda s: s.repeat(2), "global_scale has the shape"),
        ("dense", "ct_nvfp4", "up_proj.weight_global_scale", torch.zeros_like, "global_scale holds 0"),
        (
            "moe",
            "modelopt_nvfp4",
            "experts.1.up_proj.weight_scale",
            torch.Tensor.float,
            "w13_weight_scale is torch.float32",
        ),
        ("gpt_oss", "mxfp4", "experts.down_proj_scales", lambda s: s[:, 1:].clone(), "w2_weight_scale has the shape"),
        ("gpt_oss", "mxfp4", "experts.down_proj_bias", lambda _: None, "w2_bias is missing"),
    ],
)
def test_a_bad_tensor_of_fp4_is_named(tmp_path, model, form, key, change, message):
    checkpoint, key = checkpoints.write(tmp_path, model, form, **SMALL), f"{BLOCK}mlp.{key}"
    with pytest.raises(ValueError, match=rf"{BLOCK}mlp\.\S*{message}"):
        ranks.load(ranks.configure(rewritten(checkpoint, {key: change(checkpoint.tensors[key])})))


@pytest.mark.parametrize("form", ["modelopt_fp8", "modelopt_nvfp4"])
def test_modelopts_own_file_with_scales_for_the_cache(tmp_path, form):
    checkpoint = checkpoints.write(tmp_path, "dense", QUANTIZED[form], **SMALL)
    config = dict(checkpoint.config)
    settings = config.pop("quantization_config")
    own = {"quant_algo": settings["quant_algo"], "group_size": settings.get("group_size")}
    own |= {"kv_cache_quant_algo": "FP8", "exclude_modules": ["lm_head", "model.layers.0*"]}
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "hf_quant_config.json").write_text(json.dumps({"producer": settings["producer"], "quantization": own}))
    first = {key: None for key in checkpoint.tensors if key.startswith("model.layers.0.")}
    first |= {key: weight.bfloat16() for key, weight in checkpoint.weights.items() if key in first}
    scales = {f"{BLOCK}self_attn.{kind}_proj.{kind}_scale": torch.tensor(0.25) for kind in "kv"}
    checkpoint = rewritten(checkpoint, first | scales)
    assert max(dense_errors(checkpoint, 1).values()) < bound(form)
    model = ranks.load(ranks.configure(checkpoint))
    assert ranks.verdicts(model)["qkv_proj"] == "the checkpoint has it in 16 bits"
    assert model.model.layers[1].self_attn.attn._k_scale == 0.25


def test_merged_layers_with_different_activation_orders_are_refused(tmp_path):
    checkpoint, name = checkpoints.write(tmp_path, "dense", "gptq_ordered", **SMALL), f"{BLOCK}self_attn.k_proj.g_idx"
    with pytest.raises(ValueError, match=r"qkv_proj: .* activation orders \(g_idx\) differ"):
        ranks.load(ranks.configure(rewritten(checkpoint, {name: checkpoint.tensors[name].flip(0)})))


def test_a_missing_activation_order_is_named(tmp_path):
    checkpoint, name = checkpoints.write(tmp_path, "dense", "gptq_ordered", **SMALL), f"{BLOCK}mlp.down_proj.g_idx"
    with pytest.raises(ValueError, match=f"{name} is missing"):
        ranks.load(ranks.configure(rewritten(checkpoint, {name: None})))


def test_a_16_bit_weight_with_infinity_is_named(tmp_path):
    checkpoint, name = checkpoints.write(tmp_path, "dense", "bf16", **SMALL), f"{BLOCK}mlp.down_proj.weight"
    with pytest.raises(ValueError, match=f"{name} holds NaN or infinity"):
        ranks.load(ranks.configure(rewritten(checkpoint, {name: checkpoint.tensors[name] / 0})))


def test_settings_in_a_file_of_their_own(tmp_path):
    checkpoint = checkpoints.write(tmp_path, "dense", "gptq", **SMALL)
    config = dict(checkpoint.config)
    settings = {key: value for key, value in config.pop("quantization_config").items() if key != "quant_method"}
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "quantize_config.json").write_text(json.dumps(settings))
    assert max(dense_errors(checkpoint, 1).values()) < bound("gptq")


def test_the_compile_cache_key_follows_the_weights_formats(tmp_path):
    def key(form):
        """The config says that there are zero points, and only the tensors whether they count."""
        asymmetric = checkpoints.write(tmp_path, "dense", "gptq_asymmetric", **SMALL).config["quantization_config"]
        config = ranks.configure(checkpoints.write(tmp_path, "dense", form, quantization_config=asymmetric, **SMALL))
        ranks.load(config)
        return aot_compile_hash_factors(config)

    assert key("gptq") == key("gptq") != key("gptq_asymmetric")
