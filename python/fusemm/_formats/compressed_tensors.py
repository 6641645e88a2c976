"""The format of compressed-tensors 0.5 to 0.21, which fusemm reads and writes."""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

from . import cache
from .config import PER_TOKEN, UNROUNDED, Keys, Section, deferred, say_coarser
from .fp8 import CODES
from .layer import (
    E2M1,
    E4M3,
    EXPONENTS,
    INT8,
    MXFP4,
    NVFP4,
    WORDS,
    CheckpointFormat,
    LayerFormat,
    Site,
    Stored,
    bits_of,
    is_integer,
    nibbles,
    scaled,
    signed_bytes,
)

_KEYS = Keys(
    f"quant_method format config_groups ignore sparsity_config transform_config {cache.KEY}",
    "version quantization_status global_compression_ratio run_compressed dequantize use_optimized_inference",
    refused={"moe_sparsity_config": "fusemm builds each layer with all its experts"},
)
_TRANSFORMS, _TRANSFORM = Keys("config_groups"), Keys("apply", "type randomize requires_grad head_dim precision")
_APPLICATION = Keys("location", "targets inverse ignore")
_IN_WEIGHTS = "weight_input", "weight_output"
_SPARSITY = Keys("format", "targets ignore global_sparsity sparsity_structure registry_requires_subclass")
_GROUP = Keys("targets format weights input_activations", coarser={"output_activations": UNROUNDED})
_WEIGHTS = Keys(
    "type num_bits symmetric strategy group_size block_structure dynamic actorder",
    "observer observer_kwargs zp_dtype",
    only={"scale_dtype": [None, "torch.bfloat16", "torch.float16", "torch.float32"]},
)
_INPUTS = replace(_WEIGHTS, only={**_WEIGHTS.only, "num_bits": [8], "symmetric": [True], "actorder": [False]})
_ANY_ROUNDING = Keys(f"{_WEIGHTS.followed} scale_dtype", _WEIGHTS.harmless)

_PACKED, _ZERO, _SHAPE = "pack-quantized", "weight_zero_point", "weight_shape"
_FORMATS = {
    "u4": [_PACKED, "int-quantized", "naive-quantized"],
    "u8": [_PACKED, "int-quantized", "naive-quantized"],
    E4M3: ["float-quantized", "naive-quantized"],
}


class _Fp4(NamedTuple):
    format: str
    strategy: str
    layer: LayerFormat

    @property
    def scale_dtype(self) -> str:
        return f"torch.{self.layer.scale.dtypes[0]}"


_fp4_layer = partial(LayerFormat, nibbles("weight_packed"), unused=("input_global_scale",))
_GLOBAL_SCALE = Stored("weight_global_scale", axes="1", is_inverse=True)
FP4 = {
    32: _Fp4("mxfp4-pack-quantized", "group", _fp4_layer(Stored("weight_scale", EXPONENTS), MXFP4)),
    16: _Fp4(
        "nvfp4-pack-quantized",
        "tensor_group",
        _fp4_layer(Stored("weight_scale", CODES.dtypes), NVFP4, global_scale=_GLOBAL_SCALE),
    ),
}
"""By the size of their groups."""

_ROUNDED_IN = "fusemm_group_size"
"""In `observer_kwargs`, which no reader acts on: the size of the groups before they were cut to divide K."""
_OURS = "fusemm_keeps_dtypes"
"""There too, the format's only place for a writer's own keys: each tensor has the type it ran in."""


