"""A fused decoder layer computes what its own code does, and leaves the cache as that would."""

import copy
import functools
import pickle
import sys
from collections import Counter

import fusemm
import pytest
import torch
from fusemm.torch import QuantizedLinear, from_pretrained, quantize
from tiny_models import count_calls, error, reference_of, tiny_model, tokens, transformers
from torch import nn

from fusemm.torch._models.attention import support  # isort: skip (It needs transformers.)
from fusemm.torch._models.decoder import layer as fused  # isort: skip

ONE_WINDOW = {"layer_types": ["sliding_attention", "full_attention"]}
# The settings, and how many of the two layers append to a static cache in `project_qkv`.
FAMILIES = {
    "llama": ({"attention_bias": True, "mlp_bias": True}, 2),
    "mistral": ({}, 2),
    "qwen2": ({"use_sliding_window": True, "sliding_window": 6, **ONE_WINDOW}, 1),
    "qwen3": ({}, 2),
    "gemma": ({}, 2),
    "gemma2": ({"attn_logit_softcapping": 1.0, **ONE_WINDOW}, 1),
    "gemma3_text": (ONE_WINDOW, 1),
    "mixtral": ({}, 2),
    "qwen2_moe": ({}, 2),
    "qwen3_moe": ({}, 2),
}


@functools.cache
def _pair(family, dtype, device):
    original = tiny_model(family, dtype, num_hidden_layers=2, head_dim=64, **FAMILIES[family][0]).to(device)
    if family == "mistral":
        original.config.sliding_window = None
    for name, parameter in original.named_parameters():
        if "norm" in name:
            parameter.add_(0.3 * torch.randn_like(parameter))
    model = quantize(copy.deepcopy(original), "int4", progress=False)
    reference = reference_of(original, model)
    reference.set_attn_implementation("eager")  # SDPA has no soft cap.
    return model, reference


def pair(family="qwen3", dtype=torch.float32, device="cpu"):
    """The fused model, and transformers' own with the same weights."""
    return copy.deepcopy(_pair(family, dtype, device))


def decode(model, cache=None, padding=0, step=None, steps=2):
    """The logits of a prompt's last token and of some more, and the cache."""
    ids = tokens(model.device, length=5 + steps)
    mask = torch.ones_like(ids)
    mask[0, :padding] = 0
    cache, logits = transformers.StaticCache(model.config, 8) if cache is None else cache, []
    for start, end in [(0, 5), *((at, at + 1) for at in range(5, 5 + steps))]:
        options = {"attention_mask": mask[:, :end]} if padding else {}
        logits.append((step if step and start else model)(ids[:, start:end], past_key_values=cache, **options).logits)
    return torch.stack([each[:, -1] for each in logits]), cache


def check_same(got, expected, tolerance=1e-5, padding=0):
    assert error(got[0], expected[0]) < tolerance
    for ours, theirs in zip(got[1].layers, expected[1].layers, strict=True):
        assert int(ours.get_seq_length()) == int(theirs.get_seq_length())
        assert error(ours.keys[:, :, padding:], theirs.keys[:, :, padding:]) < tolerance
        assert error(ours.values[:, :, padding:], theirs.values[:, :, padding:]) < tolerance


def appended(calls):
    return sum(call["cache"] is not None for call in calls)


@pytest.fixture
def calls(monkeypatch):
    return count_calls(monkeypatch, fused, "project_qkv")


@pytest.mark.parametrize(
    ("family", "is_static", "padding"),
    [
        *((family, True, 0) for family in FAMILIES),
        *((family, is_static, 2) for family in ("llama", "qwen3", "gemma2") for is_static in (True, False)),
    ],
)
def test_a_family_is_fused_and_decodes_as_its_own_code_does(family, is_static, padding, device, calls, monkeypatch):
    dtype, tolerance = (torch.float16, 0.01) if device == "cuda" else (torch.float32, 1e-5)
    models, mlps = _pair(family, dtype, device), count_calls(monkeypatch, fused, "feed_forward")
    got, expected = (
        decode(model, None if is_static else transformers.DynamicCache(config=model.config), padding)
        for model in models
    )
    check_same(got, expected, tolerance, padding)
    assert len(calls) == 6 and appended(calls) == (2 * FAMILIES[family][1] if is_static else 0)
    assert len(mlps) == (0 if family == "mixtral" or family.endswith("moe") else 6)


def double(module, inputs, output):
    return (2 * output[0], *output[1:]) if isinstance(output, tuple) else 2 * output


