"""Decides, as vLLM builds each layer, whether it runs on fusemm or keeps vLLM's kernel."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from vllm import envs
from vllm.config import get_current_vllm_config
from vllm.config.quantization import resolve_quantization_config
from vllm.model_executor.layers.fused_moe import RoutedExperts, UnquantizedFusedMoEMethod
from vllm.model_executor.layers.linear import LinearBase, ReplicatedLinear, UnquantizedLinearMethod
from vllm.model_executor.layers.quantization.online.base import OnlineQuantizationConfig
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead, UnquantizedEmbeddingMethod

from .._settings import Settings, set_default
from ..torch._ops.schemes import SCHEMES
from ._experts import FusemmExpertsMethod
from ._gpu import OLDEST_CAPABILITY, vllms_capability
from ._linear import FusemmLinearMethod
from ._method import Method, first_reason
from ._options import options_of
from ._releases import requantizes
from ._start_up import enlist
from ._weights import RoundedWeight, Shard, Weight

METHODS: dict[type, Callable[..., Method]] = {LinearBase: FusemmLinearMethod, RoutedExperts: FusemmExpertsMethod}
_UNQUANTIZED = type(None), UnquantizedLinearMethod, UnquantizedFusedMoEMethod, UnquantizedEmbeddingMethod
_DEFAULT_SCHEME = "fp8"
_PROCESSED_LOAD_FORMATS = (
    "sharded_state",
    "runai_streamer_sharded",
    "tensorizer",
    "ipc_cache",
    "model_share",
    "modelexpress",
)
_SENSITIVE_LAYERS = "gate", "router", "score", "classifier", "input_proj"


def _server_obstacle(quant_config: Any) -> str:
    """Why no layer of this server can run on fusemm, if so."""
    config = get_current_vllm_config()
    offload, load_format = config.offload_config, config.load_config.load_format
    reasons = {
        f"fusemm needs an NVIDIA GPU from sm_{OLDEST_CAPABILITY} on": vllms_capability() < OLDEST_CAPABILITY,
        "weights are offloaded to the host": offload.uva.cpu_offload_gb or offload.prefetch.offload_group_size,
        f"{load_format} holds weights in the layouts of vLLM's kernels": load_format in _PROCESSED_LOAD_FORMATS,
        "--quantization-config asks for vLLM's own": requantizes(quant_config),
    }
    return first_reason(reasons)


def _reason_to_spare(layer: Any, name: str) -> str:
    """Why a layer of a 16-bit checkpoint is not to be rounded, if so."""
    is_sensitive = isinstance(layer, ReplicatedLinear) and name.endswith(_SENSITIVE_LAYERS)
    reasons = {
        "a router, a head or a patch embedding stays in 16 bits": is_sensitive,
        "the model has it in float32": layer.params_dtype == torch.float32,
        "its own code reads its 16-bit weight": "weight" in type(layer).forward.__code__.co_names,
    }
    return first_reason(reasons) if isinstance(layer, LinearBase) else ""


def _claim(
    quant_config: Any,
    layer: nn.Module,
    name: str,
    weight_of: Callable[[list[str], Shard], Weight],
    *,
    at_any_speed: bool = False,
    is_asked_for: bool = False,
) -> Method | str:
    """Our method for the layer, or the reason against it. A format that `is_asked_for` needs only a tuned kernel."""
    set_default(Settings(batch_invariant=envs.VLLM_BATCH_INVARIANT))  # Before this process plans anything.
    methods = METHODS | getattr(quant_config, "own_methods", {})
    make = next((method for kind, method in methods.items() if isinstance(layer, kind)), None)
    if make is None:
        return "it is the output head"
    if reason := _server_obstacle(quant_config):
        return reason
    try:
        method = make(layer, name, weight_of)
    except ValueError as error:
        return str(error)
    if reason := method.obstacle(layer) or ("" if at_any_speed else method.slowness()):
        return reason
    if not (at_any_speed or is_asked_for) and (reason := method.unused_tensor_cores()):
        return reason
    method.is_slow = bool(method.slowness())
    return method


def method_for_checkpoint(quant_config: Any, layer: nn.Module, name: str, ask_vllm: Callable[[], Any]) -> Any:
    """`ask_vllm` gives the method that the layer would have without the switch."""
    if not isinstance(layer, (*METHODS, ParallelLMHead)):
        return ask_vllm()
    if options_of(get_current_vllm_config()).scheme is not None:
        raise ValueError("--additional-config names a scheme for fusemm, but the checkpoint is quantized already")
    try:
        vllms, refusal = ask_vllm(), quant_config.vllm_refusal
    except Exception as error:  # vLLM has no one way to say that it lacks a kernel for this layer's settings.
        refusal = repr(error)
    else:
        if isinstance(vllms, _UNQUANTIZED):
            return enlist(layer, name, vllms, "the checkpoint has it in 16 bits")

    def weight_of(names: list[str], shard: Shard) -> Weight:
        return Weight(quant_config.layer_format(names, shard.shape[-2:]), shard).for_gpu()

    claim = _claim(quant_config, layer, name, weight_of, at_any_speed=bool(refusal))
    if isinstance(claim, Method):
        return enlist(layer, name, claim)
    if refusal:
        raise ValueError(f"{name} cannot run on fusemm, as {claim}, nor on vLLM's kernels: {refusal}")
    return enlist(layer, name, vllms, claim)


def method_for_16_bits(quant_config: Any, layer: nn.Module, name: str) -> Any:
    """Layers are rounded as they load, by fusemm or else by vLLM."""
    if not isinstance(layer, tuple(METHODS)):
        return None
    if reason := _reason_to_spare(layer, name):
        return enlist(layer, name, UnquantizedLinearMethod(), reason)
    chosen = options_of(get_current_vllm_config()).scheme
    scheme = chosen or SCHEMES[_DEFAULT_SCHEME]

    def weight_of(names: list[str], shard: Shard) -> Weight:
        return RoundedWeight(scheme.layer(shard.shape), shard, scheme).for_gpu()

    claim = _claim(quant_config, layer, name, weight_of, is_asked_for=chosen is not None)
    if isinstance(claim, Method):
        return enlist(layer, name, claim)
    vllms = OnlineQuantizationConfig(resolve_quantization_config("fp8_per_tensor", None)).get_quant_method(layer, name)
    return enlist(layer, name, vllms, f"{claim}; vLLM rounds it to FP8")
