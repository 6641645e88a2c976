"""Compiling ahead of time, for a range of token counts."""

import bisect
import itertools
from collections.abc import Callable, Iterable, Sequence

from tqdm.auto import tqdm

from . import _core

AddGraph = Callable[[_core.Graph, _core.Options], object]

_FEW_COUNTS = 64  # So many are all tried.
_FEW_TOKENS = 16  # Up to here any count may have kernels of its own.


def counts_of(tokens: int | Iterable[int]) -> Sequence[int]:
    is_number = isinstance(tokens, int) or not isinstance(tokens, Iterable)
    given = [tokens] if is_number else list(tokens)  # type: ignore[arg-type]
    counts = set()
    for count in given:
        if not isinstance(count, int):
            raise TypeError(f"warm_up: tokens must be an integer or hold integers, not {type(count).__name__}")
        if count < 0:
            raise ValueError(f"warm_up: tokens has the negative count {count}")
        counts.add(count)
    return range(1, max(counts) + 1) if is_number else sorted(counts)


def _landmarks(largest: int) -> Iterable[int]:
    """Buckets of token counts end at powers of two, and within one a kernel may depend on what divides the count."""
    yield from range(_FEW_TOKENS + 1)
    for power in range(_FEW_TOKENS.bit_length(), largest.bit_length() + 1):
        end = 1 << power
        yield from (end // 2 + 1, end // 2 + 2, end // 2 + 4, end - 4, end - 2, end - 1, end)


def samples_of(counts: Sequence[int]) -> list[int]:
    """The positions of the counts to start from."""
    if len(counts) <= _FEW_COUNTS:
        return list(range(len(counts)))
    last = len(counts) - 1
    return sorted({last, *(min(bisect.bisect_left(counts, m), last) for m in _landmarks(counts[-1]))})


class _Survey:
    """Plans at some of the counts, and gathers the kernels. Counts go by their position."""

    def __init__(self, add_graphs: Callable[[int, AddGraph], None], counts: Sequence[int]) -> None:
        self.kernels = _core.KernelSet()
        self._add_graphs = add_graphs
        self._counts = counts
        self._found: dict[int, set[int]] = {}

    def explore(self, progress: bool) -> None:
        samples = samples_of(self._counts)
        stretches = list(itertools.pairwise(samples[:1] + samples))
        for low, high in tqdm(stretches, desc="fusemm: planning", unit="count", leave=False, disable=not progress):
            self._between(low, high)

    def known(self) -> set[int]:
        return set().union(*self._found.values())

    def at(self, position: int) -> set[int]:
        if position not in self._found:
            found = self._found[position] = set()
            self._add_graphs(self._counts[position], lambda *program: found.update(self.kernels.add(*program)))
        return self._found[position]

    def _between(self, low: int, high: int) -> None:
        """Where two counts differ in their kernels, a third kind may lie between them."""
        if self.at(low) == self.at(high) or high - low < 2:
            return
        known = self.known()
        middle = (low + high) // 2
        if self.at(middle) in (self.at(low), self.at(high)) or not self.at(middle) <= known:
            self._between(low, middle)
            self._between(middle, high)


def compile_ahead(add_graphs: Callable[[int, AddGraph], None], tokens: int | Iterable[int], progress: bool) -> None:
    """Fills the kernel cache. `add_graphs(m, add)` calls `add(graph, options)` for each program of m tokens."""
    survey = _Survey(add_graphs, counts_of(tokens))
    survey.explore(progress)
    compile_kernels(survey.kernels, progress)


def compile_kernels(kernels: _core.KernelSet, progress: bool) -> None:
    with tqdm(total=0, desc="fusemm: compiling", unit="kernel", disable=not progress) as bar:

        def report(done: int, total: int) -> None:
            bar.total = total
            bar.update(done - bar.n)

        kernels.compile(report)
