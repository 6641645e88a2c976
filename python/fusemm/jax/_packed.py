"""Packed weights, as a pytree."""

from dataclasses import dataclass, field
from typing import Any

import jax


@dataclass(frozen=True)
class Format:
    """What a packed array stands for."""

    positions: tuple[int, ...]
    tree: Any
    types: tuple[jax.ShapeDtypeStruct, ...]
    packing: str

    def restore(self, others: list[Any]) -> list[Any]:
        """All arguments, with their types in the place of the constant ones."""
        args = list(others)
        for position, constant in zip(self.positions, self.tree.unflatten(self.types), strict=True):
            args.insert(position, constant)
        return args


@jax.tree_util.register_dataclass
@dataclass(eq=False)
class Packed:
    """The constant arguments of a function, as its kernels read them. `Function.pack` makes one.

    It is a pytree with one leaf, an array of bytes in a private layout. So it can be an argument of `jax.jit`, be split
    by `shard_map` as it was joined, and be stacked for `lax.scan`.
    """

    _data: Any
    _format: Format = field(metadata={"static": True})

    def __repr__(self) -> str:
        return f"Packed({', '.join(f'{kind.dtype}{list(kind.shape)}' for kind in self._format.types)})"
