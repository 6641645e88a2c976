"""Writes tensors to safetensors files as they come, in transformers' layout."""

import json
from collections.abc import Mapping
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from ..loading.files import INDEX


def write_tensors(tensors: dict[str, Tensor], file: Path) -> None:
    file.touch()
    mode = file.stat().st_mode  # safetensors lets only the owner read, and a server may run as another user.
    try:
        save_file(tensors, file, metadata={"format": "pt"})
    except SafetensorError as error:  # Such as a full disk.
        raise OSError(f"cannot write {file}: {error}") from error
    file.chmod(mode)


class Shards:
    """It holds up to `limit` bytes, or one tensor if that is larger."""

    def __init__(self, folder: Path, limit: int) -> None:
        self._folder, self._limit = folder, limit
        self._held: dict[str, Tensor] = {}
        self._held_bytes = self._total_bytes = 0
        self._written: dict[Path, list[str]] = {}

    def add(self, tensors: Mapping[str, Tensor]) -> None:
        for key, tensor in tensors.items():
            if self._held_bytes + tensor.nbytes > self._limit:
                self._flush()
            self._held[key] = tensor.cpu().contiguous()
            self._held_bytes += tensor.nbytes
            if self._held_bytes >= self._limit:  # Before the caller makes the next.
                self._flush()

    def finish(self) -> list[Path]:
        """Gives the files their names, which tell how many there are."""
        self._flush()
        count = len(self._written)
        ends = [f"-{number + 1:05}-of-{count:05}" for number in range(count)] if count > 1 else [""]
        files, places = [], dict[str, str]()
        for end, (file, keys) in zip(ends, self._written.items(), strict=True):
            files.append(file.rename(self._folder / f"model{end}.safetensors"))
            places |= dict.fromkeys(keys, files[-1].name)
        if count > 1:
            index = {"metadata": {"total_size": self._total_bytes}, "weight_map": places}
            (self._folder / INDEX).write_text(json.dumps(index, indent=2, sort_keys=True) + "\n")
        return files

    def _flush(self) -> None:
        if self._held:
            file = self._folder / f"{len(self._written)}.part"
            write_tensors(self._held, file)
            self._written[file] = list(self._held)
            self._total_bytes += self._held_bytes
            self._held, self._held_bytes = {}, 0
