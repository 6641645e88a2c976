"""vLLM's layer of experts with each routing and activation, against vLLM's own functions. They run on the CPU."""

import contextlib
import json

import checkpoints
import pytest
import ranks
import torch
from fusemm import _core
from fusemm.vllm import _releases
from torch import nn
from torch.nn import functional
from vllm.forward_context import get_forward_context, set_forward_context
from vllm.model_executor.layers import fused_moe
from vllm.model_executor.layers.activation import SiluAndMulWithClamp
from vllm.model_executor.layers.fused_moe.router.grouped_topk_router import grouped_topk
from vllm.utils.torch_utils import set_default_torch_dtype

EXPERTS, TOP_K, WIDTH = 8, 2, 128
TOKENS = 17  # The least count that is padded.
BIAS = torch.tensor([0.3, -0.2, 0.1, 0.0, -0.4, 0.25, 0.15, -0.1])
GROUPS = {"use_grouped_topk": True, "num_expert_group": 4, "topk_group": 2}
DEEPSEEK = GROUPS | {"scoring_func": "sigmoid", "e_score_correction_bias": BIAS, "routed_scaling_factor": 2.5}
SKIPS_PADDING = _releases.padding_finder() is not None
if hasattr(fused_moe, "FusedMoEFactory"):
    FACTORY, SCALES_SUM = fused_moe.FusedMoEFactory, {"routed_scale_mode": fused_moe.layer.RoutedScaleMode.OUTPUT}
else:
    FACTORY, SCALES_SUM = fused_moe.FusedMoE, {"apply_routed_scale_to_output": True}


@pytest.fixture(autouse=True)
def _without_cuda(monkeypatch):
    monkeypatch.setenv("VLLM_USE_FUSED_MOE_GROUPED_TOPK", "0")
    monkeypatch.setenv("VLLM_DISABLE_SHARED_EXPERTS_STREAM", "1")


@pytest.fixture(scope="module")
def configure(tmp_path_factory):
    def configure(form="ct_int4", **arguments):
        if form not in folders:
            sizes = {"hidden_size": WIDTH, "moe_intermediate_size": WIDTH, "num_hidden_layers": 1, "vocab_size": WIDTH}
            folders[form] = checkpoints.write(tmp_path_factory.mktemp(form), "moe", form, **sizes)
        return folders[form], ranks.configure(folders[form], **arguments)

    folders = {}
    return configure


class Layer:
    """The checkpoint's experts, in a layer that vLLM builds with these settings."""

    PREFIX = "model.layers.0.mlp.experts"

    def __init__(self, checkpoint, config, loads=True, **settings):
        self.checkpoint, self.config = checkpoint, config
        self.shards = {"w1": "gate_proj", "w2": "down_proj", "w3": "up_proj"}
        if settings.get("activation", "").endswith("_no_mul"):
            self.shards = {"w1": "up_proj", "w2": "down_proj"}
            settings["ckpt_names"] = "up_proj", "down_proj", None
        config.device_config.device = torch.device("cpu")
        with ranks.as_rank(config), set_default_torch_dtype(torch.bfloat16):
            self.runner = FACTORY(
                EXPERTS, TOP_K, WIDTH, WIDTH, quant_config=config.quant_config, prefix=self.PREFIX, **settings
            )
            self.experts = self.runner.routed_experts
            if loads:
                self._load()
        ranks.call_experts_directly(self.runner)

    def _load(self):
        for expert in range(EXPERTS):
            for shard, part in self.shards.items():
                prefix = f"{self.PREFIX}.{expert}.{part}."
                for key in (key for key in self.checkpoint.tensors if key.startswith(prefix)):
                    name = ("w2_" if shard == "w2" else "w13_") + key.removeprefix(prefix)
                    parameter = self.experts.get_parameter(name)
                    parameter.weight_loader(parameter, self.checkpoint.tensors[key], name, shard, expert)
        self.experts.quant_method.process_weights_after_loading(self.experts)

    @contextlib.contextmanager
    def running(self):
        with ranks.as_rank(self.config), set_forward_context(None, self.config):
            yield

    def __call__(self, x, logits):
        with self.running():
            return self.runner(x, logits).float()

    def exact(self, x, weights, ids, activate=None, weights_inputs=False):
        def stacked(*parts):
            rows = (
                torch.cat([self.checkpoint.weights[f"{self.PREFIX}.{expert}.{part}.weight"] for part in parts])
                for expert in range(EXPERTS)
            )
            return torch.stack(list(rows))[ids.long()]

        before, after = (weights[..., None], 1) if weights_inputs else (1, weights[..., None])
        first = stacked(*(part for shard, part in self.shards.items() if shard != "w2"))
        hidden = (activate or swiglu)(torch.einsum("tknh,th->tkn", first, x.float()) * before)
        return (torch.einsum("tkhn,tkn->tkh", stacked("down_proj"), hidden) * after).sum(1)


