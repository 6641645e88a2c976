"""Checkpoint folders of tiny models, laid out as GPTQModel, AutoAWQ, llm-compressor, ModelOpt and others write them.

A model has the same random weights in every format, rounded to nearest. 16-bit tensors, scales included, hold values
that bfloat16 and float16 both represent, so a checkpoint means the same whichever of them vLLM runs in.
"""

import json
import re
import zlib
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import torch
from checkpoint_writers import compressed, fp4_config, fp4_layer, gpt_oss_experts, modelopt_config, words
from safetensors.torch import save_file

VOCABULARY = 1024
GROUP = 128
_COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": 512,
    "intermediate_size": 1024,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 128,
    "hidden_act": "silu",
    "max_position_embeddings": 2048,
    "rms_norm_eps": 1e-5,
    "rope_theta": 10000.0,
    "attention_bias": False,
    "tie_word_embeddings": False,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "torch_dtype": "bfloat16",
}
MODELS = {
    "dense": {"architectures": ["LlamaForCausalLM"], "model_type": "llama", **_COMMON},
    "moe": {
        "architectures": ["Qwen3MoeForCausalLM"],
        "model_type": "qwen3_moe",
        "num_experts": 8,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 256,
        "norm_topk_prob": True,
        **_COMMON,
    },
}


def _family(name, model_type, **settings):
    return _COMMON | {"architectures": [f"{name}ForCausalLM"], "model_type": model_type} | settings


_GEMMA = {"hidden_act": "gelu_pytorch_tanh", "hidden_activation": "gelu_pytorch_tanh", "tie_word_embeddings": True}
_WINDOWS = {"sliding_window": 20, "layer_types": ["sliding_attention", "full_attention"], "query_pre_attn_scalar": 100}
# The others whose decoder layers are fused.
FAMILIES = {
    "mistral": _family("Mistral", "mistral", sliding_window=None),
    "qwen2": _family("Qwen2", "qwen2"),
    "qwen3": _family("Qwen3", "qwen3"),
    "gemma": _family("Gemma", "gemma", **_GEMMA),
    "gemma2": _family("Gemma2", "gemma2", **_GEMMA, **_WINDOWS, attn_logit_softcapping=2.0),
    "gemma3": _family("Gemma3", "gemma3_text", **_GEMMA, **_WINDOWS),
    "mixtral": _family("Mixtral", "mixtral", num_local_experts=2, num_experts_per_tok=1, sliding_window=None),
}

# As in the real one, no size is a multiple of 128.
GPT_OSS = _COMMON | {
    "architectures": ["GptOssForCausalLM"],
    "model_type": "gpt_oss",
    "hidden_size": 576,
    "intermediate_size": 320,
    "head_dim": 64,
    "attention_bias": True,
    "num_local_experts": 8,
    "num_experts_per_tok": 2,
    "sliding_window": 128,
    "rope_scaling": {
        "rope_type": "yarn",
        "factor": 2.0,
        "original_max_position_embeddings": 1024,
        "beta_fast": 32.0,
        "beta_slow": 1.0,
        "truncate": False,
    },
}

# Its latent cache has the real sizes, and it has no experts.
DEEPSEEK = _family(
    "DeepseekV3",
    "deepseek_v3",
    num_attention_heads=16,
    num_key_value_heads=16,
    head_dim=64,
    kv_lora_rank=512,
    q_lora_rank=None,
    qk_rope_head_dim=64,
    qk_nope_head_dim=128,
    v_head_dim=128,
    first_k_dense_replace=2,
)
# Its values are smaller than its keys, and only its first layer has a window and sinks.
MIMO = _family(
    "MiMoV2Flash",
    "mimo_v2_flash",
    head_dim=192,
    v_head_dim=128,
    swa_head_dim=192,
    swa_v_head_dim=128,
    swa_num_attention_heads=4,
    swa_num_key_value_heads=2,
    hybrid_layer_pattern=[1, 0],
    sliding_window_size=20,
    add_swa_attention_sink_bias=True,
    layernorm_epsilon=1e-5,
    moe_layer_freq=[0, 0],
)
_OTHERS = {"gpt_oss": GPT_OSS, "deepseek": DEEPSEEK, "mimo": MIMO}


