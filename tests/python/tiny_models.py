"""Small random transformers models, and the plain PyTorch that their quantized forms are held against."""

import copy

import pytest
import torch
from fusemm.torch import E2M1, quantize

transformers = pytest.importorskip("transformers")

VOCABULARY = 96
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 48}
ARCHITECTURES = {
    "llama": {},
    "qwen2": {"tie_word_embeddings": True},
    "qwen3": {},
    "mistral": {"sliding_window": 6},
    "gemma2": {"sliding_window": 6},
    "gemma3_text": {"sliding_window": 6},
    "olmo2": {},
    "phi": {},
    "phi3": {},
    "gpt2": {},
    "gpt_neox": {},
    "opt": {"ffn_dim": 48, "word_embed_proj_dim": 32},
    "falcon": {"head_dim": None},
    "mixtral": {"num_local_experts": 3, **EXPERTS},
    "qwen2_moe": {"num_experts": 3, "shared_expert_intermediate_size": 48, **EXPERTS},
    "qwen3_moe": {"num_experts": 3, **EXPERTS},
}


def tiny_model(architecture="llama", dtype=torch.float32, seed=0, **changes):
    settings = {
        "vocab_size": VOCABULARY,
        "hidden_size": 64,
        "intermediate_size": 160,
        "num_hidden_layers": 1,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 16,
        "max_position_embeddings": 64,
        "initializer_range": 0.1,
        "pad_token_id": 0,
        "bos_token_id": 1,
        "eos_token_id": 2,
    }
    settings |= ARCHITECTURES.get(architecture, {}) | changes
    config = transformers.AutoConfig.for_model(architecture, **{k: v for k, v in settings.items() if v is not None})
    torch.manual_seed(seed)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval().requires_grad_(False)
    model.generation_config.eos_token_id = None
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            parameter.normal_(std=0.3)
    return model


def gpt_oss(dtype=torch.float32, **changes):
    sizes = {"intermediate_size": 96, "num_local_experts": 3, "num_experts_per_tok": 2, "sliding_window": 3}
    return tiny_model("gpt_oss", dtype, **sizes | changes)


def on_hub(cache):
    """A folder, and the options with which "someone/model" is that folder in the hub's cache."""
    repository, commit = cache / "models--someone--model", "0" * 40
    (repository / "refs").mkdir(parents=True)
    (repository / "refs/main").write_text(commit)
    return repository / "snapshots" / commit, {"cache_dir": cache, "local_files_only": True, "token": False}


def tokens(device="cpu", batch=2, length=5):
    return torch.randint(3, VOCABULARY, (batch, length), generator=torch.Generator().manual_seed(1)).to(device)


def error(got, expected):
    return ((got.double().cpu() - expected.double().cpu()).norm() / expected.double().norm().cpu()).item()


def rounded_input(x, block, scale=None, is_int8=False):
    """With `scale`, or else one for each `block` columns of a token; 0 is all of them."""
    parts, largest = [], 127 if is_int8 else 448
    for part in x.float().split(block or x.shape[-1], dim=-1):
        step = (part.abs().amax(dim=-1, keepdim=True) / largest).clamp(min=1e-30) if scale is None else scale
        steps = (part / step).clamp(-largest - is_int8, largest)
        parts.append((steps.round() if is_int8 else steps.to(torch.float8_e4m3fn).float()) * step)
    return torch.cat(parts, dim=-1).to(x.dtype)


def saved_weight(state, name, columns):
    """Decodes a layer of a state dict by what docs/guide/saving.md says."""
    _, height, width, _, mask = state[f"{name}.format"].tolist()
    codes, zero, order = state[f"{name}.codes"], state.get(f"{name}.zero"), state.get(f"{name}.order")
    place = torch.arange(columns, device=codes.device) if order is None else order.argsort()

    def spread(blocks):
        rows = blocks.float().repeat_interleave(height, dim=-2)[..., : codes.shape[-2], :]
        return rows.take_along_dim((place // (width or columns)).unsqueeze(-2).expand(*rows.shape[:-1], -1), dim=-1)

    if codes.dtype != torch.uint8:
        return (codes.float() - (0 if zero is None else spread(zero))) * spread(state[f"{name}.scale"])
    values = torch.stack((codes % 16, codes // 16), dim=-1).flatten(-2)[..., :columns].float()
    if mask & 32:
        scale, second = state[f"{name}.scale"], state.get(f"{name}.global_scale", torch.tensor(1.0))[..., None]
        scale = spread(2 ** (scale.double() - 127) if scale.dtype == torch.uint8 else scale)
        second = second.to(scale.device)
        return torch.tensor(E2M1, device=codes.device)[values.long()] * (
            scale / second if mask & 128 else scale * second
        )
    return (values - (8 if zero is None else spread(zero))) * spread(state[f"{name}.scale"])


def reference_of(original, quantized):
    """A copy of `original` with the weights of `quantized`, which rounds its linear layers' inputs alike."""
    reference, state = copy.deepcopy(original), quantized.state_dict()
    for name in (key.removesuffix(".format") for key in state if key.endswith(".format")):
        if state[f"{name}.codes"].ndim == 3:
            weight = reference.get_parameter(name)
        else:
            layer = reference.get_submodule(name)
            weight = layer.weight if isinstance(layer, torch.nn.Linear) else layer.weight.T
            (*_, block, mask), scale = state[f"{name}.format"].tolist(), state.get(f"{name}.input_scale")
            if block >= 0 or scale is not None:
                rounding = max(block, 0), scale, bool(mask & 16)
                layer.register_forward_pre_hook(lambda _, xs, rounding=rounding: rounded_input(xs[0], *rounding))
        owner = reference.get_submodule(name.rpartition(".")[0]) if weight.ndim == 3 else None
        is_transposed = getattr(owner, "is_transposed", type(owner).__name__ == "Llama4TextExperts")
        values = saved_weight(state, name, weight.shape[-2 if is_transposed else -1])
        if not getattr(owner, "is_concatenated", True) and name.endswith("gate_up_proj"):
            values = torch.stack(values.chunk(2, dim=1), dim=2).flatten(1, 2)
        weight.data.copy_(values.mT if is_transposed else values)
    return reference


def quantized_and_reference(original, scheme):
    model = quantize(copy.deepcopy(original), scheme)
    return model, reference_of(original, model)


def count_calls(monkeypatch, module, name):
    calls, operator = [], getattr(module, name)
    monkeypatch.setattr(module, name, lambda *args, **options: calls.append(options) or operator(*args, **options))
    return calls


def matmuls(model):
    return [module for module in model.modules() if type(module).__name__ == "PackedMatmul"]
