"""What a model hands to its attention function counts, even where transformers' SDPA drops it."""

import copy

import pytest
import torch
from fusemm.torch import from_pretrained, quantize
from tiny_models import error, reference_of, tiny_model, tokens, transformers

from fusemm.torch._models.attention import plain  # isort: skip (It needs transformers.)

CAPPED = {"attn_logit_softcapping": 1.0, "query_pre_attn_scalar": 4, "num_hidden_layers": 2, "sliding_window": 3}


def eager_reference(original, model):
    reference = reference_of(original, model)
    reference.set_attn_implementation("eager")
    return reference


@pytest.mark.parametrize("architecture", ["gemma2", "vaultgemma"])
@pytest.mark.parametrize("way", ["quantize", "from_pretrained"])
def test_the_soft_cap_is_kept(architecture, way, tmp_path, monkeypatch):
    monkeypatch.setattr(plain, "_QUERIES_AT_ONCE", 2)
    original = tiny_model(architecture, **CAPPED)
    if way == "quantize":
        model = quantize(copy.deepcopy(original), "int4")
    else:
        original.save_pretrained(tmp_path)
        model = from_pretrained(tmp_path, scheme="int4", device="cpu", dtype=torch.float32)
    assert error(model(tokens()).logits, eager_reference(original, model)(tokens()).logits) < 1e-4


@pytest.mark.parametrize(("cache", "padding"), [("dynamic", 0), ("static", 0), ("static", 2)])
def test_the_soft_cap_is_kept_while_decoding(cache, padding, device):
    original = tiny_model("gemma2", torch.float16, head_dim=64, **CAPPED).to(device)
    model, prompt = quantize(copy.deepcopy(original), "int4"), tokens(device)
    mask = torch.ones_like(prompt)
    mask[0, :padding] = 0
    options = {"max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True, "disable_compile": True}
    got = model.generate(prompt, attention_mask=mask, cache_implementation=cache, do_sample=False, **options)

    def same_tokens(request, ids):
        return [got.sequences[request, len(ids)].item()]

    reference = eager_reference(original, model)
    expected = reference.generate(prompt, attention_mask=mask, prefix_allowed_tokens_fn=same_tokens, **options)
    assert error(torch.stack(got.logits), torch.stack(expected.logits)) < 0.01


def test_a_capped_model_compiles_as_one_graph_for_any_length():
    model = quantize(tiny_model("gemma2", **CAPPED | {"num_hidden_layers": 1}), "int4")
    graphs = []
    compiled = torch.compile(model.forward, fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph)
    for length in 4, 5, 20:
        ids = tokens(length=length)
        assert error(compiled(ids, use_cache=False).logits, model(ids).logits) < 1e-5
    assert len(graphs) <= 2


def test_a_capped_model_that_cannot_use_our_attention_leaves_sdpa(monkeypatch):
    original = tiny_model("gemma2", **CAPPED)
    monkeypatch.setattr(type(original), "_supports_attention_backend", False)
    model = quantize(copy.deepcopy(original), "int4")
    assert error(model(tokens()).logits, eager_reference(original, model)(tokens()).logits) < 1e-4


def test_sinks_are_kept():
    original = tiny_model("gpt_oss", num_local_experts=2, num_experts_per_tok=1, num_hidden_layers=2, sliding_window=3)
    model = quantize(copy.deepcopy(original), "int4")
    got, expected = (each(tokens(), output_attentions=True) for each in (model, eager_reference(original, model)))
    assert model.config._attn_implementation == "fusemm"
    assert error(model(tokens()).logits, expected.logits) < 1e-4
    assert error(torch.stack(got.attentions), torch.stack(expected.attentions)) < 1e-4


def test_a_class_that_makes_its_own_mask_stays_causal():
    model = quantize(tiny_model("doge"), "int4")
    assert error(model(tokens()[:, :3]).logits, model(tokens()).logits[:, :3]) < 1e-4


def test_a_tower_keeps_its_own_implementation():
    text = tiny_model("gemma3_text").config.to_dict()
    vision = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.Gemma3Config(text_config=text, vision_config=vision)
    model = transformers.AutoModel.from_config(config, attn_implementation={"vision_config": "eager"})
    quantize(model, "int4")
    assert model.config.text_config._attn_implementation == "fusemm"
    assert model.config.vision_config._attn_implementation == "eager"
