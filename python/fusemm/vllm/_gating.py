"""Moves a gated MLP's activation into the epilogue of its first matmul."""

import inspect
from typing import Any

from torch import fx, nn
from vllm.model_executor.layers.activation import GeluAndMul, SiluAndMul

from ._linear import FusemmLinearMethod


class _Outline(fx.Tracer):
    """Sees each layer and each activation as a single call."""

    def is_leaf_module(self, m: nn.Module, module_qualified_name: str) -> bool:
        return not any(True for _ in m.children())


def _activation_of(module: nn.Module) -> str | None:
    if type(module) is GeluAndMul:
        return "gelu_tanh" if module.approximate == "tanh" else "gelu"
    return "silu" if type(module) is SiluAndMul else None


def _only_reader(mlp: nn.Module, layer: Any) -> str | None:
    """The name of the module that alone reads the layer's result, and reads nothing else."""
    if len(inspect.signature(mlp.forward).parameters) != 1:  # Another argument might choose another path.
        return None
    caller = nn.Sequential(mlp)  # fx would trace the class's `forward`, and vLLM may have given this MLP its own.
    try:
        calls = [node for node in _Outline().trace(caller).nodes if node.op == "call_module"]
    except Exception:  # The model's own code, which may do anything with a proxy.
        return None
    results = [node for node in calls if caller.get_submodule(str(node.target)) is layer]
    if layer.return_bias:  # Then the result is the first of a pair.
        results = [user for node in results for user in node.users if user.users or user.args[1:] != (1,)]
    readers = [user for node in results for user in node.users]
    is_only = len(results) == len(readers) == 1 and [n for n in calls if n.target == readers[0].target] == readers
    return str(readers[0].target).removeprefix("0.") if is_only else None


def fuse_activation(mlp: nn.Module, layer: Any, method: FusemmLinearMethod) -> None:
    """Does nothing unless `mlp` hands the layer's result straight to one of vLLM's gated activations."""
    parts = method.weight.shard.parts
    if len(parts) != 2 or parts[0] != parts[1] or layer.skip_bias_add or getattr(layer, "gather_output", False):
        return
    if not any(map(_activation_of, mlp.modules())) or (name := _only_reader(mlp, layer)) is None:
        return
    was_slow, method.activation = method.slowness(), _activation_of(mlp.get_submodule(name))
    if method.activation is None or (method.slowness() and not was_slow):
        method.activation = None
    else:
        mlp.set_submodule(name, nn.Identity())
