"""Clocks. All times are in microseconds."""

import statistics
import time
from collections.abc import Callable

import torch

REPEATS = 9

_REST_SECONDS = 0.004
_HOLD_CYCLES = 8_000_000  # About 4 ms.


def time_replays(replay: Callable[[], object], *, hold: bool = False) -> float:
    """The median time of the second of two replays on the current stream.

    With `hold`, one idle thread keeps the stream back until the host has queued both.
    """
    start, stop = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    samples = []
    for _ in range(REPEATS):
        time.sleep(_REST_SECONDS)
        if hold:
            torch.cuda._sleep(_HOLD_CYCLES)
        replay()
        start.record()
        replay()
        stop.record()
        stop.synchronize()
        samples.append(1e3 * start.elapsed_time(stop))
    return float(statistics.median(samples))


def time_on_host(call: Callable[[], object], count: int = 1) -> float:
    start = time.perf_counter()
    for _ in range(count):
        call()
    return 1e6 * (time.perf_counter() - start) / count
