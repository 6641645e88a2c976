"""A checkpoint's folder: its JSON files, and its tensors in one safetensors file or several."""

import json
import os
import warnings
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

import safetensors
import torch
from torch import Tensor
from transformers.core_model_loading import dot_natural_key

from ...._formats.config import Section
from ..._tensors.stored import LayerTensors, aligned, powers_of_two

INDEX = "model.safetensors.index.json"
_SINGLE = "model.safetensors"
_NAMED = "transformers_weights"


class Checkpoint(Mapping[str, Tensor]):
    def __init__(self, folder: Path, variant: str | None = None) -> None:
        self.folder = folder
        self.config = Section.of_file(folder / "config.json")
        self._listing = self.folder
        self._files: dict[str, tuple[Path, str]] = {}
        self._read: set[str] = set()
        named = _named_weights(self.config)
        if named and not (self.folder / named).is_file():
            raise self.config.error(_NAMED, "the folder has no such file")
        if variant and not named:
            named = index_of(variant) if (folder / index_of(variant)).exists() else f"model.{variant}.safetensors"
            if not (folder / named).exists():
                raise FileNotFoundError(f"{folder / named} is missing, but variant={variant!r} calls for it")
        if named.endswith(".json") or (not named and _is_sharded(self.folder)):
            self._open_shards(named or INDEX)
        else:
            self._open_unlisted(named or _SINGLE)

    def __contains__(self, key: object) -> bool:
        return key in self._files

    def __getitem__(self, key: str) -> Tensor:
        self._read.add(key)
        return _tensor_at(*self._files[key])

    def __iter__(self) -> Iterator[str]:
        return iter(self._files)

    def __len__(self) -> int:
        return len(self._files)

    def tensors(self, prefix: str = "", device: torch.device | str = "cpu") -> LayerTensors:
        return LayerTensors(self, prefix, device, self.describe)

    def files(self) -> list[Path]:
        return sorted({file for file, _ in self._files.values()})

    def has_one_byte(self, key: str) -> bool:
        """Of each element. The tensor does not count as read."""
        file, stored_key = self._files[key]
        with _opened(file) as tensors:
            return bool(tensors.get_slice(stored_key).get_dtype().startswith(("F8", "I8", "U8")))

    def describe(self, key: str) -> str:
        file, stored_key = self._files.get(key, (self._listing, key))
        return f"{file}: the tensor {stored_key}"

    def stored_key(self, key: str) -> str:
        return self._files[key][1]

    def unread_keys(self) -> list[str]:
        return [key for key in self._files if key not in self._read]

    def rename(self, new_key: Callable[[str], str]) -> None:
        stored, self._files = self._files, {}
        for key, place in sorted(stored.items(), key=lambda item: dot_natural_key(item[0])):
            if (renamed := new_key(key)) in self and not torch.equal(self[renamed], _tensor_at(*place)):
                raise ValueError(f"{self.describe(renamed)} and {key} differ, but are both the model's {renamed}")
            self._files[renamed] = place

    def _open_shards(self, index: str) -> None:
        self._listing = self.folder / index
        shards: dict[str, set[str]] = {}
        for key, name in _weight_map(self._listing).items():
            file = self.folder / name
            if name not in shards:
                if not file.is_file():
                    raise FileNotFoundError(f"{file} is missing, but {index} says that it holds the tensor {key}")
                shards[name] = set(_keys_in(file))
            if key not in shards[name]:
                raise ValueError(f"{file}: the tensor {key} is missing, but {index} says that it is there")
            self._files[key] = file, key
        for name, keys in shards.items():  # Like transformers, we take what a shard holds beyond the index.
            self._files |= {key: (self.folder / name, key) for key in sorted(keys) if key not in self}
        if index == INDEX and _SINGLE not in shards and (single := self.folder / _SINGLE).exists():
            warnings.warn(f"{single} is ignored for the shards of {INDEX}. Remove the older of them", stacklevel=4)

    def _open_unlisted(self, name: str) -> None:
        single = self.folder / name
        # macOS puts a hidden "._" file beside each that it copies, and a killed save may leave links to nothing.
        files = [single] if single.exists() else sorted(filter(Path.exists, self.folder.glob("[!.]*.safetensors")))
        if not files:
            refuse_gguf(next(self.folder.glob("*.gguf"), None))
            raise FileNotFoundError(f"{single} is missing. fusemm reads only safetensors, never pickles such as *.bin")
        self._listing = files[0] if len(files) == 1 else self.folder
        for file in files:
            for key in _keys_in(file):
                if key in self._files:
                    raise ValueError(f"{self.describe(key)} is also in {file.name}, and no {INDEX} chooses one")
                self._files[key] = file, key


def index_of(variant: str) -> str:
    return f"model.safetensors.index.{variant}.json"


def refuse_gguf(file: str | Path | None) -> None:
    if file is not None:
        raise ValueError(
            f"{file} is in the GGUF format, which fusemm does not read. Load the safetensors checkpoint that it was "
            "made from, or a GPTQ, AWQ or compressed-tensors one"
        )


def _named_weights(config: Section) -> str:
    """A config may name the file or the index to read, which then counts in the place of the usual one."""
    name: str = config.get(_NAMED, str, "")
    if name and (Path(name).name != name or not name.endswith((".safetensors", ".safetensors.index.json"))):
        raise config.error(_NAMED, "it must name a .safetensors file, or an index of such, beside the config")
    return name


def _weight_map(index: Path) -> dict[str, str]:
    shards = Section.of_file(index).section("weight_map")
    for key in shards.values:
        if Path(name := shards.get(key, str)).name != name or not name.endswith(".safetensors"):
            raise shards.error(key, "a shard must be a .safetensors file beside the index")
    return shards.values


def _is_sharded(folder: Path) -> bool:
    """Saving one file over shards removes them, but leaves their index."""
    return (folder / INDEX).exists() and (not (folder / _SINGLE).exists() or _has_a_shard(folder))


def _has_a_shard(folder: Path) -> bool:
    return any((folder / name).exists() for name in set(_weight_map(folder / INDEX).values()))


def _opened(file: Path) -> safetensors.safe_open:
    try:
        return safetensors.safe_open(file, framework="pt")
    except RuntimeError:  # Linux refuses PyTorch's map of a file that is larger than the memory.
        return safetensors.safe_open(file, framework="pt", backend="pread")


def _keys_in(file: Path) -> list[str]:
    try:
        with _opened(file) as tensors:
            return list(tensors.keys())
    except safetensors.SafetensorError as error:
        raise ValueError(f"{file} is not a whole safetensors file: {error}") from None


def _tensor_at(file: Path, key: str) -> Tensor:
    with _opened(file) as tensors:
        is_exponent = tensors.get_slice(key).get_dtype() == "F8_E8M0"
        return powers_of_two(_bytes_at(file, key)) if is_exponent else aligned(tensors.get_tensor(key))


def _bytes_at(file: Path, key: str) -> Tensor:
    """safetensors gives a tensor only in its own type, and PyTorch 2.6 has none for E8M0."""
    with file.open("rb") as stream:
        entry = json.loads(stream.read(int.from_bytes(stream.read(8), "little")))[key]
        start, stop = entry["data_offsets"]
        stream.seek(start, os.SEEK_CUR)
        return torch.frombuffer(bytearray(stream.read(stop - start)), dtype=torch.uint8).view(entry["shape"])
