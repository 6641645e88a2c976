"""transformers alone gives our logits on a saved folder, or raises. One process without fusemm opens them all."""

import json
import re
import subprocess
import sys
import warnings
from functools import partial

import checkpoint_writers as writers
import pytest
import torch
from fusemm.torch import from_pretrained, quantize
from safetensors.torch import load_file
from tiny_models import error, tiny_model, tokens, transformers

WITHOUT_FUSEMM = """
import pathlib, sys, torch, transformers

root, results = pathlib.Path(sys.argv[1]), {}
for name, (kind, tokens) in torch.load(root / "inputs.pt").items():
    try:
        model, report = getattr(transformers, kind).from_pretrained(root / name, output_loading_info=True)
    except Exception as error:
        results[name] = f"{type(error).__name__}: {error}"
    else:
        results[name] = {"output": model(tokens)[0].detach(), "missing": sorted(report["missing_keys"])}
assert "fusemm" not in sys.modules
torch.save(results, root / "results.pt")
"""
WHOLE_GROUPS = {"hidden_size": 128, "intermediate_size": 256, "head_dim": 32}


def rounded(architecture, scheme, skip=(), **changes):
    return lambda folder: quantize(tiny_model(architecture, **changes), scheme, skip=skip)


def loaded(architecture, form, folder):
    writers.write(tiny_model(architecture, **WHOLE_GROUPS), form, folder)
    return from_pretrained(folder, device="cpu", dtype=torch.float32)


def in_parts(folder):
    model = tiny_model(num_hidden_layers=3)
    quantize(model.model.layers[0], "int4", skip=["down_proj"])
    quantize(model.model.layers[2], "fp8")
    return model


def with_vision(scheme, dtype, folder):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.LlavaConfig(text_config=tiny_model().config, vision_config=sizes | {"image_size": 32})
    return quantize(transformers.LlavaForConditionalGeneration(config).to(dtype), scheme, skip=["vision_tower"])


def with_unplanned_bias(folder):
    form = writers.gptq()

    def layer(rows, columns):
        tensors, weight = form.layer(rows, columns)
        return tensors | {"bias": torch.randn(rows)}, weight

    return loaded("llama", writers.Format(form.config, layer), folder)


