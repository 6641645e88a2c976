#!/usr/bin/env bash
# fuzz.sh FORMAT [SECONDS]: fuzzes the reader of hlo, stablehlo, safetensors or tuning files for that much CPU time.
# The corpus and any find stay in build-fuzz/FORMAT.
set -euo pipefail
cd "$(dirname "$0")/.."
format=${1:?give a format: hlo, stablehlo, safetensors or tuning}
seconds=${2:-600}
folder=build-fuzz/$format
corpus=$folder/corpus
mkdir -p "$corpus"

# The tests' programs, and those that stand in their source as raw strings.
seed_programs() {
  cp tests/programs/*."$1" "$corpus"
  cp tests/readers/pairs/*."$1" "$corpus"
  perl -0777 -ne 'while (/R"(\w*)\((.*?)\)\1"/gs) { open my $f, ">", "'"$corpus"'/test" . ++$n; print $f $2 }' "${@:2}"
}

case $format in
  hlo) seed_programs hlo tests/readers/hlo_test.cpp tests/experts/top_k_test.cpp tests/layer/{argmax,scatter}_test.cpp ;;
  stablehlo) seed_programs mlir tests/readers/stablehlo_test.cpp tests/experts/top_k_test.cpp ;;
  tuning) cp tests/compiler/tuning_v1.json "$corpus" ;;
  safetensors)
    for type in BOOL:1 I8:1 U8:1 F8_E4M3:1 F8_E8M0:1 BF16:2 U16:2 F32:4 I64:8; do
      header='{"__metadata__":{"a":"b"},"x":{"dtype":"%s","shape":[2,3],"data_offsets":[0,%d]},'
      header+='"y":{"dtype":"F16","shape":[0],"data_offsets":[0,0]}}'
      bytes=$((6 * ${type#*:}))
      perl -e 'print pack("Q</a*", sprintf(shift, @ARGV)), "\1" x $ARGV[1]' "$header" "${type%:*}" $bytes >"$corpus/$type"
    done ;;
  *) echo "fuzz.sh: there is no format '$format'" >&2; exit 1 ;;
esac

# The words that the readers know.
grep -ohE '"[A-Za-z0-9_.<>=-]{2,}"' src/readers/*.cpp src/ir/{op.cpp,dtype.h} src/compiler/records.cpp | sort -u >"$folder/words"

cmake -S . -B build-fuzz -G Ninja --log-level=NOTICE -DFUSEMM_FUZZ=ON -DCMAKE_CXX_COMPILER=clang++-19 >/dev/null
cmake --build build-fuzz --target "${format}_fuzzer"

# libFuzzer's own limit is in wall time, which says little on a busy machine.
ulimit -S -t "$seconds"
status=0
build-fuzz/fuzz/"$format"_fuzzer "$corpus" -dict="$folder/words" -max_len=8192 -len_control=0 -timeout=600 -rss_limit_mb=2048 \
  -artifact_prefix="$folder/" || status=$?
[ $status = $((128 + $(kill -l XCPU))) ] || exit 1
echo "$format: clean for $seconds s of CPU time"
