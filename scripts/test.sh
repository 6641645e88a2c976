#!/usr/bin/env bash
# test.sh BUILD: runs every test program and the Python tests, then counts the tests inside them. CTest alone would
# show a program whose GPU tests were skipped as passed.
set -uo pipefail
log=$1/Testing/Temporary/LastTest.log

ctest --test-dir "$1" --parallel "$(nproc)" --output-on-failure --no-tests=error
status=$?

python_log=$1/Testing/Temporary/pytest.log
PYTHONPATH=$(realpath "$1")/python OMP_NUM_THREADS=1 .venv/bin/python -m pytest -q -n auto --maxprocesses 8 \
  --dist worksteal | tee "$python_log" || status=1

awk '
  /^[0-9]+\/[0-9]+ Test: / { is_gtest = 0; failed_here = 0 }
  /^\[==========\] Running/ { is_gtest = 1 }
  /^\[       OK \]/ { passed++ }
  /^\[  FAILED  \].* ms\)$/ { failed++; failed_here++ }
  /^\[  SKIPPED \].* ms\)$/ { skipped++; split($4, name, "."); skipped_in[name[1]]++ }
  /^Test Passed\.$/ && !is_gtest { passed++ }
  /^Test Failed\.$/ && !failed_here { failed++ }  # A crash, or a test that is a script.
  FILENAME ~ /pytest/ && /^[0-9]+ [a-z]+.* in [0-9.]+s/ {
    for (i = 1; i < NF; i++) {
      if ($(i + 1) ~ /^passed/) passed += $i
      if ($(i + 1) ~ /^(failed|error)/) failed += $i
      if ($(i + 1) ~ /^skipped/) { skipped += $i; skipped_in["Python"] = $i }
    }
  }
  END {
    for (suite in skipped_in) printf "skipped: %s (%d)\n", suite, skipped_in[suite] | "sort"
    close("sort")
    printf "%d passed, %d failed, %d skipped\n", passed, failed, skipped
  }' "$log" "$python_log"
exit $status
