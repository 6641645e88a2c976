"""Decoding steps of transformers' models run on our attention, and give the logits of its eager attention."""

import copy
import functools

import pytest
import torch
from fusemm.torch import quantize
from fusemm.torch._runtime import Trace
from tiny_models import count_calls, error, quantized_and_reference, rounded_input, tiny_model, tokens, transformers

from fusemm.torch._models import attention  # isort: skip (It needs transformers.)
from fusemm.torch._models.attention import paged  # isort: skip

TOLERANCE = 0.01
WINDOW = {"sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"]}
LATENT = {"kv_lora_rank": 32, "q_lora_rank": 16, "qk_rope_head_dim": 16, "qk_nope_head_dim": 32, "v_head_dim": 16}
LATENT |= {"head_dim": None, "num_key_value_heads": 4, "first_k_dense_replace": 2}
LINEAR = {f"linear_{name}": 2 for name in ("num_key_heads", "num_value_heads")}
LINEAR |= {f"linear_{name}_head_dim": 16 for name in ("key", "value")}
FAMILIES = {
    "llama": {},
    "gemma2": {"attn_logit_softcapping": 1.0, "query_pre_attn_scalar": 4, **WINDOW},
    "gpt_oss": {"intermediate_size": 32, "num_local_experts": 1, "num_experts_per_tok": 1, **WINDOW},
    "qwen3_5_text": {"layer_types": ["linear_attention", "full_attention"], **LINEAR},
    "deepseek_v3": LATENT,
    "deepseek_v2": LATENT | {"q_lora_rank": None},
}
EXPANDED = {"minicpm3": LATENT}


@functools.cache
def pair(family, device, scheme="int8", **changes):
    """Ours, and transformers' own with the same weights."""
    settings = {"num_hidden_layers": 2, "intermediate_size": 32} | (FAMILIES | EXPANDED)[family] | changes
    original = tiny_model(family, torch.float16, **settings).to(device)
    for name, parameter in original.named_parameters():
        if name.endswith("sinks"):
            parameter.normal_()
    model, reference = quantized_and_reference(original, scheme)
    reference.set_attn_implementation("eager")
    return model, reference


@pytest.fixture
def calls(monkeypatch):
    return count_calls(monkeypatch, attention, "decode_attention")


@pytest.fixture
def queries(monkeypatch):
    """Each with its keys."""
    seen, operator = [], attention.decode_attention
    monkeypatch.setattr(attention, "decode_attention", lambda *a, **k: seen.append(a[:2]) or operator(*a, **k))
    return seen


def new_cache(model, kind):
    return (
        transformers.StaticCache(model.config, 32)
        if kind == "static"
        else transformers.DynamicCache(config=model.config)
    )


def mask_without(device, *places, length=32):
    mask = torch.ones(2, length, dtype=torch.long, device=device)
    mask[0, list(places)] = 0
    return mask


@torch.no_grad()
def run(model, cache, counts, mask=None, step=None):
    """The logits of so many more tokens at a time, but for those of a prompt."""
    ids, logits, start = tokens(model.device, length=160), [], int(cache.get_seq_length())
    for count in counts:
        options = {"past_key_values": cache, "attention_mask": None if mask is None else mask[:, : start + count]}
        result = (step if step and start else model)(ids[:, start : start + count], **options).logits
        logits += [result.clone()] if start else []
        start += count
    return torch.cat(logits, dim=1) if logits else None


def check_same(models, kind, counts, mask=None):
    got, expected = (run(model, new_cache(model, kind), counts, mask) for model in models)
    assert error(got, expected) < TOLERANCE


