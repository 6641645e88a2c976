"""MXFP4 and NVFP4 checkpoints, and ModelOpt's settings. test_checkpoint_tools.py has those that the tools wrote."""

import json

import checkpoint_writers as writers
import pytest
import torch
from checkpoint_writers import add_tensor, edit_config, edit_tensor
from fusemm.torch import from_pretrained
from tiny_models import error, gpt_oss, matmuls, reference_of, tiny_model, tokens, transformers

pytestmark = pytest.mark.filterwarnings("ignore:.*asks for less precision")

FORMATS = {form: writers.fp4(form) for form in ("mxfp4", "nvfp4", "modelopt")}
FORMATS |= {"modelopt-fp8": writers.modelopt_fp8(), "gpt-oss": writers.gpt_oss()}
GROUP = "config_groups__group_0__"
Q, EXPERTS = "model.layers.0.self_attn.q_proj.", "model.layers.0.mlp.experts."


def write(folder, form, architecture="llama"):
    """Gives the folder of the same model in float32."""
    model = gpt_oss() if form == "gpt-oss" else tiny_model(architecture, moe_intermediate_size=96)
    return writers.write(model, FORMATS[form], folder)


def load(folder, device="cpu", dtype=torch.float32):
    return from_pretrained(folder, device=device, dtype=dtype)


def load_plain(folder, device="cpu"):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).to(device)


@pytest.mark.parametrize(
    ("architecture", "form", "count"),
    [
        *(("llama", form, 4) for form in ("mxfp4", "nvfp4", "modelopt")),
        ("qwen3_moe", "mxfp4", 4),
        ("qwen3_moe", "modelopt", 4),
        ("mixtral", "nvfp4", 4),
        ("phi3", "nvfp4", 4),
        ("gpt_oss", "gpt-oss", 2),
    ],
)
def test_fp4_computes_what_it_means_and_saves(architecture, form, count, tmp_path, device):
    """Layers merge, though each has a global scale of its own."""
    plain = load_plain(write(tmp_path, form, architecture), device)
    dtype, tolerance = (torch.float32, 1e-5) if device == "cpu" else (torch.float16, 0.01)
    model = load(tmp_path, device, dtype)
    assert len(matmuls(model)) == count
    logits = model(tokens(device)).logits
    assert error(logits, plain(tokens(device)).logits) < tolerance
    model.save_pretrained(tmp_path / "saved")
    assert torch.equal(load(tmp_path / "saved", device, dtype)(tokens(device)).logits, logits)


def test_gpt_oss_follows_a_change_of_its_limit(tmp_path):
    plain, model = load_plain(write(tmp_path, "gpt-oss")), load(tmp_path)
    before = model(tokens()).logits
    for each in plain, model:
        each.model.layers[0].mlp.experts.limit = 1e9
    assert error(model(tokens()).logits, plain(tokens()).logits) < 1e-5 < 0.01 < error(before, model(tokens()).logits)


def test_gpt_oss_in_16_bits_is_rounded(tmp_path):
    (original := gpt_oss()).save_pretrained(tmp_path)
    model = from_pretrained(tmp_path, scheme="int4", device="cpu", dtype=torch.float32)
    assert model.model.layers[0].mlp.experts.down_proj.matmul.shape == (3, 64, 96)
    reference = reference_of(original, model)
    assert error(model(tokens()).logits, reference(tokens()).logits) < 1e-5
    assert (
        error(reference.get_parameter(EXPERTS + "gate_up_proj"), original.get_parameter(EXPERTS + "gate_up_proj"))
        < 0.15
    )


@pytest.mark.parametrize(("form", "code"), [("mxfp4", 0xFF), ("nvfp4", 0x7F), ("modelopt", 0xFF)])
def test_a_scale_that_is_nan_reaches_only_its_row(form, code, tmp_path, device):
    def spoil(scale):
        scale.view(torch.uint8)[5, 1] = code
        return scale

    write(tmp_path, form)
    edit_tensor(tmp_path, Q + "weight_scale", spoil)
    with pytest.warns(UserWarning, match=f"model.safetensors: the tensor {Q}weight_scale holds NaN"):
        attention = load(tmp_path, device, torch.bfloat16).model.layers[0].self_attn
    x = torch.randn(3, 64).to(device, torch.bfloat16)
    y = torch.cat([attention.q_proj(x), attention.k_proj(x), attention.v_proj(x)], dim=-1)
    assert torch.equal(y.isnan().cpu(), (torch.arange(128) == 5).expand(3, -1))


def test_scales_may_be_stored_in_their_own_type(tmp_path):
    write(tmp_path, "mxfp4")
    expected = load(tmp_path)(tokens()).logits
    edit_tensor(tmp_path, Q + "weight_scale", lambda scale: scale.view(torch.float8_e8m0fnu))
    assert torch.equal(load(tmp_path)(tokens()).logits, expected)


