"""Replaces a model's linear layers, block by block, with weights from a quantizer or a checkpoint."""

import sys
import warnings
from collections.abc import Callable
from typing import Protocol

from torch import nn
from tqdm.auto import tqdm

from . import recognize, save_hook
from .layers import linear_layers
from .mlp import FusedExperts, FusedMlp
from .weights import Weights, can_concatenate

_SAME_INPUT = (
    ("q_proj", "k_proj", "v_proj"),
    ("query", "key", "value"),
    ("wq", "wk", "wv"),
    ("gate_proj", "up_proj"),
    ("q_a_proj", "kv_a_proj_with_mqa"),
)
_HOOKS = (
    "_forward_pre_hooks",
    "_forward_pre_hooks_with_kwargs",
    "_forward_hooks",
    "_forward_hooks_with_kwargs",
    "_forward_hooks_always_called",
)


class Source(Protocol):
    """Gives a module's quantized weights, or None to leave it as it is."""

    def linear(self, name: str, module: nn.Module) -> Weights | None: ...

    def experts(self, name: str, module: nn.Module) -> tuple[Weights, Weights] | None: ...


def _successor(old: nn.Module, new: nn.Module) -> nn.Module:
    """It takes over the very tables of hooks, so that their handles still remove them."""
    for table in _HOOKS:
        setattr(new, table, getattr(old, table))
    return new.eval()


def _convert_experts(name: str, module: nn.Module, source: Source) -> nn.Module:
    if (activation := recognize.experts_activation(module)) is None:
        warnings.warn(f"{type(module).__name__} stays unquantized: it is no plain gated MLP", stacklevel=1)
        return module
    weights = source.experts(name, module)
    return module if weights is None else FusedExperts(*weights, activation, module.get_parameter("down_proj").dtype)


def _convert_linears(name: str, module: nn.Module, source: Source, *, may_merge: bool) -> nn.Module:
    linears, prefix = recognize.linears_in(module), f"{name}." if name else ""
    found = {key: weights for key, layer in linears.items() if (weights := source.linear(prefix + key, layer))}
    dtypes = {key: recognize.weight_of(layer).dtype for key, layer in linears.items()}

    is_whole = name != "" and len(found) == len(linears) and len(set(dtypes.values())) == 1
    if is_whole and (form := recognize.mlp_form(module, linears)):
        inner = [found[key] for key in form.inner]
        if can_concatenate(inner):
            return FusedMlp(form, inner, found[form.down], dtypes[form.down])

    merged = [keys for keys in _SAME_INPUT if may_merge and all(key in found for key in keys)]
    for keys in merged + [(key,) for key in found if not any(key in keys for keys in merged)]:
        for key, layer in zip(keys, linear_layers([found.pop(key) for key in keys], dtypes[keys[0]]), strict=True):
            module.add_module(key, _successor(linears[key], layer))
    return module


def _blocks(model: nn.Module) -> list[list[str]]:
    """All names of each module that holds weights to convert. Only names, so that a replaced module is freed."""
    names: dict[nn.Module, list[str]] = {}
    for name, module in model.named_modules(remove_duplicate=False):
        if recognize.holds_experts(module) or recognize.linears_in(module):
            names.setdefault(module, []).append(name)
    return list(names.values())


def convert(model: nn.Module, source: Source, *, progress: bool, after: Callable[[str], None] | None = None) -> None:
    """Only one block's weights exist unpacked at a time. `after` gets the name of each block that is done."""
    model.eval().requires_grad_(False)
    # In cross attention, q has another input than k and v.
    has_encoder = getattr(getattr(model, "config", None), "is_encoder_decoder", False)
    for name, *aliases in tqdm(
        _blocks(model), desc="Converting", unit="block", leave=False, disable=None if progress else True
    ):
        module = model.get_submodule(name)
        if recognize.holds_experts(module):
            converted = _convert_experts(name, module, source)
        else:
            converted = _convert_linears(name, module, source, may_merge=not has_encoder and "cross" not in name)
        if converted is not module:
            for place in name, *aliases:
                model.set_submodule(place, _successor(module, converted))
        if after:
            after(name)

    if "transformers" in sys.modules and isinstance(model, sys.modules["transformers"].PreTrainedModel):
        from . import attention

        attention.install(model)
    save_hook.install()
