"""One reader for each `quant_method`: from a layer's tensors to `Weights`, with no rounding."""

import re
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Protocol

import torch
from torch import Tensor

from . import compressed, known, saved
from .files import Section
from .settings import Overrides, Site, Targets
from .tensors import LayerTensors, powers_of_two
from .weights import MIDDLE_CODE, Weights, ceil_div, split_nibbles

_WORDS = {"int32": torch.int32, "int16": torch.int16, "int8": torch.int8, "int64": torch.int64}
_E4M3 = ["e4m3", "e4m3fn", "float8_e4m3fn"]


class Reader(Protocol):
    codes: tuple[str, ...]
    """The names that a quantized layer's codes may have, and others that only such a layer has."""

    def read(self, layer: LayerTensors, site: Site, rows: int, columns: int) -> Weights: ...


def _group_size(config: Section, key: str) -> int:
    """0 for whole rows."""
    size: int = config.get(key, int)
    if size <= 0 and size != -1:
        raise config.error(key, "it must be positive, or -1 for whole rows")
    return max(size, 0)


def _groups(columns: int, group_size: int) -> int:
    return ceil_div(columns, group_size or columns)


def _read_nibbles(
    layer: LayerTensors, name: str, shape: tuple[int, int], axis: int, word: torch.dtype, why: str
) -> Tensor:
    """The words that hold 4-bit fields of this shape along `axis`, with that axis last."""
    stored = list(shape)
    stored[axis] = ceil_div(shape[axis], 2 * word.itemsize)
    return layer.read(name, [word], tuple(stored), why).movedim(axis, -1)


def _unless_symmetric(zero: Tensor) -> Tensor | None:
    return None if (zero == MIDDLE_CODE).all() else zero


def _activation_order(layer: LayerTensors, name: str, columns: int, group_size: int) -> Tensor | None:
    groups = layer.read(name, [torch.int32, torch.int64], (columns,))
    in_order = torch.arange(columns, device=groups.device) // (group_size or columns)
    ascending, order = groups.sort(stable=True)
    if (ascending != in_order).any():
        raise layer.error(name, f"does not give each group {group_size or columns} columns, as group_size calls for")
    return None if (groups == in_order).all() else order.int()


def _check_int4(config: Section) -> None:
    config.choice(config.spelling("bits", "w_bit", "wbits"), [4])
    config.choice("data_type", ["int", "int_sym", "int_asym"], "int")
    if config.says("backend", "llm-awq"):
        raise config.error("backend", "fusemm does not read that layout")


def _format_key(config: Section) -> str:
    return config.spelling("checkpoint_format", "format", "version")


def _int4_groups(config: Section, columns: int) -> tuple[int, int, str]:
    """Their size, their number, and the settings that give them."""
    size = _group_size(config, config.spelling("group_size", "q_group_size"))
    return size, _groups(columns, size), f"bits 4, group_size {size or -1}"


def _lost_zero_points(fields: Tensor) -> bool:
    """AutoGPTQ stores a zero point of 0 as a -1 that fills the rest of its word. Its mark is that all 15s do so."""
    is_full = fields == 15
    return bool(is_full[..., :-1].any() and (is_full[..., :-1] <= is_full[..., 1:]).all())


