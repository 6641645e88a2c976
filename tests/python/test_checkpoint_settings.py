"""Each setting and tensor of a checkpoint is followed, known to be harmless, or refused by name."""

import json

import checkpoint_writers as writers
import pytest
import torch
from checkpoint_writers import Format, add_tensor, edit_config, edit_tensor
from fusemm.torch import from_pretrained
from safetensors.torch import load_file
from tiny_models import tiny_model, transformers

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

GPTQ, AWQ, FP8, INVERSE = writers.gptq(), writers.awq(), writers.block_fp8(), writers.inverse_fp8("row")
INT4, ROWS = writers.compressed_packed(), writers.compressed_fp8("channel", "token")
GROUP = "config_groups__group_0__"
LAYER = "model.layers.0."
Q, DOWN = LAYER + "self_attn.q_proj", LAYER + "mlp.down_proj"
E4M3 = {"num_bits": 8, "type": "float", "strategy": "tensor", "dynamic": False}
AUTO = Format({"quant_method": "auto-round", "bits": 4, "group_size": 32, "sym": False}, GPTQ.layer)
FBGEMM = Format({"quant_method": "fbgemm_fp8", "modules_to_not_convert": ["lm_head"]}, ROWS.layer)
UNREAD = {"targets": ["re:mtp.*"], "weights": {"num_bits": 3}}


def rotations(*locations):
    apply = [{"targets": ["Linear"], "location": location, "inverse": False, "ignore": []} for location in locations]
    return {"transform_config": {"config_groups": {"R1": {"type": "hadamard", "randomize": False, "apply": apply}}}}


@pytest.fixture
def write(tmp_path):
    def write(form, architecture="llama", **changes):
        writers.write(tiny_model(architecture), form, tmp_path)
        edit_config(tmp_path, **changes)
        return tmp_path

    return write


def load(folder):
    return from_pretrained(folder, device="cpu", dtype=torch.float32)


def assert_loads_exactly(folder):
    model = load(folder)
    for key, weight in load_file(folder / "plain" / "model.safetensors").items():
        assert torch.equal(model.get_submodule(key.removesuffix(".weight")).weight, weight), key
    return model


def rounds_input(model, name):
    return model.state_dict()[f"{name}.format"][3] >= 0


@pytest.mark.parametrize(
    ("form", "path"),
    [
        *((form, "twist") for form in (GPTQ, AWQ, FP8, INVERSE, INT4, AUTO, FBGEMM)),
        (ROWS, GROUP + "twist"),
        (ROWS, GROUP + "weights__twist"),
        (ROWS, GROUP + "input_activations__twist"),
    ],
)
def test_an_unknown_setting_is_refused_unless_it_is_null(form, path, write):
    folder = write(form, **{path: None})
    load(folder)
    edit_config(folder, **{path: False})
    with pytest.raises(ValueError, match=rf"config\.json: quantization_config\.{path.replace('__', '.')} is false"):
        load(folder)


@pytest.mark.parametrize(
    ("form", "changes", "message"),
    [
        (GPTQ, {"rotation": "hadamard"}, r'rotation is "hadamard", but fusemm applies no Hadamard'),
        (AWQ, {"rotation": "random"}, "rotation is"),
        (GPTQ, {"adapter": {"rank": 8}}, "adapter is"),
        (GPTQ, {"is_marlin_format": True}, "is_marlin_format is true"),
        (GPTQ, {"format": "gptq_v2"}, r'format is "gptq_v2", but .*checkpoint_format is "gptq"'),
        (GPTQ, {"method": "qqq"}, r'method is "qqq", but .*quant_method is "gptq"'),
        (GPTQ, {"dynamic": {".*": {"twist": 1}}}, r"dynamic\.\.\*\.twist is 1"),
        (AWQ, {"dynamic": {".*": {"bits": 8}}}, r"dynamic\.\.\*\.bits is 8"),
        (AWQ, {"backend": "llm-awq"}, "backend is"),
        (INVERSE, {"format": "float8_e5m2"}, "format is"),
        (INVERSE, {"weight_scale_semantics": "direct"}, "weight_scale_semantics is"),
        (FP8, {"scale_fmt": "e4m3"}, "scale_fmt is"),
        (
            INT4,
            rotations("weight_input", "input"),
            r'groups\.R1\.apply\.1\.location is "input", but fusemm transforms no',
        ),
        (INT4, rotations("k_cache"), r'apply\.0\.location is "k_cache"'),
        (INT4, {"transform_config": {"config_groups": {"R1": {"twist": 1}}}}, r"R1\.twist is 1"),
        (GPTQ, {"quant_method": "gguf"}, r'quant_method is "gguf", but fusemm does not read GGUF\. Use the'),
        (AUTO, {"rotation_config": {"block_size": 32}}, "rotation_config is"),
        (AUTO, {"data_type": "mx_fp", "bits": 8}, "bits is 8, but fusemm supports only 4"),
        (AUTO, {"data_type": "mx_int"}, 'data_type is "mx_int"'),
        (AUTO, {"packing_format": "auto_round:mlx"}, 'packing_format is "auto_round:mlx"'),
        (AUTO, {"extra_config": {DOWN: {"bits": 3}}}, rf"extra_config\.{DOWN}\.bits is 3"),
        (INT4, {"sparsity_config": {"format": "dense", "twist": 1}}, r"sparsity_config\.twist is 1"),
        (INT4, {GROUP + "weights__dynamic": True}, r"weights\.dynamic is true"),
        (INT4, {GROUP + "weights__scale_dtype": "torch.uint8"}, r"weights\.scale_dtype is"),
        (INT4, {GROUP + "weights": None}, r"group_0\.weights is missing, but the group's layer .*q_proj is quantized"),
        (ROWS, {GROUP + "input_activations__type": "posit"}, r'input_activations\.type is "posit"'),
        (ROWS, {"ignore": ["re:.*down_proj"]}, r"down_proj\.weight_scale .* ignore leaves out"),
        (ROWS, {GROUP + "targets": ["Embedding"]}, r"q_proj\.weight_scale .* no `targets`"),
    ],
)
def test_a_setting_that_is_not_followed_is_refused(form, changes, message, write):
    with pytest.raises(ValueError, match=message):
        load(write(form, **changes))


