"""python -m bench.frameworks: prints each time, then holds the times against the targets."""

import argparse
import csv
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import astuple, dataclass, fields, replace
from pathlib import Path

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

import fusemm
import torch

from . import with_jax, with_torch
from .cases import CASES, Case, make_data, reference

_CLI = "fusemm bench"
_HOST_CASE = Case("fp8_tensor", 16, 256, 256)
_LARGEST_ERROR = {"fp8_tensor": 0.02, "fp8_relu_requant": 0.04, "w4a16": 0.02}

_MOST_OVER_CLI = 1.03
# For each family: ours, theirs, and the least speed-up.
_SPEED_UPS = {
    "fp8_relu_requant": [("fusemm torch.compile", "torch.compile", 1.15), ("fusemm.jax.jit", "XLA", 1.15)],
    "w4a16": [("fusemm.jax.jit", "XLA", 4.0)],
    "host": [("fusemm.torch.linear", "torch._scaled_mm", 1.0)],
}


@dataclass(frozen=True)
class Row:
    family: str
    case: str
    backend: str
    us: float
    relative_error: float | None = None


def _time_command_line(cases: list[Case], device: str) -> Iterator[Row]:
    for family in dict.fromkeys(case.family for case in cases):
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "times.csv")
            sizes = [f"--case={case.size}" for case in cases if case.family == family]
            place = ["--device=cpu"] if device == "cpu" else ["--backend=native"]
            command = [sys.executable, "-m", "fusemm", "bench", f"--family={family}", *sizes, *place, f"--csv={path}"]
            subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
            for row in csv.DictReader(path.read_text().splitlines()):
                yield Row(family, row["case"], _CLI, float(row["us"]), float(row["relative_error"]))


def _measure(cases: list[Case], device: str) -> Iterator[Row]:
    yield from _time_command_line(cases, device)
    for case in cases:
        data = make_data(case, device)
        expected = reference(case, data)
        for framework in (with_torch, with_jax):
            for name, us, result in framework.measure(case, data):
                error = float((result.float() - expected).norm() / expected.norm())
                yield Row(case.family, case.size, name, round(us, 2), float(f"{error:.3g}"))
    for name, us in with_torch.measure_host(_HOST_CASE, make_data(_HOST_CASE, device)).items():
        yield Row("host", _HOST_CASE.size, name, round(us, 2))


def _check(rows: list[Row]) -> Iterator[tuple[bool, str]]:
    times = {(row.family, row.case, row.backend): row.us for row in rows}
    for row in rows:
        label = f"{row.family} {row.case}: {row.backend}"
        if row.relative_error is not None and not row.relative_error <= _LARGEST_ERROR[row.family]:
            yield False, f"{label} has an error of {row.relative_error}"
        if row.backend.startswith("fusemm") and row.backend != _CLI and row.family != "host":
            ratio = row.us / times[row.family, row.case, _CLI]
            yield ratio <= _MOST_OVER_CLI, f"{label} takes {ratio:.3f} of the command's time; at most {_MOST_OVER_CLI}"
        for ours, theirs, least in _SPEED_UPS.get(row.family, []):
            if row.backend == ours:
                ratio = times[row.family, row.case, theirs] / row.us
                yield ratio >= least, f"{label} is {ratio:.3f}x {theirs}; at least {least}"


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.frameworks", description=__doc__)
    parser.add_argument("--family", action="append", choices=list(_LARGEST_ERROR), help="only these families")
    parser.add_argument("--case", action="append", metavar="MxNxK", help="only these of the sizes")
    parser.add_argument("--csv", type=Path, help="write the times here")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda", help="cpu only tries tiny cases out")
    options = parser.parse_args()
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("the benchmark needs a GPU")
    cases = [case for case in CASES if case.family in (options.family or [case.family])]
    cases = [case for case in cases if case.size in (options.case or [case.size])]
    if options.device == "cpu":
        cases = list(dict.fromkeys(replace(case, m=16, n=128, k=128) for case in cases))

    rows = []
    with torch.no_grad(), fusemm.options(use_tuning_records=False):
        for row in _measure(cases, options.device):
            print(f"{row.family:17} {row.case:15} {row.backend:21} {row.us:9.2f} us", flush=True)
            rows.append(row)
    if options.csv:
        with options.csv.open("w") as file:
            header = [field.name for field in fields(Row)]
            csv.writer(file, lineterminator="\n").writerows([header, *map(astuple, rows)])
    verdicts = list(_check(rows))
    for is_met, text in verdicts:
        print("met   " if is_met else "MISSED", text)
    return 0 if all(is_met for is_met, _ in verdicts) else 1


if __name__ == "__main__":
    sys.exit(main())
