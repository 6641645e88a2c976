"""A checkpoint's quantized KV cache. fusemm follows FP8 with static scales, and keeps any other in the model's type."""

from dataclasses import dataclass
from typing import Any

from .config import Section, say_coarser

KEY, ALGORITHM, LAYERS = "kv_cache_scheme", "kv_cache_quant_algo", "kv_cache_quantized_layers"
UNQUANTIZED = "the KV cache keeps the model's type"
SCALES = {
    f"{part}_scale": (f"{part}_scale", f"{part}_proj.{part}_scale", "kv_scale", f"{part}_proj.output_scale")
    for part in "kv"
}
"""Within an attention module, the names that compressed-tensors, ModelOpt and two versions of AutoFP8 give each."""
OFFSETS = ("k_zero_point", "v_zero_point", "k_proj.k_bias", "v_proj.v_bias")
_FP8 = {"type": "float", "num_bits": 8, "symmetric": True, "dynamic": False}


@dataclass(frozen=True)
class CacheScheme:
    """E4M3, with a scale for a layer's keys and one for its values."""

    setting: str
    """The file and the key that ask for it."""
    is_by_head: bool = False

    def say_unused(self, cause: str) -> None:
        say_coarser(self.setting, f"{UNQUANTIZED}, since {cause}")


def config_of(*, is_by_head: bool) -> dict[str, Any]:
    """What a saved model adds to its `quantization_config`."""
    return {KEY: _FP8 | {"strategy": "attn_head" if is_by_head else "tensor"}}


def _parse(config: Section, key: str) -> CacheScheme | None:
    if key != LAYERS and (config.says(key, "fp8") or config.says(key, "static")):
        return CacheScheme(config.describe(key))
    if key != KEY or not isinstance(settings := config.values[key], dict):
        return None
    given = {"symmetric": True, "dynamic": False, "strategy": "tensor"}
    given |= {name: value for name, value in settings.items() if value is not None}
    is_fp8 = all(given.get(name) == value for name, value in _FP8.items())
    if not is_fp8 or given["strategy"] not in ("tensor", "attn_head"):
        return None
    return CacheScheme(config.describe(key), given["strategy"] == "attn_head")


def scheme_of(config: Section) -> CacheScheme | None:
    """ModelOpt says it under several keys."""
    schemes = {key: _parse(config, key) for key in (KEY, ALGORITHM, LAYERS) if config.values.get(key)}
    for key, scheme in schemes.items():
        if scheme is None:
            say_coarser(
                config.describe(key), f"{UNQUANTIZED}, since only symmetric FP8 with static scales is supported"
            )
            return None
    return next(iter(schemes.values()), None)
