"""bench/sweep.py, with a command that makes its times up."""

import subprocess
import sys
from pathlib import Path

SWEEP = Path(__file__).parents[2] / "bench" / "sweep.py"
COMMAND = f"""#!{sys.executable}
import sys
suite, backend, results = (sys.argv[sys.argv.index(flag) + 1] for flag in ("--suite", "--backend", "--csv"))
slow = {{"w4a8,9x5120x13824,auto": 12, "w4a8,33x5120x13824,native": 10.9}}
with open(results, "w") as out:
    print("family,case,backend,us", file=out)
    for line in open(suite).read().split()[1:]:
        print(line, backend, slow.get(line + "," + backend, 10), sep=",", file=out)
"""


def test_a_command_in_the_current_folder_is_run_and_its_cliff_is_found(tmp_path):
    (tmp_path / "fusemm").write_text(COMMAND)
    (tmp_path / "fusemm").chmod(0o755)
    words = [sys.executable, SWEEP, "times.csv", "--measure", "./fusemm"]
    done = subprocess.run(words, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert done.stdout.splitlines() == [
        "w4a8 9x5120x13824 on auto: 12.00 us, 1.20 times that of M = 13",
        "1 cliffs among 370 cases",
    ]
    assert done.returncode == 1