@dataclass(frozen=True)
class Scheme:
    """One entry of `config_groups`: what its layers have in common."""

    codes: str
    has_zero: bool
    block: tuple[int, int]
    """As it is written. Readers take only groups that divide K, so a group may be cut into parts with one scale."""
    uncut_group: int
    input_block: int | None = None
    uncut_input: int = 0
    """The size of the input's groups, if they are longer than K and so written as one for each token."""
    has_input_scale: bool = False
    input_codes: str = E4M3
    asks_for_fp4_input: bool = False
    skips_input_rounding: bool = False
    has_order: bool = False
    format: str = ""
    """By default, the one that compressed-tensors would choose."""
    why: str = ""

    @staticmethod
    def parse(group: Section, default_format: str) -> "Scheme":
        weights = group.section("weights")
        is_int = weights.choice("type", ["int", "float"], "int") == "int"
        bits = weights.choice("num_bits", [4, 8], 8)
        weights.choice("dynamic", [False], False)
        if bits == 4 and not is_int:
            return Scheme._parse_fp4(group, default_format)
        codes = f"u{bits}" if is_int else E4M3
        form = _format_of(group, _FORMATS[codes], default_format)
        has_zero = not weights.choice("symmetric", [True, False] if is_int else [True], True)
        orders = [True, "group", "dynamic"] if is_int else []
        has_order = weights.choice("actorder", [False, "weight", "static", *orders], False) in orders
        strategy = _strategy(weights, _WEIGHTS, ["channel", "group"] + ([] if bits == 4 else ["tensor", "block"]))
        block, why = (0, 0) if strategy == "tensor" else (1, 0), f"num_bits {bits}, " * is_int + f"strategy {strategy}"
        if key := {"block": "block_structure", "group": "group_size"}.get(strategy):
            block = weights.block(key) if strategy == "block" else (1, weights.group_size(key))
            why += f", {key} {weights.values[key]}"
        uncut = _remark(weights, _ROUNDED_IN, 0)
        scheme = Scheme(codes, has_zero, block, uncut, has_order=has_order, format=form, why=why)
        if "input_activations" not in group:
            return scheme
        inputs = _inputs_of(group)
        try:
            return scheme._with_inputs(inputs)
        except ValueError:  # No kernel rounds like that, and the weights mean the same without it.
            say_coarser(group.describe("input_activations"), UNROUNDED)
            return replace(scheme, skips_input_rounding=True)

    @staticmethod
    def _parse_fp4(group: Section, default_format: str) -> "Scheme":
        """No kernel uses FP4 tensor cores, so the weights are widened and meet inputs of 16 bits."""
        weights = group.section("weights")
        kind = FP4[size := weights.choice("group_size", FP4)]
        only: dict[str, list[Any]] = {"symmetric": [True], "actorder": [False, "weight", "static"]}
        _strategy(weights, replace(_WEIGHTS, only=only | {"scale_dtype": [kind.scale_dtype]}), [kind.strategy])
        form = _format_of(group, [kind.format], default_format)
        scheme = Scheme(E2M1, False, (1, size), size, format=form, why=f"format {kind.format}")
        if "input_activations" not in group:
            return scheme
        inputs = _inputs_of(group)
        say_coarser(group.describe("input_activations"), UNROUNDED)
        return replace(scheme, asks_for_fp4_input=inputs.values.get("num_bits") == 4)

    def _with_inputs(self, inputs: Section) -> "Scheme":
        codes = INT8 if inputs.choice("type", ["float", "int"] if self.codes == "u8" else ["float"]) == "int" else E4M3
        is_dynamic = inputs.choice("dynamic", [True, False], False)
        strategy = _strategy(inputs, _INPUTS, ["token", "group", "tensor"] if is_dynamic else ["tensor"])
        if not is_dynamic:
            return replace(self, has_input_scale=True, input_codes=codes)
        if strategy == "tensor":
            say_coarser(inputs.describe("strategy"), PER_TOKEN)
        block = inputs.group_size("group_size") if strategy == "group" else 0
        return replace(self, input_block=block, uncut_input=_remark(inputs, _ROUNDED_IN, 0), input_codes=codes)

    @property
    def _format(self) -> str:
        if self.codes == E2M1:
            return FP4[self.block[1]].format
        return self.format or ("int-quantized" if self.input_codes == INT8 else _FORMATS[self.codes][0])

    def config(self) -> dict[str, Any]:
        """What `parse` reads."""
        inputs = None
        if self.has_input_scale:
            inputs = _arguments(self.input_codes, (0, 0))
        elif self.input_block is not None:
            inputs = _arguments(self.input_codes, (1, self.input_block), "token") | {"dynamic": True}
            inputs |= {"observer_kwargs": {_ROUNDED_IN: self.uncut_input}} if self.uncut_input else {}
        remarks = {_OURS: True} | ({_ROUNDED_IN: self.uncut_group} if self.block[1] != self.uncut_group else {})
        weights = _arguments(self.codes, self.block) | {"symmetric": not self.has_zero, "observer_kwargs": remarks}
        if self.codes == E2M1:
            weights |= {"strategy": FP4[self.block[1]].strategy, "scale_dtype": FP4[self.block[1]].scale_dtype}
        return {"format": self._format, "weights": weights, "input_activations": inputs}

    def layer(self, shape: tuple[int, ...]) -> LayerFormat:
        if self.codes == E2M1:
            return replace(FP4[self.block[1]].layer, asks_for_fp4_input=self.asks_for_fp4_input, why=self.why)
        is_uncut = self.input_block == 0 and self.uncut_input > shape[-1]
        bits = bits_of(self.codes)
        codes, zero = signed_bytes("weight", bits) if is_integer(self.codes) else CODES, signed_bytes(_ZERO, bits)
        if is_packed := self._format == _PACKED:
            codes, zero = Stored("weight_packed", ("int32",), packed="k"), Stored(_ZERO, ("int32",), packed="n")
        return LayerFormat(
            codes,
            Stored("weight_scale"),
            scaled(self.codes, self.block, zero=self.codes if self.has_zero else None),
            zero if self.has_zero else None,
            input_block=self.uncut_input if is_uncut else self.input_block,
            input_scale=Stored("input_scale", axes="1") if self.has_input_scale else None,
            input_codes=self.input_codes,
            skips_input_rounding=self.skips_input_rounding,
            uncut_group=self.uncut_group,
            constants={_SHAPE: list(shape)} if is_packed else {},
            why=self.why,
        )


