"""The static scales of one layer's FP8 KV cache."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

E4M3 = torch.float8_e4m3fn
ATTRIBUTE = "cache_scales"
"""Of the attention module."""
NAMES = ("k_scale", "v_scale")


class CacheScales(nn.Module):
    """Each is float32 [] or [kv_heads]. The cache holds a key or a value divided by it."""

    k_scale: Tensor
    v_scale: Tensor

    def __init__(self, k_scale: Tensor, v_scale: Tensor) -> None:
        super().__init__()
        # They are saved below, since a loader must not look for these names in a checkpoint.
        self.register_buffer("k_scale", k_scale, persistent=False)
        self.register_buffer("v_scale", v_scale, persistent=False)

    def encode(self, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        """Of [B, kv_heads, tokens, D]."""
        return _encoded(key, self.k_scale), _encoded(value, self.v_scale)

    def decode(self, key: Tensor, value: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        return _decoded(key, self.k_scale).to(dtype), _decoded(value, self.v_scale).to(dtype)

    def keep_heads(self, index: int, count: int) -> None:
        """One of `count` equal shares."""
        if self.k_scale.ndim:
            self.k_scale, self.v_scale = (scale.chunk(count)[index].clone() for scale in (self.k_scale, self.v_scale))

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "CacheScales":
        """They follow a model to another device, but not to another type."""
        self.k_scale, self.v_scale = (scale.to(fn(scale).device) for scale in (self.k_scale, self.v_scale))
        return self

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        destination.update({prefix + name: scale for name, scale in self.named_buffers()})

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *arguments: Any) -> None:
        """A state without them leaves them as they are."""
        errors: list[str] = arguments[-1]
        for name, scale in self.named_buffers():
            if (new := state_dict.get(prefix + name)) is None:
                continue
            if new.shape != scale.shape or not are_scales(new):
                errors.append(f"{prefix}{name} must be positive and finite, with the shape {list(scale.shape)}")
            else:
                scale.copy_(new)


def _encoded(x: Tensor, scale: Tensor) -> Tensor:
    largest = torch.finfo(E4M3).max
    return (x / scale.view(-1, 1, 1)).clamp(-largest, largest).to(E4M3)


def _decoded(codes: Tensor, scale: Tensor) -> Tensor:
    return codes.float() * scale.view(-1, 1, 1)


def are_scales(values: Tensor) -> bool:
    return bool((values.isfinite() & (values > 0)).all())


def scales_of(attention: Any) -> CacheScales | None:
    scales: CacheScales | None = attention._modules.get(ATTRIBUTE)
    return scales