def generator_for(name):
    return torch.Generator().manual_seed(zlib.crc32(name.encode()))


def in_16_bits(x):
    return x.bfloat16().half().float()


def input_of(layer):
    """Layers with one input have one activation order and one input scale."""
    return re.sub(r"([qkv]|gate|up)_proj$", "input", layer)


def random_weights(config, seed=0):
    """Every layer keeps its input's magnitude, and logits have a deviation of about 2."""
    hidden, head, weights = config["hidden_size"], config["head_dim"], {}
    heads, kv_heads, v_head = (
        config["num_attention_heads"],
        config["num_key_value_heads"],
        config.get("v_head_dim", head),
    )

    kind = config["model_type"]
    is_gemma = kind.startswith("gemma")

    def normal(name, *shape):
        return torch.randn(shape, generator=generator_for(f"{seed} {name}"))

    def linear(name, rows, columns, gain=1.0, bias=False):
        # Rows and blocks differ in spread, so that a scale read from the wrong place shows.
        blocks = normal(f"{name} blocks", -(-rows // GROUP), -(-columns // GROUP))
        blocks = blocks.repeat_interleave(GROUP, 0).repeat_interleave(GROUP, 1)[:rows, :columns]
        spread = (0.2 * normal(f"{name} rows", rows, 1) + 0.2 * blocks).exp()
        weights[f"{name}.weight"] = normal(name, rows, columns) * spread * gain / columns**0.5
        if bias:
            weights[f"{name}.bias"] = 0.3 * normal(f"{name} bias", rows)

    def norm(name, size):
        weights[f"{name}.weight"] = (0 if is_gemma else 1) + 0.1 * normal(name, size)

    def mlp(name, width, parts=("gate_proj", "up_proj", "down_proj")):
        for part, shape in zip(parts, [(width, hidden), (width, hidden), (hidden, width)], strict=True):
            linear(f"{name}.{part}", *shape, bias=config.get("mlp_bias", False))

    def stacked_experts(name, count, inner):
        """About one gate and one up in 30 is clamped."""
        for part, (k, n, gain) in {"gate_up": (hidden, 2 * inner, 3.5), "down": (inner, hidden, 0.1)}.items():
            key = f"{name}.{part}_proj"
            weights[key] = normal(key, count, k, n) * (0.2 * normal(f"{key} rows", count, 1, n)).exp() * gain / k**0.5
            weights[f"{key}_bias"] = 0.3 * normal(f"{key} bias", count, n)

    weights["model.embed_tokens.weight"] = normal("embedding", config["vocab_size"], hidden)
    if is_gemma:  # It scales them up, and they are also its head.
        weights["model.embed_tokens.weight"] *= 2 / hidden**0.5
    for layer in (f"model.layers.{number}" for number in range(config["num_hidden_layers"])):
        norm(f"{layer}.input_layernorm", hidden)
        norm(f"{layer}.post_attention_layernorm", hidden)
        if latent := config.get("kv_lora_rank"):
            plain, rotary = config["qk_nope_head_dim"], config["qk_rope_head_dim"]
            shapes = {"q": (heads * (plain + rotary), hidden), "kv_b": (heads * (plain + v_head), latent)}
            linear(f"{layer}.self_attn.kv_a_proj_with_mqa", latent + rotary, hidden)
            norm(f"{layer}.self_attn.kv_a_layernorm", latent)
        else:
            shapes = {"q": (heads * head, hidden), "k": (kv_heads * head, hidden), "v": (kv_heads * v_head, hidden)}
        if kind == "mimo_v2_flash" and layer.endswith(".0"):
            weights[f"{layer}.self_attn.attention_sink_bias"] = normal(f"{layer} sinks", heads)
        for part, shape in (shapes | {"o": (hidden, heads * v_head)}).items():
            has_bias = config["attention_bias"] or (kind == "qwen2" and part != "o")
            linear(f"{layer}.self_attn.{part}_proj", *shape, bias=has_bias)
        if kind in ("gemma2", "gemma3_text"):
            norm(f"{layer}.pre_feedforward_layernorm", hidden)
            norm(f"{layer}.post_feedforward_layernorm", hidden)
        if kind in ("qwen3", "qwen3_moe", "gemma3_text"):
            norm(f"{layer}.self_attn.q_norm", head)
            norm(f"{layer}.self_attn.k_norm", head)
        if kind == "mixtral":
            linear(f"{layer}.block_sparse_moe.gate", config["num_local_experts"], hidden)
            for expert in range(config["num_local_experts"]):
                mlp(f"{layer}.block_sparse_moe.experts.{expert}", config["intermediate_size"], ("w1", "w3", "w2"))
        elif kind == "qwen3_moe":
            linear(f"{layer}.mlp.gate", config["num_experts"], hidden)
            for expert in range(config["num_experts"]):
                mlp(f"{layer}.mlp.experts.{expert}", config["moe_intermediate_size"])
        elif kind == "gpt_oss":
            weights[f"{layer}.self_attn.sinks"] = normal(f"{layer} sinks", config["num_attention_heads"])
            linear(f"{layer}.mlp.router", config["num_local_experts"], hidden, bias=True)
            stacked_experts(f"{layer}.mlp.experts", config["num_local_experts"], config["intermediate_size"])
        else:
            mlp(f"{layer}.mlp", config["intermediate_size"])
    norm("model.norm", hidden)
    if not config["tie_word_embeddings"]:
        linear("lm_head", config["vocab_size"], hidden, gain=2)
    return {name: in_16_bits(weight) for name, weight in weights.items()}


@dataclass(frozen=True)
class Format:
    config: dict | None
    layer: object
    """From a layer's name and weight to its tensors and the weight that they mean."""


def round_to_int(name, weight, group, symmetric, ordered=False, bits=4):
    columns, last = weight.shape[1], 2**bits - 1
    group = columns if group == -1 else group
    order = torch.randperm(columns, generator=generator_for(input_of(name))) if ordered else torch.arange(columns)
    group_of = order.argsort() // group
    low, high = weight[:, order].unflatten(1, (-1, group)).aminmax(dim=-1)
    scale = in_16_bits((2 * torch.maximum(-low, high) if symmetric else high - low) / last)
    # GPTQ's first version stores the zero point less one, and so cannot hold 0.
    zero = torch.full_like(scale, 2 ** (bits - 1)) if symmetric else (-low / scale).round().clamp(1, last)
    codes = ((weight / scale[:, group_of]).round() + zero[:, group_of]).clamp(0, last)
    return codes, zero, scale, group_of.int(), (codes - zero[:, group_of]) * scale[:, group_of]


def gptq(group=GROUP, symmetric=True, ordered=False, version=1, bits=4):
    def layer(name, weight):
        codes, zero, scale, group_of, meant = round_to_int(name, weight, group, symmetric, ordered, bits)
        codes, zeros = words(codes, bits).T.int(), words(zero.T - 1 if version == 1 else zero.T, bits).int()
        return {"qweight": codes, "qzeros": zeros, "scales": scale.T.half(), "g_idx": group_of}, meant

    config = {"quant_method": "gptq", "bits": bits, "group_size": group, "sym": symmetric, "desc_act": ordered}
    return Format(config | {"lm_head": False, "checkpoint_format": "gptq" if version == 1 else "gptq_v2"}, layer)


def awq(group=GROUP):
    def layer(name, weight):
        codes, zero, scale, _, meant = round_to_int(name, weight, group, symmetric=False)
        pack = partial(words, order=[0, 2, 4, 6, 1, 3, 5, 7])
        return {"qweight": pack(codes.T).int(), "qzeros": pack(zero.T).int(), "scales": scale.T.half()}, meant

    config = {"quant_method": "awq", "bits": 4, "group_size": group, "zero_point": True, "version": "gemm"}
    return Format(config | {"modules_to_not_convert": None}, layer)


def _compressed(layout, weights, inputs=None):
    return compressed(layout, weights | {"dynamic": False}, inputs) | {"quantization_status": "compressed"}


def compressed_int4(group=GROUP, symmetric=True):
    def layer(name, weight):
        codes, zero, scale, _, meant = round_to_int(name, weight, group, symmetric)
        tensors = {"weight_packed": words(codes).int(), "weight_scale": scale.bfloat16()}
        tensors["weight_shape"] = torch.tensor(weight.shape)
        return tensors | ({} if symmetric else {"weight_zero_point": words(zero.T).T.int()}), meant

    grouping = {"strategy": "channel"} if group == -1 else {"strategy": "group", "group_size": group}
    weights = {"num_bits": 4, "type": "int", "symmetric": symmetric} | grouping
    return Format(_compressed("pack-quantized", weights), layer)


def input_scale_of(name):
    return in_16_bits(0.04 + 0.04 * torch.rand(1, generator=generator_for(input_of(name))))


def compressed_int8(static=False):
    def layer(name, weight):
        codes, zero, scale, _, meant = round_to_int(name, weight, -1, symmetric=True, bits=8)
        tensors = {"weight": (codes - zero).to(torch.int8), "weight_scale": scale.bfloat16()}
        return tensors | ({"input_scale": input_scale_of(name)} if static else {}), meant

    int8 = {"num_bits": 8, "type": "int", "symmetric": True}
    inputs = int8 | {"strategy": "tensor" if static else "token", "dynamic": not static}
    return Format(_compressed("int-quantized", int8 | {"strategy": "channel"}, inputs), layer)


def fp8_layer(name, weight, block, scale_name="weight_scale", scale_type=torch.float32, static=False):
    """A side of `block` that is 0 spans the weight."""
    rows, columns = weight.shape
    height, width = block[0] or rows, block[1] or columns
    peaks = torch.nn.functional.max_pool2d(weight.abs()[None], (height, width), ceil_mode=True)[0]
    scale = in_16_bits(peaks / 448)
    spread = scale[torch.arange(rows) // height][:, torch.arange(columns) // width]
    codes = (weight / spread).clamp(-448, 448).to(torch.float8_e4m3fn)
    tensors = {"weight": codes, scale_name: (scale if any(block) else scale.flatten()).to(scale_type)}
    if static:
        tensors["input_scale"] = input_scale_of(name).to(scale_type)
    return tensors, codes.float() * spread


def compressed_fp8(strategy="channel", rounds_inputs=True):
    block, inputs = {
        "tensor": ((0, 0), {"strategy": "tensor", "dynamic": False}),
        "channel": ((1, 0), {"strategy": "token", "dynamic": True}),
        "block": ((GROUP, GROUP), {"strategy": "group", "dynamic": True, "group_size": GROUP}),
    }[strategy]
    e4m3 = {"num_bits": 8, "type": "float", "symmetric": True}
    weights = e4m3 | {"strategy": strategy} | ({"block_structure": list(block)} if strategy == "block" else {})
    layer = partial(fp8_layer, block=block, scale_type=torch.bfloat16, static=strategy == "tensor")
    return Format(_compressed("float-quantized", weights, e4m3 | inputs if rounds_inputs else None), layer)


def tensor_fp8(inputs):
    config = {"quant_method": "fp8", "activation_scheme": inputs}
    return Format(config, partial(fp8_layer, block=(0, 0), static=inputs == "static"))


def block_fp8():
    config = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [GROUP, GROUP]}
    return Format(config, partial(fp8_layer, block=(GROUP, GROUP), scale_name="weight_scale_inv"))


def modelopt_fp8(by_row=False):
    def layer(name, weight):
        tensors, meant = fp8_layer(name, weight, (1, 0) if by_row else (0, 0), static=not by_row)
        return {key: tensor.squeeze() for key, tensor in tensors.items()}, meant

    return Format(modelopt_config("FP8_PER_CHANNEL_PER_TOKEN" if by_row else "FP8"), layer)


def fp4(form, rounds_inputs=False, own_scales=False):
    """The tools give layers with one input one global scale, and vLLM's own kernels rely on that."""

    def layer(name, weight):
        peak = 8 ** torch.rand((), generator=generator_for(name if own_scales else input_of(name))).item()
        tensors, meant = fp4_layer(weight, form, peak)
        has_input_scale = rounds_inputs and form == "nvfp4"
        return tensors | ({"input_global_scale": torch.tensor([300.0])} if has_input_scale else {}), meant

    status = {} if form == "modelopt" else {"quantization_status": "compressed"}
    return Format(fp4_config(form, rounds_inputs) | status, layer)


GPT_OSS_MXFP4 = Format({"quant_method": "mxfp4"}, lambda name, weight: ({"weight": weight.bfloat16()}, weight))
FORMATS = {
    "gptq": gptq(),
    "gptq_ordered": gptq(ordered=True),
    "gptq_asymmetric": gptq(symmetric=False),
    "awq": awq(),
    "ct_int4": compressed_int4(),
    "ct_int4_asymmetric": compressed_int4(symmetric=False),
    "ct_int8": compressed_int8(),
    "ct_fp8": compressed_fp8(),
    "fp8_static": tensor_fp8("static"),
    "fp8_dynamic": tensor_fp8("dynamic"),
    "fp8_block": block_fp8(),
    "gptq_8_bits": gptq(bits=8),
    "ct_e4m3_weights": compressed_fp8(rounds_inputs=False),
    "ct_mxfp4": fp4("mxfp4"),
    "ct_nvfp4": fp4("nvfp4"),
    "modelopt_fp8": modelopt_fp8(),
    "modelopt_nvfp4": fp4("modelopt"),
    "bf16": Format(None, lambda name, weight: ({"weight": weight.bfloat16()}, weight)),
}


def rounds_inputs(form):
    return "fp8" in form or "int8" in form


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    config: dict
    tensors: dict
    """What model.safetensors holds."""
    weights: dict
    """What they mean, exactly and in float32, under the names of a 16-bit checkpoint."""

    def dequantized(self, folder, dtype=torch.bfloat16):
        config = {key: value for key, value in self.config.items() if key != "quantization_config"}
        config["torch_dtype"] = str(dtype).removeprefix("torch.")
        tensors = {name: weight.to(dtype) for name, weight in self.weights.items()}
        return _save(folder, config, tensors, {name: tensor.float() for name, tensor in tensors.items()})


def _save(folder, config, tensors, weights):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return Checkpoint(folder, config, tensors, weights)


def rewritten(checkpoint, changes):
    """A tensor that is given as None is left out."""
    tensors = {name: tensor for name, tensor in (checkpoint.tensors | changes).items() if tensor is not None}
    save_file(tensors, checkpoint.folder / "model.safetensors")
    return replace(checkpoint, tensors=tensors)


def write(folder, model="dense", form="bf16", *, seed=0, quantizes_routers=False, **changes):
    """`form` is a Format, its key, or "mxfp4" for "gpt_oss". `changes` go into config.json, and the weights follow."""
    form = (FORMATS | {"mxfp4": GPT_OSS_MXFP4})[form] if isinstance(form, str) else form
    config = (MODELS | FAMILIES | _OTHERS)[model] | changes
    weights, tensors = random_weights(config, seed), {}
    latent = [key.removesuffix(".weight") for key in weights if re.search("kv_._proj", key)]  # They keep 16 bits.
    for key, weight in weights.items():
        layer = key.removesuffix(".weight")
        if layer not in latent and key.endswith(("_proj.weight", *[".gate.weight"] * quantizes_routers)):
            parts, weights[key] = form.layer(layer, weight)
            tensors |= {f"{layer}.{name}": part.contiguous() for name, part in parts.items()}
        elif key.endswith("_proj") and form is GPT_OSS_MXFP4:
            parts, weights[key] = gpt_oss_experts(key, weight)
            tensors |= parts
        else:
            tensors[key] = weight.to(getattr(torch, config["torch_dtype"]))

    if form.config:
        routers = [key.removesuffix(".weight") for key in weights if key.endswith(".mlp.gate.weight")]
        routers = [] if quantizes_routers else routers
        spared = [*routers, *latent, "lm_head"]
        unquantized = {
            "compressed-tensors": {"ignore": spared},
            "modelopt": {"ignore": spared},
            "fp8": {"modules_to_not_convert" if "fmt" in form.config else "ignored_layers": spared},
            "awq": {"modules_to_not_convert": ["mlp.gate"] if routers else None},
        }
        config = {"quantization_config": form.config | unquantized.get(form.config["quant_method"], {})} | config
    return _save(folder, config, tensors, weights)
