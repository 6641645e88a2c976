#!/usr/bin/env bash
# test.sh BUILD: runs every test program and the Python tests, then counts the tests inside them. CTest alone would
# show a program whose GPU tests were skipped as passed.
set -uo pipefail
build=$(realpath "$1")
reports=$build/reports # tests/CMakeLists.txt has each GoogleTest program write its report here.
rm -rf "$reports" && mkdir "$reports" || exit 1

# Many tests start an interpreter, which would otherwise compile PyTorch's and vLLM's sources again.
unset PYTHONDONTWRITEBYTECODE
export PYTHONPYCACHEPREFIX=$build/pycache

status=0
ctest --test-dir "$build" --parallel "$(nproc)" --output-on-failure --no-tests=error \
  --output-junit "$reports/ctest.xml" || status=1
PYTHONPATH=$build/python OMP_NUM_THREADS=1 .venv/bin/python -m pytest -q -n auto --maxprocesses 8 --dist worksteal \
  --junitxml "$reports/pytest.xml" || status=1

# Without a GPU most of the time goes into importing vLLM, so each release gets one process and they run side by side.
test_vllm() {
  PYTHONPATH=$build/python OMP_NUM_THREADS=1 ".venv/vllm/$1/bin/python" -m pytest -q tests/vllm "${@:2}" \
    -o "cache_dir=.cache/pytest-vllm-$1" --junitxml "$reports/vllm-$1.xml"
}
releases=$(scripts/vllm_releases.sh)
if nvidia-smi -L >/dev/null 2>&1; then
  for release in $releases; do test_vllm "$release" -n auto --maxprocesses 10 --dist worksteal || status=1; done
else
  declare -A jobs
  for release in $releases; do
    test_vllm "$release" >"$reports/vllm-$release.log" 2>&1 &
    jobs[$release]=$!
  done
  for release in $releases; do
    wait "${jobs[$release]}" || status=1
    echo "vLLM $release" && cat "$reports/vllm-$release.log"
  done
fi

.venv/bin/python scripts/count_tests.py "$reports" $releases || status=1
exit $status
