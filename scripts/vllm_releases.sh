#!/usr/bin/env bash
# vllm_releases.sh: prints the releases of vLLM that the tests run against, from the groups in pyproject.toml.
sed -n 's/^"vllm-\([0-9.]*\)" = .*/\1/p' "$(dirname "$0")/../pyproject.toml"
