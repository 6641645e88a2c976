"""Finds a checkpoint's quantization settings, and those of each layer."""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from itertools import product

from . import known
from .files import Checkpoint, Section

_SIDE_FILES = {"quantize_config.json": "gptq", "quant_config.json": "awq"}
"""AutoGPTQ's and AutoAWQ's own, with the method that they may leave unsaid. GPTQModel writes the first."""


def quantization_of(checkpoint: Checkpoint) -> Section | None:
    """The settings in config.json, and those that only a tool's own file has."""
    top = checkpoint.config
    configs = [top, top.section("text_config")] if "text_config" in top else [top]
    places = product(configs, ("quantization_config", "compression_config"))
    found = next((config.section(key) for config, key in places if key in config), None)
    if found is not None and not any(found.says("quant_method", method) for method in ("gptq", "awq", "fp8")):
        return found  # Its writer has no file of its own, so any that lies here is left from another model.
    for name, method in _SIDE_FILES.items():
        if (file := checkpoint.folder / name).exists():
            side = Section.of_file(file)
            if found is None:
                found = replace(side, values={"quant_method": side.values.get("method", method)}) | side
            else:
                found = _joined(found, side)
    # A model of which only a part was quantized has our layers, and a config that does not say so.
    keys = checkpoint.unread_keys() if found is None else []
    if any(key.endswith(".codes") and key.removesuffix("codes") + "format" in checkpoint for key in keys):
        return Section({"quant_method": "fusemm", "version": 1}, top.file)
    return found


def _joined(config: Section, side: Section) -> Section:
    for key in sorted(known.COPIES_AGREE):
        if key in config and key in side:
            side.check_agrees(key, config, key)
    # The order of `dynamic` counts, and transformers sorts its copy.
    taken = {
        key: value for key, value in side.values.items() if key in side and (key not in config or key == "dynamic")
    }
    return config | replace(side, values=taken)


@dataclass(frozen=True)
class Site:
    """What a config's patterns know of a layer."""

    name: str
    """In the checkpoint."""
    model_name: str
    """In transformers' present class."""
    classes: tuple[str, ...]


def _matches(config: Section, key: str, pattern: object, name: str) -> bool:
    try:
        return re.match(str(pattern), name) is not None
    except re.error as error:
        raise config.error(key, f"{pattern} is no regular expression: {error}") from None


class Overrides:
    """GPTQModel's `dynamic` gives other settings to the layers that match a pattern. The first match counts."""

    def __init__(self, config: Section, keys: known.Keys, check: Callable[[Section], None]) -> None:
        self._config = config
        self._patterns = config.section("dynamic") if "dynamic" in config else replace(config, values={})
        # "-:" names layers that stay unquantized, which their tensors show.
        self._overrides = {key: self._patterns.section(key) for key in self._patterns.values if key[:2] != "-:"}
        for settings in config, *self._overrides.values():
            check(config | settings)
            keys.check(settings)

    def of(self, site: Site) -> Section:
        for name, (pattern, override) in product((site.name, site.model_name), self._overrides.items()):
            if _matches(self._patterns, pattern, pattern.removeprefix("+:"), name):
                return self._config | override
        return self._config


class Targets:
    """compressed-tensors' lists of layers, each under `key` of one of the objects. A target is its last object's."""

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
                if _matches(self._owners[pattern], self._key, pattern.removeprefix("re:"), name):
                    return self._owners[pattern]
        return next((self._owners[kind] for kind in sorted(classes) if kind in self._owners), None)