EXACT = 1e-5  # In float32 only the order of accumulation differs.
FLOAT16 = 1e-3  # transformers unpacks experts in the type of their scales.
TIES = 0.02  # An input near the middle of two FP8 codes may take the other.
BFLOAT16 = 0.02
OTHER_ROUNDING = 0.08  # In bfloat16 many inputs take another code, and transformers does not round the experts' at all.
READABLE = {
    "int4": (rounded("llama", "int4", **WHOLE_GROUPS), EXACT),
    "int4 in groups that do not divide K": (rounded("qwen2", "int4"), EXACT),
    "fp8": (rounded("llama", "fp8"), TIES),
    "fp8 in a subclass of nn.Linear": (rounded("falcon", "fp8"), TIES),
    "fp8-block": (rounded("llama", "fp8-block", **WHOLE_GROUPS), TIES),
    "fp8-block with less than a block": (rounded("llama", "fp8-block", intermediate_size=96), TIES),
    "fp8-weights": (rounded("llama", "fp8-weights"), EXACT),
    "int8 weights": (rounded("llama", "int8"), EXACT),
    "mxfp4": (rounded("llama", "mxfp4", dtype=torch.bfloat16), BFLOAT16),
    "nvfp4": (rounded("llama", "nvfp4", dtype=torch.bfloat16), BFLOAT16),
    "mxfp4 experts": (rounded("mixtral", "mxfp4", dtype=torch.bfloat16), BFLOAT16),
    "int8 experts": (rounded("mixtral", "int8", dtype=torch.bfloat16), BFLOAT16),
    "gptq": (partial(loaded, "llama", writers.gptq()), EXACT),
    "gptq by rows": (partial(loaded, "llama", writers.gptq(group=-1, symmetric=True)), EXACT),
    "gptq of 8 bits": (partial(loaded, "llama", writers.gptq(bits=8)), EXACT),
    "int8": (partial(loaded, "llama", writers.compressed_int8("channel", "token")), OTHER_ROUNDING),
    "int8 with static scales": (partial(loaded, "llama", writers.compressed_int8("tensor", "tensor")), TIES),
    "awq": (partial(loaded, "llama", writers.awq()), EXACT),
    "fp8 checkpoint in blocks": (partial(loaded, "llama", writers.block_fp8()), TIES),
    "fp8 checkpoint with static scales": (partial(loaded, "llama", writers.tensor_fp8()), TIES),
    "fp8 weights alone": (partial(loaded, "llama", writers.compressed_fp8("channel", None)), EXACT),
    "symmetric experts": (partial(loaded, "mixtral", writers.gptq(symmetric=True)), FLOAT16),
    "fp8 experts": (rounded("qwen2_moe", "fp8", dtype=torch.bfloat16), OTHER_ROUNDING),
    "skipped experts": (rounded("mixtral", "int4", ["experts"]), EXACT),
    "several schemes": (in_parts, TIES),
    "vision": (partial(with_vision, "int4", torch.bfloat16), BFLOAT16),
    "vision with float32 scales": (partial(with_vision, "fp8", torch.bfloat16), OTHER_ROUNDING),
}
# vLLM reads these. transformers 5.17 does not, and says so.
FOR_SERVERS = {
    "experts with zero points": (rounded("mixtral", "int4", **WHOLE_GROUPS), EXACT),
    "experts in blocks": (rounded("mixtral", "fp8-block", dtype=torch.bfloat16, **WHOLE_GROUPS), OTHER_ROUNDING),
}
ONLY_OURS = {
    "an activation order": partial(loaded, "llama", writers.gptq(shuffled=True)),
    "Conv1D": rounded("gpt2", "int4"),
    "groups of 128, which do not divide 131": rounded("llama", "int4", intermediate_size=131),
    "groups of 32, which do not divide 48": rounded("llama", "mxfp4", intermediate_size=48),
    "pass over the global scales": rounded("mixtral", "nvfp4"),
    "rounds its input in groups": rounded("llama", "fp8-block"),
    "has a bias": with_unplanned_bias,
    "Llama4TextExperts": rounded("llama4_text", "fp8", ["experts"], num_local_experts=2, intermediate_size_mlp=64),
    "reads no quantized form": rounded(
        "gemma4_text",
        "fp8",
        enable_moe_block=True,
        num_experts=2,
        top_k_experts=1,
        moe_intermediate_size=32,
        hidden_size_per_layer_input=0,
    ),
}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("saved")


@pytest.fixture(scope="module")
def saved(root, tmp_path_factory):
    """Each case's model, and what saving it warned of."""
    cases = {}
    for name, make in ({name: make for name, (make, _) in (READABLE | FOR_SERVERS).items()} | ONLY_OURS).items():
        torch.manual_seed(0)
        model = make(tmp_path_factory.mktemp("source"))
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            model.save_pretrained(root / name)
        cases[name] = model, " ".join(str(warning.message) for warning in caught)
    return cases


@pytest.fixture(scope="module")
def results(root, saved):
    inputs = {name: (type(model).__name__, tokens()) for name, (model, _) in saved.items()}
    (root / "base").symlink_to(root / "several schemes")
    torch.save(inputs | {"base": ("AutoModel", tokens())}, root / "inputs.pt")
    subprocess.run([sys.executable, "-c", WITHOUT_FUSEMM, root], check=True)
    return torch.load(root / "results.pt")


def assert_same(result, model, tolerance):
    assert not isinstance(result, str), result
    assert result["missing"] == []
    assert error(result["output"], model(tokens())[0]) < tolerance


@pytest.mark.parametrize("name", READABLE)
def test_transformers_gives_our_logits(name, saved, results):
    pytest.importorskip("compressed_tensors")
    assert_same(results[name], saved[name][0], READABLE[name][1])


