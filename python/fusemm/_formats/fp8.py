"""DeepSeek's and Qwen's FP8 blocks, AutoFP8's and Mistral's one scale, and FBGEMM's rows. The scales multiply."""

import math
from dataclasses import replace

from . import cache
from .config import PER_TOKEN, SPARED_LAYERS, Keys, Section, say_coarser
from .layer import E4M3, E8M0, EXPONENTS, MXFP4, CheckpointFormat, LayerFormat, Site, Stored, scaled

CODES = Stored("weight", ("float8_e4m3fn",))
E4M3_NAMES = ["e4m3", "e4m3fn", "float8_e4m3fn"]
_KEYS = Keys(
    f"quant_method activation_scheme weight_block_size weight_per_tensor scale_fmt dequantize {cache.KEY}",
    f"{SPARED_LAYERS} packed_modules_mapping expert_dtype",
    only={"fmt": E4M3_NAMES},
    coarser={"act_per_tensor": PER_TOKEN},
)
_SCALES = ("weight_scale_inv", "weight_scale", "scale")
_DEFAULT_BLOCK = 128
_PAIRS = Stored("weight", ("int8", "uint8"), packed="k")
"""DeepSeek-V4's experts are MXFP4. Its config says so outside of these settings, so the tensors must tell."""
_FBGEMM_KEYS = Keys(
    "quant_method", SPARED_LAYERS, coarser={"activation_scale_ub": "a token's larger values are not clamped to it"}
)


class Fp8(CheckpointFormat):
    has_rounding_scales = True

    def __init__(self, config: Section) -> None:
        _KEYS.check(config)
        self.cache = cache.scheme_of(config)
        self._is_static = config.choice("activation_scheme", ["dynamic", "static"], "dynamic") == "static"
        self._keeps_input = config.get("dequantize", bool, False)
        self._input_setting = config.describe("activation_scheme")
        self._has_exponents = config.choice("scale_fmt", ["float", "ue8m0"], "float") == "ue8m0"
        if self._has_exponents and not self._is_static and not self._keeps_input:
            say_coarser(config.describe("scale_fmt"), "the activations' scales are not rounded to powers of two")
        self._block = (0, 0) if config.get("weight_per_tensor", bool, False) else None
        if self._block is None and "weight_block_size" in config.values:  # Null means one scale.
            self._block = config.block("weight_block_size") if "weight_block_size" in config else (0, 0)

    def layer(self, site: Site) -> LayerFormat:
        scale = next((name for name in _SCALES if name in site.tensors), _SCALES[0])
        if self._has_exponents and site.tensors.dtype_of("weight") in ("int8", "float4_e2m1fn_x2"):
            if not self._keeps_input:
                say_coarser(self._input_setting, "the inputs of FP4 layers are not rounded")
            return LayerFormat(_PAIRS, Stored(scale, EXPONENTS), MXFP4, why="FP4 codes, with scale_fmt ue8m0")
        block = self._block or _unstated_block(site, scale)
        why = f"weight_block_size {block if any(block) else None}"
        layer = LayerFormat(CODES, Stored(scale), scaled(E4M3, block), why=why)
        if self._has_exponents and site.tensors.dtype_of(scale) == "uint8":
            layer = replace(layer, scale=Stored(scale, EXPONENTS), weight=scaled(E4M3, block, scale=E8M0))
        if self._keeps_input:
            return layer
        if not self._is_static:
            return replace(layer, input_block=block[1])
        input_scale = "activation_scale" if "activation_scale" in site.tensors else "input_scale"
        return replace(layer, input_scale=Stored(input_scale, axes=""))


class Fbgemm(CheckpointFormat):
    unneeded = (r"\.input_scale_ub$",)

    def __init__(self, config: Section) -> None:
        _FBGEMM_KEYS.check(config)

    def layer(self, site: Site) -> LayerFormat:
        weight = scaled(E4M3, (1, 0))
        return LayerFormat(CODES, Stored("weight_scale"), weight, input_block=0, why="quant_method fbgemm_fp8")


def _unstated_block(site: Site, scale: str) -> tuple[int, int]:
    """transformers then means its default, and AutoFP8, whose name for it is `weight_scale`, one scale."""
    if scale == "weight_scale" or scale not in site.tensors:
        return 0, 0
    fits = max(site.shape) <= _DEFAULT_BLOCK or math.prod(site.tensors.shape_of(scale)) > 1
    return (_DEFAULT_BLOCK, _DEFAULT_BLOCK) if fits else (0, 0)
