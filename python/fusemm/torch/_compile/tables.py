"""Tables that are not packed, whose present values a call writes into its program, since the decoders need them."""

from collections.abc import Iterator, Sequence
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from ... import _core
from ..._core import Value
from .._runtime import Trace, dispatcher, is_capturing
from .region import Facts, Region, bytes_of

_MOST_TABLES = 16
"""For a region. Each has its own kernels, so a table that keeps changing is better read where it lies."""
_CHANGED = "fusemm: a table of 4-bit codes has changed since this CUDA graph was captured; capture it again"


def _compare(trace: Trace, table: Tensor, expected: Sequence[int]) -> list[Value]:
    trace.has_matmul = False
    are_equal = _core.binary("equal", trace.input(table), trace.graph.constant("u8", table.shape, bytes(expected)))
    return [_core.reduce("and", are_equal, [0])]


_is_unchanged = dispatcher(_compare)


class Tables:
    """Those of one region."""

    def __init__(self, region: Region) -> None:
        self._region = region
        self._known: set[tuple[int, ...]] = set()
        self._last: WeakKeyDictionary[torch.UntypedStorage, dict[object, tuple[int, ...]]] = WeakKeyDictionary()

    def facts(self, tensors: Sequence[Tensor]) -> Facts:
        """`tensors` are the region's last ones."""
        return tuple(self._facts(tensors)) if self._region.tables else ()

    def _facts(self, tensors: Sequence[Tensor]) -> Iterator[tuple[str, tuple[int, ...]]]:
        parameters = self._region.parameters[: len(self._region.parameters) - len(self._region.sizes)]
        for node, tensor in zip(reversed(parameters), reversed(tensors), strict=False):
            if node in self._region.tables and not tensor.requires_grad and (values := self._values(tensor)):
                yield node.name, values

    def _values(self, table: Tensor) -> tuple[int, ...] | None:
        """A capture cannot read them, so it takes those of the call before, and each replay compares."""
        last = self._last.setdefault(table.untyped_storage(), {})
        view, version = (table.storage_offset(), table.shape, table.stride()), table.is_inference() or table._version
        if table.is_cuda and is_capturing():
            if values := last.get((view, version)):
                torch._assert_async(_is_unchanged(bytes_of(table), values)[0], _CHANGED)
            return values
        values = tuple(bytes_of(table).tolist())
        if values not in self._known and len(self._known) >= _MOST_TABLES:
            last.clear()
            return None
        self._known.add(values)
        if len(last) >= _MOST_TABLES:
            last.clear()
        last[view, version] = values
        return values