class Gptq:
    codes: tuple[str, ...] = ("qweight",)

    def __init__(self, config: Section) -> None:
        self._configs = Overrides(config, known.GPTQ, self._check)
        self._is_gptqmodels = "gptqmodel" in str(config.values.get("meta"))

    @staticmethod
    def _check(config: Section) -> None:
        _check_int4(config)
        config.choice(_format_key(config), ["gptq", "gptq_v2"], "gptq")

    def read(self, layer: LayerTensors, site: Site, rows: int, columns: int) -> Weights:
        config = self._configs.of(site)
        word, format_key = _WORDS[config.choice("pack_dtype", _WORDS, "int32")], _format_key(config)
        group_size, groups, why = _int4_groups(config, columns)
        codes = split_nibbles(_read_nibbles(layer, "qweight", (columns, rows), 0, word, why))[:, :columns]
        zero_words = _read_nibbles(layer, "qzeros", (groups, rows), 1, word, why)
        if is_version_1 := not config.says(format_key, "gptq_v2"):
            if not self._is_gptqmodels and _lost_zero_points(split_nibbles(zero_words.unsqueeze(-1))):
                raise layer.error("qzeros", "lacks zero points: AutoGPTQ wrote over those that follow one of 0")
            # Version 1 took 1 from each field in one subtraction for the word, so borrows crossed the fields.
            zero_words = zero_words + int("11" * word.itemsize, 16)
        zero = _unless_symmetric(split_nibbles(zero_words)[:, :rows].T)
        if zero is not None and config.get("sym", bool, False):
            claim = f"sym true, {format_key} {'gptq' if is_version_1 else 'gptq_v2'}"
            raise layer.error("qzeros", f"holds zero points other than 8, which the config ({claim}) rules out")
        has_order = "g_idx" in layer or config.get("desc_act", bool, False)
        order = _activation_order(layer, "g_idx", columns, group_size) if has_order else None
        return Weights(codes, layer.read_scale("scales", (groups, rows), why).T, (1, group_size), zero, order)


class Awq:
    codes: tuple[str, ...] = ("qweight",)
    _FIELD_OF_COLUMN = (0, 4, 1, 5, 2, 6, 3, 7)

    def __init__(self, config: Section) -> None:
        self._configs = Overrides(config, known.AWQ, self._check)

    @staticmethod
    def _check(config: Section) -> None:
        _check_int4(config)
        config.choice(_format_key(config), ["gemm"], "gemm")
        config.choice("pack_dtype", ["int32"], "int32")

    def read(self, layer: LayerTensors, site: Site, rows: int, columns: int) -> Weights:
        group_size, groups, why = _int4_groups(self._configs.of(site), columns)

        def fields(key: str, count: int) -> Tensor:
            interleaved = split_nibbles(_read_nibbles(layer, key, (count, rows), 1, torch.int32, why))
            return interleaved.reshape(count, -1, 8)[:, :, self._FIELD_OF_COLUMN].flatten(1)[:, :rows].T

        codes, zero = fields("qweight", columns), _unless_symmetric(fields("qzeros", groups))
        if "g_idx" in layer and _activation_order(layer, "g_idx", columns, group_size) is not None:
            raise layer.error("g_idx", "holds an activation order, which AWQ does not have")
        return Weights(codes, layer.read_scale("scales", (groups, rows), why).T, (1, group_size), zero)


def _block_size(config: Section, key: str) -> tuple[int, int]:
    match config.values.get(key):
        case [int(height), int(width)] if height > 0 and width > 0:
            return height, width
        case str(text) if sizes := re.fullmatch(r"([1-9]\d*)x([1-9]\d*)", text):
            return int(sizes[1]), int(sizes[2])
    raise config.error(key, "it must be two positive integers")


def _read_fp8(
    layer: LayerTensors,
    read_scale: Callable[[tuple[int, int], str], Tensor],
    shape: tuple[int, int],
    block: tuple[int, int] | None,
    why: str,
) -> Weights:
    """Without a block the tensor has one scale. Each row gets a copy, so that the layer can merge with others."""
    codes = layer.read("weight", [torch.float8_e4m3fn], shape, why)
    if block is None:
        return Weights(codes, read_scale((1, 1), why).repeat(shape[0], 1), (1, 0))
    return Weights(codes, read_scale((ceil_div(shape[0], block[0]), _groups(shape[1], block[1])), why), block)


