"""Which layers the plug-in takes, which it leaves to vLLM, and what it refuses to start with."""

import pickle
import subprocess
import sys
from pathlib import Path

import checkpoints
import pytest
import ranks
import torch
from fusemm.vllm import _start_up
from vllm.model_executor.layers.linear import UnquantizedLinearMethod
from vllm.model_executor.models.deepseek_v2 import DeepSeekV2FusedQkvAProjLinear
from vllm.model_executor.models.utils import WeightsMapper
from vllm.utils.torch_utils import set_default_torch_dtype

UNQUANTIZED = "the checkpoint has it in 16 bits"
ATTENTION = {"qkv_proj": None, "o_proj": None}


def verdicts(checkpoint, count=1, **arguments):
    found = ranks.verdicts(ranks.build(ranks.configure(checkpoint, count, **arguments)))
    return {name: reason for name, reason in found.items() if name != "lm_head"}


def with_settings(folder, form, model="dense", **changes):
    settings = checkpoints.FORMATS[form].config | changes
    return checkpoints.write(folder, model, form, quantization_config=settings)


@pytest.mark.parametrize("form", checkpoints.FORMATS)
def test_every_layer_of_a_dense_model(tmp_path, form):
    assert verdicts(checkpoints.write(tmp_path, "dense", form)) == ATTENTION | {"gate_up_proj": None, "down_proj": None}


@pytest.mark.parametrize("form", [name for name in checkpoints.FORMATS if name != "gptq_ordered"])
def test_experts_but_not_their_router(tmp_path, form):
    found = verdicts(checkpoints.write(tmp_path, "moe", form))
    assert "16 bits" in found.pop("gate", "16 bits")
    assert found == ATTENTION | {"experts": None}


@pytest.mark.parametrize("form", ["gptq", "awq", "ct_int4", "fp8_block", "modelopt_nvfp4", "bf16"])
def test_without_the_switch_nothing_changes(tmp_path, form):
    config = ranks.configure(checkpoints.write(tmp_path, "moe", form), quantization=None)
    assert not type(config.quant_config).__module__.startswith("fusemm")
    assert ranks.verdicts(ranks.build(config)) == {}


def test_without_the_switch_only_the_switch_is_imported():
    script = """if True:
        import sys, torch, without_gpu
        if not torch.cuda.is_available():
            without_gpu.pretend_h100()
        from vllm.model_executor.layers.quantization import QUANTIZATION_METHODS
        from vllm.plugins import load_general_plugins
        load_general_plugins()
        print(QUANTIZATION_METHODS.count("fusemm"), "fusemm.torch" in sys.modules)
    """
    run = subprocess.run([sys.executable, "-c", script], cwd=Path(__file__).parent, capture_output=True, check=True)
    assert run.stdout.splitlines()[-1] == b"1 False"


def test_the_config_reaches_a_worker_process(tmp_path):
    config = ranks.configure(checkpoints.write(tmp_path, "dense", "gptq_asymmetric"))
    config.quant_config = pickle.loads(pickle.dumps(config.quant_config))
    assert ranks.verdicts(ranks.build(config))["qkv_proj"] is None


def test_layers_that_the_checkpoint_spares(tmp_path):
    found = verdicts(with_settings(tmp_path, "ct_int4", ignore=["lm_head", "re:.*down_proj"]))
    assert found == ATTENTION | {"gate_up_proj": None, "down_proj": UNQUANTIZED}


def test_a_layer_with_settings_of_its_own_that_vllm_cannot_run(tmp_path):
    assert verdicts(with_settings(tmp_path, "gptq", dynamic={"+:.*down_proj": {"sym": False}}))["down_proj"] is None


def test_targets_follow_a_models_own_names(tmp_path):
    (fp8,), (int4,) = (checkpoints.FORMATS[form].config["config_groups"].values() for form in ("ct_fp8", "ct_int4"))
    groups = {
        "rest": fp8 | {"format": "float-quantized"},
        "one": int4 | {"targets": ["text.up"], "format": "pack-quantized"},
    }
    config = ranks.configure(
        with_settings(tmp_path, "ct_fp8", config_groups=groups, format="mixed-precision")
    ).quant_config
    config.apply_vllm_mapper(WeightsMapper(orig_to_new_prefix={"text.": "language."}))
    assert [config.layer_format([f"language.{name}"], (256, 256)).bits for name in ("up", "down")] == [4, 8]


