#!/usr/bin/env bash
# blackwell.sh: on a B200 or B300, checks the tcgen05 attention kernel against the reference, under the watchdog, and
# then times it beside the default. `make blackwell` builds what it needs, and runs it. BUILD is the build's folder.
set -euo pipefail
cd "$(dirname "$0")/.."
build=${BUILD:-build}
scratch=$(mktemp -d)
trap 'rm -r "$scratch"' EXIT

"$build/fusemm" info

# The watchdog guards the barriers, but not the wait for tensor memory.
FUSEMM_NVRTC_FLAGS=-DFUSEMM_WATCHDOG timeout 3600 "$build/tests/tcgen05_test" --gtest_filter='*/Hardware' --gtest_fail_fast |
  tee "$scratch/tests"
if grep -q SKIPPED "$scratch/tests"; then
  echo "blackwell: this needs a GPU of sm_100 or sm_103" >&2
  exit 1
fi

for kernel in attention "attention tcgen05 queries=64" "attention tcgen05 queries=128"; do
  "$build/fusemm" bench --suite bench/suite.csv --backend native --kernel "$kernel" \
    --family={decode_bf16,decode_fp8,decode_mqa_bf16,verify_bf16} --csv "$scratch/$kernel.csv"
done

printf '\n%-16s %-22s %12s %12s %12s\n' family case 'default, us' 'M = 64' 'M = 128'
paste -d, "$scratch"/attention{," tcgen05 queries="{64,128}}.csv |
  awk -F, 'NR > 1 { printf "%-16s %-22s %12s %12s %12s\n", $1, $2, $4, $9, $14 }'
