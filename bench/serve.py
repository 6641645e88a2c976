#!/usr/bin/env python3
"""Times steps of vLLM's engine with and without fusemm, for the suite's serve_* families.

Engines start side by side, as far as the GPU's memory allows. One is timed at a time, with the others suspended.
"""

import argparse
import contextlib
import csv
import json
import multiprocessing
import os
import re
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

from serve_models import FAMILIES

HERE = Path(__file__).resolve().parent
OURS, PLAIN = "native", "vllm"
COLUMNS = "family", "case", "backend", "us", "relative_error"
TOLERANCE = 0.03  # Of plain vLLM against its record.
SPARE_GIB, REHEARSAL_GIB = 2, 3
TURN_SECONDS = 90  # The longest wait for one result.

ENVIRONMENT = {
    # vLLM reports to nobody, and stays on loopback.
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    # As for the record.
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_USE_FLASHINFER_SAMPLER": "0",
    "VLLM_USE_DEEP_GEMM_E8M0": "0",
    "VLLM_DEEP_GEMM_WARMUP": "skip",
    "OMP_NUM_THREADS": "2",
    "TORCHINDUCTOR_COMPILE_THREADS": "1",
    # Engines share what the driver and Triton compile.
    "CUDA_CACHE_MAXSIZE": str(2**32),
    "TRITON_CACHE_DIR": os.environ.get("TRITON_CACHE_DIR", os.path.expanduser("~/.triton/cache")),
}


@dataclass(frozen=True)
class Task:
    family: str
    backend: str
    is_rehearsal: bool = False
    """One layer, not timed. It has the driver compile Marlin while other engines use the memory."""

    def __str__(self) -> str:
        return f"{self.family}-{self.backend}" + "-rehearsal" * self.is_rehearsal

    @property
    def gib(self) -> float:
        return REHEARSAL_GIB if self.is_rehearsal else FAMILIES[self.family].gib


def work(task: Task, folder: Path, profile: bool, pipe: Connection) -> None:
    """Waits once for memory and once for its turn."""
    os.setpgid(0, 0)
    with (folder / "log").open("w") as log:
        os.dup2(log.fileno(), sys.stdout.fileno())
        os.dup2(log.fileno(), sys.stderr.fileno())
    import serve_engine

    sizes = {"num_hidden_layers": 1, "vocab_size": 4096} if task.is_rehearsal else {}
    config: dict[str, Any] = FAMILIES[task.family].config | sizes
    (folder / "config.json").write_text(json.dumps(config))
    serve_engine.prepare(config["architectures"][0])
    pipe.recv()
    engine = serve_engine.Engine(folder, config, with_fusemm=task.backend == OURS)
    engine.warm_up()
    pipe.send(engine.weights)
    pipe.recv()
    for result in engine.times():
        pipe.send(("time", *result))
    for listing in engine.profiles() if profile else ():
        pipe.send(("profile", *listing))
    pipe.send(("end", "", engine.late_compilations()))


class Job:
    def __init__(self, task: Task, folder: Path, profile: bool) -> None:
        self.task, self.log, self.has_memory = task, folder / "log", False
        folder.mkdir(parents=True, exist_ok=True)
        context = multiprocessing.get_context("spawn")
        self.pipe, theirs = context.Pipe()
        self._process = context.Process(target=work, args=(task, folder, profile, theirs))
        self._process.start()
        theirs.close()

    def proceed(self) -> None:
        self.has_memory = True
        with contextlib.suppress(ConnectionError):  # Reading from it will tell.
            self.pipe.send(None)

    def receive(self) -> Any:
        if not self.pipe.poll(TURN_SECONDS):
            raise TimeoutError
        return self.pipe.recv()

    def signal(self, number: int) -> None:
        """Also to the compilers that it has started."""
        assert self._process.pid is not None
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, number)

    def end(self) -> None:
        self.signal(signal.SIGKILL)
        self._process.kill()
        self._process.join()


def read(path: Path) -> list[dict[str, str]]:
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


@dataclass
class Results:
    path: Path
    is_batch_invariant: bool = False
    """The records were made without that mode."""
    times: dict[tuple[str, str, str], float] = field(default_factory=dict)
    weights: dict[Task, dict[str, int]] = field(default_factory=dict)
    problems: list[str] = field(default_factory=list)

    def add(self, task: Task, case: str, us: float) -> None:
        """Replaces the case's row in the file, and keeps the others."""
        key = task.family, case, task.backend
        self.times[key] = us
        rows = [tuple(row.values()) for row in read(self.path)] if self.path.exists() else []
        by_key = {row[:3]: row for row in [*rows, (*key, f"{us:.0f}", "")]}
        with self.path.open("w", newline="") as file:
            csv.writer(file, lineterminator="\n").writerows([COLUMNS, *by_key.values()])

    def summary(self) -> Iterator[str]:
        peers = read(HERE / "peers_h100.csv")
        yield f"{'family':24} {'case':12} {'fusemm us':>10} {'vLLM us':>10} {'speed-up':>9} {'over best record':>17}"
        for family, case in sorted({key[:2] for key in self.times}, key=lambda key: (key[0], len(key[1]), key[1])):
            ours, plain = (self.times.get((family, case, backend), float("nan")) for backend in (OURS, PLAIN))
            records = {row["peer"]: float(row["us"]) for row in peers if (row["family"], row["case"]) == (family, case)}
            line = f"{family:24} {case:12} {ours:10.0f} {plain:10.0f} {plain / ours:9.2f}"
            line += f" {min(records.values()) / ours:17.2f}"
            drift = plain / records["vLLM"] - 1
            is_off = abs(drift) > TOLERANCE and not self.is_batch_invariant
            note = f"  plain vLLM is {drift:+.1%} off its record" if is_off else ""
            yield line.replace("nan", "  -") + note
        for family in FAMILIES:
            if all(sides := [self.weights.get(Task(family, backend), {}) for backend in (OURS, PLAIN)]):
                ratio = sides[0]["loaded_bytes"] / sides[1]["loaded_bytes"]
                yield f"{family}: fusemm's model takes {ratio:.4f} of the memory of plain vLLM's"
        yield from self.problems