def test_a_classifiers_head_is_not_rounded(tmp_path):
    classifier = checkpoints.write(tmp_path, "dense", "bf16", architectures=["LlamaForSequenceClassification"])
    found = verdicts(classifier)
    assert "16 bits" in found["score"] and found["down_proj"] is None


def test_a_layer_whose_own_code_reads_its_weight_is_not_rounded(tmp_path):
    config = ranks.configure(checkpoints.write(tmp_path, "dense", "bf16"))
    with ranks.as_rank(config), set_default_torch_dtype(torch.bfloat16):
        layer = DeepSeekV2FusedQkvAProjLinear(256, [128, 128], config.quant_config, "fused_qkv_a_proj")
    assert "reads its 16-bit weight" in layer.fusemm_verdict.reason


def test_a_method_that_the_model_replaces_is_not_ours(tmp_path):
    config = ranks.configure(checkpoints.write(tmp_path, "dense", "fp8_block"))
    model = ranks.build(config)
    model.model.layers[0].self_attn.o_proj.quant_method = UnquantizedLinearMethod()
    with ranks.as_rank(config):
        _start_up._StartUp(model.model.layers[1].mlp.down_proj)
    assert ranks.verdicts(model)["o_proj"] == "the model gave it a method of its own"


def test_a_slow_layer_that_vllm_cannot_run_says_so(tmp_path):
    model = ranks.build(ranks.configure(with_settings(tmp_path, "gptq_asymmetric", group_size=8)))
    assert model.model.layers[0].mlp.down_proj.quant_method.describe().endswith("slowly, but vLLM has no kernel for it")


