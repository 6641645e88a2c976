"""Fused decoder layers, against vLLM's own code for each family. They run on the CPU."""

from concurrent.futures import ThreadPoolExecutor

import checkpoints
import pytest
import ranks
import steps
import torch
from decoders import FULL, PIECEWISE, TINY, assert_like_vllm, error, load, notes
from fusemm import _core, _settings
from fusemm.vllm import _head
from vllm.compilation.caching import aot_compile_hash_factors
from vllm.forward_context import set_forward_context
from vllm.model_executor.model_loader.reload.layerwise import finalize_layerwise_reload, initialize_layerwise_reload


def traced_operators(config, model):
    runner, x = steps.Runner(config, model), torch.ones(3, 128, dtype=torch.bfloat16)
    if experts := getattr(model.model.layers[1].mlp, "experts", None):
        experts._forward_entry = torch.ops.vllm.moe_forward
    torch.compiler.reset()
    graphs = []

    def keep(graph, _):
        graphs.append(graph)
        return lambda *_: (x, x)  # vLLM's operator would need a GPU.

    layer = torch.compile(model.model.layers[1], backend=keep, fullgraph=True)
    with runner._running(), set_forward_context(None, config):
        layer(torch.arange(3), x, x + 1)
    names = [str(node.target) for node in graphs[0].graph.nodes if node.op.startswith("call")]
    return [name for name in names if "getitem" not in name]


@pytest.mark.parametrize("family", ["dense", "qwen2", "qwen3", "gemma", "gemma2", "gemma3"])
def test_a_family_computes_what_vllms_code_does(tmp_path, family):
    llama3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
    changes = {
        "dense": {"rope_scaling": llama3 | {"original_max_position_embeddings": 16}, "mlp_bias": True},
        "qwen2": {"hidden_size": 256},  # It takes the size of a head from this.
    }
    config, model = load(tmp_path, family, changes=changes.get(family))
    assert notes(model) == ("fused", "decoding, with FlashAttention for other batches")
    assert_like_vllm(config, model)


def test_batch_invariance_fuses_layers_but_leaves_decoding_to_vllm(tmp_path, monkeypatch):
    monkeypatch.setattr(_settings, "_default", _settings.current())  # It is put back afterwards.
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    config, model = load(tmp_path)
    assert notes(model) == ("fused", "with VLLM_BATCH_INVARIANT, decoding needs the kernel of prefill")
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(_settings.current).result().batch_invariant
    assert_like_vllm(config, model, vllms_steps=5)


def test_another_architecture_gets_only_the_attention(tmp_path):
    config, model = load(tmp_path, "dense", changes={"architectures": ["GraniteForCausalLM"], "model_type": "granite"})
    assert notes(model)[0].startswith("not fused: fusemm does not know the code of")
    assert_like_vllm(config, model)


def test_an_fp8_cache_whose_heads_lie_apart(tmp_path):
    config, model = load(tmp_path, "qwen3", "fp8_block", kv_cache_dtype="fp8")
    for layer in (block.self_attn.attn for block in model.model.layers):
        layer._q_scale, layer._k_scale, layer._v_scale = torch.tensor(0.5), torch.tensor(0.02), torch.tensor([0.25])
    assert_like_vllm(config, model, 0.1, layout="HND")


@pytest.mark.parametrize(("family", "scheme"), [("moe", "int8"), ("mixtral", "int4")])
def test_a_layer_with_experts_is_fused_up_to_them(tmp_path, family, scheme):
    """Every token takes both experts, so that rounding cannot send it to another."""
    options = {"changes": {"num_experts_per_tok": 2}, "additional_config": {"fusemm": {"scheme": scheme}}}
    config, model = load(tmp_path, family, "bf16", **options)
    assert notes(model)[0] == "fused up to its experts"
    assert_like_vllm(config, model)


def test_a_quantized_router_is_fused_too(tmp_path):
    config, model = load(tmp_path, "moe", changes={"num_experts_per_tok": 2, "quantizes_routers": True})
    assert ranks.verdicts(model)["gate"] is None and notes(model)[0] == "fused up to its experts"
    assert_like_vllm(config, model)


def test_a_traced_layer_with_experts_is_three_operators(tmp_path):
    config, model = load(tmp_path, "moe", "ct_fp8")
    names = traced_operators(config, model)
    assert names == ["fusemm.vllm_attention.default", "fusemm.vllm_router_logits.default", "vllm.moe_forward"]


@pytest.mark.parametrize(("family", "rank"), [("dense", 0), ("gemma3", 1)])
def test_a_shard_reduces_where_vllms_does(tmp_path, monkeypatch, family, rank):
    """This all-reduce is not linear, so one in another place would show."""
    monkeypatch.setattr(ranks, "all_reduce", torch.tanh)
    changes = {"intermediate_size": 256, "attention_bias": family == "dense"}
    config, model = load(tmp_path, family, count=2, rank=rank, changes=changes)
    assert notes(model)[0] == "fused, but for its output projection"
    with torch.compiler.set_stance("force_eager"):  # vLLM would compile a part of its sharded embedding.
        assert_like_vllm(config, model, rank=rank)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    speculation = {"method": "ngram", "num_speculative_tokens": 1, "prompt_lookup_max": 2}
    return load(tmp_path_factory.mktemp("server"), most_tokens=8, max_num_seqs=4, speculative_config=speculation)


