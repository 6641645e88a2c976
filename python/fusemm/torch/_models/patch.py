"""Changes to other libraries, which travel with the modules that need them."""

from collections.abc import Callable
from typing import Any


class Patch:
    """Calls `apply` now, and again where it is unpickled, since that process may never have quantized a model."""

    def __init__(self, apply: Callable[[], None]) -> None:
        self._apply = apply
        apply()

    def __reduce__(self) -> tuple[Any, ...]:
        return Patch, (self._apply,)