def swiglu(x):
    return functional.silu(x[..., :WIDTH]) * x[..., WIDTH:]


def inputs(count=TOKENS, dtype=torch.bfloat16):
    """A token's logits have no ties."""
    logits = torch.rand(count, EXPERTS).argsort(-1) / 2 - 2 + torch.rand(count, EXPERTS) / 4
    return torch.randn(count, WIDTH).bfloat16(), logits.to(dtype)


def vllms_choice(x, logits, **settings):
    """Only its grouped routing runs without a GPU. With one group that is the plain one."""
    groups = settings.get("num_expert_group", 1), settings.get("topk_group", 1)
    scoring = settings.get("scoring_func", "softmax"), settings.get("routed_scaling_factor", 1.0)
    renormalize, bias = settings.get("renormalize", True), settings.get("e_score_correction_bias")
    with torch.compiler.set_stance("force_eager"):
        return grouped_topk(x, logits.float(), TOP_K, renormalize, *groups, *scoring, bias)


def worst_error(y, expected):
    """That of one token, as a wrong choice spoils only its own."""
    return float(((y - expected).norm(dim=-1) / expected.norm(dim=-1)).max())


@pytest.mark.parametrize(
    "settings",
    [
        {"renormalize": False},
        {"scoring_func": "sigmoid"},
        {"e_score_correction_bias": BIAS, "routed_scaling_factor": 1.5},
        {"scoring_func": "sigmoid", "e_score_correction_bias": BIAS, "renormalize": False},
        GROUPS | {"renormalize": False, "routed_scaling_factor": 16.0},
        DEEPSEEK,
    ],
)
def test_tokens_choose_as_in_vllm(configure, settings):
    layer, (x, logits) = Layer(*configure(), **settings), inputs()
    assert layer.runner.is_monolithic
    assert worst_error(layer(x, logits), layer.exact(x, *vllms_choice(x, logits, **settings))) < 0.01


@pytest.mark.parametrize("place", [{}, SCALES_SUM])
def test_shared_experts_and_the_scale_count_once(configure, place):
    layer, (x, logits) = Layer(*configure(), shared_experts=nn.Tanh(), **DEEPSEEK | place), inputs(3)
    assert layer.runner.is_monolithic
    assert worst_error(layer(x, logits), layer.exact(x, *vllms_choice(x, logits, **DEEPSEEK)) + x.tanh()) < 0.01


def llama_4(hidden_states, gating_output, topk, renormalize):
    best, ids = gating_output.topk(topk)
    return best.float().sigmoid(), ids


@pytest.mark.parametrize(
    ("settings", "arguments"),
    [
        ({"custom_routing_function": llama_4}, {}),
        ({"scoring_func": "sqrtsoftplus", "e_score_correction_bias": BIAS}, {}),
        ({"hash_indices_table": torch.zeros(4, TOP_K, dtype=torch.int32)}, {}),
        (GROUPS | {"num_expert_group": EXPERTS}, {}),
        ({}, {"enable_return_routed_experts": True}),
    ],
)
def test_any_other_routing_stays_vllms(configure, settings, arguments):
    layer = Layer(*configure(**arguments), **settings)
    assert not layer.experts.fusemm_verdict.reason and not layer.runner.is_monolithic