def _inputs_of(group: Section) -> Section:
    _ANY_ROUNDING.check(inputs := group.section("input_activations"))
    inputs.choice("type", ["int", "float"], "int")
    inputs.choice("strategy", ["tensor", "channel", "token", "group", "tensor_group", "block"], "tensor")
    inputs.get("num_bits", int, 8)
    if "group_size" in inputs:
        inputs.group_size("group_size")
    return inputs


def _stored_transforms(config: Section) -> Iterable[str]:
    """Patterns for the matrices that a writer may have kept, though it has multiplied the weights by them."""
    _TRANSFORMS.check(config)
    for name in (groups := config.section("config_groups")).values:
        _TRANSFORM.check(group := groups.section(name))
        for application in group.sections("apply"):
            _APPLICATION.check(application)
            if application.values.get("location") not in _IN_WEIGHTS:
                problem = f"fusemm transforms no activations, so it supports only {' and '.join(_IN_WEIGHTS)}"
                raise application.error("location", problem)
        yield rf"\.{re.escape(name)}_({'|'.join(_IN_WEIGHTS)})\.\w+$"


def _format_of(group: Section, supported: list[str], default: str) -> str:
    return group.choice("format", supported, default) if "format" in group or default != "mixed-precision" else ""


def _strategy(rounding: Section, keys: Keys, supported: list[str]) -> str:
    """Without a strategy, the group size implies one."""
    keys.check(rounding)
    implied = "tensor" if "group_size" not in rounding else "group" if rounding.group_size("group_size") else "channel"
    return str(rounding.choice("strategy", supported, implied))


def _arguments(codes: str, block: tuple[int, int], whole_rows: str = "channel") -> dict[str, Any]:
    kind, bits = "int" if is_integer(codes) else "float", bits_of(codes)
    strategy = whole_rows if block[0] else "tensor"
    common = {"type": kind, "num_bits": bits, "strategy": strategy, "symmetric": True, "dynamic": False}
    if block[0] > 1:
        return common | {"strategy": "block", "block_structure": list(block)}
    return common | ({"strategy": "group", "group_size": block[1]} if block[1] else {})


def _remark(rounding: Section, key: str, default: Any) -> Any:
    if "observer_kwargs" not in rounding:
        return default
    return rounding.section("observer_kwargs").get(key, type(default), default)