class Fp8:
    """DeepSeek's and Qwen's blocks, and the older form with one scale for a tensor. The scales multiply."""

    codes: tuple[str, ...] = ("weight",)
    _SCALES = ("weight_scale_inv", "weight_scale", "scale")
    _DEFAULT_BLOCK = 128, 128

    def __init__(self, config: Section) -> None:
        config.choice("fmt", _E4M3, "e4m3")
        known.FP8.check(config)
        self._is_static = config.choice("activation_scheme", ["dynamic", "static"], "dynamic") == "static"
        self._keeps_input = config.get("dequantize", bool, False)
        self._has_exponents = config.choice("scale_fmt", ["float", "ue8m0"], "float") == "ue8m0"
        if self._has_exponents and not self._is_static and not self._keeps_input:
            known.say_coarser(config.describe("scale_fmt"), "the activations' scales are not rounded to powers of two")
        is_per_tensor = config.get("weight_per_tensor", bool, False)
        has_block = "weight_block_size" in config and not is_per_tensor
        self._block = _block_size(config, "weight_block_size") if has_block else None
        self._states_block = is_per_tensor or "weight_block_size" in config.values

    def read(self, layer: LayerTensors, site: Site, rows: int, columns: int) -> Weights:
        name = next((name for name in self._SCALES if name in layer), self._SCALES[0])

        def read_scale(shape: tuple[int, int], why: str) -> Tensor:
            if not self._has_exponents or name not in layer or layer.store[layer.prefix + name].dtype != torch.uint8:
                return layer.read_scale(name, shape, why)
            return _finite(layer, name, powers_of_two(layer.read(name, [torch.uint8], shape, why)))

        block = self._block if self._states_block else self._unstated_block(layer, name, max(rows, columns))
        weights = _read_fp8(layer, read_scale, (rows, columns), block, f"weight_block_size {block}")
        if self._keeps_input:
            return weights
        if not self._is_static:
            return replace(weights, input_block=weights.block[1])
        input_scale = "activation_scale" if "activation_scale" in layer else "input_scale"
        return replace(weights, input_scale=layer.read_scale(input_scale, (), "activation_scheme static").float())

    def _unstated_block(self, layer: LayerTensors, scale: str, size: int) -> tuple[int, int] | None:
        """transformers then means its default, and AutoFP8, whose name for it is `weight_scale`, one scale."""
        if scale == "weight_scale" or scale not in layer:
            return None
        fits = size <= min(self._DEFAULT_BLOCK) or layer.store[layer.prefix + scale].numel() > 1
        return self._DEFAULT_BLOCK if fits else None


def _finite(layer: LayerTensors, name: str, scale: Tensor) -> Tensor:
    if not scale.isfinite().all():
        raise layer.error(name, "gives a scale that is NaN or infinite")
    return scale


class InverseFp8:
    """GPTQModel's, for weights only. It has the same `quant_method` and tensors as `Fp8`, but its scales divide."""

    codes: tuple[str, ...] = ("weight",)

    def __init__(self, config: Section) -> None:
        self._configs = Overrides(config, known.INVERSE_FP8, self._check)

    @staticmethod
    def _check(config: Section) -> None:
        for key in "format", "checkpoint_format", "fmt":
            config.choice(key, [*_E4M3, "fp8"], "fp8")
        for key, value in {"bits": 8, "group_size": -1, "sym": True, "weight_scale_semantics": "inverse"}.items():
            config.choice(key, [value], value)

    def read(self, layer: LayerTensors, site: Site, rows: int, columns: int) -> Weights:
        config = self._configs.of(site)
        default = "block" if "weight_block_size" in config else "row"
        method = config.choice("weight_scale_method", ["tensor", "row", "block"], default)
        block = _block_size(config, "weight_block_size") if method == "block" else (1, 0) if method == "row" else None

        def read_scale(shape: tuple[int, int], why: str) -> Tensor:
            return _finite(layer, "weight_scale_inv", 1 / layer.read_scale("weight_scale_inv", shape, why).float())

        return _read_fp8(layer, read_scale, (rows, columns), block, f"weight_scale_method {method}")


def _fp8_reader(config: Section) -> Reader:
    is_gptqmodels = any(key in config for key in ("method", "weight_scale_method", "weight_scale_semantics"))
    return InverseFp8(config) if is_gptqmodels else Fp8(config)


