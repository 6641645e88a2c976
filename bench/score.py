#!/usr/bin/env python3
"""Scores fusemm's own kernels against the fastest recorded peer of each case, on an H100.

RESULTS is what `fusemm bench --csv` or serve.py writes. Rows of the back end `native` are scored; a later row replaces
an earlier one. Exits 0 when every line of targets.csv holds.
"""

import argparse
import csv
import math
import sys
from dataclasses import dataclass
from pathlib import Path
from statistics import geometric_mean

HERE = Path(__file__).parent
WORST_SHARE = 0.8  # No single case may fall under this share of its line's target,
NEAR_LIMIT = 0.88  # unless it runs at this share of the GPU's limit.

Row = dict[str, str]


@dataclass
class Score:
    case: str
    us: float
    error: float
    peer: str
    speed_up: float
    share_of_limit: float


def read(path: Path) -> list[Row]:
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


def key(row: Row) -> tuple[str, str]:
    return row["family"], row["case"]


def score(case: Row, ours: Row, peer: Row) -> Score:
    us, error = float(ours["us"]), float(ours["relative_error"] or math.nan)
    return Score(case["case"], us, error, peer["peer"], float(peer["us"]) / us, float(case["floor_us"]) / us)


def verdict_of(scores: list[Score], wanted: float, max_error: str) -> str:
    if max_error and not all(s.error <= float(max_error) for s in scores):
        return "error too large"
    if any(s.share_of_limit > 1.05 for s in scores):
        return "faster than the GPU allows: check the method"
    even = all(s.speed_up >= WORST_SHARE * wanted or s.share_of_limit >= NEAR_LIMIT for s in scores)
    return "ok" if even and geometric_mean(s.speed_up for s in scores) >= wanted else "short"


def report_calibration(results: list[Row], peers: list[Row]) -> bool:
    """The same library timed here and in the record shows whether the two can be compared."""
    recorded = {key(r): float(r["us"]) for r in peers if r["peer"] in ("cuBLAS", "cuBLASLt")}
    ratios = [recorded[key(r)] / float(r["us"]) for r in results if r["backend"] == "cublaslt" and key(r) in recorded]
    if not ratios:
        print("no cublaslt rows: the GPU and the method are unchecked against the record")
        return False
    ratio = geometric_mean(ratios)
    comparable = 0.93 <= ratio <= 1.07
    print(f"cuBLASLt here runs at {ratio:.2f}x its recorded speed" + ("" if comparable else ": NOT COMPARABLE"))
    return comparable


def report_line(target: Row, ours: dict[tuple[str, str], Row], peers: list[Row], args: argparse.Namespace) -> bool:
    cases = [c for c in read(HERE / "suite.csv") if (c["family"], c["regime"]) == (target["family"], target["regime"])]
    label = f"{target['family']:23} {target['regime']:6}"
    if missing := [c for c in cases if key(c) not in ours]:
        print(f"{label} {len(missing)} of {len(cases)} cases not measured")
        return False
    fastest = {key(r): r for r in sorted(peers, key=lambda r: -float(r["us"]))}
    scores = [score(c, ours[key(c)], fastest[key(c)]) for c in cases]
    verdict = verdict_of(scores, float(target["goal" if args.goal else "must"]), target["max_error"])
    speed_ups, share = [s.speed_up for s in scores], geometric_mean(s.share_of_limit for s in scores)
    figures = f"{geometric_mean(speed_ups):8.2f} {min(speed_ups):6.2f} {target['must']:>5} {target['goal']:>5}"
    print(f"{label} {figures} {share:8.0%}  {verdict}")
    if args.cases:
        for s in scores:
            print(f"    {s.case:22} {s.us:9.2f} us {s.speed_up:5.2f}x {s.peer}")
    return verdict == "ok"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("results", type=Path, nargs="+", metavar="RESULTS")
    parser.add_argument("--family", nargs="*", help="score only these families")
    parser.add_argument("--measured", action="store_true", help="score only the families that RESULTS has")
    parser.add_argument("--cases", action="store_true", help="print every case")
    parser.add_argument("--goal", action="store_true", help="hold the lines to `goal`, not `must`")
    args = parser.parse_args()
    try:
        results = [row for path in args.results for row in read(path)]
    except OSError as error:
        parser.error(str(error))
    peers = read(HERE / "peers_h100.csv")
    ours = {key(r): r for r in results if r["backend"] == "native"}
    families = args.family or ({r["family"] for r in results} if args.measured else None)
    targets = [t for t in read(HERE / "targets.csv") if families is None or t["family"] in families]

    comparable = report_calibration(results, peers)
    print(f"{'family':23} {'regime':6} {'speed-up':>8} {'worst':>6} {'must':>5} {'goal':>5} {'of limit':>8}")
    held = sum(report_line(target, ours, peers, args) for target in targets)
    print(f"{held} of {len(targets)} lines hold" + ("" if comparable else ", but the run is not calibrated"))
    return 0 if comparable and targets and held == len(targets) else 1


if __name__ == "__main__":
    sys.exit(main())
