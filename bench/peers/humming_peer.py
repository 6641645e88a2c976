#!/usr/bin/env python3
"""Times Humming on the w4a16 and w4a8 cases of a suite, by the method of bench/README.md.

Needs a GPU, PyTorch and the package humming-kernels. Writes the columns of peers_h100.csv. Exits 1 when the package
is missing or a case fails; the other cases still run.
"""

import argparse
import csv
import functools
import json
import math
import os
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Any

try:
    import torch  # type: ignore[import-not-found, unused-ignore]
    from humming import kernel, ops, schema, transform, tune  # type: ignore[import-not-found, unused-ignore]
except ImportError as missing:
    sys.exit(f"this optional peer needs PyTorch and humming-kernels: {missing}")

DEVICE = "cuda"
ACTIVATIONS = {"w4a16": "bfloat16", "w4a8": "float8e4m3"}
PEERS = {"on": "Humming (overlap)", "off": "Humming"}
DENSE = json.dumps({"gemm_type": "dense"})
GROUP = 128
RING_BYTES = 200_000_000
MOST_COPIES = 1024
LEAST_LAUNCHES = 8
WRONG = 0.05  # An error above this is no matter of rounding.


@dataclass(frozen=True)
class Case:
    family: str
    m: int
    n: int
    k: int

    @property
    def name(self) -> str:
        return f"{self.m}x{self.n}x{self.k}"


def read_cases(suite: Path, families: list[str], names: list[str] | None) -> list[Case]:
    with suite.open(newline="") as file:
        rows = [r for r in csv.DictReader(file) if r["family"] in families and (not names or r["case"] in names)]
    return [Case(row["family"], *map(int, row["case"].split("x"))) for row in rows]


@functools.cache
def layer_of(family: str, n: int, k: int) -> Any:
    weights = schema.HummingWeightSchema(b_dtype="uint4", bs_dtype="bfloat16", weight_scale_group_size=GROUP)
    activations = schema.HummingInputSchema(a_dtype=ACTIVATIONS[family])
    return transform.prepare_layer_config(n, k, weights, activations, torch_dtype=torch.bfloat16)


def compile_case(case: Case, overlap: bool) -> torch.Tensor:
    """Compiles the one kernel that Humming's heuristics pick; left alone, it would compile those of every M."""
    layer = layer_of(case.family, case.n, case.k)
    tuning = tune.get_heuristics_config(layer, shape_m=case.m) | {"use_pdl": overlap}
    kernels: torch.Tensor = kernel.HummingKernel.prepare_kernels(layer.to_str(), DENSE, json.dumps(tuning))
    return kernels


def spread(size: int, count: int) -> torch.Tensor:
    """Up to `count` indices below `size`, the first and last among them."""
    return torch.linspace(0, size - 1, min(size, count), dtype=torch.float64).round().long().to(DEVICE)