@pytest.mark.parametrize("kind", ["dynamic", "static"])
@pytest.mark.parametrize("family", FAMILIES)
def test_a_padded_batch_generates(family, kind, device, calls):
    (model, reference), prompt = pair(family, device), tokens(device)
    options = {"max_new_tokens": 4, "output_logits": True, "return_dict_in_generate": True, "disable_compile": True}
    options["attention_mask"] = mask_without(device, 0, 1, length=5)
    got = model.generate(prompt, cache_implementation=kind, do_sample=False, **options)

    def same_tokens(request, ids):
        return [got.sequences[request, len(ids)].item()]

    expected = reference.generate(prompt, prefix_allowed_tokens_fn=same_tokens, **options)
    assert error(torch.stack(got.logits), torch.stack(expected.logits)) < TOLERANCE
    assert len(calls) == (3 if family == "qwen3_5_text" else 6)
    assert all(("value_size" in call) == family.startswith("deepseek") for call in calls)


@pytest.mark.parametrize("padding", [0, 2])
@pytest.mark.parametrize("kind", ["dynamic", "static"])
@pytest.mark.parametrize("family", ["llama", "gpt_oss", "deepseek_v3"])
def test_a_step_has_up_to_16_tokens(family, kind, padding, device, calls):
    check_same(pair(family, device), kind, [7, 3, 16], mask_without(device, *range(padding)) if padding else None)
    assert len(calls) == 4


@pytest.mark.parametrize("kind", ["dynamic", "static"])
def test_more_tokens_are_prefill(kind, calls):
    check_same(pair("llama", "cpu"), kind, [3, 17])
    assert not calls


@pytest.mark.parametrize("kind", ["dynamic", "static"])
@pytest.mark.parametrize("masked", [[2], [3, 4]], ids=["hole", "right padding"])
def test_a_mask_that_is_no_range_falls_back(masked, kind, device, calls):
    check_same(pair("llama", device), kind, [5, 1, 2], mask_without(device, *masked))
    assert not calls


@pytest.mark.parametrize("edit", ["in place", "copy"])
def test_an_edited_mask_counts(edit, calls):
    def hide_a_key(layer, args, keywords):
        mask = keywords["attention_mask"] if edit == "in place" else keywords["attention_mask"].clone()
        mask[..., 3] = False if mask.dtype == torch.bool else torch.finfo(mask.dtype).min
        return args, keywords | {"attention_mask": mask}

    models = copy.deepcopy(pair("llama", "cpu"))
    for model in models:
        model.model.layers[1].register_forward_pre_hook(hide_a_key, with_kwargs=True)
    with torch.inference_mode():
        check_same(models, "dynamic", [5, 1], mask_without("cpu", 0))
    assert len(calls) == 1


@pytest.mark.parametrize("kind", ["dynamic", "static"])
@pytest.mark.parametrize("family", ["gemma2", "deepseek_v3"])
def test_nan_in_padding_has_no_effect(family, kind, device):
    model, mask = pair(family, device)[0], mask_without(device, 0, 1)
    run(model, clean := new_cache(model, kind), [4], mask)
    dirty = copy.deepcopy(clean)
    for layer in dirty.layers:
        for part in layer.keys, layer.values:
            part[0, :, :2] = part[:, :, 4:] = torch.nan
    assert torch.equal(run(model, dirty, [1, 1], mask), run(model, clean, [1, 1], mask))


def test_a_growing_cache_seldom_changes_its_shape_or_its_place(device, queries):
    models = pair("gemma2", device)
    caches = [new_cache(model, "dynamic") for model in models]
    assert error(*(run(*each, [50, *[8] * 10, 1]) for each in zip(models, caches, strict=True))) < TOLERANCE
    assert len(queries) == 22 and {keys.shape[2] for _, keys in queries} == {64, 128, 192}
    assert len({keys.untyped_storage().data_ptr() for _, keys in queries}) == 5
    for ours, theirs in zip(*(cache.layers for cache in caches), strict=True):
        assert type(ours) is type(theirs) and ours.get_seq_length() == theirs.get_seq_length()
        assert error(ours.keys, theirs.keys) < TOLERANCE and error(ours.values, theirs.values) < TOLERANCE


