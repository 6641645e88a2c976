#!/usr/bin/env python3
"""Times ten layers from outside the suite at token counts from 1 to 8,192, and lists the cliffs.

A cliff is a token count that takes over 1.1 times as long as a larger one, on our own kernels or on the back end that
the cost model chooses. Exits 0 when there is none.
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

from score import read

MOST_RATIO = 1.1
BACKENDS = ["native", "auto"]
LAYERS = [
    ("bf16", "4608x3584"),  # Qwen2.5-7B
    ("w4a16", "3584x18944"),
    ("fp8_row", "9216x3072"),  # Phi-3-mini
    ("w4a16", "16384x3072"),
    ("fp8_tensor_fast", "15360x5120"),  # Llama-2-13B
    ("w4a8", "5120x13824"),
    ("fp8_block", "12288x2048"),  # Qwen3-1.7B
    ("fp8_block", "2048x6144"),
    ("fp8_tensor", "3584x14336"),  # Gemma-2-9B
    ("bf16", "2304x9216"),  # Gemma-2-2B
]
# Each power of two, the count after it, and an odd one halfway to the next.
TOKENS = sorted({m for power in range(14) for m in (2**power, 2**power + 1, 3 * 2**power // 2 | 1) if m <= 8192})


def measure(command: Path, results: Path) -> None:
    with tempfile.TemporaryDirectory() as folder:
        suite, part = Path(folder, "suite.csv"), Path(folder, "part.csv")
        suite.write_text(
            "family,case\n" + "".join(f"{family},{m}x{shape}\n" for family, shape in LAYERS for m in TOKENS)
        )
        rows: list[str] = []
        for backend in BACKENDS:
            subprocess.run([command, "bench", "--suite", suite, "--backend", backend, "--csv", part], check=True)
            header, *timed = part.read_text().splitlines(keepends=True)
            rows += timed
            results.write_text(header + "".join(rows))


def cliffs(results: Path) -> list[str]:
    times = {(row["backend"], row["family"], row["case"]): float(row["us"]) for row in read(results)}
    found = []
    for backend in sorted({key[0] for key in times}) or BACKENDS:
        for family, shape in LAYERS:
            timed = [(times[backend, family, f"{m}x{shape}"], m) for m in TOKENS]
            for i, (us, m) in enumerate(timed):
                least_us, larger = min(timed[i:])
                if us > MOST_RATIO * least_us:
                    ratio = f"{us / least_us:.2f} times that of M = {larger}"
                    found.append(f"{family} {m}x{shape} on {backend}: {us:.2f} us, {ratio}")
    return found


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("results", type=Path, metavar="RESULTS", help="a CSV file of times")
    parser.add_argument("--measure", type=Path, metavar="FUSEMM", help="write RESULTS first, with this command")
    arguments = parser.parse_args()
    try:
        if arguments.measure:
            measure(arguments.measure.resolve(), arguments.results)
        found = cliffs(arguments.results)
    except (OSError, subprocess.CalledProcessError) as error:
        parser.error(str(error))
    except KeyError as error:
        parser.error(f"{arguments.results} has no time for {error}")
    print(*found, f"{len(found)} cliffs among {len(LAYERS) * len(TOKENS)} cases", sep="\n")
    return 1 if found else 0


if __name__ == "__main__":
    sys.exit(main())
