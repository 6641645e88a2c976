"""Tiny models on the CPU, and how they compare with vLLM's own code for their layers and attention."""

import checkpoints
import ranks
import steps
import torch
from vllm.config import CUDAGraphMode

TINY = {"hidden_size": 128, "intermediate_size": 128, "moe_intermediate_size": 128, "head_dim": 64, "vocab_size": 128}
TINY |= {"num_experts": 2, "max_position_embeddings": 64}
SERVER = {"most_tokens": 2, "max_model_len": 32, "max_num_seqs": 2}
FULL, PIECEWISE = CUDAGraphMode.FULL, CUDAGraphMode.PIECEWISE
ROUNDING = 0.015  # The relative error that bfloat16 leaves after two layers.


def load(folder, model="mistral", form="ct_int4", count=1, rank=0, changes=None, **arguments):
    checkpoint = checkpoints.write(folder, model, form, **TINY | (changes or {}))
    config = ranks.configure(checkpoint, count, **SERVER | arguments)
    return config, ranks.load(config, rank)


def notes(model):
    """The start-up table's, for the last decoder layer and its attention."""
    start_up = next(module.fusemm_start_up for module in model.modules() if hasattr(module, "fusemm_start_up"))
    rows = {name.rpartition(".")[2]: text for name, _, text in start_up._fusion.rows}
    return rows.get("1"), rows.get("attn") or rows["mla_attn"]


def unfuse(config, model):
    """Leaves only vLLM's code around the same matmuls."""
    for layer in model.model.layers:
        vars(layer).pop("forward", None)
    for layer in config.compilation_config.static_forward_context.values():
        if hasattr(layer, "attn_backend"):
            vars(layer).pop("forward_impl", None)
            layer.attn_backend, layer.impl.__class__ = layer.attn_backend.__base__, type(layer.impl).__bases__[-1]


def error(y, expected):
    return float((y.float() - expected.float()).norm() / expected.float().norm())


def serve(runner):
    """A prefill that passes the window, and a mixed batch. Then decoding, padded as for each kind of CUDA graph."""
    states = [runner.step([21, 2]), runner.step([1, 2], 23, PIECEWISE), runner.step([1, 1])]
    states += [runner.step([1, 0], 2, FULL), runner.step([1], 2, PIECEWISE)]
    return torch.cat(states)


def _outcome(serve, runner):
    return serve(runner), [half for layer in runner.layers for half in steps.halves(layer)]


def assert_like_vllm(config, model, bound=ROUNDING, serve=serve, vllms_steps=2, **options):
    runner = steps.Runner(config, model, **options)
    states, caches = _outcome(serve, runner)
    assert [layer.flash_calls for layer in runner.layers] == [vllms_steps] * 2
    unfuse(config, model)
    expected_states, expected_caches = _outcome(serve, steps.Runner(config, model, **options))
    assert max(map(error, states, expected_states)) < 2 * bound and error(states, expected_states) < bound
    for cache, expected in zip(caches, expected_caches, strict=True):
        is_unused, was_unused = ((each.view(torch.uint8) == steps.UNUSED).all(-1) for each in (cache, expected))
        assert torch.equal(is_unused, was_unused)
        assert error(cache.float()[~is_unused], expected.float()[~is_unused]) < bound