def patch(owner, name, monkeypatch):
    plain = getattr(owner, name)
    monkeypatch.setattr(owner, name, functools.wraps(plain)(lambda *a, **k: double(None, None, plain(*a, **k))))


def read_length(layer, args, keywords):
    return (args[0] + keywords[support.CACHE].get_seq_length(),), keywords


def unequal_halves(rotary, inputs, pair):
    pair[0][..., :8] *= 2


def last(model):
    return model.model.layers[1]


def swap(module, first, second):
    module._modules[first], module._modules[second] = module._modules[second], module._modules[first]


def set_dropout(model):
    last(model).self_attn.attention_dropout = 1.0
    last(model).self_attn.train()


def hook(name):
    return lambda model: model.model.get_submodule(name).register_forward_hook(double)


# Each change, and how many of the two layers still call `project_qkv`.
CHANGES = {
    "hook on the layer": (hook("layers.1"), 1),
    "hook on attention": (hook("layers.1.self_attn"), 1),
    "hook on a norm": (hook("layers.0.post_attention_layernorm"), 1),
    "hook on a head norm": (hook("layers.1.self_attn.k_norm"), 1),
    "hook on v_proj": (hook("layers.0.self_attn.v_proj"), 1),
    "hook on o_proj": (hook("layers.1.self_attn.o_proj"), 2),
    "hook on the MLP": (hook("layers.1.mlp"), 2),
    "hook on down_proj": (hook("layers.1.mlp.down_proj"), 2),
    "layer reads a length": (lambda m: last(m).register_forward_pre_hook(read_length, with_kwargs=True), 1),
    "attention reads a length": (
        lambda m: last(m).self_attn.register_forward_hook(
            lambda _, args, keywords, y: (y[0] * keywords[support.CACHE].get_seq_length(), None), with_kwargs=True
        ),
        1,
    ),
    "other angles": (lambda m: m.model.rotary_emb.register_forward_hook(unequal_halves), 0),
    "other norm": (lambda m: setattr(last(m), "input_layernorm", nn.LayerNorm(64)), 1),
    "other activation": (lambda m: setattr(last(m).mlp, "act_fn", nn.Tanh()), 2),
    "swapped layers": (lambda m: swap(last(m).self_attn, "k_proj", "v_proj"), 1),
    "dropout": (set_dropout, 1),
    "epsilon": (lambda m: setattr(last(m).input_layernorm, "variance_epsilon", 0.5), 2),
    "gain": (lambda m: last(m).self_attn.q_norm.weight.mul_(2), 2),
    "scaling": (lambda m: setattr(last(m).self_attn, "scaling", 1.0), 2),
    "layer used twice": (lambda m: m.model.layers.__setitem__(1, m.model.layers[0]), 2),
}


@pytest.mark.parametrize("change", CHANGES)
@torch.no_grad()
def test_a_later_change_counts(change, calls):
    models, (apply, count) = pair(), CHANGES[change]
    for model in models:
        apply(model)
    got, expected = (decode(model, transformers.StaticCache(model.config, 16), steps=1) for model in models)
    assert error(got[0], expected[0]) < 1e-5 and len(calls) == 2 * count
    assert [int(each.get_seq_length()) for each in got[1].layers] == [
        int(each.get_seq_length()) for each in expected[1].layers
    ]


@pytest.mark.parametrize(
    ("family", "owner", "name"),
    [
        ("qwen3", "Qwen3DecoderLayer", "forward"),
        ("qwen3", "Qwen3Attention", "forward"),
        ("qwen3", "Qwen3RMSNorm", "forward"),
        ("qwen3", None, "apply_rotary_pos_emb"),
        ("qwen3", None, "rotate_half"),
        ("gemma", "GemmaRMSNorm", "_norm"),
    ],
)
def test_a_patch_to_transformers_counts_before_and_after_quantize(family, owner, name, calls, monkeypatch):
    model, reference = pair(family)
    home = sys.modules[type(model).__module__]
    patch(getattr(home, owner) if owner else home, name, monkeypatch)
    assert error(model(tokens()).logits, reference(tokens()).logits) < 1e-5
    quantize(tiny_model(family), "int4")(tokens())
    assert not calls


def test_a_patched_rotary_embedding_counts_before_and_after_quantize(calls, monkeypatch):
    model, reference = pair()
    monkeypatch.setattr(type(reference.model.rotary_emb), "forward", lambda *_: pairs)
    pairs = torch.randn(2, 1, 5, 64).unbind()
    assert error(model(tokens()).logits, reference(tokens()).logits) < 1e-5
    quantize(tiny_model("qwen3", head_dim=64), "int4")(tokens())
    assert not calls


