"""The entry point of torch.compile's back end. It loads the compiler only when a graph comes."""

import importlib.metadata
from collections.abc import Callable, Mapping, Sequence
from typing import Any


class _Backend:
    __name__ = "fusemm"

    def __call__(
        self, module: Any, inputs: Sequence[Any], *, mode: str | None = None, options: Mapping[str, Any] | None = None
    ) -> Callable[..., Any]:
        from ._compile.backend import compile_graph

        return compile_graph(module, inputs, mode, options or {})

    def reset(self) -> None:
        """torch.compiler.reset() calls it."""
        from ._compile.weights import forget_all

        forget_all()


backend = _Backend()


def register() -> None:
    """For a copy of the package without its entry point. With one, Dynamo need not be imported, which is slow."""
    if not importlib.metadata.entry_points(group="torch_dynamo_backends", name="fusemm"):
        from torch._dynamo import register_backend

        register_backend(backend, name="fusemm")