def _strategy(rounding: Section, supported: list[str]) -> str:
    """Checks what weights and activations have in common. Without a strategy, the group size implies one."""
    known.COMPRESSED_ROUNDING.check(rounding)
    rounding.choice("scale_dtype", [None, "torch.bfloat16", "torch.float16", "torch.float32"])
    implied = (
        "tensor" if "group_size" not in rounding else "group" if _group_size(rounding, "group_size") else "channel"
    )
    strategy: str = rounding.choice("strategy", supported, implied)
    return strategy


class _CompressedGroup:
    """One entry of `config_groups` that has `weights`."""

    def __init__(self, config: Section, default_format: str) -> None:
        self._config, weights = config, config.section("weights")
        self._is_int = weights.choice("type", ["int", "float"], "int") == "int"
        weights.choice("num_bits", [4] if self._is_int else [8], 8)
        weights.choice("dynamic", [False], False)
        formats = ["pack-quantized"] if self._is_int else ["float-quantized", "naive-quantized"]
        config.choice("format", formats, formats[0] if default_format == "mixed-precision" else default_format)
        self._is_symmetric = weights.choice("symmetric", [True, False] if self._is_int else [True], True)
        orders = [True, "group", "dynamic"] if self._is_int else []
        self._has_order = weights.choice("actorder", [False, "weight", "static", *orders], False) in orders
        strategy = _strategy(weights, ["channel", "group"] + ([] if self._is_int else ["tensor", "block"]))
        self._block: tuple[int, int] | None = None
        if strategy == "block":
            self._block = _block_size(weights, "block_structure")
        elif strategy != "tensor":
            self._block = 1, _group_size(weights, "group_size") if strategy == "group" else 0
        size_key = {"block": "block_structure", "group": "group_size"}.get(strategy)
        self._why = f"strategy {strategy}" + (f", {size_key} {weights.values[size_key]}" if size_key else "")

        self._input_block: int | None = None
        self._has_input_scale = False
        if "input_activations" in config:
            inputs = config.section("input_activations")
            inputs.choice("type", ["float"])
            inputs.choice("num_bits", [8], 8)
            inputs.choice("symmetric", [True], True)
            inputs.choice("actorder", [False], False)
            self._has_input_scale = not inputs.choice("dynamic", [True, False], False)
            strategy = _strategy(inputs, ["tensor"] if self._has_input_scale else ["token", "group", "tensor"])
            if not self._has_input_scale:
                self._input_block = _group_size(inputs, "group_size") if strategy == "group" else 0
                if strategy == "tensor":
                    known.say_coarser(inputs.describe("strategy"), known.PER_TOKEN)

    def read(self, layer: LayerTensors, rows: int, columns: int) -> Weights:
        if self._is_int:
            weights = self._read_int4(layer, rows, columns)
        else:
            read_scale = partial(layer.read_scale, "weight_scale")
            weights = _read_fp8(layer, read_scale, (rows, columns), self._block, self._why)
        if self._is_symmetric and "weight_zero_point" in layer and layer.holds_any("weight_zero_point"):
            raise layer.error("weight_zero_point", "holds zero points, which the config (symmetric true) rules out")
        input_scale = layer.read_scale("input_scale", ()).float() if self._has_input_scale else None
        weights = replace(weights, input_block=self._input_block, input_scale=input_scale)
        return compressed.rejoin_groups(weights, self._config)

    def _read_int4(self, layer: LayerTensors, rows: int, columns: int) -> Weights:
        assert self._block is not None
        group_size, why = self._block[1], f"num_bits 4, {self._why}"
        blocks = rows, _groups(columns, group_size)
        codes = split_nibbles(_read_nibbles(layer, "weight_packed", (rows, columns), 1, torch.int32, why))[:, :columns]
        if "weight_shape" in layer:
            shape = layer.read("weight_shape", _WORDS.values(), (2,)).tolist()
            if shape != [rows, columns]:
                raise layer.error("weight_shape", f"is {shape}, but the config calls for {[rows, columns]}")
        zero = None if self._is_symmetric else _unless_symmetric(self._read_zero(layer, blocks, why))
        # The writer starts `weight_g_idx` at -1, and leaves it so where it found no order.
        has_order = (
            (layer.store[layer.prefix + "weight_g_idx"] != -1).any() if "weight_g_idx" in layer else self._has_order
        )
        order = _activation_order(layer, "weight_g_idx", columns, group_size) if has_order else None
        return Weights(codes, layer.read_scale("weight_scale", blocks, why), self._block, zero, order)

    @staticmethod
    def _read_zero(layer: LayerTensors, blocks: tuple[int, int], why: str) -> Tensor:
        name = "weight_zero_point"
        if name not in layer or layer.store[layer.prefix + name].dtype != torch.int8:
            return split_nibbles(_read_nibbles(layer, name, blocks, 0, torch.int32, why))[:, : blocks[0]].T
        zero = (layer.read(name, [torch.int8], blocks, why) + MIDDLE_CODE).view(torch.uint8)  # Older writers pack none.
        if zero.max() > 15:
            raise layer.error(name, "holds a value that needs more than 4 bits")
        return zero