def test_transformers_reads_the_base_of_a_saved_model(saved, results):
    pytest.importorskip("compressed_tensors")
    assert_same(results["base"], saved["several schemes"][0].model, TIES)


@pytest.mark.parametrize("name", FOR_SERVERS)
def test_transformers_raises_on_experts_that_it_cannot_unpack(name, saved, results):
    pytest.importorskip("compressed_tensors")
    assert results[name].startswith("RuntimeError: We encountered some issues during automatic conversion")


@pytest.mark.parametrize("cause", ONLY_OURS)
def test_transformers_raises_on_what_only_fusemm_reads(cause, saved, results):
    assert re.search(f"Only fusemm will load.*{cause}", saved[cause][1])
    assert re.match("ValueError: .*quant_method", results[cause])


@pytest.mark.parametrize("name", [*READABLE, *FOR_SERVERS, *ONLY_OURS])
def test_fusemm_reads_them_all(name, root, saved):
    model = saved[name][0]
    again = from_pretrained(root / name, device="cpu", dtype=model.dtype)
    torch.testing.assert_close(again.state_dict(), model.state_dict(), rtol=0, atol=0)


def written(folder):
    config = json.loads((folder / "config.json").read_text())["quantization_config"]
    return config, load_file(folder / "model.safetensors")


@pytest.mark.parametrize("name", FOR_SERVERS)
def test_compressed_tensors_unpacks_each_expert_under_its_published_name(name, root, saved):
    compressors = pytest.importorskip("compressed_tensors.compressors")
    from compressed_tensors.quantization import QuantizationScheme

    config, tensors = written(root / name)
    scheme = QuantizationScheme(**config["config_groups"]["group_0"])
    compressor = compressors.BaseCompressor.get_value_from_registry(config["format"])
    experts = saved[name][0].model.layers[0].mlp.experts
    gates, ups = experts.gate_up_proj.weight.chunk(2, dim=1)
    for layer, weights in {"w1": gates, "w3": ups, "w2": experts.down_proj.weight}.items():
        for number, weight in enumerate(weights):
            prefix = f"model.layers.0.block_sparse_moe.experts.{number}.{layer}."
            own = {key.removeprefix(prefix): tensor for key, tensor in tensors.items() if key.startswith(prefix)}
            assert torch.equal(compressor.decompress(own, scheme)["weight"].to(weight.dtype), weight)


def test_merged_layers_keep_their_blocks_and_routers_are_ignored(root, saved):
    """Here k and v have half a block of rows each. vLLM takes no FP8 in groups, and may quantize a router."""
    config, tensors = written(root / "experts in blocks")
    (group,) = config["config_groups"].values()
    assert (group["targets"], group["weights"]["block_structure"]) == (["Linear"], [128, 128])
    assert tensors["model.layers.0.self_attn.k_proj.weight_scale"].shape == (1, 1)
    assert config["ignore"] == ["lm_head", r"re:(.*\.)?gate$"]


def test_zero_points_do_not_spread_to_layers_with_other_inputs(tmp_path):
    """vLLM has no kernel for int8 inputs with zero points in the weights."""
    forms = {"Linear": writers.compressed_int8("channel", "token")}
    forms["re:.*down_proj"] = writers.compressed_packed(symmetric=False, bits=8)
    groups = {
        target: form.config["config_groups"]["group_0"] | {"targets": [target], "format": form.config["format"]}
        for target, form in forms.items()
    }
    config = forms["Linear"].config | {"format": "mixed-precision", "config_groups": groups}
    mixed = writers.Format(config, lambda n, k: forms["re:.*down_proj" if k == 256 else "Linear"].layer(n, k))
    loaded("llama", mixed, tmp_path).save_pretrained(tmp_path / "saved")
    saved = load_file(tmp_path / "saved" / "model.safetensors")
    assert [key.split(".")[-2] for key in saved if key.endswith("zero_point")] == ["down_proj"]
