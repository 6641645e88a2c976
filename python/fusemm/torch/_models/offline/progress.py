"""Shows how far a long job is, on standard error."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tqdm import tqdm

_LINES = 10


@contextmanager
def progress(activity: str, weights: int, *, is_shown: bool) -> Iterator[Callable[[int], None]]:
    """Gives a function that counts weights as done. A terminal gets a bar, and a log a line for each tenth."""
    done, is_terminal = 0, sys.stderr.isatty()

    def advance(count: int) -> None:
        nonlocal done
        before, done = done, done + count
        bar.update(count)
        if is_shown and not is_terminal and _LINES * done // weights > _LINES * before // weights:
            print(f"{activity}: {100 * done // weights}%", file=sys.stderr)

    is_hidden = not (is_shown and is_terminal)
    with tqdm(desc=activity, total=weights, unit=" weights", unit_scale=True, leave=False, disable=is_hidden) as bar:
        yield advance