@pytest.mark.parametrize("fork", ["shallow copy", "crop"])
def test_keys_that_somebody_keeps_never_change(fork):
    model = pair("llama", "cpu")[0]
    run(model, cache := new_cache(model, "dynamic"), [4, 1])
    other = copy.copy(cache)
    other.layers = [copy.copy(layer) for layer in cache.layers]
    run(model, cache, [1])
    kept = cache.layers[0].keys
    before = kept.clone()
    if fork == "crop":
        (other := cache).crop(-1)
    model(torch.ones(2, 1, dtype=torch.long), past_key_values=other)
    assert torch.equal(kept, before) and not torch.equal(other.layers[0].keys, before)


def test_a_cache_outlives_inference_mode():
    model, reference = pair("llama", "cpu")
    with torch.inference_mode():
        run(model, cache := new_cache(model, "dynamic"), [4, 1])
    assert error(run(model, cache, [1]), run(reference, new_cache(reference, "dynamic"), [5, 1])) < TOLERANCE


def test_beam_search(device, calls):
    model, reference = pair("gemma2", device)
    options = {"num_beams": 2, "max_new_tokens": 4, "length_penalty": 0.0, "output_scores": True}
    got = model.generate(tokens(device), return_dict_in_generate=True, **options)
    scores = reference(got.sequences).logits[:, 4:-1].float().log_softmax(-1).gather(2, got.sequences[:, 5:, None])
    assert error(got.sequences_scores, scores.sum((1, 2))) < TOLERANCE / 4 and len(calls) == 6


@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_assisted_decoding(family, device, queries):
    (model, reference), prompt = pair(family, device), torch.arange(3, 93, device=device)[None, :]
    options = {"max_new_tokens": 6, "output_logits": True, "return_dict_in_generate": True}
    got = model.generate(prompt, prompt_lookup_num_tokens=3, **options)
    assert error(torch.stack(got.logits, dim=1), reference(got.sequences).logits[:, 89:-1]) < TOLERANCE
    assert any(query.shape[1] > 1 for query, _ in queries)


@pytest.mark.parametrize("change", ["rounds its input", "hook"])
def test_the_expansion_of_a_latent_cache_counts(change, device, calls):
    models = copy.deepcopy(pair("deepseek_v3", device))
    for layer in (layer for model in models for layer in model.model.layers):
        expansion = layer.self_attn.kv_b_proj
        if change == "hook":
            expansion.register_forward_hook(lambda module, inputs, output: 2 * output)
        else:  # So coarsely that it would be missed.
            scale = torch.tensor(1 / 1024, device=device)
            if hasattr(expansion, "matmul"):
                params = expansion._params()._replace(input_scale=scale, input_codes="s8")
                assert expansion.matmul.replace_part(0, params)
            else:
                expansion.register_forward_pre_hook(lambda _, xs, scale=scale: rounded_input(xs[0], 0, scale, True))
    check_same(models, "dynamic", [5, 1])
    assert len(calls) == (0 if change == "hook" else 2)


def test_a_hook_on_the_expansion_sees_only_tokens():
    model, lengths = copy.deepcopy(pair("deepseek_v3", "cpu")[0]), []
    model.model.layers[0].self_attn.kv_b_proj.register_forward_pre_hook(lambda _, xs: lengths.append(xs[0].shape[2]))
    run(model, new_cache(model, "dynamic"), [5, 1, 1])
    assert lengths == [5, 6, 7]


@pytest.mark.parametrize(("family", "masked"), [("deepseek_v3", [2]), ("minicpm3", [])])
def test_an_expanded_latent_cache_needs_no_plan_for_each_token(family, masked, monkeypatch):
    model, mask = pair(family, "cpu")[0], mask_without("cpu", *masked, length=80)
    run(model, cache := new_cache(model, "dynamic"), [66, 1], mask)
    plans = count_calls(monkeypatch, Trace, "compile")
    run(model, cache, [1, 1], mask)
    assert not plans


def test_a_window_without_padding_is_not_read_back(monkeypatch, calls):
    model = pair("gemma2", "cpu")[0]
    run(model, cache := new_cache(model, "dynamic"), [8, 1])
    comparisons = count_calls(monkeypatch, torch, "equal")
    run(model, cache, [1])
    assert not comparisons and len(calls) == 4