@pytest.mark.parametrize(
    ("form", "key", "change", "problem"),
    [
        ("mxfp4", Q + "weight_scale", torch.Tensor.float, "is torch.float32, but .* calls for torch.uint8"),
        ("mxfp4", Q + "weight_scale", lambda scale: scale.repeat(1, 2), r"has the shape \[64, 4\]"),
        ("nvfp4", Q + "weight_scale", lambda scale: scale.view(torch.uint8), "is torch.uint8"),
        ("nvfp4", Q + "weight_global_scale", None, "is missing"),
        ("nvfp4", Q + "weight_global_scale", torch.zeros_like, "holds 0"),
        ("modelopt", Q + "weight_scale_2", lambda scale: scale / 0, "holds NaN or infinity"),
        ("modelopt", Q + "weight_scale_2", lambda scale: scale.repeat(3), r"has the shape \[3\]"),
        ("modelopt-fp8", Q + "input_scale", None, "is missing"),
        ("gpt-oss", EXPERTS + "down_proj_blocks", None, "is missing"),
        ("gpt-oss", EXPERTS + "gate_up_proj_bias", None, "is missing"),
        ("gpt-oss", EXPERTS + "gate_up_proj_scales", lambda scales: scales.mT.contiguous(), "has the shape"),
    ],
)
def test_a_bad_tensor_is_named(form, key, change, problem, tmp_path):
    write(tmp_path, form)
    edit_tensor(tmp_path, key, change)
    with pytest.raises(ValueError, match=f"model.safetensors: the tensor {key} {problem}"):
        load(tmp_path)


@pytest.mark.parametrize(("form", "name"), [("mxfp4", "weight_global_scale"), ("modelopt", "pre_quant_scale")])
def test_a_scale_that_the_format_lacks_is_refused(form, name, tmp_path):
    write(tmp_path, form)
    add_tensor(tmp_path, Q + name, torch.ones(1))
    with pytest.raises(ValueError, match=f"{Q}{name} has no place"):
        load(tmp_path)


@pytest.mark.parametrize(
    ("form", "changes", "message"),
    [
        ("mxfp4", {GROUP + "weights__group_size": 64}, "group_size is 64"),
        ("mxfp4", {GROUP + "weights__symmetric": False}, "symmetric is false"),
        ("mxfp4", {GROUP + "weights__scale_dtype": "torch.float8_e4m3fn"}, "scale_dtype is"),
        ("nvfp4", {GROUP + "weights__strategy": "group"}, 'strategy is "group"'),
        ("nvfp4", {GROUP + "weights__actorder": "group"}, 'actorder is "group"'),
        ("nvfp4", {GROUP + "input_activations": {"twist": 1}}, "input_activations.twist is 1"),
        ("nvfp4", {"format": "mxfp4-pack-quantized"}, 'format .* only "nvfp4-pack-quantized"'),
        ("modelopt", {"quant_algo": "NVFP4_AWQ"}, 'quant_algo is "NVFP4_AWQ"'),
        ("modelopt", {"group_size": 32}, "group_size is 32"),
        ("modelopt", {"pre_quant_scale": True}, "pre_quant_scale is true"),
        ("modelopt", {"config_groups": {"a": {"weights": {"type": "float", "num_bits": 8}}}}, "num_bits is 8"),
        ("modelopt-fp8", {"ignore": ["*.self_attn*"]}, r"ignore leaves out, as \*\.self_attn\*"),
        ("modelopt-fp8", {"twist": 1}, "twist is 1"),
        ("gpt-oss", {"twist": 1}, "twist is 1"),
    ],
)
def test_a_bad_setting_is_named(form, changes, message, tmp_path):
    write(tmp_path, form)
    edit_config(tmp_path, **changes)
    with pytest.raises(ValueError, match=rf"config\.json: quantization_config\.\S*{message}"):
        load(tmp_path)


@pytest.mark.parametrize(("form", "key"), [("nvfp4", "input_activations"), ("modelopt", "quant_algo")])
def test_inputs_of_4_bits_are_left_in_16_with_a_warning(form, key, tmp_path):
    plain = load_plain(write(tmp_path, form))
    edit_config(tmp_path, quantization_config=writers.fp4_config(form, rounds_inputs=True))
    with pytest.warns(UserWarning, match=f"{key} asks for less precision .* not rounded"):
        assert error(load(tmp_path)(tokens()).logits, plain(tokens()).logits) < 1e-5


def test_modelopts_own_file_counts_alone_and_beside_the_config(tmp_path):
    plain = load_plain(write(tmp_path, "modelopt"))
    for name in "k_proj.k_scale", "v_proj.v_scale", "k_proj.k_bias":
        add_tensor(tmp_path, f"model.layers.0.self_attn.{name}", torch.ones(()))

    def settle(**changes):
        settings = {"quant_algo": "NVFP4", "kv_cache_quant_algo": "FP8", "exclude_modules": ["lm_head", "*.gate"]}
        own = {"producer": {"name": "modelopt", "version": "0.23.0"}, "quantization": settings | changes}
        (tmp_path / "hf_quant_config.json").write_text(json.dumps(own))

    settle(quant_algo="FP8")
    with pytest.raises(ValueError, match=r'hf_quant_config\.json: quantization\.quant_algo is "FP8", but .*"NVFP4"'):
        load(tmp_path)
    for changes in {}, {"quantization_config": None}:
        edit_config(tmp_path, **changes)
        settle()
        with pytest.warns(UserWarning, match=r"hf_quant_config\.json: quantization\.kv_cache_quant_algo asks for less"):
            assert error(load(tmp_path)(tokens()).logits, plain(tokens()).logits) < 1e-5
        settle(exclude_modules=["model.layers.0.mlp*"])
        with pytest.raises(ValueError, match=r"gate_proj\.weight_scale .*quantization\.exclude_modules leaves out"):
            load(tmp_path)
