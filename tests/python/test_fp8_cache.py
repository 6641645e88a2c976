"""A checkpoint's `kv_cache_scheme` gives an FP8 cache with its scales."""

import copy
import json
import pickle

import checkpoint_writers as writers
import pytest
import torch
from checkpoint_writers import add_fp8_cache, add_tensor, edit_config, edit_tensor
from fusemm.torch import from_pretrained
from tiny_models import count_calls, error, tiny_model, tokens, transformers

from fusemm.torch._models import attention  # isort: skip (It needs transformers.)

pytestmark = pytest.mark.filterwarnings("error:.*KV cache")

E4M3 = torch.float8_e4m3fn
WEIGHTS = writers.compressed_packed()
ATTENTION = "model.layers.0.self_attn."
WINDOW = {"sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"]}


def write(folder, architecture="llama", form=WEIGHTS, **changes):
    return writers.write(tiny_model(architecture, **changes), form, folder)


def load(folder, device="cpu", dtype=torch.float32):
    return from_pretrained(folder, device=device, dtype=dtype)


class RoundingCache(transformers.DynamicCache):
    """It holds the values that FP8 codes stand for."""

    def __init__(self, config, scales):
        super().__init__(config=config)
        self.scales = scales

    def update(self, keys, values, index, **_):
        pairs = zip((keys, values), self.scales[index].to(keys.device), strict=True)
        rounded = (((x / scale).clamp(-448, 448).to(E4M3).float() * scale).to(x.dtype) for x, scale in pairs)
        return super().update(*rounded, index)


def expected_logits(plain, scales, ids):
    model = transformers.AutoModelForCausalLM.from_pretrained(plain, attn_implementation="eager").to(ids.device)
    return model(ids, past_key_values=RoundingCache(model.config, scales)).logits


@pytest.mark.parametrize(
    ("form", "names", "settings"),
    [
        (WEIGHTS, ("k_scale", "v_scale"), {}),
        (writers.block_fp8(), ("k_scale", "v_scale"), {"kv_cache_scheme": "static", "dequantize": True}),
        (writers.fp4("modelopt"), ("k_proj.k_scale", "v_proj.v_scale"), {"kv_cache_quant_algo": "FP8"}),
    ],
)
@pytest.mark.filterwarnings("ignore:.*quant_algo asks .* activations are not rounded")
def test_a_plain_call_fills_an_fp8_cache(form, names, settings, tmp_path):
    plain = write(tmp_path, form=form)
    scales = add_fp8_cache(tmp_path, names=names, **settings)
    got = load(tmp_path)(tokens())
    assert got.past_key_values.layers[0].keys.dtype == got.past_key_values.layers[0].values.dtype == E4M3
    assert error(got.logits, expected_logits(plain, scales, tokens())) < 1e-4


# Gemma 2's layers are fused, and Cohere 2's run their own code.
@pytest.mark.parametrize("architecture", ["gemma2", "cohere2"])
def test_generate_reads_the_codes(architecture, device, tmp_path, monkeypatch):
    plain = write(tmp_path, architecture, num_hidden_layers=2, **WINDOW)
    scales = add_fp8_cache(tmp_path, "attn_head", layers=2)
    model, calls = load(tmp_path, device, torch.float16), count_calls(monkeypatch, attention, "decode_attention")
    options = {"max_new_tokens": 4, "output_logits": True, "return_dict_in_generate": True, "disable_compile": True}
    for implementation in "fusemm", "eager":
        model.set_attn_implementation(implementation)
        for kind in "dynamic", "static":
            got = model.generate(tokens(device), cache_implementation=kind, **options)
            assert {layer.keys.dtype for layer in got.past_key_values.layers} == {E4M3}
            assert error(torch.stack(got.logits, 1), expected_logits(plain, scales, got.sequences)[:, 4:-1]) < 0.02
    assert len(calls) == 12 and all("key_scale" in call for call in calls)
    model.set_attn_implementation("fusemm")
    assert model.generate(tokens(device), num_beams=2, max_new_tokens=3).shape == (2, 8)


def test_a_compiled_step_appends_codes(device, tmp_path, fresh_dynamo):
    plain, ids = write(tmp_path, "gemma2", num_hidden_layers=2, **WINDOW), tokens(device, length=6)
    scales, model = add_fp8_cache(tmp_path, layers=2), load(tmp_path, device, torch.float16)
    step = torch.compile(model.forward, fullgraph=True, backend="inductor" if device == "cuda" else "aot_eager")
    model(ids[:, :4], past_key_values=(cache := transformers.StaticCache(model.config, 8)))
    step(ids[:, 4:5], past_key_values=cache)
    assert error(model(ids[:, 5:], past_key_values=cache).logits, expected_logits(plain, scales, ids)[:, 5:]) < 0.02


