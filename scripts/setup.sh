#!/usr/bin/env bash
# setup.sh [test|lint]: installs what the build, the tests or the linters lack on Debian or Ubuntu.
set -euo pipefail
cd "$(dirname "$0")/.."

has() { command -v "$1" >/dev/null; }

# has_header FILE [TEXT]
has_header() {
  grep -qs "${2:-}" {/usr/include,/usr/local/include,"${CUDA_HOME:-/usr/local/cuda}/include"}/"$1"
}

# CUDA 12.4 or later, which has green contexts.
has_toolkit() { has_header nvrtc.h && has_header cuda.h cuCtxGetDevResource; }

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

# Installs dependency groups of pyproject.toml. uv takes a fraction of pip's time for PyTorch.
install_groups() {
  if [ ! -x .venv/bin/pip ]; then
    python3 -c 'import ensurepip' 2>/dev/null || require python3-venv || return 1
    python3 -m venv .venv || return 1
  fi
  [ -x .venv/bin/uv ] || .venv/bin/pip install -q --disable-pip-version-check uv || return 1
  # uv does not read pip's settings.
  local index=${PIP_INDEX_URL:-$(.venv/bin/pip config get global.index-url 2>/dev/null)}
  [ -z "$index" ] || export UV_INDEX_URL=${UV_INDEX_URL:-$index}
  echo "Installing the Python packages for $* into .venv"
  .venv/bin/uv pip install -q --system-certs --python .venv/bin/python "${@/#/--group=}"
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
  if ! has_toolkit && nvidia-smi -L >/dev/null 2>&1; then
    install_groups cuda || echo "setup: there is a GPU but no CUDA toolkit; the build will be CPU-only" >&2
  fi
}

# PyTorch brings some of CUDA's headers. Without a toolkit the build would find those, and so needs the rest.
set_up_python() {
  local groups=("$1")
  has_toolkit || groups+=(cuda)
  python3 -c 'import os, sysconfig; exit(not os.path.exists(sysconfig.get_path("include") + "/Python.h"))' ||
    require python3-dev
  install_groups "${groups[@]}"
}

# Each release of vLLM pins its own PyTorch. uv links the files that environments have in common, so they are
# downloaded and stored once.
set_up_vllm() {
  local release=$1 folder=.venv/vllm/$1 excludes=scripts/vllm_excludes.txt wanted
  ! nvidia-smi -L >/dev/null 2>&1 || excludes=/dev/null
  wanted=$(grep -F "\"vllm-$release\"" pyproject.toml | cat - "$excludes")
  [ "$wanted" != "$(cat "$folder/installed" 2>/dev/null)" ] || return 0
  echo "Installing vLLM $release into $folder"
  .venv/bin/uv venv -q --clear --no-project --python .venv/bin/python "$folder"
  # vLLM's wheel does not load beside PyTorch's CPU build.
  env -u UV_TORCH_BACKEND .venv/bin/uv pip install -q --system-certs --python "$folder/bin/python" \
    --excludes "$excludes" --group "vllm-$release"
  echo "$wanted" >"$folder/installed"
}

# The tests compile kernels with the oldest and the newest NVRTC that fusemm accepts, beside the usual one.
set_up_test() {
  set_up_python test
  local age release
  for age in oldest newest; do
    .venv/bin/uv pip install -q --system-certs --python .venv/bin/python --target ".venv/nvrtc/$age" --group "nvrtc-$age"
  done
  for release in $(scripts/vllm_releases.sh); do set_up_vllm "$release"; done
}

set_up_lint() {
  local tools=()
  has clang-format-19 || tools+=(clang-format-19)
  has run-clang-tidy-19 || tools+=(clang-tidy-19)
  require "${tools[@]}"
  set_up_python lint
}

set_up_build
[ "${1:-build}" = build ] || "set_up_$1"