@pytest.mark.parametrize("count", [1, 2, 4, 8])
def test_gpt_oss_at_its_real_size(tmp_path, count):
    """Only the last rank may have zeros, up to a whole block."""
    checkpoint = checkpoints.write(tmp_path, "gpt_oss", "mxfp4")
    sizes = {"hidden_size": 2880, "intermediate_size": 2880, "num_attention_heads": 64, "num_key_value_heads": 8}
    model = ranks.build(ranks.configure(checkpoint, count, hf_overrides=sizes))
    assert ranks.verdicts(model) == {"qkv_proj": UNQUANTIZED, "o_proj": UNQUANTIZED, "experts": None}
    experts = model.model.layers[0].mlp.experts.routed_experts
    assert experts.w2_weight_scale.shape == (8, 2880, -(-90 // count))
    assert experts.quant_method.describe() == "W4A16 MXFP4, gated silu in the epilogue"


@pytest.mark.parametrize(
    ("form", "arguments", "reason"), [("mxfp4", {"enable_lora": True}, "LoRA"), ("bf16", {}, "swigluoai")]
)
def test_the_experts_of_gpt_oss_that_keep_vllms_kernel(tmp_path, form, arguments, reason):
    assert reason in verdicts(checkpoints.write(tmp_path, "gpt_oss", form), **arguments)["experts"]


@pytest.mark.filterwarnings("ignore:.*asks for less precision")
def test_inputs_with_zero_points_keep_vllms_kernel(tmp_path):
    (group,) = checkpoints.FORMATS["ct_int8"].config["config_groups"].values()
    groups = {"all": group | {"input_activations": group["input_activations"] | {"symmetric": False}}}
    found = verdicts(with_settings(tmp_path, "ct_int8", config_groups=groups))
    assert set(found.values()) == {"fusemm cannot round its input as the checkpoint asks"}


def test_settings_that_vllms_loader_rejects_are_named(tmp_path):
    (group,) = checkpoints.FORMATS["ct_int8"].config["config_groups"].values()
    with pytest.raises(ValueError, match=r"vLLM's loader rejects config\.json's quantization_config"):
        ranks.configure(with_settings(tmp_path, "ct_int8", config_groups={"all": group | {"input_activations": None}}))


@pytest.mark.parametrize(
    ("arguments", "kept", "reason"),
    [
        ({"enable_lora": True}, {"experts"}, "LoRA"),
        ({"load_format": "sharded_state"}, {"experts", *ATTENTION}, "layouts of vLLM's kernels"),
        ({"cpu_offload_gb": 1}, {"experts", *ATTENTION}, "offloaded"),
    ],
)
def test_settings_that_need_vllms_kernels(tmp_path, arguments, kept, reason):
    found = verdicts(checkpoints.write(tmp_path, "moe", "fp8_block"), **arguments)
    assert {name for name, text in found.items() if reason in (text or "")} == kept


def test_what_neither_can_run_fails_with_its_name(tmp_path):
    checkpoint = checkpoints.write(tmp_path, "dense", checkpoints.gptq(symmetric=False, ordered=True))
    with pytest.raises(
        ValueError, match=r"o_proj cannot run on fusemm, as tensor parallelism cuts an activation order"
    ):
        verdicts(checkpoint, 2)


@pytest.mark.parametrize(
    ("form", "changes", "message"),
    [
        ("gptq", {"bits": 3}, "quantization_config.bits is 3"),
        ("gptq", {"rotation": "hadamard"}, "quantization_config.rotation"),
        ("awq", {"version": "gemv"}, "quantization_config.version"),
        ("fp8_block", {"smoothing": True}, "quantization_config.smoothing"),
        ("fp8_block", {"quant_method": "mxfp4"}, "quant_method is '.*mxfp4'"),
        ("modelopt_nvfp4", {"quant_algo": "NVFP4_AWQ"}, "quantization_config.quant_algo"),
        ("modelopt_nvfp4", {"quant_algo": "MIXED_PRECISION"}, "quant_method is 'modelopt_mixed'"),
        ("modelopt_nvfp4", {"group_size": 32}, "quantization_config.group_size is 32"),
        ("fp8_block", {"quant_method": "hqq"}, "quant_method is 'hqq'"),
        ("fp8_block", {"expert_dtype": "fp4"}, "quantization_config.expert_dtype is 'fp4'"),
        ("fp8_block", {"quant_method": "fbgemm_fp8"}, "quant_method is 'fbgemm_fp8'"),
        ("gptq", {"quant_method": "auto-round"}, "quant_method is '(inc|auto-round)'"),
        ("gptq", {"quant_method": "bitsandbytes", "load_in_4bit": True}, "quant_method is 'bitsandbytes'"),
        ("fp8_block", {"quant_method": "fusemm"}, "fusemm's own format"),
    ],
)
def test_a_checkpoint_that_we_cannot_follow_is_named(tmp_path, form, changes, message):
    with pytest.raises(ValueError, match=message):
        ranks.configure(with_settings(tmp_path, form, **changes))


@pytest.mark.parametrize(
    ("form", "options", "message"),
    [
        ("bf16", {"scheme": "int3"}, "int3.*int4, fp8, fp8-block"),
        ("bf16", {"schema": "int4"}, "schema"),
        ("bf16", "int4", "whose options are scheme, head, fuse"),
        ("bf16", {"fuse": "no"}, "fuse must be one of true, false"),
        ("awq", {"scheme": "fp8"}, "quantized already"),
    ],
)
def test_an_option_that_we_cannot_follow_is_named(tmp_path, form, options, message):
    with pytest.raises(ValueError, match=message):
        verdicts(checkpoints.write(tmp_path, "dense", form), additional_config={"fusemm": options})


def test_the_table_has_a_row_for_each_kind_of_layer(tmp_path):
    model = ranks.build(ranks.configure(with_settings(tmp_path, "ct_int4", ignore=["lm_head", "re:.*o_proj"])))
    table = _start_up.table([layer for layer in model.modules() if hasattr(layer, "fusemm_verdict")])
    assert sorted(table.splitlines()) == [
        "Layers                             Count  Runs on",
        f"lm_head                            1      vLLM     {UNQUANTIZED}",
        "model.layers.*.mlp.down_proj       2      fusemm   W4A16 1x128",
        "model.layers.*.mlp.gate_up_proj    2      fusemm   W4A16 1x128",
        f"model.layers.*.self_attn.o_proj    2      vLLM     {UNQUANTIZED}",
        "model.layers.*.self_attn.qkv_proj  2      fusemm   W4A16 1x128",
    ]
