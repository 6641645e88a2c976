"""Compiling ahead of time, for a range of token counts."""

from collections.abc import Callable, Iterable

from tqdm.auto import tqdm

from .. import _core
from ._runtime import Trace, on_device, recording

_ALL_UP_TO = 16  # So few tokens have kernels of their own, each count perhaps a different one.


class _Survey:
    """Finds the graphs that, between them, need every kernel."""

    def __init__(self, step: Callable[[int], object]) -> None:
        self._step = step
        self._by_graph: dict[str, frozenset[int]] = {}
        self._by_count: dict[int, frozenset[int]] = {}
        self._seen: set[int] = set()
        self.needed: list[Trace] = []

    def kernels_at(self, tokens: int) -> frozenset[int]:
        if tokens not in self._by_count:
            with recording() as traces:
                self._step(tokens)
            self._by_graph.clear()
            self._by_count[tokens] = frozenset().union(*map(self._kernels_of, traces))
        return self._by_count[tokens]

    def _kernels_of(self, trace: Trace) -> frozenset[int]:
        key = f"{trace.device} {trace.settings} {trace.graph.parameter_strides} {trace.graph}"
        if key not in self._by_graph:
            with on_device(trace.device):
                self._by_graph[key] = frozenset(_core.kernels_of(trace.graph, trace.options()))
            if not self._by_graph[key] <= self._seen:
                self._seen |= self._by_graph[key]
                self.needed.append(trace)
        return self._by_graph[key]


def warm_up(step: Callable[[int], object], tokens: int | Iterable[int], *, progress: bool = True) -> None:
    """Compiles, in parallel, every kernel that `step(m)` needs for any m in `tokens`."""
    counts = sorted(set(range(1, tokens + 1) if isinstance(tokens, int) else tokens))
    survey = _Survey(step)
    for m in counts:
        if m <= 16 or m & (m - 1) == 0 or (m - 1) & (m - 2) == 0 or m in (counts[0], counts[-1]):
            survey.kernels_at(m)
    for trace in tqdm(survey.needed, disable=not progress):
        with on_device(trace.device):
            _core.precompile([trace.graph], trace.options())
