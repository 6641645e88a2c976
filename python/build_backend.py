"""scikit-build-core, with CUDA's headers from NVIDIA's packages on a machine that has no recent toolkit."""

import importlib.util
import os
from pathlib import Path
from typing import Any

from scikit_build_core import build
from scikit_build_core.build import (  # noqa: F401
    build_sdist,
    get_requires_for_build_sdist,
    prepare_metadata_for_build_editable,
    prepare_metadata_for_build_wheel,
)

_HEADER_PACKAGES = [
    "nvidia-cuda-runtime==13.0.*",
    "nvidia-cuda-crt==13.0.*",
    "nvidia-cuda-cccl==13.0.*",
    "nvidia-cuda-nvrtc==13.0.*",
    "nvidia-cublas==13.1.*",
]


def _has_recent_headers(toolkit: str) -> bool:
    """Those of CUDA 12.4 or later, which have green contexts."""
    driver, nvrtc = Path(toolkit, "include/cuda.h"), Path(toolkit, "include/nvrtc.h")
    return nvrtc.exists() and driver.exists() and b"cuCtxGetDevResource" in driver.read_bytes()


def _needs_headers() -> bool:
    toolkits = filter(None, [os.environ.get("CUDA_HOME"), "/usr/local/cuda", "/usr/local", "/usr"])
    return os.environ.get("FUSEMM_CUDA") != "OFF" and not any(map(_has_recent_headers, toolkits))


def _show_headers_to_cmake() -> None:
    if _needs_headers() and (nvidia := importlib.util.find_spec("nvidia")):
        folders = [
            str(folder) for root in nvidia.submodule_search_locations or () for folder in Path(root).glob("*/include")
        ]
        os.environ["CMAKE_INCLUDE_PATH"] = ":".join(filter(None, [os.environ.get("CMAKE_INCLUDE_PATH"), *folders]))


def get_requires_for_build_wheel(config_settings: Any = None) -> list[str]:
    return build.get_requires_for_build_wheel(config_settings) + (_HEADER_PACKAGES if _needs_headers() else [])


def get_requires_for_build_editable(config_settings: Any = None) -> list[str]:
    return build.get_requires_for_build_editable(config_settings) + (_HEADER_PACKAGES if _needs_headers() else [])


def build_wheel(*arguments: Any, **keywords: Any) -> str:
    _show_headers_to_cmake()
    return build.build_wheel(*arguments, **keywords)


def build_editable(*arguments: Any, **keywords: Any) -> str:
    _show_headers_to_cmake()
    return build.build_editable(*arguments, **keywords)
