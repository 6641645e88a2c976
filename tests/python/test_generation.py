"""`generate` replays its steps from a CUDA graph. Without a GPU they run on the same static tensors, but eagerly."""

import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from fusemm.torch import quantize
from fusemm.torch._models.generation import capture, replay
from tiny_models import error, gpt_oss, tiny_model, tokens, transformers

HYBRID = {"layer_types": ["linear_attention", "full_attention"], "linear_key_head_dim": 16, "linear_value_head_dim": 16}
HYBRID |= {"linear_num_key_heads": 2, "linear_num_value_heads": 2}
STEPS = 7


@pytest.fixture
def captures(device, monkeypatch):
    """The steps that were captured."""
    steps, plain = [], capture.captured if device == "cuda" else lambda step, _: step
    monkeypatch.setattr(replay, "DEVICE_TYPES", (device,))
    monkeypatch.setattr(capture, "captured", lambda step, place: steps.append(step) or plain(step, place))
    return steps


def model_of(architecture, device, **changes):
    if architecture == "gpt_oss":
        return quantize(gpt_oss(torch.float16, num_hidden_layers=2).to(device), "int8")
    changes |= HYBRID if architecture == "qwen3_5_text" else {}
    return quantize(tiny_model(architecture, torch.float16, num_hidden_layers=2, **changes).to(device), "int8")


def generate(model, prompt, mask=None, steps=STEPS, **options):
    """The tokens are given, so that a near tie cannot send two runs different ways."""

    def given(so_far, scores):
        return scores.index_fill(1, torch.tensor(3 + so_far.shape[1] * 7 % 90, device=scores.device), 1e9)

    mask = torch.ones_like(prompt) if mask is None else mask
    options |= {"output_logits": True, "return_dict_in_generate": True, "logits_processor": [given]}
    return model.generate(prompt, attention_mask=mask, max_new_tokens=steps, **options)


def assert_same(got, expected):
    assert torch.equal(got.sequences, expected.sequences)
    for step, (a, b) in enumerate(zip(got.logits, expected.logits, strict=True)):
        assert error(a, b) < 0.01, step


@pytest.mark.parametrize("padding", [0, 2])
@pytest.mark.parametrize(
    "architecture", ["qwen3", "gemma3_text", "mistral", "phi3", "qwen3_moe", "gpt_oss", "qwen3_5_text"]
)
def test_replayed_steps_give_the_same_logits(architecture, padding, device, captures):
    model, prompt = model_of(architecture, device), tokens(device, length=8)
    mask = torch.ones_like(prompt)
    mask[0, :padding] = 0
    expected = generate(model, prompt, mask, disable_compile=True)
    assert not captures
    assert_same(generate(model, prompt, mask), expected)
    assert len(captures) == 1


@pytest.mark.parametrize("architecture", ["llama", "gemma2"])
def test_the_callers_cache_holds_every_step(architecture, device, captures, monkeypatch):
    monkeypatch.setattr(replay, "_ROOM", 3)
    monkeypatch.setattr(replay, "_ALIGNMENT", 4)
    model, results = model_of(architecture, device), []
    for is_eager in True, False:
        cache = transformers.DynamicCache(config=model.config)
        first = generate(model, tokens(device), steps=10, past_key_values=cache, disable_compile=is_eager)
        assert cache.get_seq_length() == first.sequences.shape[1] - 1
        longer = torch.cat([first.sequences, tokens(device)], dim=1)
        results.append(generate(model, longer, past_key_values=copy.deepcopy(cache), disable_compile=is_eager))
    assert_same(*results)
    assert len(captures) > 2  # The cache has moved.


def test_what_no_graph_can_hold_runs_eagerly(device, captures):
    prompt, rope = tokens(device), {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 10.0}
    model = model_of("llama", device, rope_parameters=rope, max_position_embeddings=6)
    assert_same(generate(copy.deepcopy(model), prompt), generate(model, prompt, disable_compile=True))

    model, calls = model_of("llama", device), []
    hook = model.model.layers[1].register_forward_hook(lambda *_: calls.append(1))
    generate(model, prompt)
    assert len(calls) == STEPS
    hook.remove()
    model.generate(prompt, max_new_tokens=STEPS, num_beams=2)
    assert len(generate(model, prompt, output_hidden_states=True).hidden_states) == STEPS
    assert not captures


def test_the_host_is_seen_in_inference_mode(device, captures):
    rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 10.0}
    with torch.inference_mode():
        generate(model_of("llama", device, rope_parameters=rope), tokens(device))
        assert not captures
        generate(model_of("llama", device), tokens(device))
        assert captures


def test_nothing_is_captured_while_another_thread_samples(device, monkeypatch):
    graphs, plain = [], capture._captured if device == "cuda" else lambda step, _: step
    monkeypatch.setattr(replay, "DEVICE_TYPES", (device,))
    monkeypatch.setattr(capture, "_captured", lambda step, place: graphs.append(step) or plain(step, place))
    model, prompt, results = model_of("llama", device), tokens(device), []

    def meanwhile(_, scores):
        with ThreadPoolExecutor(1) as pool:
            results.append(pool.submit(generate, model, prompt).result())
        return scores

    model.generate(prompt, max_new_tokens=1, do_sample=True, logits_processor=[meanwhile])
    assert not graphs
    assert_same(generate(model, prompt, do_sample=True), *results)
    assert graphs


@pytest.mark.parametrize("architecture", ["llama", "qwen3_5_text"])
def test_a_call_that_stops_early_leaves_no_trace_of_a_further_step(architecture, device, captures):
    class Tokens(list):
        put = list.append

        def end(self):
            pass

    model, results = model_of(architecture, device), []
    for is_eager in True, False:
        options = {"streamer": (streamed := Tokens()), "disable_compile": is_eager, "eos_token_id": 3 + 9 * 7}
        first = generate(model, tokens(device), steps=20, **options)
        assert len(first.logits) == 5 and torch.equal(torch.column_stack(streamed), first.sequences.cpu())
        results.append(generate(model, first.sequences, past_key_values=first.past_key_values, disable_compile=True))
    assert_same(*results)
    assert len(captures) == 1


def test_a_mask_with_holes_is_followed(device, captures):
    model, prompt = model_of("llama", device), tokens(device)
    mask = torch.ones_like(prompt)
    mask[0, 2] = 0
    assert_same(generate(model, prompt, mask), generate(model, prompt, mask, disable_compile=True))
    assert captures


def test_each_call_sees_the_model_as_it_is(device, captures):
    model, prompt = model_of("llama", device), tokens(device)
    before = generate(model, prompt)
    model.model.layers[0].self_attn.scaling *= 8
    after = generate(model, prompt)
    assert_same(after, generate(model, prompt, disable_compile=True))
    assert len(captures) == 2 and error(after.logits[-1], before.logits[-1]) > 0.05


@pytest.mark.parametrize("do_sample", [False, True])
def test_threads_generate_at_once(do_sample, gpu):
    model, prompts = model_of("llama", gpu), [tokens(gpu, length=length) for length in range(3, 11)]
    expected = [generate(model, prompt, steps=20, disable_compile=True) for prompt in prompts]
    with ThreadPoolExecutor(4) as pool:
        for got, each in zip(
            pool.map(lambda prompt: generate(model, prompt, steps=20, do_sample=do_sample), prompts),
            expected,
            strict=True,
        ):
            assert_same(got, each)
