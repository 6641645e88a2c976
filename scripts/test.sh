#!/usr/bin/env bash
# test.sh BUILD: runs every test program and the Python tests, then counts the tests inside them. CTest alone would
# show a program whose GPU tests were skipped as passed.
set -uo pipefail
build=$(realpath "$1")
reports=$build/reports # tests/CMakeLists.txt has each GoogleTest program write its report here.
rm -rf "$reports" && mkdir "$reports" || exit 1

status=0
ctest --test-dir "$build" --parallel "$(nproc)" --output-on-failure --no-tests=error \
  --output-junit "$reports/ctest.xml" || status=1
PYTHONPATH=$build/python OMP_NUM_THREADS=1 .venv/bin/python -m pytest -q -n auto --maxprocesses 8 --dist worksteal \
  --junitxml "$reports/pytest.xml" || status=1
.venv/bin/python scripts/count_tests.py "$reports" || status=1
exit $status
