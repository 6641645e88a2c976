"""NVIDIA's libraries, among the packages that this interpreter can import."""

import importlib.util

from . import _core


def find() -> list[str]:
    """Has the library search their folders, and returns those."""
    package = importlib.util.find_spec("nvidia")
    return _core.use_nvidia_packages(list(package.submodule_search_locations or ()) if package else [])