OBSERVED = {"observer": "minmax", "observer_kwargs": {}, "actorder": "weight", "zp_dtype": "torch.int8"}


@pytest.mark.parametrize(
    ("form", "changes"),
    [
        (GPTQ, {"damp_percent": 0.1, "true_sequential": True, "model_file_base_name": "model", "static_groups": False}),
        (GPTQ, {"use_exllama": True, "exllama_config": {"version": 1}, "batch_size": 1, "use_cuda_fp16": False}),
        (GPTQ, {"lm_head": False, "is_marlin_format": False, "meta": {"quantizer": ["gptqmodel:2.2.0"], "mse": 0.0}}),
        (GPTQ, {"autoround_version": "0.5.1", "iters": 200, "data_type": "int", "scale_dtype": "torch.float16"}),
        (GPTQ, {"act_bits": 16, "act_dynamic": True}),
        (AWQ, {"act_bits": 32}),
        (AWQ, {"backend": "autoawq", "do_fuse": False, "modules_to_not_convert": ["visual"], "format": "gemm"}),
        (FP8, {"fmt": "float8_e4m3fn", "weight_per_tensor": False, "act_per_tensor": False, "ignored_layers": ["a"]}),
        (INT4, {"quantization_status": "frozen", "global_compression_ratio": 1.8, "ignore": ["lm_head"]}),
        (INT4, {"sparsity_config": {"format": "dense", "global_sparsity": 0.1, "registry_requires_subclass": False}}),
        (INT4, {"version": "0.21.0", "transform_config": {}, "sparsity_config": {}, "format": "mixed-precision"}),
        (INT4, {f"{GROUP}weights__{key}": value for key, value in (OBSERVED | {"strategy": None}).items()}),
        (INT4, {"config_groups__draft": UNREAD}),
        (GPTQ, {"dynamic": {"mtp": {"bits": 3}}}),
        (AUTO, {"backend": "awq", "extra_config": {"mtp.*": {"bits": 3}, LAYER + "mlp.gate": {"bits": 16}}}),
        (Format(AUTO.config, AWQ.layer), {"quant_method": "intel/auto-round", "backend": "auto_round:awq"}),
        (writers.compressed_fp8("block", "group"), {GROUP + "weights__block_structure": "128x128"}),
    ],
)
def test_what_the_tools_write_besides_loads_in_silence(form, changes, write):
    assert_loads_exactly(write(form, **changes))


@pytest.mark.parametrize(
    ("form", "changes", "key"),
    [
        (ROWS, {"kv_cache_scheme": E4M3}, "kv_cache_scheme"),
        (ROWS, {"kv_cache_scheme": E4M3 | {"type": "int"}}, "kv_cache_scheme"),
        (FP8, {"kv_cache_scheme": "static"}, "kv_cache_scheme"),
        (FP8, {"scale_fmt": "ue8m0"}, "scale_fmt"),
        (GPTQ, {"activation": {"mode": "w4afp8"}}, "activation"),
        (GPTQ, {"act_bits": 8}, "act_bits"),
        (AUTO, {"static_kv_dtype": "fp8", "static_kv_granularity": "tensor"}, "static_kv_dtype"),
        (FBGEMM, {"activation_scale_ub": 1200.0}, "activation_scale_ub"),
        (ROWS, {GROUP + "input_activations__type": "int"}, "input_activations"),
        (ROWS, {GROUP + "output_activations": E4M3}, "output_activations"),
        (ROWS, {GROUP + "input_activations__strategy": "tensor"}, "strategy"),
        (ROWS, {"config_groups__1": {"targets": ["LlamaAttention"], "input_activations": E4M3}}, "input_activations"),
    ],
)
def test_a_setting_that_asks_for_less_precision_loads_and_says_so(form, changes, key, write):
    folder = write(form, **changes)
    add_tensor(folder, LAYER + "self_attn.k_scale", torch.ones(1))
    with pytest.warns(UserWarning, match=rf"config\.json: .*\.{key} asks for less precision"):
        assert_loads_exactly(folder)


