"""A checkpoint's folder: its JSON files, and its tensors in one safetensors file or several."""

import json
import os
import warnings
from collections.abc import Callable, Collection
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any

import huggingface_hub
import safetensors
from torch import Tensor

_INDEX = "model.safetensors.index.json"
_SINGLE = "model.safetensors"


@dataclass(frozen=True)
class Section:
    """An object in a JSON file, whose errors name the file and the key."""

    values: dict[str, Any]
    file: Path
    path: str = ""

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

    def error(self, key: str, problem: str) -> ValueError:
        state = f"is {json.dumps(self.values[key])}" if key in self else "is missing"
        return ValueError(f"{self.file}: {self.path}{key} {state}, but {problem}")

    def spelling(self, *keys: str) -> str:
        """The first of several names for one setting that is present."""
        return next((key for key in keys if key in self), keys[0])

    def get(self, key: str, kind: type, default: Any = None) -> Any:
        value = self.values[key] if key in self else default
        if type(value) is not kind:
            raise self.error(key, f"it must be of type {kind.__name__}")
        return value

    def choice(self, key: str, supported: Collection[Any], default: Any = None) -> Any:
        value = self.values[key] if key in self else default
        value = value.lower() if isinstance(value, str) else value
        if value not in list(supported):
            raise self.error(key, f"fusemm supports only {', '.join(map(json.dumps, supported))}")
        return value

    def section(self, key: str) -> "Section":
        return Section(self.get(key, dict), self.file, f"{self.path}{key}.")


class Checkpoint:
    def __init__(self, name: str | os.PathLike[str], revision: str | None) -> None:
        self.name, self.folder = os.fspath(name), Path(name).expanduser()
        if not self.folder.is_dir():
            self.folder = _download(self.name, revision)
        self.config = Section.of_file(self.folder / "config.json")
        self._listing = self.folder
        self._files: dict[str, tuple[Path, str]] = {}
        self._read: set[str] = set()
        if _is_sharded(self.folder):
            self._open_shards()
        else:
            self._open_unlisted()

    def __contains__(self, key: str) -> bool:
        return key in self._files

    def __getitem__(self, key: str) -> Tensor:
        file, stored_key = self._files[key]
        self._read.add(key)
        with safetensors.safe_open(file, framework="pt") as tensors:
            tensor: Tensor = tensors.get_tensor(stored_key)
        return tensor

    def describe(self, key: str) -> str:
        file, stored_key = self._files.get(key, (self._listing, key))
        return f"{file}: the tensor {stored_key}"

    def stored_key(self, key: str) -> str:
        return self._files[key][1]

    def first_key(self, prefix: str) -> str | None:
        return next((key for key in self._files if key.startswith(prefix)), None)

    def unread_keys(self) -> list[str]:
        return [key for key in self._files if key not in self._read]

    def rename(self, new_key: Callable[[str], str]) -> None:
        self._files = {new_key(key): place for key, place in sorted(self._files.items())}

    def quantization(self) -> Section | None:
        configs = [self.config, self.config.section("text_config")] if "text_config" in self.config else [self.config]
        for config, key in product(configs, ("quantization_config", "compression_config")):
            if key in config:
                return config.section(key)
        # AutoGPTQ and AutoAWQ also write files of their own, which leave the method unsaid.
        for name, method in (("quantize_config.json", "gptq"), ("quant_config.json", "awq")):
            if (file := self.folder / name).exists():
                return Section({"quant_method": method} | Section.of_file(file).values, file)
        # A model of which only a part was quantized has our layers, and a config that does not say so.
        if any(key.endswith(".codes") and key.removesuffix("codes") + "format" in self for key in self._files):
            return Section({"quant_method": "fusemm", "version": 1}, self.config.file)
        return None

    def _open_shards(self) -> None:
        self._listing = self.folder / _INDEX
        shards: dict[str, set[str]] = {}
        for key, name in _weight_map(self._listing).items():
            file = self.folder / name
            if name not in shards:
                if not file.is_file():
                    raise FileNotFoundError(f"{file} is missing, but {_INDEX} says that it holds the tensor {key}")
                shards[name] = set(_keys_in(file))
            if key not in shards[name]:
                raise ValueError(f"{file}: the tensor {key} is missing, but {_INDEX} says that it is there")
            self._files[key] = file, key
        if _SINGLE not in shards and (single := self.folder / _SINGLE).exists():
            warnings.warn(f"{single} is ignored for the shards of {_INDEX}. Remove the older of them", stacklevel=4)

    def _open_unlisted(self) -> None:
        single = self.folder / _SINGLE
        # macOS puts a hidden "._" file beside each that it copies.
        files = [single] if single.exists() else sorted(self.folder.glob("[!.]*.safetensors"))
        if not files:
            raise FileNotFoundError(f"{single} is missing. fusemm reads only safetensors, never pickles such as *.bin")
        self._listing = files[0] if len(files) == 1 else self.folder
        for file in files:
            for key in _keys_in(file):
                if key in self._files:
                    raise ValueError(f"{self.describe(key)} is also in {file.name}, and no {_INDEX} chooses one")
                self._files[key] = file, key


def _weight_map(index: Path) -> dict[str, str]:
    shards = Section.of_file(index).section("weight_map")
    for key in shards.values:
        if Path(name := shards.get(key, str)).name != name or not name.endswith(".safetensors"):
            raise shards.error(key, "a shard must be a .safetensors file beside the index")
    return shards.values


def _is_sharded(folder: Path) -> bool:
    """Saving one file over shards removes them, but leaves their index."""
    if not (folder / _INDEX).exists():
        return False
    return not (folder / _SINGLE).exists() or _has_a_shard(folder)


def _has_a_shard(folder: Path) -> bool:
    return any((folder / name).exists() for name in set(_weight_map(folder / _INDEX).values()))


def _keys_in(file: Path) -> list[str]:
    try:
        with safetensors.safe_open(file, framework="pt") as tensors:
            return list(tensors.keys())
    except safetensors.SafetensorError as error:
        raise ValueError(f"{file} is not a whole safetensors file: {error}") from None


def _download(name: str, revision: str | None) -> Path:
    """Only the files that are read: a repository may hold the same weights in several forms."""

    def fetch(patterns: list[str]) -> Path:
        return Path(huggingface_hub.snapshot_download(name, revision=revision, allow_patterns=patterns))

    try:
        folder = fetch(["*config.json", _INDEX])
    except (OSError, ValueError) as error:
        raise FileNotFoundError(f"{name} is not a folder, and the hub did not give such a model: {error}") from error
    if (folder / _INDEX).exists():
        folder = fetch(sorted(set(_weight_map(folder / _INDEX).values())))
        if _has_a_shard(folder):
            return folder
    return fetch([_SINGLE, "gptq_model*.safetensors"])
