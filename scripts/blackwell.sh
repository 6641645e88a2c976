#!/usr/bin/env bash
# blackwell.sh: on a B200 or B300, checks the tcgen05 attention kernel against the reference, under the watchdog, and
# then times it beside the default. `make blackwell` builds what it needs, and runs it. BUILD is the build's folder.
set -euo pipefail
cd "$(dirname "$0")/.."
build=${BUILD:-build}
results=$build/blackwell
rm -rf "$results" && mkdir "$results"

fail() {
  echo "blackwell: $1" >&2
  exit 1
}

# The watchdog guards only the barriers, and would slow the benchmark.
guarded() {
  timeout --foreground 1800 "$@" && return
  [ $? != 124 ] || fail "a kernel seems to hang: $1 did not end within 30 minutes"
  fail "$1 failed; see above, and the files in $results"
}

"$build/fusemm" info

FUSEMM_NVRTC_FLAGS=-DFUSEMM_WATCHDOG guarded "$build/tests/tcgen05_test" --gtest_filter='*/Hardware' --gtest_fail_fast |
  tee "$results/tests.log"
grep -q 'PASSED.* [1-9]' "$results/tests.log" || fail "no test ran: this needs a GPU of sm_100 or sm_103"

time_kernel() {
  guarded "$build/fusemm" bench --suite bench/suite.csv --family={decode_bf16,decode_fp8,decode_mqa_bf16,verify_bf16} \
    --backend native --kernel "$2" --csv "$results/$1.csv"
}
time_kernel default attention
time_kernel m64 "attention tcgen05 queries=64"
time_kernel m128 "attention tcgen05 queries=128"

row='%-16s %-22s %12s %12s %12s\n'
printf "\n$row" family case 'default, us' 'M = 64' 'M = 128'
paste -d, "$results"/{default,m64,m128}.csv | awk -F, -v row="$row" 'NR > 1 { printf row, $1, $2, $4, $9, $14 }'