class _Targets:
    """Lists of layers, each under `key` of one of the objects. A target is its last object's."""

    def __init__(self, owners: Iterable[Section], key: str) -> None:
        self._key = key
        self._owners = {str(target): owner for owner in owners for target in owner.get(key, list, [])}
        self._patterns = sorted(target for target in self._owners if target.startswith("re:"))

    def find(self, names: Iterable[str], classes: Iterable[str]) -> Section | None:
        """By the format's precedence: a layer's name, then patterns as they sort, then its classes as they sort."""
        for name in names:
            if name in self._owners:
                return self._owners[name]
            for pattern in self._patterns:
                if self._owners[pattern].matches(self._key, pattern.removeprefix("re:"), name):
                    return self._owners[pattern]
        return next((self._owners[kind] for kind in sorted(classes) if kind in self._owners), None)


class CompressedTensors(CheckpointFormat):
    codes = "weight_packed", "weight"
    has_rounding_scales = True

    def __init__(self, config: Section) -> None:
        formats = chain(*_FORMATS.values(), (kind.format for kind in FP4.values()), ["mixed-precision"])
        form = config.choice("format", dict.fromkeys(formats))
        _KEYS.check(config)
        self.cache = cache.scheme_of(config)
        if config.values.get("sparsity_config"):
            config.section("sparsity_config").choice("format", ["dense"])
            _SPARSITY.check(config.section("sparsity_config"))
        if config.values.get("transform_config"):
            self.unneeded += tuple(_stored_transforms(config.section("transform_config")))
        groups = [*map(config.section("config_groups").section, config.section("config_groups").values)]
        self._ignored, self._targets = _Targets([config], "ignore"), _Targets(groups, "targets")
        self._schemes: dict[str, Callable[[], Scheme]] = {}
        for group in groups:
            _GROUP.check(group)
            if "weights" in group:
                self._schemes[group.path] = deferred(partial(Scheme.parse, group, form))
                self.keeps_dtypes |= _remark(group.section("weights"), _OURS, False)
            elif "input_activations" in group:
                say_coarser(group.describe("input_activations"), UNROUNDED)
            inputs = group.values.get("input_activations")
            if isinstance(inputs, dict) and inputs.get("symmetric") is False:
                self.unneeded += (r"\.input_zero_point$",)
        if len(self._schemes) == 1:  # Every quantized layer has it, so nothing is gained by waiting.
            next(iter(self._schemes.values()))()

    def _scheme(self, site: Site) -> Scheme:
        if self._ignored.find(site.names[:1], site.classes):
            owner = "layer that the config's ignore leaves out"
        elif "Linear" not in site.classes:  # The format does not say which way round such a weight lies.
            owner = f"{site.classes[0]}, but the format has only Linear layers"
        elif (group := self._targets.find(site.names, site.classes)) is None:
            owner = "layer that no `targets` of the config's config_groups names"
        elif "weights" not in group:
            raise group.error("weights", f"the group's layer {site.names[0]} is quantized")
        else:
            return self._schemes[group.path]()
        raise site.tensors.error("weight_scale", f"belongs to a {owner}")

    def layer(self, site: Site) -> LayerFormat:
        scheme, tensors, groups = self._scheme(site), site.tensors, "weight_g_idx"
        layer = scheme.layer(site.shape)
        if not scheme.has_zero and _ZERO in tensors and not tensors.holds_only(_ZERO, 0):
            raise tensors.error(_ZERO, "holds zero points, which the config (symmetric true) rules out")
        if scheme.has_zero and tensors.dtype_of(_ZERO) == "int8":  # Older writers pack none.
            layer = replace(layer, zero=signed_bytes(_ZERO, layer.bits))
        # The writer starts the groups at -1, and leaves them so where it found no order.
        if is_integer(scheme.codes) and (not tensors.holds_only(groups, -1) if groups in tensors else scheme.has_order):
            layer = replace(layer, groups=Stored(groups, ("int32", "int64"), "k"))
        return layer

    def shape_of(self, site: Site) -> tuple[int, int]:
        if _SHAPE not in site.tensors:
            return super().shape_of(site)
        rows, columns = site.tensors.read(_SHAPE, WORDS, (2,)).tolist()
        return rows, columns
