"""scikit-build-core, and CUDA's headers from NVIDIA's packages on a machine that has no toolkit."""

import os
from pathlib import Path

from scikit_build_core import build
from scikit_build_core.build import *  # noqa: F403

_HEADER_PACKAGES = [
    "nvidia-cuda-runtime==13.0.*",
    "nvidia-cuda-crt==13.0.*",
    "nvidia-cuda-cccl==13.0.*",
    "nvidia-cuda-nvrtc==13.0.*",
    "nvidia-cublas==13.1.*",
]

_Settings = dict[str, str | list[str]] | None


def _header_packages() -> list[str]:
    toolkits = [os.environ.get("CUDA_HOME", ""), "/usr/local/cuda", "/usr/local", "/usr"]
    has_toolkit = any((Path(toolkit) / "include/nvrtc.h").exists() for toolkit in toolkits if toolkit)
    return [] if has_toolkit or os.environ.get("FUSEMM_CUDA") == "OFF" else _HEADER_PACKAGES


def get_requires_for_build_wheel(config_settings: _Settings = None) -> list[str]:  # type: ignore[no-redef]
    return build.get_requires_for_build_wheel(config_settings) + _header_packages()


def get_requires_for_build_editable(config_settings: _Settings = None) -> list[str]:  # type: ignore[no-redef]
    return build.get_requires_for_build_editable(config_settings) + _header_packages()