def as_module(func):
    """As the package "kernels" holds a function that it may replace."""

    class Holder(nn.Module):
        def forward(self, *args, **kwargs):
            return func(*args, **kwargs)

    return func if isinstance(func, nn.Module) else Holder()


def test_rope_in_a_module_is_fused_until_that_is_patched(calls, monkeypatch):
    home = transformers.models.llama.modeling_llama
    monkeypatch.setattr(home, "apply_rotary_pos_emb", rope := as_module(home.apply_rotary_pos_emb))
    model = pickle.loads(pickle.dumps(quantize(tiny_model(), "int4")))
    before = model(tokens()).logits
    patch(rope, "forward", monkeypatch)
    assert error(model(tokens()).logits, before) > 0.01 and len(calls) == 1


def test_kernels_from_the_hub_give_way_to_fusion(calls):
    model = tiny_model()
    layer = model.model.layers[0]
    for module in layer.input_layernorm, layer.mlp.act_fn:
        vars(module).update(forward=torch.zeros_like, _kernel_repo="a repository")
    assert torch.equal(quantize(model, "int4")(tokens()).logits, quantize(tiny_model(), "int4")(tokens()).logits)
    assert len(calls) == 2


@pytest.mark.parametrize("owner", ["cache", "layer", "class"])
def test_a_cache_with_an_update_of_its_own_gets_the_keys(owner, calls, monkeypatch):
    models = pair()
    caches = [transformers.StaticCache(model.config, 8) for model in models]
    for each in {"cache": caches, "layer": [c.layers[1] for c in caches], "class": [transformers.StaticLayer]}[owner]:
        patch(each, "update", monkeypatch)
    check_same(*map(decode, models, caches))
    assert appended(calls) == (2 if owner == "layer" else 0)


def test_a_full_cache_is_an_error_and_stays_as_it_was():
    model = pair()[0]
    cache = decode(model, steps=3)[1]
    before = copy.deepcopy(cache)
    with pytest.raises((IndexError, RuntimeError), match="out of (range|bounds)"):
        model(tokens(length=1), past_key_values=cache)
    assert all(torch.equal(a.keys, b.keys) for a, b in zip(cache.layers, before.layers, strict=True))


def test_recording_and_unknown_arguments_take_the_layers_own_code_only_for_that_call(calls):
    model, reference = pair()
    model.set_attn_implementation("eager")
    got, expected = (each(tokens(), output_hidden_states=True, output_attentions=True) for each in (model, reference))
    for key in "hidden_states", "attentions":
        assert error(torch.stack(got[key]), torch.stack(expected[key])) < 1e-5
    model(tokens(), unknown=1)
    assert not calls
    check_same(decode(model), decode(reference))
    assert appended(calls) == 4


@pytest.mark.parametrize(("targets", "count"), [(["q_proj"], 0), (["o_proj", "up_proj"], 6)])
@torch.no_grad()
def test_lora_counts(targets, count, calls):
    peft, results = pytest.importorskip("peft"), []
    for model in pair():
        torch.manual_seed(0)
        adapted = peft.get_peft_model(model, peft.LoraConfig(target_modules=targets, init_lora_weights=False)).eval()
        results.append(decode(adapted))
    check_same(*results)
    assert len(calls) == count


def test_copies_stay_fused_and_a_new_layer_of_the_same_class_works(calls, tmp_path):
    model = pair("gemma")[0]
    expected = decode(model)
    model.save_pretrained(tmp_path / "whole")
    for other in (
        pickle.loads(pickle.dumps(model)),
        from_pretrained(tmp_path / "whole", device="cpu", dtype=model.dtype),
    ):
        calls.clear()
        check_same(decode(other), expected)
        assert appended(calls) == 4
    model.model.save_pretrained(tmp_path / "base")
    assert type(from_pretrained(tmp_path / "base", device="cpu")) is transformers.GemmaModel
    model.model.layers[1] = type(last(model))(model.config, 1).eval()
    assert [int(layer.get_seq_length()) for layer in decode(model)[1].layers] == [7, 7]


