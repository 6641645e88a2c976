"""Compiling ahead of time, for the operators that a function calls.

The function runs for real, since whatever it is given in the place of a result may end up in a cache. So that its
kernels need not be compiled one after another, two runs tell which calls it will make for the other token counts.
"""

import contextlib
from collections.abc import Callable, Iterable

from torch.utils._pytree import tree_flatten, tree_unflatten
from tqdm.auto import tqdm

from .. import _core
from .._warm_up import AddGraph, compile_ahead, counts_of, samples_of
from ._rollback import rolled_back
from ._runtime import Record, is_capturing, on_device, recording


class Calls:
    """The distinct calls of operators in one step. Their `outline` is all but their sizes."""

    def __init__(self, step: Callable[[int], object], tokens: int, *, is_dry: bool = False) -> None:
        with recording(is_dry=is_dry) as records:
            step(tokens)
        self.tokens = tokens
        self.records = list(dict.fromkeys(records))
        self._leaves, self._tree = tree_flatten(self.records)
        self.outline = self._tree, [int if type(leaf) is int else leaf for leaf in self._leaves]

    def extrapolate(self, earlier: "Calls", tokens: int) -> list[Record]:
        """The calls for another count, if each size is linear in it."""
        ahead, apart = tokens - self.tokens, self.tokens - earlier.tokens
        pairs = zip(earlier._leaves, self._leaves, strict=True)
        leaves = [new + (new - old) * ahead // apart if type(new) is int else new for old, new in pairs]
        records: list[Record] = tree_unflatten(leaves, self._tree)
        return records


def add_guess(record: Record, add: AddGraph) -> None:
    """A wrong one costs only time: the step's own call compiles what it needs, or says what is wrong."""
    with contextlib.suppress(ValueError, RuntimeError), on_device(record.device):
        trace = record.trace()
        add(trace.graph, trace.options())


def _forecast(earlier: Calls, later: Calls) -> Callable[[int, AddGraph], None]:
    def add_graphs(tokens: int, add: AddGraph) -> None:
        calls = later.extrapolate(earlier, tokens)
        # Only compiling tells whether a call keeps the program for the top of its bucket, or needs its own too.
        for record in dict.fromkeys([*calls, *(call.at_top() for call in calls)]):
            add_guess(record, add)

    return add_graphs


def warm_up(step: Callable[[int], object], tokens: int | Iterable[int], *, progress: bool = True) -> None:
    """Compiles, in parallel, the kernels that `step(m)` needs for every m in `tokens`.

    Args:
        step: Calls your layers on m tokens. It runs for some of the counts. What it changes in a model or in a cache
            is then put back, and so are the random number generators.
        tokens: The counts, or the largest of those from 1 on.
        progress: Show a bar on standard error.

    Raises:
        fusemm.Error: The step wrote to a tensor for whose copy neither the memory nor the disk had room.
    """
    counts = counts_of(tokens)
    if is_capturing():
        raise _core.Error("warm_up cannot be captured; call it before the capture begins")
    foreseen: list[object] = []
    earlier = None
    with rolled_back(step):
        for position in tqdm(
            samples_of(counts), desc="fusemm: running", unit="count", leave=False, disable=not progress
        ):
            calls = Calls(step, counts[position])
            # A step that takes another branch from here on has another outline.
            if earlier is not None and calls.outline == earlier.outline and calls.outline not in foreseen:
                foreseen.append(calls.outline)
                compile_ahead(_forecast(earlier, calls), counts[position + 1 :], progress)
            earlier = calls