class Weights:
    """Uniform codes that stand for code - 8, their scales, and a rotation of copies in Humming's layout."""

    def __init__(self, family: str, n: int, k: int) -> None:
        self.code_pairs = torch.randint(256, (n, k // 2), dtype=torch.uint8, device=DEVICE)
        self.scales = torch.empty(n, k // GROUP, device=DEVICE).uniform_(0.005, 0.015).bfloat16()
        plain = {"weight": self.code_pairs.view(torch.int32), "weight_scale": self.scales}
        packed = transform.transform_humming_tensors(layer_of(family, n, k), plain)
        copies = min(math.ceil(RING_BYTES / sum(t.nbytes for t in packed.values())), MOST_COPIES)
        self.rotation = [{name: t.clone() for name, t in packed.items()} for _ in range(copies)]

    def values(self, columns: torch.Tensor) -> torch.Tensor:
        pairs = self.code_pairs[columns]
        codes = torch.stack([pairs & 15, pairs >> 4], dim=-1).flatten(1)
        return (codes.double() - 8) * self.scales[columns].double().repeat_interleave(GROUP, dim=1)


weights_of = functools.lru_cache(maxsize=1)(Weights)  # Neighbouring cases share them.


def make_activations(case: Case) -> tuple[torch.Tensor, torch.Tensor | None]:
    normal = torch.randn(case.m, case.k, device=DEVICE)
    if case.family == "w4a16":
        return normal.bfloat16(), None
    token_scales = torch.empty(case.m, 1, device=DEVICE).uniform_(0.005, 0.015)
    return (100 * normal).clamp(-448, 448).to(torch.float8_e4m3fn), token_scales


def time_launches(launch: Callable[[int], object], count: int) -> float:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for index in range(count):
            launch(index)
    start, stop = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    samples: list[float] = []
    for _ in range(9):
        time.sleep(0.004)
        graph.replay()
        start.record()
        graph.replay()
        stop.record()
        stop.synchronize()
        samples.append(1000 * start.elapsed_time(stop) / count)
    return median(samples)


def measure(case: Case, compiled: torch.Tensor) -> tuple[float, float]:
    """Returns the microseconds of one launch and the relative error."""
    weights = weights_of(case.family, case.n, case.k)
    x, token_scales = make_activations(case)
    out = torch.empty(case.m, case.n, dtype=torch.bfloat16, device=DEVICE)
    locks = torch.zeros(ops.get_stream_k_locks_numel(), dtype=torch.int32, device=DEVICE)
    copies = len(weights.rotation)

    def launch(index: int) -> None:
        copy = weights.rotation[index % copies]
        ops.launch_kernel(configs=compiled, inputs=x, input_scale=token_scales, outputs=out, locks=locks, **copy)

    launch(0)  # Loads the kernel before the capture.
    out.fill_(math.nan)
    us = time_launches(launch, math.ceil(LEAST_LAUNCHES / copies) * copies)

    rows, columns = spread(case.m, 24), spread(case.n, 384 if case.m < 8 else 128)
    reference = x.float()[rows].double() @ weights.values(columns).T
    if token_scales is not None:
        reference *= token_scales[rows]
    return us, float((out[rows][:, columns] - reference).norm() / reference.norm())


def run_cases(cases: list[Case], overlap: str, write: Callable[[list[str]], object]) -> bool:
    # All compiling ends before any timing begins, which it would disturb.
    began = time.monotonic()
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        jobs = [pool.submit(compile_case, case, overlap == "on") for case in cases]
    print(f"{PEERS[overlap]}: compiling took {time.monotonic() - began:.1f} s", file=sys.stderr)
    passed = True
    for case, job in zip(cases, jobs, strict=True):
        try:
            us, error = measure(case, job.result())
            if not error <= WRONG:
                raise ValueError(f"wrong result: relative error {error:.2e}, in {us:.2f} us")
        except Exception as failure:
            print(f"{case.family} {case.name} {PEERS[overlap]}: {failure!r}", file=sys.stderr)
            passed = False
        else:
            write([case.family, case.name, PEERS[overlap], f"{us:.2f}", f"{error:.2e}"])
    return passed


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--suite", type=Path, default=Path(__file__).parents[1] / "suite.csv")
    parser.add_argument("--family", nargs="+", choices=ACTIVATIONS, default=list(ACTIVATIONS))
    parser.add_argument("--case", nargs="+", metavar="MxNxK", help="run only these cases of the suite")
    parser.add_argument("--overlap", nargs="+", choices=PEERS, default=list(PEERS), help="dependent launch (both)")
    args = parser.parse_args()
    try:
        cases = read_cases(args.suite, args.family, args.case)
    except (OSError, KeyError, TypeError, ValueError) as error:
        parser.error(f"cannot read the suite {args.suite}: {error!r}")
    if not cases:
        parser.error(f"no case of {args.suite} matches")
    if not torch.cuda.is_available():
        sys.exit("PyTorch finds no GPU")
    torch.cuda.init()
    torch.manual_seed(0)

    def write(row: list[str]) -> None:
        print(",".join(row), flush=True)

    write(["family", "case", "peer", "us", "relative_error"])
    passed = [run_cases(cases, overlap, write) for overlap in args.overlap]
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