def test_a_compiled_step_appends_in_place(device, fresh_dynamo):
    model, graphs = pair("qwen3", torch.float16, device)[0], []
    model(tokens(device), output_hidden_states=True)  # Its hooks stay.
    inner = torch._dynamo.lookup_backend("inductor" if device == "cuda" else "aot_eager")
    step = torch.compile(model.forward, fullgraph=True, backend=lambda *args: graphs.append(args[0]) or inner(*args))
    check_same(decode(model, step=step), decode(model), 0.01 if device == "cuda" else 1e-6)
    (graph,) = graphs
    ours = [str(node.target).split(".")[1] for node in graph.graph.nodes if str(node.target).startswith("fusemm.")]
    assert ours == ["project_qkv_by_angles", "decode_attention", "feed_forward"] * 2
    assert "index_copy" not in graph.code


def test_explain_names_what_is_fused_and_why_not():
    model = quantize(tiny_model(num_hidden_layers=4), "int4", skip=["layers.3.self_attn.k_proj"])
    model.model.layers[2].input_layernorm.register_forward_hook(double)
    explanation = fusemm.explain(model)
    assert "model.layers.0-1: project_qkv, attention and feed_forward\n" in str(explanation)
    assert "input_layernorm has a hook" in explanation.modules["model.layers.2"]
    assert explanation.modules["model.layers.2.mlp"] == "two matmuls, with silu in the first"
    assert "q_proj, k_proj and v_proj are not one quantized matmul" in explanation.modules["model.layers.3"]
    assert explanation.modules["lm_head"] == "not quantized"
    assert "Olmo2DecoderLayer" in fusemm.explain(quantize(tiny_model("olmo2"), "int4")).modules["model.layers.0"]


@pytest.mark.parametrize("is_tied", [False, True])
def test_the_head_takes_a_scheme_of_its_own_and_is_saved(is_tied, tmp_path):
    original, options = tiny_model(tie_word_embeddings=is_tied), {"device": "cpu", "dtype": torch.float32}
    original.save_pretrained(tmp_path / "original")
    quantize(copy.deepcopy(original), "int4").save_pretrained(tmp_path / "body")
    model = quantize(copy.deepcopy(original), "int4", head="int8")
    model.tie_weights()
    assert isinstance(model.lm_head, QuantizedLinear) and error(model.lm_head.weight, original.lm_head.weight) < 0.01
    assert torch.equal(model.model.embed_tokens.weight, original.model.embed_tokens.weight)
    model.load_state_dict(model.state_dict())
    model.save_pretrained(tmp_path / "all")
    for folder, schemes in {
        "original": {"scheme": "int4", "head": "int8"},
        "body": {"head": "int8"},
        "all": {},
    }.items():
        loaded = from_pretrained(tmp_path / folder, **schemes, **options)
        assert not loaded.config.tie_word_embeddings
        assert torch.equal(loaded(tokens()).logits, model(tokens()).logits)


def test_a_bad_head_is_named():
    with pytest.raises(ValueError, match="head is 'int3', but must be"):
        quantize(tiny_model(), "int4", head="int3")
    with pytest.raises(ValueError, match="LlamaModel has no output head"):
        quantize(tiny_model().model, "int4", head="int8")


def launches(model, batch):
    """Of one decoding step, by name. The first step compiles."""
    cache, ids = transformers.StaticCache(model.config, 128), tokens("cuda", batch, 1)
    cache.early_initialization(batch, model.config.num_key_value_heads, 128, model.dtype, model.device)
    model(ids, past_key_values=cache)
    torch.cuda.synchronize()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        model(ids, past_key_values=cache)
        torch.cuda.synchronize()
    assert [int(layer.get_seq_length()) for layer in cache.layers] == [2] * len(cache.layers)
    return Counter(event.name for event in profile.events() if event.device_type == torch.autograd.DeviceType.CUDA)


@pytest.mark.filterwarnings("ignore:.*Profiler clears events")
@pytest.mark.parametrize("scheme", ["int4", "fp8", "fp8-block"])
@pytest.mark.parametrize("family", ["llama", "qwen3"])
def test_an_inner_layer_takes_five_launches(family, scheme, gpu):
    sizes = {"hidden_size": 1024, "intermediate_size": 2048, "num_attention_heads": 8, "head_dim": 128}
    originals = (tiny_model(family, torch.bfloat16, num_hidden_layers=count, **sizes).to(gpu) for count in (2, 3))
    models = [quantize(original, scheme, progress=False) for original in originals]
    for batch in 1, 16:
        two, three = (launches(model, batch) for model in models)
        assert three.total() - two.total() == 5, f"batch {batch}: {three - two}"
