"""Compiling ahead of time, for the operators that a function calls."""

from collections.abc import Callable, Iterable

from .._warm_up import AddGraph, compile_ahead
from ._runtime import on_device, recording


def warm_up(step: Callable[[int], object], tokens: int | Iterable[int], *, progress: bool = True) -> None:
    """Compiles, in parallel, the kernels that `step(m)` needs for every m in `tokens`.

    Args:
        step: Calls your layers on m tokens. It is called for some of the counts, while fusemm's operators compute
            nothing and return zeros. All else in it runs, so give it no cache that you mean to keep.
        tokens: The counts, or the largest of those from 1 on.
        progress: Show a bar on standard error.
    """

    def add_graphs(count: int, add: AddGraph) -> None:
        with recording() as traces:
            step(count)
        for trace in {trace.identity(): trace for trace in traces}.values():
            with on_device(trace.device):
                add(trace.graph, trace.options())

    compile_ahead(add_graphs, tokens, progress)