def test_a_cache_that_has_another_type_keeps_it(tmp_path):
    write(tmp_path)
    expected = load(tmp_path)(tokens()).logits
    add_fp8_cache(tmp_path)
    model = load(tmp_path)
    cache = transformers.StaticCache(model.config, 8)
    cache.early_initialization(2, 2, 16, torch.float32, model.device)
    assert error(model(tokens(), past_key_values=cache).logits, expected) < 1e-5


@pytest.mark.parametrize(("strategy", "is_ordered"), [("tensor", False), ("attn_head", False), ("tensor", True)])
@pytest.mark.filterwarnings("ignore:Only fusemm will load")
def test_the_scales_are_saved_and_copied(strategy, is_ordered, tmp_path):
    write(tmp_path, form=writers.compressed_packed(shuffled=is_ordered))
    scales = add_fp8_cache(tmp_path, strategy)
    model = load(tmp_path)
    model.save_pretrained(tmp_path / "saved")
    settings = json.loads((tmp_path / "saved" / "config.json").read_text())["quantization_config"]
    assert settings["kv_cache_scheme"]["strategy"] == strategy and ("quant_method" in settings) != is_ordered
    for other in load(tmp_path / "saved"), pickle.loads(pickle.dumps(model)):
        assert torch.equal(other(tokens()).logits, model(tokens()).logits)
    assert torch.equal(model.half().state_dict()[ATTENTION + "cache_scales.k_scale"], scales[0][0].squeeze())


def test_a_state_dict_may_have_the_scales_or_not(tmp_path):
    write(tmp_path)
    without = load(tmp_path).state_dict()
    add_fp8_cache(tmp_path)
    model, key = load(tmp_path), ATTENTION + "cache_scales.k_scale"
    before, state = model(tokens()).logits, copy.deepcopy(model.state_dict())
    model.load_state_dict(state | {key: state[key] / 4})
    model.load_state_dict(without)
    assert error(model(tokens()).logits, before) > 0.01
    model.load_state_dict(state)
    assert torch.equal(model(tokens()).logits, before)
    with pytest.raises(RuntimeError, match="k_scale must be positive and finite"):
        model.load_state_dict(state | {key: -state[key]})


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda folder: edit_config(folder, kv_cache_scheme__dynamic=True), "only symmetric FP8 with static scales"),
        (lambda folder: edit_config(folder, kv_cache_scheme__strategy="group"), "only symmetric FP8"),
        (
            lambda folder: edit_tensor(folder, ATTENTION + "v_scale", None),
            r"the checkpoint has no .*self_attn\.v_scale",
        ),
        (lambda folder: add_tensor(folder, ATTENTION + "k_zero_point", torch.ones(1)), r".*k_zero_point is not zero"),
    ],
)
def test_a_scheme_that_is_not_followed_is_reported(change, cause, tmp_path):
    write(tmp_path)
    add_fp8_cache(tmp_path)
    change(tmp_path)
    with pytest.warns(UserWarning, match=rf"config\.json: .*kv_cache_scheme asks .* model's type, since {cause}"):
        assert load(tmp_path)(tokens()).past_key_values.layers[0].keys.dtype == torch.float32


def test_caches_whose_code_has_changed_are_reported(monkeypatch, tmp_path):
    write(tmp_path)
    add_fp8_cache(tmp_path)
    monkeypatch.delitem(attention.caches._UPDATES, transformers.DynamicCache)
    with pytest.warns(UserWarning, match="kv_cache_scheme asks .* this release of transformers"):
        assert load(tmp_path)(tokens()).past_key_values.layers[0].keys.dtype == torch.float32


@pytest.mark.parametrize(("scale", "problem"), [([0.0], "must be positive"), ([1.0, 1.0], "has the shape")])
def test_a_bad_scale_is_named(scale, problem, tmp_path):
    write(tmp_path)
    add_fp8_cache(tmp_path)
    add_tensor(tmp_path, ATTENTION + "k_scale", torch.tensor(scale))
    with pytest.raises(ValueError, match=rf"self_attn\.k_scale {problem}"):
        load(tmp_path)
