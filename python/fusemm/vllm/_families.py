"""Finds the decoder layers whose code is known, and fuses them. Any other keeps its own code."""

from collections.abc import Hashable
from typing import Any, NamedTuple

from torch import nn
from vllm import envs
from vllm.model_executor.layers.attention import Attention
from vllm.platforms import current_platform

from . import _attention
from ._decoder import FixedOutputs, FusedLayer, Parts
from ._linear import FusemmLinearMethod
from ._method import first_reason
from ._options import options_of
from ._releases import check_subclasses

_LAYERS = "vllm.model_executor.layers."
_MODELS = "vllm.model_executor.models."
# The module of each, and how the names of its classes start.
_FAMILIES = {
    "llama": "Llama",
    "mistral": "Mistral",
    "qwen2": "Qwen2",
    "qwen3": "Qwen3",
    "gemma": "Gemma",
    "gemma2": "Gemma2",
    "gemma3": "Gemma3",
    "qwen3_moe": "Qwen3Moe",
    "mixtral": "Mixtral",
}
_PREFIXES = {f"{_MODELS}{module}.{name}" for module, name in _FAMILIES.items()}
_MLPS = {f"{prefix}MLP" for prefix in _PREFIXES if not prefix.endswith("Moe")}
_NORMS = {f"{_LAYERS}layernorm.{name}" for name in ("RMSNorm", "GemmaRMSNorm")}
# They differ only in how they fill their tables.
_ROPES = {
    f"{_LAYERS}rotary_embedding.{name}RotaryEmbedding"
    for name in ("base.", "llama3_rope.Llama3", "yarn_scaling_rope.YaRNScaling", "linear_scaling_rope.LinearScaling")
}


class Row(NamedTuple):
    """Of the start-up table."""

    name: str
    is_ours: bool
    text: str


def _class_of(module: object) -> str:
    return f"{type(module).__module__}.{type(module).__name__}"


def _is_ours(linear: Any) -> bool:
    return isinstance(getattr(linear, "quant_method", None), FusemmLinearMethod)


def _server_obstacle(config: Any) -> str:
    """Why no decoder layer of this server can be fused, if so."""
    compilation = config.compilation_config
    reasons = {
        "LoRA adds to its projections": config.lora_config is not None,
        "KV transfer runs around its attention": config.kv_transfer_config is not None,
        "sequence parallelism cuts its residual stream": compilation.pass_config.enable_sp,
        "its batches are cut into microbatches": config.parallel_config.use_ubatching,
        # With these two, nothing could keep attention's results at the addresses that a CUDA graph reads.
        "Inductor partitions its graph": compilation.use_inductor_graph_partition,
        "its CUDA graphs are breakable": envs.VLLM_USE_BREAKABLE_CUDAGRAPH,
    }
    return first_reason(reasons)


def _parts_of(layer: Any) -> Parts:
    attention = layer.self_attn
    q_norm, k_norm = (
        getattr(attention, name, None) if getattr(attention, "qk_norm", True) else None for name in ("q_norm", "k_norm")
    )
    norms = [None, layer.post_attention_layernorm, None]
    if hasattr(layer, "pre_feedforward_layernorm"):
        norms = [layer.post_attention_layernorm, layer.pre_feedforward_layernorm, layer.post_feedforward_layernorm]
    output_norm, norm, down_norm = norms
    mlp = layer.block_sparse_moe if hasattr(layer, "block_sparse_moe") else layer.mlp
    before = layer.input_layernorm, attention.qkv_proj, q_norm, k_norm, attention.rotary_emb
    return Parts(*before, attention.attn, attention.o_proj, output_norm, norm, mlp, down_norm)


