"""One reader for each `quant_method`: from a layer's tensors to `Weights`, with no rounding."""

import re
from collections.abc import Callable
from dataclasses import replace
from typing import Protocol

import torch
from torch import Tensor

from . import compressed, saved
from .files import Section
from .tensors import LayerTensors
from .weights import MIDDLE_CODE, Weights, ceil_div, split_nibbles

_WORDS = {"int32": torch.int32, "int16": torch.int16, "int8": torch.int8, "int64": torch.int64}


class Reader(Protocol):
    codes: tuple[str, ...]
    """The names that a quantized layer's codes may have, and others that only such a layer has."""

    def read(self, layer: LayerTensors, name: str, rows: int, columns: int) -> Weights:
        """`name` is the layer's in the checkpoint, which the config's patterns refer to."""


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


def _matches(config: Section, key: str, pattern: object, name: str) -> bool:
    try:
        return re.match(str(pattern), name) is not None
    except re.error as error:
        raise config.error(key, f"{pattern} is no regular expression: {error}") from None


class Gptq:
    codes: tuple[str, ...] = ("qweight",)

    def __init__(self, config: Section) -> None:
        config.choice("bits", [4])
        config.choice("is_marlin_format", [False], False)
        self._format_key = config.spelling("checkpoint_format", "format")
        self._format = config.choice(self._format_key, ["gptq", "gptq_v2"], "gptq")
        self._word = _WORDS[config.choice("pack_dtype", _WORDS, "int32")]
        self._config = config

    def read(self, layer: LayerTensors, name: str, rows: int, columns: int) -> Weights:
        config = self._config_of(name)
        config.choice("bits", [4])
        group_size = _group_size(config, "group_size")
        groups, why = _groups(columns, group_size), f"bits 4, group_size {group_size or -1}"
        codes = split_nibbles(_read_nibbles(layer, "qweight", (columns, rows), 0, self._word, why))[:, :columns]
        zero_words = _read_nibbles(layer, "qzeros", (groups, rows), 1, self._word, why)
        if self._format == "gptq":
            # Version 1 took 1 from each field in one subtraction for the word, so borrows crossed the fields.
            zero_words = zero_words + int("11" * self._word.itemsize, 16)
        zero = _unless_symmetric(split_nibbles(zero_words)[:, :rows].T)
        if zero is not None and config.get("sym", bool, False):
            claim = f"sym true, {self._format_key} {self._format}"
            raise layer.error("qzeros", f"holds zero points other than 8, which the config ({claim}) rules out")
        has_order = "g_idx" in layer or config.get("desc_act", bool, False)
        order = _activation_order(layer, "g_idx", columns, group_size) if has_order else None
        return Weights(codes, layer.read_scale("scales", (groups, rows), why).T, (1, group_size), zero, order)

    def _config_of(self, name: str) -> Section:
        """GPTQModel's `dynamic` overrides settings for the layers that match a pattern."""
        if "dynamic" in self._config:
            overrides = self._config.section("dynamic")
            for key in overrides.values:
                if not key.startswith("-:") and _matches(overrides, key, key.removeprefix("+:"), name):
                    override = overrides.section(key)
                    return replace(override, values=self._config.values | override.values)
        return self._config


class Awq:
    codes: tuple[str, ...] = ("qweight",)
    _FIELD_OF_COLUMN = (0, 4, 1, 5, 2, 6, 3, 7)

    def __init__(self, config: Section) -> None:
        config.choice(config.spelling("bits", "w_bit"), [4])
        config.choice(config.spelling("version", "format", "checkpoint_format"), ["gemm"], "gemm")
        self._group_size = _group_size(config, config.spelling("group_size", "q_group_size"))

    def read(self, layer: LayerTensors, name: str, rows: int, columns: int) -> Weights:
        groups, why = _groups(columns, self._group_size), f"bits 4, group_size {self._group_size or -1}"

        def fields(key: str, count: int) -> Tensor:
            interleaved = split_nibbles(_read_nibbles(layer, key, (count, rows), 1, torch.int32, why))
            return interleaved.reshape(count, -1, 8)[:, :, self._FIELD_OF_COLUMN].flatten(1)[:, :rows].T

        codes, zero = fields("qweight", columns), _unless_symmetric(fields("qzeros", groups))
        return Weights(codes, layer.read_scale("scales", (groups, rows), why).T, (1, self._group_size), zero)


def _block_size(config: Section, key: str) -> tuple[int, int]:
    match config.values.get(key):
        case [int(height), int(width)] if height > 0 and width > 0:
            return height, width
    raise config.error(key, "it must be two positive integers")


def _read_fp8(
    layer: LayerTensors, scale_name: str, shape: tuple[int, int], block: tuple[int, int] | None, why: str
) -> Weights:
    """Without a block the tensor has one scale. Each row gets a copy, so that the layer can merge with others."""
    codes = layer.read("weight", [torch.float8_e4m3fn], shape, why)
    if block is None:
        return Weights(codes, layer.read_scale(scale_name, (1, 1), why).repeat(shape[0], 1), (1, 0))
    blocks = ceil_div(shape[0], block[0]), _groups(shape[1], block[1])
    return Weights(codes, layer.read_scale(scale_name, blocks, why), block)


