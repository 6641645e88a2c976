"""Runs JAX functions as fusemm's kernels. docs/guide/jax.md is the manual."""

from ._function import Function, jit
from ._packed import Packed

__all__ = ["Function", "Packed", "jit"]
