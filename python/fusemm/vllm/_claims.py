"""Decides, as vLLM builds each layer, whether it runs on fusemm or keeps vLLM's kernel."""

from collections.abc import Callable
from typing import Any

from torch import nn
from vllm import envs
from vllm.config import get_current_vllm_config
from vllm.config.quantization import resolve_quantization_config
from vllm.model_executor.layers.fused_moe import RoutedExperts, UnquantizedFusedMoEMethod
from vllm.model_executor.layers.linear import LinearBase, ReplicatedLinear, UnquantizedLinearMethod
from vllm.model_executor.layers.quantization.online.base import OnlineQuantizationConfig
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead, UnquantizedEmbeddingMethod
from vllm.platforms import current_platform

from .._formats.compressed_tensors import Scheme
from ..torch._ops.schemes import SCHEMES
from ._experts import FusemmExpertsMethod
from ._linear import FusemmLinearMethod
from ._method import Method
from ._releases import requantizes
from ._start_up import enlist
from ._weights import RoundedWeight, Shard, Weight

METHODS: dict[type, Callable[..., Method]] = {LinearBase: FusemmLinearMethod, RoutedExperts: FusemmExpertsMethod}
_UNQUANTIZED = type(None), UnquantizedLinearMethod, UnquantizedFusedMoEMethod, UnquantizedEmbeddingMethod
_DEFAULT_SCHEME = "fp8"


def _chosen_scheme() -> Scheme | None:
    """From `--additional-config '{"fusemm": {"scheme": "int4"}}'`."""
    options = get_current_vllm_config().additional_config.get("fusemm", {})
    if options not in [{}, *({"scheme": name} for name in SCHEMES)]:
        raise ValueError(
            f"--additional-config has {options!r} for fusemm, whose only option is a scheme: {', '.join(SCHEMES)}"
        )
    return SCHEMES[options["scheme"]] if options else None


def _server_obstacle(quant_config: Any) -> str:
    """Why no layer of this server can run on fusemm, if so."""
    offload = get_current_vllm_config().offload_config
    reasons = {
        "fusemm needs an NVIDIA GPU": not current_platform.is_cuda(),
        "VLLM_BATCH_INVARIANT is set": envs.VLLM_BATCH_INVARIANT,
        "weights are offloaded to the host": offload.uva.cpu_offload_gb or offload.prefetch.offload_group_size,
        "--quantization-config asks for vLLM's own": requantizes(quant_config),
    }
    return next((reason for reason, holds in reasons.items() if holds), "")


def _claim(
    quant_config: Any, layer: nn.Module, name: str, weight_of: Callable[[list[str], Shard], Weight], at_any_speed: bool
) -> Method | str:
    """Our method for the layer, or the reason against it."""
    make = next((method for kind, method in METHODS.items() if isinstance(layer, kind)), None)
    if make is None:
        return "it is the output head"
    if reason := _server_obstacle(quant_config):
        return reason
    try:
        method = make(layer, name, weight_of)
    except ValueError as error:
        return str(error)
    return method.obstacle(layer) or ("" if at_any_speed else method.slowness()) or method


def method_for_checkpoint(quant_config: Any, layer: nn.Module, name: str, vllms: Any) -> Any:
    """`vllms` is the method that the layer would have without the switch."""
    if not isinstance(layer, (*METHODS, ParallelLMHead)):
        return vllms
    if _chosen_scheme() is not None:
        raise ValueError("--additional-config names a scheme for fusemm, but the checkpoint is quantized already")
    if isinstance(vllms, _UNQUANTIZED):
        return enlist(layer, name, vllms, "the checkpoint has it in 16 bits")

    def weight_of(names: list[str], shard: Shard) -> Weight:
        return Weight(quant_config.layer_format(names, shard.shape[-2:]), shard)

    claim = _claim(quant_config, layer, name, weight_of, at_any_speed=bool(quant_config.vllm_refusal))
    if isinstance(claim, Method):
        return enlist(layer, name, claim)
    if quant_config.vllm_refusal:
        raise ValueError(f"{name} cannot run on fusemm, as {claim}, nor on vLLM's kernels: {quant_config.vllm_refusal}")
    return enlist(layer, name, vllms, claim)


def method_for_16_bits(quant_config: Any, layer: nn.Module, name: str) -> Any:
    """The layers that `fusemm.torch.quantize` would round are rounded as they load, by fusemm or else by vLLM."""
    if not isinstance(layer, tuple(METHODS)):
        return None
    if isinstance(layer, ReplicatedLinear) and name.endswith(("gate", "router")):
        return enlist(layer, name, UnquantizedLinearMethod(), "a router stays in 16 bits")
    scheme = _chosen_scheme() or SCHEMES[_DEFAULT_SCHEME]

    def weight_of(names: list[str], shard: Shard) -> Weight:
        return RoundedWeight(scheme.layer(shard.shape), shard, scheme)

    claim = _claim(quant_config, layer, name, weight_of, at_any_speed=False)
    if isinstance(claim, Method):
        return enlist(layer, name, claim)
    vllms = OnlineQuantizationConfig(resolve_quantization_config("fp8_per_tensor", None)).get_quant_method(layer, name)
    return enlist(layer, name, vllms, f"{claim}; vLLM rounds it to FP8")
