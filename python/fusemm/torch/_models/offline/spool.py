"""Keeps quantized layers on disk, since the folder's format can be chosen only once all are known."""

from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor

from ..._tensors.slicing import LinearParams
from ..._tensors.stored import read_state, write_state
from ..saving.shards import write_tensors


class Spool:
    """Each layer is a file in `folder`, in its state dict form."""

    def __init__(self, folder: Path, device: torch.device) -> None:
        self._folder, self._device = folder, device
        self.shapes: dict[str, torch.Size] = {}

    def put(self, layers: dict[str, LinearParams]) -> None:
        for name, params in layers.items():
            self.shapes[name] = params.weight.shape
            write_tensors({f"{name}.{key}": tensor for key, tensor in write_state(params).items()}, self._file(name))

    def state(self, name: str) -> dict[str, Tensor]:
        return load_file(self._file(name))

    def params(self, name: str) -> LinearParams:
        return read_state(self.state(name), f"{name}.", tuple(self.shapes[name]), self._device)

    def drop(self, name: str) -> None:
        self._file(name).unlink()

    def _file(self, name: str) -> Path:
        return self._folder / f"{name}.layer"
