"""Low-precision matmuls, fused with what surrounds them. Import `fusemm.torch` or `fusemm.jax`."""

from . import _core, _libraries
from ._core import Error
from ._explain import Explanation, explain
from ._settings import options

__all__ = ["Error", "Explanation", "explain", "options"]
__version__: str = _core.version

_libraries.find()
Error.__module__ = __name__
