"""Copies of tensors' memory, to put back after a trial call."""

import contextlib
import shutil
import tempfile
from collections.abc import Iterator
from typing import IO

import torch
from torch import Tensor

from ._runtime import wait_for_weights

_MOST_BYTES_IN_MEMORY = 1 << 30
_PIECE_BYTES = 1 << 24

_unsaved: dict["Memory", "Backups"] = {}


def storage_of(tensor: Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)


class HoldsPacked:
    """A module whose `packed` weights change only after `before_write`."""

    packed: Tensor


def before_write(tensor: Tensor) -> None:
    """Packed weights are most of a model and have one writer. It calls this, so they need no copy until then."""
    for memory, backups in list(_unsaved.items()):
        if storage_of(memory.bytes) == storage_of(tensor) and not memory.has_changed():
            del _unsaved[memory]
            backups.save(memory)


class Memory:
    """The elements of all the tensors on one storage. Without a copy, it only notices a change."""

    def __init__(self, tensors: list[Tensor]) -> None:
        self._tensors = [tensor for tensor in tensors if not tensor.is_inference()]
        self.bytes = torch.empty(0, dtype=torch.uint8, device=tensors[0].device).set_(tensors[0].untyped_storage())
        self._pieces = self.bytes.split(_PIECE_BYTES)
        self.was_zero = not any(piece.max() for piece in self._pieces if len(piece))  # As a new KV cache is.
        self._copy: list[Tensor] | tuple[IO[bytes], int] | None = None
        self._checksum: object = None

    @property
    def can_restore(self) -> bool:
        return self.was_zero or self._copy is not None

    def copy_to_host(self) -> None:
        self._copy = [piece.to("cpu", copy=True) for piece in self._pieces]

    def copy_to(self, file: IO[bytes]) -> None:
        start, buffer = file.seek(0, 2), bytearray(min(len(self.bytes), _PIECE_BYTES))
        for piece in self._pieces:
            torch.frombuffer(buffer, dtype=torch.uint8)[: len(piece)].copy_(piece)
            if file.write(memoryview(buffer)[: len(piece)]) != len(piece):
                return  # The disk is full.
        self._copy = file, start

    def watch(self) -> None:
        self._checksum = self._sum()

    def _sum(self) -> object:
        """The sum of the running sums tells where each word lies, too."""
        sums = (_words(piece).cumsum(0) for piece in self._pieces)
        return [(running[-1:].tolist(), running.sum().item()) for running in sums]

    def _old_pieces(self) -> Iterator[Tensor]:
        if not isinstance(self._copy, tuple):
            yield from self._copy or (piece.new_zeros(len(piece)) for piece in self._pieces)
            return
        (file, start), buffer = self._copy, bytearray(min(len(self.bytes), _PIECE_BYTES))
        file.seek(start)
        for piece in self._pieces:
            file.readinto(memoryview(buffer)[: len(piece)])  # type: ignore[attr-defined]
            yield torch.frombuffer(buffer, dtype=torch.uint8)[: len(piece)]

    def has_changed(self) -> bool:
        if not self.can_restore:
            return self._sum() != self._checksum
        pairs = zip(self._pieces, self._old_pieces(), strict=True)
        return not all(torch.equal(_words(piece), _words(old.to(piece.device))) for piece, old in pairs)

    def restore(self) -> None:
        with torch.inference_mode():  # The only mode in which every tensor may be written.
            for piece, old in zip(self._pieces, self._old_pieces(), strict=True):
                piece.copy_(old)
        torch.autograd.graph.increment_version(self._tensors)
        wait_for_weights(self.bytes)


def _words(piece: Tensor) -> Tensor:
    return piece if len(piece) % 8 or not len(piece) else piece.view(torch.int64)


class Backups(contextlib.ExitStack):
    """The first copies stay in the host's memory. The rest go to a file with no name, which no crash leaves behind."""

    def __init__(self) -> None:
        super().__init__()
        self._room = _MOST_BYTES_IN_MEMORY
        self._file: IO[bytes] | None = None

    def save_before_write(self, memory: Memory) -> None:
        memory.watch()
        _unsaved[memory] = self
        self.callback(_unsaved.pop, memory, None)

    def save(self, memory: Memory) -> None:
        if memory.was_zero:
            return
        if len(memory.bytes) <= self._room:
            self._room -= len(memory.bytes)
            memory.copy_to_host()
            return
        with contextlib.suppress(OSError):  # Most tensors are never written, and then no copy is missed.
            self._spill(memory)
        if not memory.can_restore:
            memory.watch()

    def _spill(self, memory: Memory) -> None:
        """It takes at most half of the free space, since others need the disk too."""
        taken = 0 if self._file is None else self._file.seek(0, 2)
        if taken + 2 * len(memory.bytes) <= shutil.disk_usage(tempfile.gettempdir()).free:
            if self._file is None:
                self._file = self.enter_context(tempfile.TemporaryFile(buffering=0))  # noqa: SIM115
            memory.copy_to(self._file)
