"""Which of a model's layers a scheme rounds."""

import inspect
from collections.abc import Iterable, Iterator
from fnmatch import fnmatchcase
from functools import partial
from typing import Any

from torch import Tensor, nn

from ...._formats import saved
from ..._tensors.stored import read_state
from ..analysis import recognize
from ..layers import Part
from ..lora.wrappers import is_lora
from .adapters import adapter_layers
from .towers import tower_modules


def _head_of(model: nn.Module) -> Any:
    return getattr(model, "get_output_embeddings", lambda: None)()


def head_name(model: nn.Module) -> str:
    head = _head_of(model)
    names: list[str] = [name for name, module in model.named_modules() if module is head]
    if not names:
        raise ValueError(f"head is given, but {type(model).__name__} has no output head (get_output_embeddings)")
    if not recognize.is_linear(head):
        raise ValueError(f"head is given, but {names[0]} is a {type(head).__name__}, and not a plain linear layer")
    return names[0]


def _sensitive_layers(model: nn.Module) -> Iterator[nn.Module]:
    """The output head, and the routers beside experts, with or without an adapter around them."""
    head = _head_of(model)
    layers = [] if head is None else [head]
    for module in model.modules():
        if "experts" in module._modules:
            layers += module.children()
            routers = filter(None, map(module._modules.get, ("gate", "router")))  # Gemma 4's has a layer inside.
            layers += (layer for router in routers for layer in router.children())
    return filter(recognize.is_linear, (getattr(layer, "base_layer", layer) for layer in layers))


def _transposed_and_read(modules: dict[str, nn.Module]) -> Iterator[nn.Module]:
    """GPT-2's layers, where the code around them may read a weight that it takes to be [K, N]."""
    for name, module in modules.items():
        if recognize.is_conv1d(module):
            owner = name.rpartition(".")[0]
            steps = (owner if is_lora(modules[owner]) else name).split(".")
            forwards = [inspect.unwrap(type(modules[".".join(steps[:depth])]).forward) for depth in range(len(steps))]
            if any({steps[-1], "weight"} <= set(forward.__code__.co_names) for forward in forwards):
                yield module


def _memory(tensor: Tensor) -> int:
    return id(tensor) if tensor.is_meta else tensor.data_ptr()


def _tied_layers(model: nn.Module, chosen: set[nn.Module]) -> set[nn.Module]:
    """Those that share a parameter with what stays, such as an embedding. Rounding would cut the tie."""
    stays = {_memory(p) for module in model.modules() if module not in chosen for p in module.parameters(recurse=False)}
    return {layer for layer in chosen if not stays.isdisjoint(map(_memory, layer.parameters(recurse=False)))}


def _load_rounded(layer: nn.Module, state: dict[str, Tensor], prefix: str, *_: Any, is_tied: bool) -> None:
    """State dicts of version 1 may hold codes for a layer that stays unquantized."""
    if f"{prefix}codes" not in state or isinstance(layer, Part):
        return
    weight = layer.get_parameter("weight")
    rounded = read_state(state, prefix, tuple(recognize.weight_of(layer).shape), weight.device)
    for name in set(saved.NAMES) - {"bias"}:
        state.pop(prefix + name, None)
    # A tied weight comes whole, under its other name.
    state[f"{prefix}weight"] = weight if is_tied else recognize.weight_of(layer, rounded.dequantize(weight.dtype))


def chosen_names(model: nn.Module, skip: Iterable[str], *, towers: bool) -> list[str]:
    modules, skipped = dict(model.named_modules(remove_duplicate=False)), set(_sensitive_layers(model))
    for pattern in [skip] if isinstance(skip, str) else skip:
        matches = [module for name, module in modules.items() if fnmatchcase(f".{name}.", f"*.{pattern}.*")]
        if not matches:
            raise ValueError(f"skip holds {pattern!r}, which matches no module of the model")
        skipped.update(matches)
    others = set(modules.values()) - skipped - {model}
    chosen = {module for module in others if recognize.is_linear(module) or recognize.holds_experts(module)}
    chosen -= {*adapter_layers(modules), *_transposed_and_read(modules), *(() if towers else tower_modules(model))}
    chosen -= (tied := _tied_layers(model, chosen))
    for layer in others - chosen:
        if "weight" in layer._parameters and (isinstance(layer, nn.Linear) or recognize.is_conv1d(layer)):
            layer.register_load_state_dict_pre_hook(partial(_load_rounded, is_tied=layer in tied))
    return [name for name, module in modules.items() if module in chosen]
