"""Gives a model's attention modules the scales of a checkpoint's FP8 KV cache."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ...._formats import cache
from ..._tensors.stored import LayerTensors
from ..attention import caches, scales, support
from .files import Checkpoint


def _stored_names(tensors: LayerTensors) -> list[str | None]:
    return [next((name for name in cache.SCALES[part] if name in tensors), None) for part in scales.NAMES]


def _obstacle(name: str, module: Any, tensors: LayerTensors) -> str | None:
    if not caches.knows_caches():
        return "fusemm does not know the caches of this release of transformers"
    if hasattr(module, "kv_lora_rank"):
        return f"{name} has latent attention"
    for part, stored in zip(scales.NAMES, _stored_names(tensors), strict=True):
        if stored is None:
            return f"the checkpoint has no {name}.{part}"
    offset = next((key for key in cache.OFFSETS if key in tensors and not tensors.holds_only(key, 0)), None)
    return offset and f"{name}.{offset} is not zero"


def _read(tensors: LayerTensors, name: str, shape: tuple[int, ...]) -> Tensor:
    scale = tensors.read_float(name, shape).to(torch.float32, copy=True)
    if not scales.are_scales(scale):
        raise tensors.error(name, "must be positive and finite")
    return scale


def attach(
    model: Any, checkpoint: Checkpoint, scheme: cache.CacheScheme, device_of: Callable[[str], torch.device]
) -> None:
    """To all layers, or with a warning to none."""
    cached = {module for module in support.attention_modules(model) if support.cache_use(module) is not None}
    layers = [
        (name, module, checkpoint.tensors(f"{name}.", device_of(f"{name}.k_proj")))
        for name, module in model.named_modules()
        if module in cached
    ]
    obstacles = (_obstacle(*layer) for layer in layers) if layers else ["fusemm does not know how this model fills it"]
    if obstacle := next(filter(None, obstacles), None):
        scheme.say_unused(obstacle)
        return
    for _, module, tensors in layers:
        heads = module.config.num_attention_heads // getattr(module, "num_key_value_groups", 1)
        found = (_read(tensors, str(name), (heads,) if scheme.is_by_head else ()) for name in _stored_names(tensors))
        module.add_module(scales.ATTRIBUTE, scales.CacheScales(*found))
