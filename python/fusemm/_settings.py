"""How programs are compiled, for the length of a `with` block."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import asdict, dataclass, replace
from typing import Any

from . import _core


@dataclass(frozen=True)
class Settings:
    strict: bool = False
    backend: str = ""
    kernel: str = ""
    overlap: bool = True
    use_tuning_records: bool = True
    batch_invariant: bool = False
    precision: str | None = None  # For all FP8 matmuls, whatever the graph says. Only a compiled function sets it.

    def tightened(self, strict: bool, precision: str | None) -> "Settings":
        """With a compiled function's own options."""
        return replace(self, strict=self.strict or strict, precision=precision) if strict or precision else self

    def core(self, **more: Any) -> _core.Options:
        return _core.Options(**{**asdict(self), **more})


@functools.cache
def _interned(settings: Settings) -> Settings:
    """Warm calls tell settings apart by identity, so equal ones must be one object."""
    return settings


_default = _interned(Settings())
_current: ContextVar[Settings] = ContextVar("fusemm.options")


def current() -> Settings:
    return _current.get(_default)


def set_default(settings: Settings) -> None:
    """For all threads, outside their `with` blocks. A plug-in does not own the code that calls its operators."""
    global _default
    _default = _interned(settings)


@contextmanager
def options(
    *,
    strict: bool | None = None,
    backend: str | None = None,
    kernel: str | None = None,
    overlap: bool | None = None,
    use_tuning_records: bool | None = None,
    batch_invariant: bool | None = None,
) -> Iterator[None]:
    """Sets how this thread's calls are compiled inside a `with` block. What is left out keeps its value.

    Args:
        strict: Raise `Error` if a matmul or attention leaves any work to a kernel of its own.
        backend: "native", "cublaslt" or "cudnn": use it for every matmul, or raise its reason. "" lets all compete.
        kernel: The start of a kernel's name, such as "portable": use such a kernel, or raise.
        overlap: Let a kernel start, and read its packed weights, while the one before it ends.
        use_tuning_records: Prefer what `fusemm tune` recorded to the cost model.
        batch_invariant: Give a token the same bits whatever else is in its batch.
    """
    values = asdict(current())
    for name, value in zip(
        values, (strict, backend, kernel, overlap, use_tuning_records, batch_invariant), strict=False
    ):
        if value is None:
            continue
        if not isinstance(value, type(values[name])):
            raise TypeError(f"options: {name} must be a {type(values[name]).__name__}, not {type(value).__name__}")
        values[name] = value
    token = _current.set(_interned(Settings(**values)))
    try:
        yield
    finally:
        _current.reset(token)
