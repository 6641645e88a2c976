"""Each test starts its ranks once, as processes on loopback, and they go through all the checks."""

import copy
import os
from datetime import timedelta

import checkpoint_writers as writers
import pytest
import torch
import torch.distributed as dist
from fusemm import explain
from fusemm.torch import ColumnParallelLinear, RowParallelLinear, from_pretrained, parallelize, quantize
from tiny_models import VOCABULARY, error, gpt_oss, matmuls, tiny_model, tokens
from torch import nn
from torch.distributed.device_mesh import init_device_mesh

CHECKPOINTS = {
    "ordered": ("qwen2", writers.gptq(shuffled=True)),
    "ordered-experts": ("mixtral", writers.gptq(shuffled=True)),
    "nvfp4-experts": ("mixtral", writers.fp4("nvfp4")),
    "static-fp8": ("llama", writers.compressed_fp8("block", "tensor")),
}
# Their plans split attention. But later layers borrow keys, or the sinks, one for each head, look like a head's norm.
NEED_ALL_HEADS = {
    "gemma3n_text": {
        "num_hidden_layers": 2,
        "num_kv_shared_layers": 1,
        "layer_types": ["full_attention"] * 2,
        "vocab_size_per_layer_input": VOCABULARY,
        "hidden_size_per_layer_input": 16,
    },
    "granite_swa": {"num_attention_heads": 8, "head_dim": 8},
}
OTHER_EXPERTS = {
    "llama4_text": {"num_local_experts": 3, "intermediate_size": 128},
    "nemotron_h": {
        "num_hidden_layers": None,
        "layers_block_type": ["moe"],
        "n_routed_experts": 3,
        "moe_intermediate_size": 128,
        "moe_shared_expert_intermediate_size": 128,
    },
}


def check_layers(mesh, device, dtype, tolerance):
    """Neither 300 nor 202 divides into whole groups, and 202 not into four equal parts."""
    rank, count = mesh.get_local_rank(), mesh.size()
    for scheme in ("int4", "nvfp4", "fp8", "fp8-block"):
        torch.manual_seed(0)
        linear = nn.Linear(300, 202, device=device, dtype=dtype)
        nn.init.normal_(linear.bias)
        layer, x = quantize(linear, scheme), torch.randn(2, 3, 300).to(device, dtype)
        y = layer(x)

        column = ColumnParallelLinear(layer, mesh)
        assert torch.equal(column.weight, layer.weight.chunk(count)[rank])
        assert error(column(x), y.chunk(count, dim=-1)[rank]) < tolerance
        assert error(ColumnParallelLinear(layer, mesh, gather_output=True)(x), y) < tolerance

        row = RowParallelLinear(layer, mesh)
        assert torch.equal(row.weight, layer.weight.chunk(count, dim=1)[rank])
        # Each rank finds the scales of its own part of x. Powers of two survive FP8 under any such scale.
        x = (2.0 ** torch.randint(-3, 3, x.shape)).to(x)
        assert error(row(x.chunk(count, dim=-1)[rank]), layer(x)) < tolerance
        assert error(RowParallelLinear(layer, mesh, split_input=True)(x), layer(x)) < tolerance
        with pytest.raises(ValueError, match="input has 7 features"):
            row(x[..., :7])


def check_same_model(split, whole, mesh, device, tolerance, attention_is_split=True):
    assert error(split(tokens(device)).logits, whole(tokens(device)).logits) < tolerance
    assert sum(isinstance(module, RowParallelLinear) for module in split.modules()) == attention_is_split
    # The first rank's share starts with a group, so nothing widens it.
    if mesh.size() > 1 and mesh.get_local_rank() == 0:
        smaller = [a.shape != b.shape for a, b in zip(matmuls(split), matmuls(whole), strict=True)]
        assert sum(smaller) == (4 if attention_is_split else 2)


def check_models(mesh, device, dtype, tolerance, folder):
    # OLMo 2 takes a norm over all heads, and GPT-2 and Phi-3 cut q, k and v out of one layer.
    for architecture in ("llama", "qwen3_moe", "olmo2", "gpt2", "phi3"):
        whole = quantize(tiny_model(architecture, dtype).to(device), "int4")
        split = parallelize(copy.deepcopy(whole), mesh)
        check_same_model(split, whole, mesh, device, tolerance, architecture in ("llama", "qwen3_moe"))
    # Gemma 2 has a norm between each all-reduce and its residual.
    whole = quantize(tiny_model("gemma2", dtype).to(device), "int4")
    split = parallelize(copy.deepcopy(whole), mesh)
    check_same_model(split, whole, mesh, device, tolerance)
    assert explain(split).modules["model.layers.0"] == "project_qkv, attention and feed_forward, without o_proj"
    hooked = [quantize(tiny_model(dtype=dtype).to(device), "int4") for _ in range(2)]
    for model in hooked:
        for name in "self_attn.k_proj", "mlp.gate_proj", "mlp.down_proj":
            model.model.layers[0].get_submodule(name).register_forward_hook(lambda layer, inputs, y: y + 1)
    check_same_model(parallelize(hooked[0], mesh), hooked[1], mesh, device, tolerance)
    for architecture, changes in NEED_ALL_HEADS.items() if device == "cpu" else ():
        whole = quantize(tiny_model(architecture, **changes), "int4")
        assert error(parallelize(copy.deepcopy(whole), mesh)(tokens()).logits, whole(tokens()).logits) < tolerance
    for name in CHECKPOINTS:
        whole, split = (from_pretrained(folder / name, device=device, dtype=dtype, mesh=m) for m in (None, mesh))
        check_same_model(split, whole, mesh, device, tolerance * (5 if "fp8" in name else 1))
    cached = [from_pretrained(folder / "fp8-cache", device=device, dtype=dtype, mesh=m) for m in (mesh, None)]
    check_same_model(*cached, mesh, device, tolerance * 5)
    experts = [from_pretrained(folder / "gpt-oss", device=device, dtype=dtype, mesh=m) for m in (mesh, None)]
    check_same_model(*experts, mesh, device, tolerance, attention_is_split=False)
    if device == "cpu":
        options = {"max_new_tokens": 3, "do_sample": False, "cache_implementation": "static"}
        assert torch.equal(split.generate(tokens(), **options), whole.generate(tokens(), **options))


