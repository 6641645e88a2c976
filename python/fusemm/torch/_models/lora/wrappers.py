"""What PEFT's LoRA wrappers do with the layer that they hold."""

import sys
from typing import Any

from torch import nn

from ..analysis.reading import is_plain
from ..layers import QuantizedLinear


def is_lora(layer: object) -> bool:
    peft = sys.modules.get("peft.tuners.lora.layer")
    return peft is not None and type(layer) is peft.Linear


def without_peft(model: Any) -> Any:
    """The model that a `PeftModel` holds, with its wrappers."""
    peft = sys.modules.get("peft")
    return model.get_base_model() if peft is not None and isinstance(model, peft.PeftModel) else model


def _only_reads(part: nn.Module) -> bool:
    return is_plain(part) and (type(part) in (nn.Linear, nn.Identity) or type(part) is nn.Dropout and not part.inplace)


def _has_only_pefts_hooks(layer: nn.Module) -> bool:
    """They give it the `adapter_names` of a mixed batch."""
    homes = [getattr(hook, "func", hook).__module__ for hook in layer._forward_pre_hooks.values()]
    return all(home == "peft.tuners.lora.model" for home in homes) and not layer._forward_hooks


def under_plain_lora(layer: Any) -> Any:
    """The base layer of a wrapper that calls it once with its own input, and writes to no input. Otherwise `layer`."""
    if not is_lora(layer) or "forward" in layer.__dict__ or layer.lora_variant or not _has_only_pefts_hooks(layer):
        return layer
    parts = [part for table in (layer.lora_dropout, layer.lora_A, layer.lora_B) for part in table.values()]
    return layer.base_layer if all(_only_reads(part) for part in parts) else layer


def correct_orientation(model: nn.Module) -> None:
    """A wrapper of GPT-2's layer takes its weight for [K, N], but a quantized layer's is [N, K]."""
    for layer in filter(is_lora, model.modules()):
        if isinstance(layer.base_layer, QuantizedLinear):
            for part in layer.modules():
                if "fan_in_fan_out" in vars(part):  # DoRA's layers have their own.
                    vars(part)["fan_in_fan_out"] = False
