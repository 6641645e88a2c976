"""How vLLM's releases differ, and whether this one fits."""

import importlib
import inspect
from collections.abc import Callable, Iterator
from importlib.metadata import version
from typing import Any

TESTED = ("0.26.0", "0.36.0")
_BASE_ROUTER = "vllm.model_executor.layers.fused_moe.router.base_router"


def get_checkpoint_weight_mapper(self: Any) -> Any:
    """0.36.0 has no kernel for an activation order, and asks a config's method of this name to drop `g_idx`."""
    vllms = inspect.getattr_static(type(self).__bases__[-1], "get_checkpoint_weight_mapper")
    mapper = vllms.__get__(self)()  # It is static in most configs.
    return type(mapper)() if self.vllm_refusal else mapper


def requantizes(quant_config: Any) -> bool:
    """0.36.0 can lay its own --quantization-config over any method."""
    return getattr(quant_config, "online_quantization_config", None) is not None


def captured_requests(config: Any, tokens: int) -> list[int]:
    """How many requests the CUDA graphs for decoding hold, if each has so many tokens. 0.36.0 has a list of its own."""
    compilation, most = config.compilation_config, config.scheduler_config.max_num_seqs
    if (sizes := getattr(compilation, "decode_cudagraph_capture_request_sizes", None)) is not None:
        return [min(size, most) for size in sizes]
    return [-(-size // tokens) for size in compilation.cudagraph_capture_sizes or ()]


def varies_decode_lengths(config: Any) -> bool:
    """0.36.0 can replay a CUDA graph for decoding with another number of tokens for each request."""
    return getattr(config.speculative_config, "enable_adaptive_verification", False)


def cuts_sequences(config: Any) -> bool:
    """0.26.0 has a compiler pass that shards the residual stream by token."""
    return bool(getattr(config.compilation_config.pass_config, "enable_sp", False))


def returns_routed_experts(config: Any) -> bool:
    """0.36.0 has moved the setting."""
    return bool(getattr(config, "aux_output_config", config.model_config).enable_return_routed_experts)


def padding_finder() -> Callable[[int], Any] | None:
    """0.36.0's routers skip the rows that pad a batch. Its function gives a mask for so many rows, if it has one."""
    find = getattr(importlib.import_module(_BASE_ROUTER), "get_moe_padding_mask", None)
    return find if importlib.import_module("vllm.envs").VLLM_MOE_SKIP_PADDING else None


def misfit(cause: object) -> str:
    return (
        f"fusemm's plug-in does not fit vLLM {version('vllm')}: {cause}. "
        f"It is tested with {' and '.join(TESTED)}; install one of those, or a newer fusemm"
    )


def _arguments(method: Any) -> list[str] | None:
    """None if it takes any."""
    parameters = inspect.signature(method).parameters.values()
    if any(each.kind is each.VAR_POSITIONAL for each in parameters):
        return None
    return [each.name for each in parameters if each.kind is not each.VAR_KEYWORD and each.name != "self"]


def _differences(ours: type) -> Iterator[str]:
    """What vLLM could ask of this subclass of one of its classes, and not get."""
    theirs = next(base for base in ours.__mro__ if base.__module__.startswith("vllm."))
    for name in sorted(getattr(ours, "__abstractmethods__", ())):
        yield f"{theirs.__name__} requires the method {name}"
    for name, method in inspect.getmembers(ours, inspect.isroutine):
        if name.startswith("_") or not hasattr(theirs, name):
            continue
        given = _arguments(getattr(theirs, name))
        if given is not None and given != _arguments(method):
            yield f"{theirs.__name__}.{name} takes ({', '.join(given)})"


def check_fit(switch: type) -> None:
    """Raises unless all that the plug-in imports is there, and all that it overrides is as it expects."""
    try:
        claims, checkpoints = (importlib.import_module(name, __package__) for name in ("._claims", "._checkpoints"))
    except ImportError as error:
        raise ValueError(misfit(error)) from error
    check_subclasses(switch, *claims.METHODS.values(), *checkpoints.CONFIGS, checkpoints.FusemmGptOssMethod)


def check_subclasses(*subclasses: type) -> None:
    if differences := [difference for subclass in subclasses for difference in _differences(subclass)]:
        raise ValueError(misfit("; ".join(dict.fromkeys(differences))))