class CompressedTensors:
    codes: tuple[str, ...] = ("weight_packed", "weight")

    def __init__(self, config: Section) -> None:
        formats = ["pack-quantized", "float-quantized", "naive-quantized", "mixed-precision"]
        default_format = config.choice("format", formats)
        known.COMPRESSED.check(config)
        if config.values.get("sparsity_config"):
            config.section("sparsity_config").choice("format", ["dense"])
            known.COMPRESSED_SPARSITY.check(config.section("sparsity_config"))
        groups = config.section("config_groups")
        self._ignored = Targets([config], "ignore")
        self._targets = Targets(map(groups.section, groups.values), "targets")
        self._groups: dict[str, _CompressedGroup] = {}
        for settings in map(groups.section, groups.values):
            known.COMPRESSED_GROUP.check(settings)
            if "weights" in settings:
                self._groups[settings.path] = _CompressedGroup(settings, default_format)
            elif "input_activations" in settings:
                known.say_coarser(settings.describe("input_activations"), known.UNROUNDED)

    def read(self, layer: LayerTensors, site: Site, rows: int, columns: int) -> Weights:
        if self._ignored.find([site.name], site.classes):
            raise layer.error("weight_scale", "belongs to a layer that the config's ignore leaves out")
        if "Linear" not in site.classes:  # The format does not say which way round such a weight lies.
            raise layer.error("weight_scale", f"belongs to a {site.classes[0]}, but the format has only Linear layers")
        if (settings := self._targets.find([site.name, site.model_name], site.classes)) is None:
            raise layer.error(
                "weight_scale", "belongs to a layer that no `targets` of the config's config_groups names"
            )
        if "weights" not in settings:
            raise settings.error("weights", f"the group's layer {site.name} is quantized")
        return self._groups[settings.path].read(layer, rows, columns)


class Saved:
    """What `save_pretrained` writes where compressed-tensors will not do."""

    codes: tuple[str, ...] = ("codes", "format")

    def __init__(self, config: Section) -> None:
        config.choice("version", [saved.VERSION])
        known.SAVED.check(config)

    def read(self, layer: LayerTensors, site: Site, rows: int, columns: int) -> Weights:
        return saved.read(layer, (rows, columns))


_READERS: dict[str, Callable[[Section], Reader]] = {
    "gptq": Gptq,
    "awq": Awq,
    "compressed-tensors": CompressedTensors,
    "fp8": _fp8_reader,
    "fusemm": Saved,
}


def reader_for(config: Section) -> Reader:
    default = "fusemm" if config.says("format", "fusemm") else None
    return _READERS[config.choice(config.spelling("quant_method", "method"), _READERS, default)](config)