def check_experts(mesh, device, dtype, tolerance, folder):
    for architecture, changes in OTHER_EXPERTS.items():
        whole = quantize(tiny_model(architecture, dtype, **changes).to(device), "int4", group_size=32)
        split = parallelize(copy.deepcopy(whole), mesh)
        got, want = (model(tokens(device), use_cache=False).logits for model in (split, whole))
        (down,) = (module for name, module in split.named_modules() if name.endswith(".experts.down_proj"))
        assert error(got, want) < tolerance and down.in_features == 128 // mesh.size()
    # Experts of mixed schemes stay whole.
    split, whole = (from_pretrained(folder / "mixed", device=device, dtype=dtype, mesh=m) for m in (mesh, None))
    assert error(split(tokens(device)).logits, whole(tokens(device)).logits) < tolerance


class Sampler(nn.Sequential):
    def generate(self):
        return torch.rand(4)


def check_sampling(mesh, device, dtype, folder):
    """Each rank has a seed of its own, and all get what the first one's gives."""
    loaded = from_pretrained(folder / "ordered", device=device, dtype=dtype, mesh=mesh)
    for model in loaded, parallelize(quantize(tiny_model(dtype=dtype).to(device), "int4"), mesh):
        samples = []
        for seed in 0, mesh.get_local_rank(), 99:
            torch.manual_seed(seed)
            samples.append(model.generate(tokens(device), max_new_tokens=4, do_sample=True, temperature=9.0))
        assert torch.equal(samples[0], samples[1])
        assert not torch.equal(samples[0], samples[2])
    if device == "cpu":  # No parameter is left in this one.
        model = parallelize(quantize(Sampler(tiny_model().model.layers[0].mlp), "int4"), mesh)
        torch.manual_seed(mesh.get_local_rank())
        assert torch.equal(model.generate(), torch.rand(4, generator=torch.Generator().manual_seed(0)))


def run_rank(rank, count, device, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    if device == "cuda":
        torch.cuda.set_device(rank)
    backend, store = "nccl" if device == "cuda" else "gloo", (folder / "store").as_uri()
    dist.init_process_group(backend, store, timedelta(seconds=120), world_size=count, rank=rank)
    mesh = init_device_mesh(device, (count,))
    dtype, tolerance = (torch.float16, 1e-2) if device == "cuda" else (torch.float32, 1e-5)
    check_layers(mesh, device, dtype, tolerance)
    check_models(mesh, device, dtype, tolerance, folder)
    if count <= 2:
        check_experts(mesh, device, dtype, tolerance, folder)
    check_sampling(mesh, device, dtype, folder)
    dist.destroy_process_group()


def run_ranks(count, device, folder):
    for name, (architecture, form) in CHECKPOINTS.items():
        writers.write(tiny_model(architecture), form, folder / name)
    writers.write(tiny_model("qwen3_moe"), writers.gptq(), folder / "mixed", pattern=r"(?<!1\.up)_proj\.weight$")
    writers.write(gpt_oss(), writers.gpt_oss(), folder / "gpt-oss")
    writers.write(tiny_model(), writers.compressed_packed(), folder / "fp8-cache")
    writers.add_fp8_cache(folder / "fp8-cache", "attn_head")
    # The server imports these once for all ranks.
    classes = [f"transformers.models.{name}.modeling_{name}" for name in ("llama", "gpt2")]
    torch.multiprocessing.set_forkserver_preload(["fusemm.torch._models.loading.load", "torch._dynamo", *classes])
    method = "spawn" if device == "cuda" else "forkserver"
    torch.multiprocessing.start_processes(run_rank, (count, device, folder), count, start_method=method)


@pytest.mark.parametrize("count", [2, 4])
def test_ranks_over_gloo_compute_what_one_process_does(count, tmp_path):
    run_ranks(count, "cpu", tmp_path)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_ranks_over_nccl_compute_what_one_process_does(tmp_path):
    run_ranks(min(torch.cuda.device_count(), 2), "cuda", tmp_path)
