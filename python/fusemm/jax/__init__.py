"""Runs JAX functions as fusemm's kernels. docs/guide/jax.md is the manual."""

from ._experts import Experts, Quantized, expert_layer
from ._function import Function, jit
from ._packed import Packed

__all__ = ["Experts", "Function", "Packed", "Quantized", "expert_layer", "jit"]