@pytest.mark.parametrize(("form", "bound"), [("ct_int4", 0.01), ("ct_fp8", 0.1)])
def test_weights_on_the_inputs(configure, form, bound):
    layer = Layer(*configure(form), custom_routing_function=llama_4, apply_router_weight_on_input=True)
    x, logits = inputs()
    expected = layer.exact(x, *llama_4(x, logits, TOP_K, False), weights_inputs=True)
    assert worst_error(layer(x, logits), expected) < bound


def relu2(x):
    return x.relu().square()


def clamped(*constants):
    constants = dict(zip(("swiglu_limit", "alpha", "beta"), constants, strict=True))
    return lambda x: SiluAndMulWithClamp.forward_native(type("Constants", (), constants), x)


SHIFTED = {"activation": "swigluoai_uninterleave", "swiglu_limit": 1.0, "swiglu_alpha": 1.702, "swiglu_beta": 1.0}


@pytest.mark.parametrize(
    ("form", "settings", "activate"),
    [
        ("gptq", {"activation": "relu2_no_mul"}, relu2),
        ("fp8_static", {"activation": "relu2_no_mul"}, relu2),
        ("modelopt_nvfp4", {"activation": "gelu_no_mul"}, functional.gelu),
        ("fp8_block", {"activation": "silu_no_mul"}, functional.silu),
        ("ct_int4", {"swiglu_limit": 1.0}, clamped(1.0, 1.0, 0.0)),
        ("ct_int4", SHIFTED, clamped(1.0, 1.702, 1.0)),
    ],
)
def test_other_activations(configure, form, settings, activate):
    layer, (x, logits) = Layer(*configure(form), **settings), inputs(3)
    expected = layer.exact(x, *vllms_choice(x, logits), activate)
    assert worst_error(layer(x, logits), expected) < (0.1 if checkpoints.rounds_inputs(form) else 0.01)


@pytest.mark.parametrize(
    ("form", "settings", "reason"),
    [
        ("fp8_static", {"swiglu_limit": 7.0}, "two static scales"),
        ("fp8_static", {"activation": "gelu_no_mul"}, "two static scales"),
        ("fp8_static", {"apply_router_weight_on_input": True}, "static or global scale"),
        ("fp8_block", {"swiglu_limit": 7.0, "swiglu_beta": 1.0}, "clamp or shift their silu"),
    ],
)
def test_what_would_differ_keeps_vllms_kernel(configure, form, settings, reason):
    assert reason in Layer(*configure(form), loads=False, **settings).experts.fusemm_verdict.reason


def test_logits_of_an_undeclared_type_are_planned_for_in_the_first_run(configure, monkeypatch):
    layer = Layer(*configure(most_tokens=3))
    layer(*inputs(3, torch.float32))
    monkeypatch.setattr(_core, "compile", lambda *_: pytest.fail("planned a program"))
    x, logits = inputs(2, torch.float32)
    assert worst_error(layer(x, logits), layer.exact(x, *vllms_choice(x, logits))) < 0.01


def test_rows_that_pad_a_batch_spoil_no_other(configure):
    layer, (x, logits) = Layer(*configure()), inputs()
    expected, is_padding = layer(x, logits), torch.arange(TOKENS) >= 9
    x[is_padding], logits[is_padding] = torch.nan, torch.nan
    with layer.running():
        get_forward_context().is_padding = is_padding
        y = layer.runner(x, logits).float()
    assert torch.equal(y[:9], expected[:9]) and bool((y[9:] == 0).all()) == SKIPS_PADDING


@pytest.mark.parametrize(("form", "settings"), [("ct_int4", {}), ("fp8_block", DEEPSEEK)])
@pytest.mark.parametrize("count", [1, 16])
def test_few_tokens_take_three_launches(configure, form, settings, count):
    layer = Layer(*configure(form), **settings)
    with layer.running():
        plan = json.loads(_core.explain(*layer.experts.quant_method.planned(count)).json())
    assert [step["kind"] for step in plan["steps"]] == ["route", "matmul", "matmul"]