def test_inputs_that_no_kernel_can_round_stay_as_they_are(write):
    folder = write(writers.compressed_int8("channel", "tensor"), **{GROUP + "input_activations__symmetric": False})
    add_tensor(folder, Q + ".input_zero_point", torch.tensor([5], dtype=torch.int8))
    with pytest.warns(UserWarning, match=r"group_0\.input_activations asks for less precision"):
        model = assert_loads_exactly(folder)
    assert not rounds_input(model, Q) and f"{Q}.input_scale" not in model.state_dict()


def test_transforms_that_are_in_the_weights_need_nothing(write):
    folder = write(INT4, **rotations("weight_input", "weight_output"))
    for key in Q + ".R1_weight_input.weight", "model.embed_tokens.R1_weight_output.weight":
        add_tensor(folder, key, torch.ones(64, 64))
    assert_loads_exactly(folder)
    add_tensor(folder, Q + ".R1_input.weight", torch.ones(64, 64))
    with pytest.raises(ValueError, match=r"R1_input\.weight has no place"):
        load(folder)


def test_fbgemm_rounds_each_token(write):
    assert assert_loads_exactly(write(FBGEMM)).state_dict()[f"{Q}.format"].tolist() == [1, 1, 0, 0, 0]


def test_a_tools_own_file_counts_beside_the_config(write):
    folder = write(GPTQ)
    side = folder / "quantize_config.json"
    side.write_text(json.dumps(GPTQ.config | {"desc_act": True, "damp_percent": 0.01}))
    assert_loads_exactly(folder)
    for key, value in {"rotation": "hadamard", "twist": 1, "checkpoint_format": "gptq_v2"}.items():
        side.write_text(json.dumps(GPTQ.config | {key: value}))
        with pytest.raises(ValueError, match=rf"quantize_config\.json: {key} is"):
            load(folder)
    assert_loads_exactly(write(INT4))  # The file is then left from another model.


def test_overrides_keep_the_order_of_the_tools_own_file(write):
    narrow, wide = writers.gptq(group=32), writers.gptq(group=64)
    overrides = {".*down": {"group_size": 32}, ".*": {"group_size": 64}}
    form = Format(wide.config, lambda rows, columns: (narrow if columns == 160 else wide).layer(rows, columns))
    folder = write(form, dynamic=dict(sorted(overrides.items())))
    (folder / "quantize_config.json").write_text(json.dumps(wide.config | {"dynamic": overrides}))
    assert_loads_exactly(folder)


@pytest.mark.parametrize(
    ("loser", "winner"),
    [("re:.*proj$", "re:.*down_proj$"), ("Linear", "re:.*down"), ("re:.*", DOWN), ("Module", "Linear")],
)
@pytest.mark.parametrize("order", [1, -1])
def test_the_precedence_of_targets_does_not_depend_on_their_order(loser, winner, order, write):
    group = ROWS.config["config_groups"]["group_0"]
    groups = [group | {"targets": [loser]}, group | {"targets": [winner], "input_activations": None}]
    assert not rounds_input(load(write(ROWS, config_groups=dict(enumerate(groups[::order])))), DOWN)


def test_a_target_belongs_to_its_last_group(write):
    later = ROWS.config["config_groups"]["group_0"] | {"input_activations": None}
    assert not rounds_input(load(write(ROWS, config_groups__later=later)), DOWN)


@pytest.mark.parametrize(("form", "changes"), [(INVERSE, {}), (FP8, {"dequantize": True})])
def test_fp8_for_weights_only_leaves_the_input(form, changes, write):
    assert not rounds_input(load(write(form, **changes)), Q)


def test_fp8_blocks_have_a_default_size(write):
    assert_loads_exactly(write(Format({"quant_method": "fp8"}, FP8.layer)))


