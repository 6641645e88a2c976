"""A model's kernels are compiled while it loads."""

import contextlib
from types import SimpleNamespace

import pytest
import torch
from fusemm import _core
from fusemm.torch import from_pretrained
from fusemm.torch._models.layers import is_quantized
from fusemm.torch._models.loading import warm_up
from fusemm.torch._runtime import recording
from test_architectures import build
from tiny_models import tiny_model, tokens


def generate(model, batch, length):
    mask = torch.ones_like(prompt := tokens(model.device, batch, length))
    mask[1:, 0] = 0
    model.generate(prompt, attention_mask=mask, max_new_tokens=6)


def test_the_first_layer_tells_what_prompts_will_need(tmp_path, monkeypatch):
    tiny_model(num_hidden_layers=2).save_pretrained(tmp_path)
    jobs, was_loading, rehearse = [], [], warm_up.WarmUp._rehearse

    def noted(self, model):
        was_loading.append(not is_quantized(self._model.model.layers[1].mlp))
        rehearse(self, model)

    monkeypatch.setattr(warm_up, "DEVICE_TYPES", ("cpu",))
    monkeypatch.setattr(warm_up, "_compile", lambda calls, _: jobs.append(calls))
    monkeypatch.setattr(warm_up.WarmUp, "_rehearse", noted)
    state = torch.get_rng_state()
    model = from_pretrained(tmp_path, device="cpu", warm_up=40)
    assert was_loading == [True, False] and len(jobs) == 1 and torch.equal(state, torch.get_rng_state())
    with recording() as calls:
        for length in 1, 7, 23, 40:
            model(tokens(batch=1, length=length))
    assert calls and {call.at_top() for call in calls} <= set(jobs[0])


def test_the_model_keeps_nothing_of_those_calls(tmp_path, monkeypatch):
    build("Qwen3_5ForConditionalGeneration").save_pretrained(tmp_path)
    offsets, run = [], warm_up.WarmUp._run
    monkeypatch.setattr(warm_up, "DEVICE_TYPES", ("cpu",))
    monkeypatch.setattr(warm_up.WarmUp, "_rehearse", lambda *_: None)
    monkeypatch.setattr(warm_up.WarmUp, "_run", lambda self: run(self) or offsets.append(self._model.model.rope_deltas))
    model = from_pretrained(tmp_path, device="cpu", warm_up=8)
    assert len(offsets[0]) == 2 and model.model.rope_deltas is None


@pytest.mark.parametrize("positions", [12, 40])
def test_it_stays_within_the_models_positions_and_outlives_nan(positions, tmp_path, device, monkeypatch):
    original = tiny_model("gpt2", max_position_embeddings=positions)
    original.transformer.ln_f.weight.fill_(torch.nan)
    original.save_pretrained(tmp_path)
    monkeypatch.setattr(warm_up, "DEVICE_TYPES", (device,))
    monkeypatch.setattr(warm_up, "_compile", lambda *_: None)
    # On the CPU these faults are only exceptions, which it would pass over.
    monkeypatch.setattr(warm_up, "contextlib", SimpleNamespace(suppress=lambda _: contextlib.nullcontext()))
    model = from_pretrained(tmp_path, device=device, warm_up=128)
    assert model(tokens(device)).logits.isnan().all()


@pytest.mark.parametrize(("architecture", "scheme"), [("llama", "int4"), ("qwen3_moe", "fp8"), ("gemma3_text", "fp8")])
def test_after_loading_no_call_compiles(architecture, scheme, tmp_path, gpu, monkeypatch):
    sizes = {"hidden_size": 384, "intermediate_size": 640, "head_dim": 64, "moe_intermediate_size": 128}
    sizes["max_position_embeddings"] = 4096
    tiny_model(architecture, num_hidden_layers=2, **sizes).save_pretrained(tmp_path)
    monkeypatch.setattr(warm_up, "DEVICE_TYPES", ("cuda",))
    model = from_pretrained(tmp_path, scheme=scheme, warm_up=4096)
    before = _core.compilation_count()
    for batch, length in (1, 3), (1, 45), (1, 701), (1, 3000), (3, 19), (20, 50), (70, 9):
        generate(model, batch, length)
        assert _core.compilation_count() == before, (batch, length)