class Fp8:
    """DeepSeek's and Qwen's blocks, and the older form with one scale for a tensor."""

    codes: tuple[str, ...] = ("weight",)

    def __init__(self, config: Section) -> None:
        config.choice("fmt", ["e4m3"], "e4m3")
        self._is_static = config.choice("activation_scheme", ["dynamic", "static"], "dynamic") == "static"
        self._block = _block_size(config, "weight_block_size") if "weight_block_size" in config else None

    def read(self, layer: LayerTensors, name: str, rows: int, columns: int) -> Weights:
        scale = "weight_scale" if "weight_scale" in layer else "weight_scale_inv"
        weights = _read_fp8(layer, scale, (rows, columns), self._block, f"weight_block_size {self._block}")
        if not self._is_static:
            return replace(weights, input_block=weights.block[1])
        input_scale = "activation_scale" if "activation_scale" in layer else "input_scale"
        return replace(weights, input_scale=layer.read_scale(input_scale, (), "activation_scheme static").float())


class _CompressedGroup:
    """One entry of `config_groups`."""

    def __init__(self, config: Section, default_format: object) -> None:
        self.config = config
        weights = config.section("weights")
        self._is_int = weights.choice("type", ["int", "float"], "int") == "int"
        weights.choice("num_bits", [4] if self._is_int else [8])
        formats = ["pack-quantized"] if self._is_int else ["float-quantized", "naive-quantized"]
        config.choice("format", formats, default_format)
        self._is_symmetric = weights.choice("symmetric", [True, False] if self._is_int else [True], True)
        self._has_order = weights.values.get("actorder") in ("group", "dynamic", True)
        strategy = weights.choice("strategy", ["channel", "group"] + ([] if self._is_int else ["tensor", "block"]))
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
            inputs.choice("num_bits", [8])
            self._has_input_scale = not inputs.choice("dynamic", [True, False], False)
            strategy = inputs.choice("strategy", ["tensor"] if self._has_input_scale else ["token", "group", "tensor"])
            if not self._has_input_scale:
                self._input_block = _group_size(inputs, "group_size") if strategy == "group" else 0

    def read(self, layer: LayerTensors, rows: int, columns: int) -> Weights:
        if self._is_int:
            weights = self._read_int4(layer, rows, columns)
        else:
            weights = _read_fp8(layer, "weight_scale", (rows, columns), self._block, self._why)
        input_scale = layer.read_scale("input_scale", ()).float() if self._has_input_scale else None
        weights = replace(weights, input_block=self._input_block, input_scale=input_scale)
        return compressed.rejoin_groups(weights, self.config)

    def _read_int4(self, layer: LayerTensors, rows: int, columns: int) -> Weights:
        assert self._block is not None
        group_size, why = self._block[1], f"num_bits 4, {self._why}"
        blocks = rows, _groups(columns, group_size)
        codes = split_nibbles(_read_nibbles(layer, "weight_packed", (rows, columns), 1, torch.int32, why))[:, :columns]
        if "weight_shape" in layer:
            shape = layer.read("weight_shape", _WORDS.values(), (2,)).tolist()
            if shape != [rows, columns]:
                raise layer.error("weight_shape", f"is {shape}, but the config calls for {[rows, columns]}")
        zero = None
        if not self._is_symmetric:
            words = _read_nibbles(layer, "weight_zero_point", blocks, 0, torch.int32, why)
            zero = _unless_symmetric(split_nibbles(words)[:, :rows].T)
        elif "weight_zero_point" in layer and layer.store[layer.prefix + "weight_zero_point"].any():
            raise layer.error("weight_zero_point", "holds zero points, which the config (symmetric true) rules out")
        has_order = self._has_order or "weight_g_idx" in layer
        order = _activation_order(layer, "weight_g_idx", columns, group_size) if has_order else None
        return Weights(codes, layer.read_scale("weight_scale", blocks, why), self._block, zero, order)


class CompressedTensors:
    codes: tuple[str, ...] = ("weight_packed", "weight")

    def __init__(self, config: Section) -> None:
        if config.values.get("transform_config"):
            raise config.error("transform_config", "fusemm applies no transforms to activations")
        if config.values.get("sparsity_config"):
            config.section("sparsity_config").choice("format", ["dense"])
        config.choice("format", ["pack-quantized", "float-quantized", "naive-quantized", "mixed-precision"])
        groups = config.section("config_groups")
        self._groups = [_CompressedGroup(groups.section(key), config.values["format"]) for key in groups.values]

    def read(self, layer: LayerTensors, name: str, rows: int, columns: int) -> Weights:
        # The format's precedence: a layer's name, then a pattern, then its class.
        tests: list[Callable[[Section, str], bool]] = [
            lambda _, target: target == name,
            lambda config, target: target.startswith("re:") and _matches(config, "targets", target[3:], name),
            lambda _, target: target.isidentifier() and target[0].isupper(),
        ]
        for test in tests:
            for group in self._groups:
                if any(test(group.config, str(target)) for target in group.config.get("targets", list)):
                    return group.read(layer, rows, columns)
        raise layer.error("weight_scale", "belongs to a layer that no `targets` of the config's config_groups names")


class Saved:
    """What `save_pretrained` writes where compressed-tensors will not do."""

    codes: tuple[str, ...] = ("codes", "format")

    def __init__(self, config: Section) -> None:
        config.choice("version", [saved.VERSION])

    def read(self, layer: LayerTensors, name: str, rows: int, columns: int) -> Weights:
        return saved.read(layer, (rows, columns))


_READERS: dict[str, Callable[[Section], Reader]] = {
    "gptq": Gptq,
    "awq": Awq,
    "compressed-tensors": CompressedTensors,
    "fp8": Fp8,
    "fusemm": Saved,
}


def reader_for(config: Section) -> Reader:
    is_ours = config.values.get("format") == saved.CONFIG["format"]
    return _READERS[config.choice("quant_method", _READERS, "fusemm" if is_ours else None)](config)
