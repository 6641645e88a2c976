"""A checkpoint's settings. Each is followed, known to be harmless, or refused by its file and its key."""

import json
import re
import warnings
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

PER_TOKEN = "each token gets a scale of its own"
UNROUNDED = "these activations are not rounded"
SPARED_LAYERS = "lm_head modules_to_not_convert modules_to_convert modules_in_block_to_quantize ignored_layers"
_OFF = {"act_bits": (16, 32)}
"""Values that, like False, ask for no rounding."""
_T = TypeVar("_T")


@dataclass(frozen=True)
class Section:
    """An object in a JSON file, whose errors name the file and the key."""

    values: dict[str, Any]
    file: Path
    path: str = ""
    origins: dict[str, "Section"] = field(default_factory=dict)
    """For keys that were taken over from another object."""

    @staticmethod
    def of_file(file: Path) -> "Section":
        try:
            values = json.loads(file.read_bytes())
        except ValueError as error:
            raise ValueError(f"{file} is not valid JSON: {error}") from None
        if not isinstance(values, dict):
            raise ValueError(f"{file} does not hold a JSON object")
        return Section(values, file)

    def __contains__(self, key: str) -> bool:
        return self.values.get(key) is not None

    def __or__(self, other: "Section") -> "Section":
        origins = {key: other._origin(key) for key in other.values}
        return Section(self.values | other.values, self.file, self.path, self.origins | origins)

    def _origin(self, key: str) -> "Section":
        return self.origins.get(key, self)

    def describe(self, key: str) -> str:
        return f"{self._origin(key).file}: {self._origin(key).path}{key}"

    def error(self, key: str, problem: str) -> ValueError:
        state = f"is {json.dumps(self.values[key])}" if key in self else "is missing"
        return ValueError(f"{self.describe(key)} {state}, but {problem}")

    def check_agrees(self, key: str, other: "Section", other_key: str) -> None:
        if _folded(self.values[key]) != _folded(other.values[other_key]):
            raise self.error(key, f"{other.describe(other_key)} is {json.dumps(other.values[other_key])}")

    def spelling(self, *keys: str) -> str:
        """One of several names for a setting: the first that is present. The others must agree with it."""
        first, *others = [key for key in keys if key in self] or keys[:1]
        for key in others:
            self.check_agrees(key, self, first)
        return first

    def says(self, key: str, word: str) -> bool:
        return bool(_folded(self.values.get(key)) == word)

    def get(self, key: str, kind: type, default: Any = None) -> Any:
        value = self.values[key] if key in self else default
        if type(value) is not kind:
            raise self.error(key, f"it must be of type {kind.__name__}")
        return value

    def choice(self, key: str, supported: Collection[Any], default: Any = None) -> Any:
        value = _folded(self.values[key] if key in self else default)
        if value not in list(supported):
            raise self.error(key, f"fusemm supports only {', '.join(map(json.dumps, supported))}")
        return value

    def group_size(self, key: str) -> int:
        """0 for whole rows."""
        size: int = self.get(key, int)
        if size <= 0 and size != -1:
            raise self.error(key, "it must be positive, or -1 for whole rows")
        return max(size, 0)

    def block(self, key: str) -> tuple[int, int]:
        match self.values.get(key):
            case [int(height), int(width)] if height > 0 and width > 0:
                return height, width
            case str(text) if sizes := re.fullmatch(r"([1-9]\d*)x([1-9]\d*)", text):
                return int(sizes[1]), int(sizes[2])
        raise self.error(key, "it must be two positive integers")

    def matches(self, key: str, pattern: str, name: str) -> bool:
        """`pattern` is one that stands under `key`."""
        try:
            return re.match(pattern, name) is not None
        except re.error as error:
            raise self.error(key, f"{pattern} is no regular expression: {error}") from None

    def section(self, key: str) -> "Section":
        origin = self._origin(key)
        return Section(self.get(key, dict), origin.file, f"{origin.path}{key}.")

    def sections(self, key: str) -> list["Section"]:
        """The objects in a list."""
        origin, values = self._origin(key), {str(index): value for index, value in enumerate(self.get(key, list, []))}
        listed = Section(values, origin.file, f"{origin.path}{key}.")
        return [listed.section(index) for index in values]


def _folded(value: Any) -> Any:
    return value.lower() if isinstance(value, str) else value


@dataclass(frozen=True)
class Keys:
    """Those that a format's writers give one object in a config. The first two lists are words with spaces between."""

    followed: str
    """The format acts on the value, or refuses it."""
    harmless: str = ""
    """They tell how the weights were found or which kernel ran them, or repeat what the tensors show."""
    only: Mapping[str, list[Any]] = field(default_factory=dict)
    """They are absent, or have one of these values."""
    coarser: Mapping[str, str] = field(default_factory=dict)
    """They ask for a rounding that we leave out. The text says what we do instead."""
    refused: Mapping[str, str] = field(default_factory=dict)
    """Unless they are off. The text says why."""

    def check(self, config: Section) -> None:
        for key, supported in self.only.items():
            config.choice(key, supported, supported[0])
        for key, value in config.values.items():
            if value in (None, {}, []) or key in (*self.followed.split(), *self.harmless.split(), *self.only):
                continue
            if key in self.coarser:
                if value and value not in _OFF.get(key, ()):
                    say_coarser(config.describe(key), self.coarser[key])
            elif key not in self.refused:
                raise config.error(key, "fusemm does not know this setting, which may change what the weights mean")
            elif value:
                raise config.error(key, self.refused[key])


def say_coarser(setting: str, instead: str) -> None:
    warnings.warn(f"{setting} asks for less precision than fusemm gives: {instead}", stacklevel=1)


def deferred(parse: Callable[[], _T]) -> Callable[[], _T]:
    """For the settings of some layers, which the model may not have. They warn now, and raise when they are used."""
    try:
        parsed = parse()
    except ValueError:
        return parse
    return lambda: parsed
