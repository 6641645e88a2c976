"""bench/sweep.py, with a command that makes its times up."""

import subprocess
import sys
from pathlib import Path

SWEEP = Path(__file__).parents[2] / "bench" / "sweep.py"
COMMAND = """#!{python}
import sys
suite, results = (sys.argv[sys.argv.index(flag) + 1] for flag in ("--suite", "--csv"))
usual = dict(auto=10) if "auto" in sys.argv else dict(native=10, cublaslt=11)
with open(results, "w") as out:
    print("family,case,backend,us", file=out)
    for line in open(suite).read().split()[1:]:
        for backend, us in usual.items():
            print(line, backend, {unusual}.get(line + "," + backend, us), sep=",", file=out)
"""


def sweep(folder, unusual):
    (folder / "fusemm").write_text(COMMAND.format(python=sys.executable, unusual=unusual))
    (folder / "fusemm").chmod(0o755)
    words = [sys.executable, SWEEP, "times.csv", "--measure", "./fusemm"]
    done = subprocess.run(words, cwd=folder, capture_output=True, text=True, check=False)
    return done.returncode, done.stdout.splitlines()


def test_a_command_in_the_current_folder_is_run_and_its_cliff_is_found(tmp_path):
    status, lines = sweep(tmp_path, {"w4a8,9x5120x13824,auto": 12, "w4a8,33x5120x13824,native": 10.9})
    assert lines[2:] == ["w4a8 9x5120x13824 on auto: 12.00 us, 1.20 times that of M = 13", "1 cliffs among 370 cases"]
    assert status == 1


def test_only_a_loss_with_many_tokens_counts(tmp_path):
    assert sweep(tmp_path, {"bf16,256x4608x3584,cublaslt": 9})[0] == 0
    status, lines = sweep(tmp_path, {"bf16,257x4608x3584,cublaslt": 9})
    assert lines[:2] == [
        "bf16 257x4608x3584: 0.900 times as fast as cuBLASLt",
        "bf16: 1.093 times as fast as cuBLASLt over 30 cases, and 0.900 times at worst",
    ]
    assert status == 1
