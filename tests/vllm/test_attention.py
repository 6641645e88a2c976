"""The attention back ends on the CPU, against attention in plain PyTorch behind vLLM's own classes."""

import dataclasses
from unittest import mock

import checkpoints
import pytest
import ranks
import steps
import torch
from decoders import FULL, PIECEWISE, ROUNDING, SERVER, TINY, assert_like_vllm, error, load, notes
from fusemm import _core
from fusemm.vllm import _attention, _batches, _latent
from fusemm.vllm._batches import Batch, Batches

LATENT = {"num_attention_heads": 2, "num_key_value_heads": 2}


def speculating(tokens):
    """The arguments of a server whose requests decode up to so many."""
    speculation = {"method": "ngram", "num_speculative_tokens": tokens - 1, "prompt_lookup_max": 2}
    return {"speculative_config": speculation, "max_num_seqs": 3, "most_tokens": 3 * tokens}


def speculate(runner):
    """After a prefill, up to 3 tokens for each request. Two of the batches are padded as for CUDA graphs."""
    states = [runner.step([21, 4, 5]), runner.step([3, 1, 2]), runner.step([1, 2], 9, PIECEWISE)]
    return torch.cat([*states, runner.step([3, 3, 0], 9, FULL), runner.step([1, 1, 1])])


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    return load(tmp_path_factory.mktemp("server"), **speculating(3))


@pytest.mark.parametrize(
    ("counts", "batch"),
    [
        ([3, 3, 0], Batch(3, 3)),
        ([3, 1, 2], Batch(3, 3, is_packed=True)),
        ([2, 2, 0], Batch(3, 3, is_packed=True)),
        ([4, 1, 1], None),
    ],
)
def test_a_batch_gets_a_program_that_holds_all_its_tokens(server, counts, batch):
    runner = steps.Runner(*server)
    runner.step(counts, 9, FULL)
    assert {each.fusemm_batch for each in runner.metadata.values()} == {batch}
    assert runner.layers[0].flash_calls == (batch is None)


def test_a_graph_whose_batches_vary_serves_them_all(server, monkeypatch):
    """Adaptive verification replays a graph with any tokens up to the bound that it was captured with."""
    expected = steps.Runner(*server).step([1, 3, 2])
    monkeypatch.setattr(_batches, "varies_decode_lengths", lambda _: True)
    capture = steps.Runner(*server)
    capture.step([3, 3, 3], 9, FULL)
    assert error(steps.Runner(*server).step([1, 3, 2], 9, FULL, capture.metadata), expected) < ROUNDING


@pytest.mark.parametrize(("tokens", "sizes"), [(1, {1}), (16, {1, 16}), (17, {1})])
def test_the_programs_are_few_and_within_the_kernels_limits(server, monkeypatch, tokens, sizes):
    config, _ = server
    monkeypatch.setattr(config.speculative_config, "num_speculative_tokens", tokens - 1)
    monkeypatch.setattr(config.scheduler_config, "max_num_seqs", 1024)
    batches = Batches(config, 64, 64, page_size=528).all
    assert {batch.tokens for batch in batches} == sizes and len(batches) <= 80
    assert not Batches(config, 64, 64, page_size=8).all


def test_requests_with_different_numbers_of_tokens(tmp_path):
    assert_like_vllm(*load(tmp_path, "gemma3", **speculating(3)), serve=speculate, vllms_steps=1)


def test_sinks_and_values_of_another_size_than_keys(tmp_path):
    sizes = {"head_dim": 96, "swa_head_dim": 96, "v_head_dim": 64, "swa_v_head_dim": 64}
    config, model = load(tmp_path, "mimo", changes=sizes, **speculating(3))
    assert notes(model)[1] == _attention.NOTE and model.model.layers[0].self_attn.attn.impl.sinks is not None
    assert_like_vllm(config, model, serve=speculate, vllms_steps=1)


def test_the_sinks_of_gpt_oss(tmp_path):
    changes = {"num_local_experts": 2, "sliding_window": 20}  # Every token takes both experts.
    config, model = load(tmp_path, "gpt_oss", "mxfp4", changes=changes)
    assert notes(model)[1] == _attention.NOTE
    assert_like_vllm(config, model)


@pytest.mark.parametrize(
    ("cache_type", "backend", "bound"), [("auto", "FLASH_ATTN_MLA", ROUNDING), ("fp8", "FLASHMLA", 0.05)]
)
def test_latent_attention(tmp_path, cache_type, backend, bound):
    """FlashMLA decodes the first requests that have one number of tokens, and vLLM prefills the others."""
    config, model = load(tmp_path, "deepseek", changes=LATENT, kv_cache_dtype=cache_type, **speculating(3))
    runner = steps.Runner(config, model)
    assert notes(model)[1] == _latent.NOTE and runner.layers[0].attn_backend.get_name() == backend
    if cache_type == "fp8":
        for layer in runner.layers:
            layer._q_scale, layer._k_scale = torch.tensor(0.05), torch.tensor([0.02])
    runner.warm_up(2)
    with mock.patch.object(_core, "compile", side_effect=AssertionError("planned a program")):
        assert all(runner.step(counts).isfinite().all() for counts in ([3, 3], [2, 2, 1], [1]))
    assert_like_vllm(config, model, bound, speculate, vllms_steps=1)


@pytest.mark.parametrize(
    ("owner", "name", "value", "reason"),
    [
        ("layer", "use_sparse", True, "an indexer"),
        ("layer", "kv_cache_dtype", "fp8_ds_mla", "fp8_ds_mla"),
        ("parallel", "decode_context_parallel_size", 2, "context parallelism"),
    ],
)
def test_latent_attention_that_stays_vllms(tmp_path, owner, name, value, reason):
    config = ranks.configure(checkpoints.write(tmp_path, "deepseek", "ct_int4", **TINY | LATENT))
    layer = ranks.build(config).model.layers[0].self_attn.mla_attn.mla_attn
    assert not _latent.obstacle(layer, config)
    setattr(layer if owner == "layer" else config.parallel_config, name, value)
    assert reason in _latent.obstacle(layer, config)


@pytest.mark.parametrize("strategy", ["tensor", "attn_head"])
def test_a_checkpoints_kv_cache_scheme_gives_an_fp8_cache_with_its_scales(tmp_path, strategy):
    scheme = {"type": "float", "num_bits": 8, "strategy": strategy, "symmetric": True, "dynamic": False}
    form = checkpoints.FORMATS["ct_int4"]
    form = dataclasses.replace(form, config=form.config | {"kv_cache_scheme": scheme})
    scales = {"k": torch.tensor([2**-6, 2**-3]), "v": torch.tensor([2**-2, 2**-5])}
    scales = {kind: each.view(2, 1, 1) if strategy == "attn_head" else each[:1] for kind, each in scales.items()}
    tensors = {f"model.layers.{n}.self_attn.{kind}_scale": scales[kind].clone() for n in range(2) for kind in scales}
    config = ranks.configure(
        checkpoints.rewritten(checkpoints.write(tmp_path, "mistral", form, **TINY), tensors), **SERVER
    )
    model = ranks.load(config)
    assert config.cache_config.cache_dtype == "fp8" and notes(model) == ("fused", _attention.NOTE)
    for layer in (block.self_attn.attn for block in model.model.layers):
        assert layer.kv_cache_torch_dtype == torch.uint8
        assert torch.equal(layer._k_scale, scales["k"].flatten()) and torch.equal(layer._v_scale, scales["v"].flatten())
    assert_like_vllm(config, model, 0.1)
