"""The config.json of each serve_* family: the shapes of Llama-3.1-8B and Qwen3-30B-A3B, in three formats."""

from typing import Any, NamedTuple

_COMMON = {
    "torch_dtype": "bfloat16",
    "hidden_act": "silu",
    "head_dim": 128,
    "num_attention_heads": 32,
    "max_position_embeddings": 131072,
    "tie_word_embeddings": False,
}
_LLAMA_8B = _COMMON | {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "vocab_size": 128256,
    "num_hidden_layers": 32,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_key_value_heads": 8,
    "rms_norm_eps": 1e-5,
    "rope_theta": 5e5,
    "rope_scaling": {
        "rope_type": "llama3",
        "factor": 8.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 8192,
    },
}
_QWEN_30B = _COMMON | {
    "architectures": ["Qwen3MoeForCausalLM"],
    "model_type": "qwen3_moe",
    "vocab_size": 151936,
    "num_hidden_layers": 48,
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "moe_intermediate_size": 768,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "norm_topk_prob": True,
    "num_key_value_heads": 4,
    "rope_theta": 1e6,
}


def _compressed(layout: str, weights: dict[str, Any], inputs: dict[str, Any] | None = None) -> dict[str, Any]:
    group = {"targets": ["Linear"], "weights": weights, "input_activations": inputs}
    config = {"quant_method": "compressed-tensors", "format": layout, "config_groups": {"group_0": group}}
    return {"quantization_config": config | {"ignore": ["lm_head", "re:.*mlp.gate$"]}}


_INT4 = {"num_bits": 4, "type": "int", "symmetric": True}
_E4M3 = {"num_bits": 8, "type": "float", "symmetric": True}
_W4A16 = _compressed("pack-quantized", _INT4 | {"strategy": "group", "group_size": 128})
_FP8 = _compressed("float-quantized", _E4M3 | {"strategy": "channel"}, _E4M3 | {"strategy": "token", "dynamic": True})
_BLOCKS = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}


class Family(NamedTuple):
    config: dict[str, Any]
    gib: float  # That an engine holds on the GPU.
    uses_marlin: bool = False  # In plain vLLM on an H100, for which its wheel has only PTX.


FAMILIES = {
    "serve_llama8b_w4a16": Family(_LLAMA_8B | _W4A16, 17),
    "serve_llama8b_fp8": Family(_LLAMA_8B | _FP8, 20),
    "serve_qwen30b_w4a16": Family(_QWEN_30B | _W4A16, 25, uses_marlin=True),
    "serve_qwen30b_fp8_block": Family(_QWEN_30B | {"quantization_config": _BLOCKS}, 41),
}
