#!/usr/bin/env bash
# The long checks, which need a GPU. TESTS is the folder of the test programs, and JOBS the number of processes.
#   stress.sh kernels            repeats, replays and overlaps each kernel, and gives it tensors past 2^31 elements
#   stress.sh graphs FIRST END   runs those seeds of the random graphs on every back end, for at most TIME_LIMIT seconds
#   stress.sh sanitize [TOOL...] runs each kernel once under compute-sanitizer's memcheck, racecheck and synccheck
set -uo pipefail
tests=${TESTS:-$(dirname "$0")/../build/tests}
jobs=${JOBS:-$(nproc)}

specimens() { "$tests/stress_test" --gtest_list_tests | sed -n 's,^  TinyCaseMatchesTheReference/\(\w*\).*,\1,p'; }

# judge NAME COMMAND...: prints one line, and the command's output unless its tests ran and passed.
judge() {
  local output
  if output=$("${@:2}" 2>&1) && [[ $output == *"[       OK ]"* && $output != *SKIPPED* ]]; then
    echo "passed: $1"
  else
    printf 'FAILED: %s\n%s\n' "$1" "$output"
    return 1
  fi
}
export -f judge

# each_specimen LABEL TEST [WRAPPER...]: a process for each, as a fault spoils all that follows it.
each_specimen() {
  specimens | xargs -P "$jobs" -I{} bash -c 'judge "$@"' - "$1 {}" "${@:3}" "$tests/stress_test" \
    "--gtest_filter=GpuStress.$2/{}"
}

kernels() {
  local status=0
  each_specimen stress '*' || status=1
  judge "large tensors" "$tests/stress_test" --gtest_filter='GpuLargeTensors.*' || status=1
  judge "memory" "$tests/stress_test" --gtest_filter='GpuMemory.*' || status=1
  return $status
}

# Fails unless every seed is accounted for, so a process that crashes shows too.
graphs() {
  # Several shares for each process even out their times. Eight seeds in a row share their kernels.
  local share=$((($2 - $1 + 32 * jobs - 1) / (32 * jobs) * 8)) first
  # Every new kernel scans the cache, so it is kept small, and the user's own is spared.
  cache=$(mktemp -d) && trap 'rm -rf "$cache"' EXIT
  export FUSEMM_CACHE_DIR=$cache FUSEMM_CACHE_LIMIT_MB=16
  # The reference's tensors would otherwise take fresh pages from the system each time.
  export MALLOC_MMAP_THRESHOLD_=$((1 << 25)) MALLOC_TRIM_THRESHOLD_=$((1 << 30)) MALLOC_TOP_PAD_=$((1 << 26))
  for ((first = $1; first < $2; first += share)); do echo "$first:$((first + share < $2 ? first + share : $2))"; done |
    timeout "${TIME_LIMIT:-0}" xargs -P "$jobs" -I{} env FUSEMM_TEST_SEEDS={} "$tests/random_test" --gtest_brief=1 \
      --gtest_filter='GpuRandomGraphs.*' 2>&1 |
    awk -v wanted=$(($2 - $1)) '
      /^seed [0-9]+ (passed|failed|skipped)/ { for (i = 3; i <= NF; i++) count[$i]++; next }
      !/^(Running main|\[=====|\[  PASSED)/
      END {
        for (word in count) print word ": " count[word] | "sort"
        close("sort")
        exit count["passed"] + count["skipped"] != wanted
      }'
}

sanitize() {
  local status=0
  [ $# != 0 ] || set -- memcheck racecheck synccheck
  for tool; do
    local flags=${FUSEMM_NVRTC_FLAGS:-}
    [ "$tool" != racecheck ] || flags+=" -DFUSEMM_RACECHECK"
    FUSEMM_NVRTC_FLAGS=$flags each_specimen "$tool" TinyCaseMatchesTheReference \
      compute-sanitizer --tool "$tool" --error-exitcode 1 || status=1
  done
  return $status
}

case ${1:-}:$# in
  kernels:1 | graphs:3 | sanitize:*) "$@" ;;
  *) sed -n '2,5s/^# \?//p' "$0" >&2; exit 1 ;;
esac
