#!/usr/bin/env python3
"""Holds each fp8_block_uneven case against the time that its bytes and operations would take at even loads' rates.

RESULTS is what `fusemm bench --csv` writes, with the families fp8_block_grouped and fp8_block_uneven. The rates are the
best that even cases of the same G, N and K reach. Exits 0 when no case takes over 1.15 times the longer of the two.
"""

import argparse
import math
import sys
from pathlib import Path

from score import read

ACTIVE_SHARE = 3 / 8  # Of the experts, as families.cpp loads them.
MOST_RATIO = 1.15

Case = tuple[int, ...]


def work_of(case: Case, active_share: float) -> tuple[float, float]:
    """The bytes and the operations."""
    groups, m, n, k = case
    return active_share * groups * n * k + groups * m * (k + 2 * n), 2.0 * groups * m * n * k


def expected_us(case: Case, even: dict[Case, float]) -> float:
    alike = {c: us for c, us in even.items() if (c[0], c[2:]) == (case[0], case[2:]) and us < math.inf}
    if not alike or case[0] % 8 != 0:
        return math.nan
    rates = [max(work_of(other, 1)[kind] / us for other, us in alike.items()) for kind in (0, 1)]
    return max(amount / rate for amount, rate in zip(work_of(case, ACTIVE_SHARE), rates, strict=True))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("results", type=Path, metavar="RESULTS")
    try:
        rows = read(parser.parse_args().results)
    except OSError as error:
        parser.error(str(error))

    def times(family: str) -> dict[Case, float]:
        """A wrong result takes for ever."""
        ours = [r for r in rows if (r["family"], r["backend"]) == (family, "native")]
        us = {r["case"]: math.inf if r["relative_error"] == "nan" else float(r["us"]) for r in ours}
        return {tuple(map(int, name.split("x"))): time for name, time in us.items()}

    even, uneven = times("fp8_block_grouped"), times("fp8_block_uneven")
    print(f"{'case':22} {'us':>9} {'expected':>9} {'ratio':>6}")
    held = 0
    for case, us in uneven.items():
        expected = expected_us(case, even)
        held += us <= MOST_RATIO * expected
        print(f"{'x'.join(map(str, case)):22} {us:9.2f} {expected:9.2f} {us / expected:6.2f}")
    print(f"{held} of {len(uneven)} cases hold")
    return 0 if uneven and held == len(uneven) else 1


if __name__ == "__main__":
    sys.exit(main())
