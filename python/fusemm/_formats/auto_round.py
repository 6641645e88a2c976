"""AutoRound's own format, from version 0.4 to 0.16. Its tensors are those of GPTQ, AWQ or compressed-tensors."""

import re
from dataclasses import replace
from functools import partial
from itertools import chain

from .compressed_tensors import FP4
from .config import Section, deferred
from .gptq import AUTOROUND, INT_TYPES, awq_layer, gptq_layer
from .layer import CheckpointFormat, LayerFormat, Site

_KEYS = replace(AUTOROUND, followed="quant_method packing_format backend bits group_size sym data_type extra_config")
_FP4_GROUPS = {"mx_fp": 32, "mx_fp4": 32, "mx_fp4e2m1": 32, "mx_fp_rceil": 32, "nv_fp": 16, "nv_fp4": 16}
_LAYOUTS = {
    "awq": ("auto_awq", "awq"),
    "gptq_v2": ("gptqmodel",),
    "gptq": ("auto_gptq", "gptq", "auto"),
}
"""By a word in the name of a packing. The first that fits counts."""
_OWN_LAYOUT = {"auto_round", "exllamav2", "triton", "tritonv2"}
"""With no other words, it has GPTQ's second version, whose zero points are stored as they are."""


def _integers(config: Section) -> LayerFormat:
    # `backend` named the packing until version 0.5. Since then it only chooses a kernel.
    is_old = "packing_format" not in config and config.says("quant_method", "intel/auto-round")
    key = "backend" if is_old else "packing_format"
    packing = config.get(key, str, "auto_round:auto_gptq")
    words = set(packing.split(":"))
    layout = next((layout for layout, names in _LAYOUTS.items() if words.intersection(names)), None)
    if layout is None and not words <= _OWN_LAYOUT:
        raise config.error(key, "fusemm reads integers only as auto_round, auto_gptq, gptqmodel or auto_awq pack them")
    return awq_layer(config) if layout == "awq" else gptq_layer(config, layout or "gptq_v2", f"{key} {packing}")


def _layer(config: Section, own: Section) -> LayerFormat:
    """`own` are the settings of some layers, or all of `config`."""
    config |= own
    kind = config.choice("data_type", [*INT_TYPES, *_FP4_GROUPS], "int")
    _KEYS.check(own)
    if kind in INT_TYPES:
        return _integers(config)
    config.choice("bits", [4])
    return replace(FP4[config.choice("group_size", [_FP4_GROUPS[kind]])].layer, why=f"data_type {kind}")


class AutoRound(CheckpointFormat):
    """`extra_config` gives other settings to a layer by its name, or else by the first key or pattern found in that."""

    codes = "qweight", "weight_packed"
    unneeded = (r"\.input_global_scale$",)

    def __init__(self, config: Section) -> None:
        self._default = _layer(config, config)
        self._extra = config.section("extra_config") if "extra_config" in config else replace(config, values={})
        sections = {key: self._extra.section(key) for key in self._extra.values}
        # Those of 16 bits, which may be thousands, name layers that stay unquantized, as their tensors show.
        quantized = {key: own for key, own in sections.items() if own.values.get("bits") not in (16, 32)}
        self._layers = {key: deferred(partial(_layer, config, own)) for key, own in quantized.items()}
        self._patterns = {key for key in quantized if not re.fullmatch(r"[\w.]+", key)}

    def _is_in(self, key: str, name: str) -> bool:
        return self._extra.matches(key, f".*?(?:{key})", name) if key in self._patterns else key in name

    def layer(self, site: Site) -> LayerFormat:
        named = (name for name in site.names if name in self._layers)
        found = (key for key in self._layers for name in site.names if self._is_in(key, name))
        key = next(chain(named, found), None)
        return self._default if key is None else self._layers[key]()
