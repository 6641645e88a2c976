#!/usr/bin/env bash
# lint.sh BUILD [FILE...]: checks format, clang-tidy, ruff and mypy on the files given, or on all.
set -uo pipefail
cd "$(dirname "$0")/.."
build=$1
shift
files=("$@")
[ $# != 0 ] || mapfile -t files < <(git ls-files --cached --others --exclude-standard)

matching() { printf '%s\n' "${files[@]}" | { grep -E "$1" || true; }; }

status=0
matching '\.(h|cpp|cuh)$' | xargs -r clang-format-19 --dry-run --Werror || status=1
# Headers are checked through the files that include them.
matching '\.cpp$' | xargs -r python3 scripts/tidy.py "$build" || status=1
matching '\.py$' | xargs -r .venv/bin/ruff check --quiet || status=1
matching '\.py$' | xargs -r .venv/bin/ruff format --quiet --diff || status=1
matching '\.py$' | sed '\,\(^\|/\)tests/,d' | xargs -r .venv/bin/mypy --no-error-summary || status=1
[ $status != 0 ] || echo "lint: clean"
exit $status