@pytest.mark.parametrize("family", ["gpt_oss", "deepseek_v3"])
def test_a_compiled_step_waits_for_nothing(family, device, fresh_dynamo):
    (model, reference), graphs = pair(family, device), []
    inner = torch._dynamo.lookup_backend("inductor" if device == "cuda" else "eager")
    step = torch.compile(model.forward, fullgraph=True, backend=lambda *args: graphs.append(args[0]) or inner(*args))
    got = run(model, new_cache(model, "static"), [4, 1], step=step)
    assert error(got, run(reference, new_cache(reference, "static"), [4, 1])) < TOLERANCE
    assert graphs[0].code.count("torch.ops.fusemm.decode_attention") == 2


def test_generate_compiles_a_padded_batch(gpu, fresh_dynamo):
    options = {"max_new_tokens": 5, "output_logits": True, "return_dict_in_generate": True}
    options |= {"attention_mask": mask_without(gpu, 0, 1, length=5), "cache_implementation": "static"}
    model = pair("llama", gpu)[0]
    got = model.generate(tokens(gpu), **options)
    mask = mask_without(gpu, 0, 1, length=10)
    expected = pair("llama", gpu)[1](got.sequences, attention_mask=mask, position_ids=(mask.cumsum(1) - 1).clamp(min=0))
    assert error(torch.stack(got.logits, dim=1), expected.logits[:, 4:-1]) < TOLERANCE


@pytest.mark.parametrize(
    ("family", "changes", "settings", "on_kernel"),
    [
        ("llama", {}, {"max_batch_tokens": 8}, 2),
        ("gpt_oss", {}, {}, 2),
        ("gemma2", {"sliding_window": 32}, {}, 2),
        ("gemma2", {"sliding_window": 20}, {}, 1),
        ("gemma2", {}, {"block_size": 8}, 0),
        ("gemma2", {}, {"use_cuda_graph": True}, 0),
    ],
)
def test_continuous_batching(family, changes, settings, on_kernel, device, monkeypatch):
    if settings.get("use_cuda_graph") and device == "cpu":
        pytest.skip("needs a GPU")
    (model, reference), layers, append = pair(family, device, **changes), set(), paged.Batch.append
    monkeypatch.setattr(paged.Batch, "append", lambda self, *new: layers.add(self._layer) or append(self, *new))
    monkeypatch.setattr(model, "_supports_flash_attn", False)  # Where that is installed, transformers prefers it.
    prompts = [tokens(length=length)[row].tolist() for row, length in enumerate([31, 3])]
    settings = {"num_blocks": 24, "max_batch_tokens": 48, "block_size": 16, "return_logprobs": True} | settings
    results = model.generate_batch(
        prompts,
        generation_config=transformers.GenerationConfig(max_new_tokens=5, do_sample=False, eos_token_id=-1),
        continuous_batching_config=transformers.ContinuousBatchingConfig(**settings),
        progress_bar=False,
    )
    assert [len(result.generated_tokens) for result in results.values()] == [5, 5]
    for result in results.values():
        ids = torch.tensor([result.prompt_ids + result.generated_tokens], device=device)
        scores = reference(ids).logits[0, -6:-1].float().log_softmax(-1).gather(1, ids[0, -5:, None])
        assert error(torch.tensor(result.logprobs), scores[:, 0]) < TOLERANCE / 4
    assert len(layers) == on_kernel and model.config._attn_implementation == "fusemm"


@pytest.mark.parametrize("is_fused", [False, True])
def test_layers_that_are_compiled_alone_share_a_graph(is_fused, fresh_dynamo):
    model, graphs = tiny_model(num_hidden_layers=2), []
    if is_fused:
        quantize(model, "int8")
    else:
        attention.install(model)
    expected = model(tokens(), use_cache=False).logits

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    for layer in model.model.layers:
        layer.compile(fullgraph=True, backend=backend)
    assert error(model(tokens(), use_cache=False).logits, expected) < 1e-5 and len(graphs) == 1