@pytest.mark.parametrize("stored", ["F8_E8M0", "U8"])
def test_scales_may_be_exponents_even_where_pytorch_has_no_such_type(stored, write, monkeypatch):
    def layer(rows, columns):
        codes = FP8.layer(rows, columns)[0]["weight"]
        exponents = torch.full((-(-rows // 128), -(-columns // 128)), 117, dtype=torch.uint8)
        return {"weight": codes, "scale": exponents}, codes.float() / 1024

    folder = write(Format(FP8.config, layer), scale_fmt="ue8m0", dequantize=True)
    data = (folder / "model.safetensors").read_bytes()
    end = 8 + int.from_bytes(data[:8], "little")
    header = data[8:end].replace(b'"U8"', f'"{stored}"'.encode())
    (folder / "model.safetensors").write_bytes(len(header).to_bytes(8, "little") + header + data[end:])
    assert_loads_exactly(folder)
    monkeypatch.delattr(torch, "float8_e8m0fnu", raising=False)
    assert_loads_exactly(folder)


def test_older_compressed_tensors_have_bare_zero_points_and_an_unset_order(write):
    def layer(rows, columns):
        codes, zero, scale, _, weight = writers.int_layer(rows, columns, 32, symmetric=False, shuffled=False)
        tensors = {"weight_packed": writers.words(codes).int(), "weight_scale": scale}
        return tensors | {"weight_zero_point": (zero - 8).char(), "weight_g_idx": torch.full((columns,), -1)}, weight

    assert_loads_exactly(write(Format(writers.compressed_packed(symmetric=False).config, layer)))


def test_zero_points_that_autogptq_wrote_over_are_refused(write):
    folder = write(GPTQ)
    edit_tensor(folder, Q + ".qzeros", lambda words: torch.full_like(words, 0x77777777).fill_diagonal_(-1 << 12))
    with pytest.raises(ValueError, match=r"q_proj\.qzeros lacks zero points"):
        load(folder)


@pytest.mark.parametrize(
    ("form", "key"),
    [
        (ROWS, Q + ".weight_chan_scale"),
        (ROWS, Q + ".weight_zero_point"),
        (ROWS, Q + ".input_zero_point"),
        (FP8, Q + ".weight_scale"),
        (GPTQ, Q + ".weight"),
        (GPTQ, Q + ".input_scale"),
        (GPTQ, DOWN + ".lora_A.weight"),
        (AWQ, LAYER + "mlp.smoothing"),
        (AWQ, LAYER + "image_gate"),
        (AWQ, "model.embed_norm.weight"),
    ],
)
def test_an_unknown_tensor_is_refused(form, key, write):
    folder = write(form)
    add_tensor(folder, key, torch.ones(64))
    with pytest.raises(ValueError, match=rf"model\.safetensors: the tensor {key} "):
        load(folder)


def test_an_unknown_tensor_of_an_expert_is_refused(write):
    folder = write(FP8, "qwen3_moe")
    add_tensor(folder, key := LAYER + "mlp.experts.1.up_proj.weight_scale_2", torch.ones(1))
    with pytest.raises(ValueError, match=f"{key} has no place"):
        load(folder)


def test_a_tensor_that_the_index_omits_is_not_passed_over(write):
    folder = write(GPTQ)
    index = {"weight_map": dict.fromkeys(load_file(folder / "model.safetensors"), "model.safetensors")}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    add_tensor(folder, Q + ".twist", torch.ones(1))
    with pytest.raises(ValueError, match="twist has no place"):
        load(folder)


def test_two_tensors_for_one_place_are_refused(write):
    folder = write(GPTQ)
    add_tensor(folder, "norm.weight", torch.zeros(64))
    with pytest.raises(ValueError, match=r"model\.norm\.weight and norm\.weight differ"):
        load(folder)


def test_tensors_that_do_not_bear_on_the_result_are_let_be(write):
    folder = write(FP8)
    for key in LAYER + "self_attn.rotary_emb.inv_freq", LAYER + "self_attn.k_proj.output_scale", "mtp.fc.weight":
        add_tensor(folder, key, torch.ones(1))
    assert_loads_exactly(folder)
    add_tensor(folder, "model.vision_tower.patches.weight", torch.ones(1))
    with pytest.warns(UserWarning, match=r"vision_tower\.patches\.weight is left out: LlamaForCausalLM has no such"):
        assert_loads_exactly(folder)


def test_only_the_blocks_that_draft_tokens_are_let_be(tmp_path):
    writers.write(tiny_model(num_hidden_layers=3, num_nextn_predict_layers=2), FP8, tmp_path)
    edit_config(tmp_path, num_hidden_layers=1)
    assert isinstance(load(tmp_path), transformers.LlamaForCausalLM)
    add_tensor(tmp_path, LAYER + "self_attn.q_norm.weight", torch.ones(16))
    with pytest.raises(ValueError, match=r"q_norm\.weight has no place"):
        load(tmp_path)
    edit_config(tmp_path, num_nextn_predict_layers=1)
    with pytest.raises(ValueError, match=r"model\.layers\.2\..* is beyond the config's blocks"):
        load(tmp_path)
