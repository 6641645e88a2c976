#!/usr/bin/env python3
"""Times ten layers from outside the suite at token counts from 1 to 8,192, beside cuBLASLt.

A cliff is a token count that takes over 1.1 times as long as a larger one, on our own kernels or on the back end that
the cost model chooses. Exits 0 when there is none, and above 256 tokens our kernels are at least 1.03 times as fast as
cuBLASLt in the mean for bf16 and for FP8, and 0.95 times in every case.
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import geometric_mean

from score import read

MOST_RATIO = 1.1
MANY_TOKENS, LEAST_MEAN, LEAST_CASE = 256, 1.03, 0.95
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

Times = dict[tuple[str, str, str], float]  # By back end, family and case.


def measure(command: Path, results: Path) -> None:
    with tempfile.TemporaryDirectory() as folder:
        suite, part = Path(folder, "suite.csv"), Path(folder, "part.csv")
        suite.write_text(
            "family,case\n" + "".join(f"{family},{m}x{shape}\n" for family, shape in LAYERS for m in TOKENS)
        )
        rows: list[str] = []
        for flags in ([], ["--backend", "auto"]):  # With none, every back end that accepts a case is timed.
            subprocess.run([command, "bench", "--suite", suite, *flags, "--csv", part], check=True)
            header, *timed = part.read_text().splitlines(keepends=True)
            rows += timed
            results.write_text(header + "".join(rows))


def cliffs(times: Times) -> list[str]:
    found = []
    for backend in [name for name in BACKENDS if any(key[0] == name for key in times)] or BACKENDS:
        for family, shape in LAYERS:
            timed = [(times[backend, family, f"{m}x{shape}"], m) for m in TOKENS]
            for i, (us, m) in enumerate(timed):
                least_us, larger = min(timed[i:])
                if us > MOST_RATIO * least_us:
                    ratio = f"{us / least_us:.2f} times that of M = {larger}"
                    found.append(f"{family} {m}x{shape} on {backend}: {us:.2f} us, {ratio}")
    return found


def report_lead(times: Times, kind: str) -> bool:
    """Compares the families that start with `kind` with cuBLASLt, and returns whether they hold their targets."""
    leads = {
        f"{family} {case}": us / times["native", family, case]
        for (backend, family, case), us in times.items()
        if backend == "cublaslt" and family.startswith(kind) and int(case.split("x")[0]) > MANY_TOKENS
    }
    if not leads:
        print(f"{kind}: cuBLASLt was not timed")
        return False
    for case, lead in leads.items():
        if lead < LEAST_CASE:
            print(f"{case}: {lead:.3f} times as fast as cuBLASLt")
    mean, worst = geometric_mean(leads.values()), min(leads.values())
    print(f"{kind}: {mean:.3f} times as fast as cuBLASLt over {len(leads)} cases, and {worst:.3f} times at worst")
    return mean >= LEAST_MEAN and worst >= LEAST_CASE


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("results", type=Path, metavar="RESULTS", help="a CSV file of times")
    parser.add_argument("--measure", type=Path, metavar="FUSEMM", help="write RESULTS first, with this command")
    arguments = parser.parse_args()
    try:
        if arguments.measure:
            measure(arguments.measure.resolve(), arguments.results)
        times = {(row["backend"], row["family"], row["case"]): float(row["us"]) for row in read(arguments.results)}
        found = cliffs(times)
        leads = [report_lead(times, kind) for kind in ("bf16", "fp8")]
    except (OSError, subprocess.CalledProcessError) as error:
        parser.error(str(error))
    except KeyError as error:
        parser.error(f"{arguments.results} has no time for {error}")
    print(*found, f"{len(found)} cliffs among {len(LAYERS) * len(TOKENS)} cases", sep="\n")
    return 0 if all(leads) and not found else 1


if __name__ == "__main__":
    sys.exit(main())