def test_after_a_warm_up_nothing_is_planned(server, monkeypatch):
    runner = steps.Runner(*server)
    runner.warm_up(2)
    assert all((layer.kv_cache.view(torch.uint8) == steps.UNUSED).all() for layer in runner.layers)
    monkeypatch.setattr(_core, "compile", lambda *_: pytest.fail("planned a program"))
    for counts in [1], [3, 4], [1, 1, 1], [2, 2, 2, 2], [2, 3], [2, 1, 2]:
        assert runner.step(counts).isfinite().all()
    assert runner.layers[0].flash_calls == 2


def test_a_whole_graph_for_mixed_batches_holds_only_flash_attention(server, monkeypatch):
    monkeypatch.setattr(server[0].compilation_config, "cudagraph_mode", FULL)
    runner = steps.Runner(*server)
    runner.step([1, 1])
    assert runner.layers[0].flash_calls == 1


def test_between_piecewise_graphs_results_keep_their_addresses(server):
    config, model = server
    runner, name = steps.Runner(config, model), model.model.layers[0].self_attn.attn.layer_name
    x, positions = torch.ones(3, 128, dtype=torch.bfloat16), torch.arange(3)
    with runner._running(), set_forward_context(None, config, cudagraph_runtime_mode=PIECEWISE):
        first, second = (torch.ops.fusemm.vllm_attention(x, x, positions, name, 256) for _ in range(2))
    assert [each.data_ptr() for each in first] == [each.data_ptr() for each in second]


def test_a_traced_layer_is_two_operators(server):
    assert traced_operators(*server) == ["fusemm.vllm_attention.default", "fusemm.feed_forward.default"]


def test_vllm_splits_its_graph_at_our_attention_and_keys_its_cache_by_the_fusion(tmp_path):
    def start(is_partitioned):
        config = ranks.configure(checkpoints.write(tmp_path, "mistral", "ct_int4", **TINY), enforce_eager=False)
        compilation = config.compilation_config
        compilation.use_inductor_graph_partition = is_partitioned
        ranks.load(config)
        is_split = "fusemm::vllm_attention" in compilation.splitting_ops
        compilation.use_inductor_graph_partition, compilation.splitting_ops = False, []  # They are in the key too.
        return is_split, aot_compile_hash_factors(config)

    (is_split, key), (is_unfused_split, unfused_key) = start(False), start(True)
    assert is_split and not is_unfused_split and key != unfused_key


@pytest.mark.parametrize(
    ("changes", "arguments", "layer", "attention"),
    [
        ({}, {"enable_lora": True}, "LoRA", "decoding"),
        ({}, {"attention_backend": "TRITON_ATTN"}, "its attention is vLLM's", "TritonAttentionBackend"),
        ({}, {"additional_config": {"fusemm": {"fuse": False}}}, "turns fusion off", "turns fusion off"),
        ({"head_dim": 32}, {}, "32 elements", "decoding"),
        ({"head_dim": 40, "num_attention_heads": 16}, {}, "its attention is vLLM's", "head size is 40"),
        ({"rope_scaling": {"rope_type": "dynamic", "factor": 2.0}}, {}, "DynamicNTKScaling", "decoding"),
        (
            {"llama_4_scaling": {"beta": 0.1, "original_max_position_embeddings": 8}},
            {},
            "by their position",
            "decoding",
        ),
    ],
)
def test_the_table_says_why_a_layer_keeps_its_code(tmp_path, changes, arguments, layer, attention):
    _, model = load(tmp_path, changes=changes, most_tokens=1, max_num_seqs=1, **arguments)
    assert "forward" not in vars(model.model.layers[1])
    assert layer in notes(model)[0] and attention in notes(model)[1]


@pytest.mark.parametrize(
    ("family", "form", "is_tied"), [("mistral", "bf16", False), ("mistral", "ct_fp8", True), ("gemma2", "bf16", True)]
)
def test_a_rounded_head_follows_the_weights(tmp_path, monkeypatch, family, form, is_tied):
    monkeypatch.setattr(_head, "_MOST_TOKENS", 2)
    changes = TINY | {"tie_word_embeddings": is_tied, "num_hidden_layers": 1, "final_logit_softcapping": None}
    changes |= {"layer_types": ["full_attention"]} if family == "gemma2" else {}
    old, new = (checkpoints.write(tmp_path / str(seed), family, form, seed=seed, **changes) for seed in (0, 1))
    config = ranks.configure(old, additional_config={"fusemm": {"head": "int8"}})
    model, x = ranks.load(config), torch.randn(3, 128).bfloat16()
    with ranks.as_rank(config):
        for checkpoint in old, new:
            embedding = checkpoint.weights["model.embed_tokens.weight"]
            expected = x.float() @ checkpoint.weights.get("lm_head.weight", embedding).T
            assert 0.004 < error(model.compute_logits(x), expected) < 0.02
            assert torch.equal(model.model.embed_tokens(torch.arange(128)).float(), embedding)
            assert "lm_head.weight" not in dict(model.named_parameters())
            initialize_layerwise_reload(model)
            model.load_weights(new.tensors.items())
            finalize_layerwise_reload(model, config.model_config)


def test_a_head_that_cannot_be_rounded_is_named(tmp_path):
    options = {"additional_config": {"fusemm": {"head": "int8"}}, "hf_overrides": {"head_dtype": "float32"}}
    with pytest.raises(ValueError, match="round lm_head, but its logits are to be in another type"):
        load(tmp_path, **options)
