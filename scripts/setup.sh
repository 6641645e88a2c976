#!/usr/bin/env bash
# setup.sh [lint]: installs what the build (or the linters) lack on Debian or Ubuntu, and nothing that is present.
set -euo pipefail
cd "$(dirname "$0")/.."

cuda_wheels=(
  "nvidia-cuda-runtime==13.0.*" "nvidia-cuda-crt==13.0.*" "nvidia-cuda-cccl==13.0.*" "nvidia-cuda-nvrtc==13.0.*"
  "nvidia-cublas==13.1.*" "nvidia-cudnn-cu13==9.19.*"
)
lint_wheels=("ruff==0.17.*" "mypy==2.5.*")

has() { command -v "$1" >/dev/null; }

has_header() {
  local folder
  for folder in /usr/include /usr/local/include "${CUDA_HOME:-/usr/local/cuda}/include" \
    .venv/lib/*/site-packages/nvidia/*/include; do
    [ -e "$folder/$1" ] && return
  done
  return 1
}

apt_install() {
  local as_root=(env DEBIAN_FRONTEND=noninteractive)
  has apt-get || return 1
  if [ "$(id -u)" != 0 ]; then
    has sudo || return 1
    as_root=(sudo "${as_root[@]}")
  fi
  echo "Installing $*"
  "${as_root[@]}" apt-get -qq update || true
  "${as_root[@]}" apt-get -qq install -y --no-install-recommends "$@" >/dev/null
}

require() {
  [ $# = 0 ] || apt_install "$@" || {
    echo "setup: missing, and could not be installed: $*" >&2
    return 1
  }
}

pip_install() {
  if [ ! -x .venv/bin/pip ]; then
    python3 -c 'import ensurepip' 2>/dev/null || require python3-venv || return 1
    python3 -m venv .venv || return 1
  fi
  echo "Installing $* into .venv"
  .venv/bin/pip install -q --disable-pip-version-check "$@"
}

set_up_build() {
  local tools=() libraries=()
  has "${CXX:-c++}" || tools+=(g++)
  has cmake || tools+=(cmake)
  has ninja || tools+=(ninja-build)
  require "${tools[@]}"

  has_header fmt/core.h || libraries+=(libfmt-dev)
  has_header nlohmann/json.hpp || libraries+=(nlohmann-json3-dev)
  has_header CLI/CLI.hpp || libraries+=(libcli11-dev)
  has_header gmock/gmock.h || libraries+=(libgtest-dev libgmock-dev)
  require "${libraries[@]}" || echo "setup: CMake will try to fetch them" >&2

  # A GPU with only its driver: NVIDIA's Python packages hold the headers and libraries.
  if ! has_header nvrtc.h && nvidia-smi -L >/dev/null 2>&1; then
    pip_install "${cuda_wheels[@]}" || echo "setup: there is a GPU but no CUDA toolkit; the build will be CPU-only" >&2
  fi
}

set_up_lint() {
  local tools=()
  has clang-format-19 || tools+=(clang-format-19)
  has clang-tidy-19 || tools+=(clang-tidy-19)
  require "${tools[@]}"
  [ -x .venv/bin/ruff ] && [ -x .venv/bin/mypy ] || pip_install "${lint_wheels[@]}"
}

"set_up_${1:-build}"
