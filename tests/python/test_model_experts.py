"""A block of experts runs from its router's logits, and computes what transformers' own code does."""

import copy

import fusemm
import pytest
import torch
from fusemm.torch._models.decoder import routed, routers
from layers import assert_close, kernels_of
from tiny_models import count_calls, error, quantized_and_reference, tiny_model, tokens

SIZES = {"num_experts_per_tok": 3, "moe_intermediate_size": 32, "intermediate_size": 32}
SHARED = {"num_experts": 8, "shared_expert_intermediate_size": 32}
LATENT = {"q_lora_rank": 32, "kv_lora_rank": 32, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 16}
GROUPS = {"n_routed_experts": 8, "n_group": 4, "topk_group": 2, "first_k_dense_replace": 0}
MODELS = {
    "qwen3_moe": {"num_experts": 8, "norm_topk_prob": True},
    "mixtral": {"num_local_experts": 8},
    "deepseek_v3": LATENT | GROUPS | {"head_dim": None, "num_key_value_heads": 4},
    "gpt_oss": {"num_local_experts": 8},
    "olmoe": {"num_experts": 8},
    "qwen2_moe": SHARED,
    "qwen3_5_moe_text": SHARED | {"layer_types": ["full_attention"]},
    "granitemoe": {"num_local_experts": 8},
    "llama4_text": {"num_local_experts": 8, "intermediate_size_mlp": 32},
}
SERVED = ["qwen3_moe", "mixtral", "deepseek_v3", "gpt_oss"]


def models(architecture, device="cpu", dtype=torch.float32, scheme="int4", **changes):
    original = tiny_model(architecture, dtype, **SIZES | MODELS[architecture] | changes)
    for name, tensor in original.state_dict().items():
        if name.endswith(("gate.weight", "router.weight", "e_score_correction_bias")):
            tensor.normal_(std=0.2)
    return quantized_and_reference(original.to(device), scheme)


def block_of(model):
    return next(child for child in model.model.layers[0].children() if hasattr(child, "experts"))


@pytest.fixture(scope="module")
def qwen():
    return models("qwen3_moe")


@pytest.mark.parametrize("architecture", MODELS)
def test_a_model_matches_transformers(architecture, device, monkeypatch):
    model, reference = models(architecture, device)
    name = "routed_layer_and_weights" if architecture == "gpt_oss" else "routed_expert_layer"
    calls = count_calls(monkeypatch, routed, name)
    assert error(model(tokens(device)).logits, reference(tokens(device)).logits) < 1e-4
    assert len(calls) == 1
    assert (calls[0]["residual"] is None) == (architecture in ("gpt_oss", "olmoe", "granitemoe"))
    assert sum("routed_expert_layer" in text for text in fusemm.explain(model).modules.values()) == 1
    x = torch.randn(2, 5, 64).to(device)
    torch.testing.assert_close(block_of(model)(x), block_of(reference)(x), rtol=1e-4, atol=1e-4)


def test_each_known_code_is_among_those_models():
    blocks = [block_of(tiny_model(name, **SIZES | changes)) for name, changes in MODELS.items()]
    gates = [getattr(block, routers.codes_of(block)[0].router) for block in blocks]
    for modules, known in (blocks, routers._BLOCKS), (gates, routers._ROUTERS):
        # A class's digests in several releases share one entry.
        assert {id(known[routers.forward_of(each, known, "")]) for each in modules} == set(map(id, known.values()))


@pytest.mark.parametrize("architecture", SERVED)
def test_a_block_in_16_bits_is_its_routers_matmul_and_three_steps(architecture, device, fresh_dynamo):
    sizes = {"hidden_size": 128, "moe_intermediate_size": 128, "intermediate_size": 128}
    block, reference = map(block_of, models(architecture, device, torch.bfloat16, **sizes))
    x = torch.randn(1, 4, 128).to(device, torch.bfloat16)
    got, want = (each(x)[0] for each in (block, reference))
    assert_close(got, want, 0.02)
    shared = 2 if architecture == "deepseek_v3" else 0
    if device == "cpu":
        plan = fusemm.explain(block, x, target="sm_90")
        assert [step["kind"] for step in plan.steps] == ["matmul"] * (shared + 1) + ["route", "matmul", "matmul"]
        assert plan.outside == []
    else:
        launches = kernels_of(block, x)
        assert "fusemm_route" in launches[-3], launches


def test_router_logits_are_given_on_request_and_only_then_cost_the_fusion(qwen, monkeypatch):
    model, reference = copy.deepcopy(qwen)
    calls = count_calls(monkeypatch, routed, "routed_expert_layer")
    got, want = (each(tokens(), output_router_logits=True) for each in (model, reference))
    assert error(got.router_logits[0], want.router_logits[0]) < 1e-4 and not calls
    assert error(model(tokens()).logits, want.logits) < 1e-4 and len(calls) == 1


def patch_router(block):
    own = block.gate.forward
    block.gate.forward = lambda x: own(-x)


CHANGES = {
    "gate has a hook": lambda block: block.gate.register_forward_hook(lambda _, x, y: (y[0], y[1] * 2, y[2])),
    "gate was patched": patch_router,
    "experts has a hook": lambda block: block.experts.register_forward_hook(lambda _, x, y: -y),
    "act_fn": lambda block: setattr(block.experts, "act_fn", torch.nn.Tanh()),
    "routed_expert_layer": lambda block: vars(block.gate).update(top_k=1, norm_topk_prob=False),
    "with silu": lambda block: block.register_forward_hook(lambda _, x, y: -y),
}


@pytest.mark.parametrize("text", CHANGES)
def test_a_changed_block_computes_what_its_code_says(text, qwen):
    model, reference = copy.deepcopy(qwen)
    for each in model, reference:
        CHANGES[text](block_of(each))
    assert error(model(tokens()).logits, reference(tokens()).logits) < 1e-4
    assert text in fusemm.explain(model).modules["model.layers.0.mlp"]


def test_a_router_with_other_code_is_called():
    original = tiny_model("qwen3_moe")
    gate = block_of(original).gate

    class Mirrored(type(gate)):
        def forward(self, x):
            return super().forward(-x)

    gate.__class__ = Mirrored
    model, reference = quantized_and_reference(original, "int4")
    assert error(model(tokens()).logits, reference(tokens()).logits) < 1e-4


def test_more_choices_than_the_best_groups_hold_are_left_to_the_router():
    model, reference = models("deepseek_v3", topk_group=1)
    assert error(model(tokens()).logits, reference(tokens()).logits) < 1e-4