def describe_start(job: Job, weights: dict[str, int]) -> str:
    sizes = f"{weights['parameter_bytes']:,} bytes of weights, {weights['loaded_bytes']:,} allocated in loading"
    start_up = re.findall(r"fusemm: \d+ kernels.*", job.log.read_text(errors="replace"))
    layers = f"{weights['fusemm_layers']} layers on fusemm, {weights['fused_layers']} decoder layers fused"
    return "; ".join([sizes, layers, *start_up])


def take_turn(job: Job, others: list[Job], results: Results) -> None:
    """Times a job that has warmed up. Raises if it has died instead."""
    weights = results.weights[job.task] = job.receive()
    if job.task.is_rehearsal:
        return
    print(f"    {describe_start(job, weights)}")
    if bool(weights["fusemm_layers"]) != (job.task.backend == OURS):
        results.problems.append(f"{job.task}: not timed, as {weights['fusemm_layers']} layers run on fusemm")
        return
    try:
        for other in others:
            other.signal(signal.SIGSTOP)
        time.sleep(0.3)  # What they have launched runs out.
        job.proceed()
        while True:
            match job.receive():
                case "time", case, us:
                    results.add(job.task, case, us)
                    print(f"    {case:12} {us:9.0f} us")
                case "profile", case, kernels:
                    print(f"    {case}, kernels in a step:\n{kernels}")
                case "end", _, compilations:
                    if compilations:
                        results.problems.append(f"{job.task}: fusemm compiled {compilations} kernels after start-up")
                    return
    finally:
        for other in others:
            other.signal(signal.SIGCONT)


def admit(jobs: list[Job], room_gib: float) -> None:
    """The largest first, since small ones fill the gaps. One that does not fit even alone may still try."""
    for job in sorted(jobs, key=lambda job: (not job.task.is_rehearsal, -job.task.gib)):
        held = sum(each.task.gib for each in jobs if each.has_memory)
        rehearsal = Task(job.task.family, job.task.backend, is_rehearsal=True)
        is_waiting = not job.has_memory and all(each.task != rehearsal for each in jobs if each is not job)
        if is_waiting and (held == 0 or held + job.task.gib <= room_gib):
            job.proceed()


def run(tasks: list[Task], args: argparse.Namespace, results: Results) -> None:
    """All processes import vLLM at once, since that takes no memory on the GPU."""
    start, jobs = time.monotonic(), list[Job]()
    try:
        jobs += (Job(task, args.logs.resolve() / str(task), args.profile) for task in tasks)
        while jobs:
            admit(jobs, args.memory)
            ready = wait([job.pipe for job in jobs])
            job = max((job for job in jobs if job.pipe in ready), key=lambda job: job.task.gib)
            print(f"{time.monotonic() - start:.0f} s: {job.task}")
            try:
                take_turn(job, [other for other in jobs if other is not job], results)
            except (EOFError, ConnectionError, TimeoutError):
                results.problems.append(f"{job.task} failed: see {job.log}")
                print(*job.log.read_text(errors="replace").splitlines()[-15:], sep="\n")
            job.end()
            jobs.remove(job)
    finally:
        for job in jobs:
            job.end()


def free_gib() -> float:
    gpu = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    query = ["nvidia-smi", f"--id={gpu}", "--query-gpu=memory.free", "--format=csv,noheader,nounits"]
    try:
        return float(subprocess.check_output(query, text=True)) / 1024
    except (OSError, subprocess.CalledProcessError) as error:
        sys.exit(f"serve.py needs a GPU: {error}")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--family", nargs="+", choices=FAMILIES, default=list(FAMILIES))
    parser.add_argument("--backend", nargs="+", choices=(OURS, PLAIN), default=[OURS, PLAIN], help="native is fusemm")
    parser.add_argument("--csv", type=Path, help="its other rows are kept; by default, in bench/results")
    parser.add_argument("--logs", type=Path, default=HERE.parent / "build/serve", help="gets a folder for each engine")
    parser.add_argument("--memory", type=float, metavar="GIB", help="for all engines; by default, what is free")
    parser.add_argument("--profile", action="store_true", help="list the kernels that take longest in each case")
    parser.add_argument("--batch-invariant", action="store_true", help="set VLLM_BATCH_INVARIANT, for both back ends")
    args = parser.parse_args()
    args.csv = args.csv or HERE / f"results/serve{'_invariant' * args.batch_invariant}_h100.csv"
    args.memory = args.memory or free_gib() - SPARE_GIB
    args.csv.parent.mkdir(parents=True, exist_ok=True)

    tasks = list(dict.fromkeys(Task(family, backend) for backend in args.backend for family in args.family))
    if sum(task.gib for task in tasks) > args.memory:
        slow = [task for task in tasks if task.backend == PLAIN and FAMILIES[task.family].uses_marlin]
        tasks += [Task(task.family, PLAIN, is_rehearsal=True) for task in slow]
    os.environ |= ENVIRONMENT | {"VLLM_BATCH_INVARIANT": str(int(args.batch_invariant))}
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # So that no engine is left behind, suspended.
    results = Results(args.csv, args.batch_invariant)
    try:
        run(tasks, args, results)
    finally:
        print("", *results.summary(), sep="\n")
    return 1 if results.problems else 0


if __name__ == "__main__":
    sys.exit(main())