def _layer_obstacle(layer: Any, config: Any) -> str:
    prefix = _class_of(layer).removesuffix("DecoderLayer")
    if prefix not in _PREFIXES:
        return f"fusemm does not know the code of {_class_of(layer)}"
    if _class_of(layer.self_attn) != f"{prefix}Attention":
        return f"fusemm does not know the code of {_class_of(layer.self_attn)}"
    parts, dtype = _parts_of(layer), config.model_config.dtype
    norms = [norm for name, norm in parts._asdict().items() if name.endswith("norm") and norm is not None]
    reasons = {
        "its attention is vLLM's": parts.attention.attn_backend is not _attention.Backend,
        "its QKV projection is vLLM's": not _is_ours(parts.qkv),
        "the model has replaced its code": any("forward" in vars(each) for each in (layer, layer.self_attn, parts.mlp)),
        f"its rotary embedding is a {type(parts.rope).__name__}": _class_of(parts.rope) not in _ROPES,
        "one of its norms is not a plain RMSNorm": not all(
            _class_of(norm) in _NORMS
            and isinstance(norm.weight, nn.Parameter)
            and norm.weight.dtype == dtype
            and getattr(norm, "variance_size_override", None) is None
            for norm in norms
        ),
        "it scales queries by their position": getattr(layer.self_attn, "do_llama_4_scaling", False),
        "it has an adaptive norm": getattr(layer, "ada_rms_norm_t_cond", None) is not None,
        "it calculates its cache's scales": getattr(parts.attention, "calculate_kv_scales", False),
    }
    return _server_obstacle(config) or first_reason(reasons)


def _reason_to_keep_mlp(mlp: Any) -> str:
    if _class_of(mlp) not in _MLPS:
        return f"its MLP is a {type(mlp).__name__}"
    reasons = {
        "its MLP is vLLM's": not (_is_ours(mlp.gate_up_proj) and _is_ours(mlp.down_proj)),
        "its MLP's activation is vLLM's": getattr(mlp.gate_up_proj.quant_method, "activation", None) is None,
        "its MLP leaves partial sums": not mlp.down_proj.reduce_results,
    }
    return first_reason(reasons)


class Fusion:
    """Gives a model's attention layers our back end, and fuses its decoder layers, wherever it can."""

    def __init__(self, model: nn.Module, config: Any, has_our_layers: bool) -> None:
        check_subclasses(_attention.Backend, _attention.Builder, _attention.Impl)
        self.layers: list[FusedLayer] = []
        self.rows: list[Row] = []
        self._config, self._outputs = config, FixedOutputs()
        self._ready: set[Hashable] = set()
        reasons = {
            "--additional-config turns fusion off": not options_of(config).fuse,
            "none of the model's matmuls runs on fusemm": not has_our_layers,
            "fusemm's kernels are tuned for Hopper": not current_platform.is_device_capability(90),
        }
        self._obstacle = first_reason(reasons)
        for name, module in model.named_modules():
            if isinstance(module, Attention):
                self.rows.append(self._adopt(name, module))
                if name.count(".") > 1:
                    outer = name.rsplit(".", 2)[0]
                    self.rows.append(self._fuse(outer, model.get_submodule(outer)))

    def _adopt(self, name: str, layer: Any) -> Row:
        if reason := self._obstacle or _attention.obstacle(layer, self._config):
            return Row(name, False, reason)
        _attention.adopt(layer, self._config, self._ready)
        reason = _attention.reason_not_to_decode(self._config)
        return Row(name, not reason, reason or "decoding, with FlashAttention for other batches")

    def _fuse(self, name: str, layer: Any) -> Row:
        if reason := self._obstacle or _layer_obstacle(layer, self._config):
            return Row(name, False, f"not fused: {reason}")
        parts = _parts_of(layer)
        reason = _reason_to_keep_mlp(parts.mlp)
        fuses_output = not reason and _is_ours(parts.output) and parts.output.tp_size == 1
        self.layers.append(FusedLayer(parts, fuses_output, not reason, self._outputs))
        self.layers[-1].install(layer, self._config)
        if reason:
            return Row(name, True, f"fused up to its attention: {reason}")
        return Row(name, True, "fused" if fuses_output else "fused, but for its output projection")
