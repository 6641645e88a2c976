"""From a Python function to StableHLO with a flat list of parameters."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from .. import _core

# Captured arrays up to this size are written into the program, where fusion can read them: masks, shifts and the like.
_LARGEST_LITERAL = 64


def type_of(value: Any) -> jax.ShapeDtypeStruct:
    """A value's type, without its sharding."""
    kind = value if isinstance(value, jax.ShapeDtypeStruct) else jax.typeof(value)
    return jax.ShapeDtypeStruct(kind.shape, kind.dtype, weak_type=kind.weak_type)


@dataclass(frozen=True)
class Lowered:
    """A function for one set of argument types. Its parameters are the arguments' leaves, then what it captured."""

    name: str
    text: str
    values: list[Any]
    constants: tuple[int, ...]
    captured: list[Any]  # Those of the constants that are no arguments.
    results: list[jax.ShapeDtypeStruct]
    result_tree: Any

    def graph(self) -> _core.Graph:
        return _core.Graph.parse(self.text, self.name)

    def variable_values(self) -> list[Any]:
        constants = set(self.constants)
        return [value for index, value in enumerate(self.values) if index not in constants]


def _refuse_effects(jaxpr: Any, name: str) -> None:
    """Collectives and callbacks fail while they are lowered, before the reader could name them."""
    for equation in jaxpr.eqns:
        if equation.effects:
            for inner in equation.params.values():
                if hasattr(inner, "eqns"):
                    _refuse_effects(inner, name)
            raise _core.Error(f"{name}: unsupported operation '{equation.primitive}'; move it out of the function")


def _hides_arrays(jaxpr: Any) -> bool:
    """Whether an inner `jax.jit` captures a large array, which would be written into the program and never packed."""
    inners = (inner for equation in jaxpr.eqns for inner in equation.params.values() if hasattr(inner, "eqns"))
    return any(
        any(np.size(value) > _LARGEST_LITERAL for value in getattr(inner, "consts", ())) or _hides_arrays(inner)
        for inner in inners
    )


def constant_leaves(args: Sequence[Any], constants: Sequence[int]) -> list[int]:
    """The positions among all leaves of those in the constant arguments."""
    owners = [position for position, arg in enumerate(args) for _ in jax.tree.leaves(arg)]
    return [index for index, owner in enumerate(owners) if owner in constants]


def lower(
    function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any], constants: Sequence[int]
) -> Lowered:
    """`constants` are positions in `args`. Captured arrays are constants too, unless an outer function traces them."""
    name = getattr(function, "__name__", type(function).__name__)
    arg_types, kwarg_types = jax.tree.map(type_of, (tuple(args), kwargs))
    closed, results = jax.make_jaxpr(function, return_shape=True)(*arg_types, **kwarg_types)
    _refuse_effects(closed.jaxpr, name)
    if _hides_arrays(closed.jaxpr):
        with jax.disable_jit():  # The partial is a new function, whose trace JAX has not cached.
            closed = jax.make_jaxpr(functools.partial(function))(*arg_types, **kwarg_types)

    leaves = jax.tree.leaves((tuple(args), kwargs))
    captured = {
        index: value
        for index, value in enumerate(closed.consts)
        if isinstance(value, jax.core.Tracer) or np.size(value) > _LARGEST_LITERAL
    }
    fixed = [i for i, value in enumerate(captured.values(), len(leaves)) if not isinstance(value, jax.core.Tracer)]

    def flat(inputs: list[Any], given: dict[int, Any]) -> Any:
        consts = [given.get(index, value) for index, value in enumerate(closed.consts)]
        return jax.core.eval_jaxpr(closed.jaxpr, consts, *inputs)

    flat.__name__ = name
    # A tracer keeps its type: under shard_map that says along which axes it varies.
    given = {
        index: value if isinstance(value, jax.core.Tracer) else type_of(value) for index, value in captured.items()
    }
    traced = jax.jit(flat, keep_unused=True).trace(jax.tree.leaves((arg_types, kwarg_types)), given)
    # For the CPU, JAX would spell out ragged_dot as a masked dense matmul.
    text = traced.lower(lowering_platforms=("cuda",)).as_text()
    return Lowered(
        name=name,
        text=text,
        values=[*leaves, *captured.values()],
        constants=(*constant_leaves(args, constants), *fixed),
        captured=[value for value in captured.values() if not isinstance(value, jax.core.Tracer)],
        results=[jax.ShapeDtypeStruct(result.shape, result.dtype) for result in jax.tree.leaves(results)],
        result_tree=jax.tree.structure(results),
    )
