"""Wraps the few functions of PEFT that would mistake a quantized model. Other models pass through them unchanged.

PEFT has no registry for a quantization method, and only warns of an adapter's tensors that it finds no place for.
"""

import copy
import functools
import importlib
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook

from ..analysis.reading import change_class
from ..experts.fused import FusedExperts
from ..fusion import fusion_of
from ..layers import QuantizedLinear, is_quantized, state_scope

Function = Callable[..., Any]


def patch_peft() -> None:
    _watch_for_peft()
    if integration := sys.modules.get("transformers.integrations.peft"):
        for name in "load_adapter", "get_adapter_state_dict":
            _wrap(integration.PeftAdapterMixin, name, _without_codes)


@functools.cache
def _watch_for_peft() -> None:
    """It may be imported at any later time, but it puts a model into a module of its own before it changes that."""

    def notice(*_: object) -> None:
        if not torch.compiler.is_compiling() and hasattr(sys.modules.get("peft"), "PeftModel"):
            _wrap_peft()

    register_module_module_registration_hook(notice)
    notice()


@functools.cache
def _wrap_peft() -> None:
    peft: Any = sys.modules["peft"]
    tuner = peft.tuners.tuners_utils.BaseTuner
    _wrap(tuner, "inject_adapter", _inject_adapter)
    _wrap(tuner, "_inject_parameters", _inject_parameters)
    _wrap(peft.utils.ModulesToSaveWrapper, "update", _copy_to_save)
    for name in "load_adapter", "save_pretrained":
        _wrap(peft.PeftModel, name, _without_codes)
    _wrap(importlib.import_module("peft.utils.hotswap"), "hotswap_adapter_from_state_dict", _without_codes)


@functools.cache
def _wrap(owner: Any, name: str, wrapper: Function) -> None:
    if (plain := getattr(owner, name, None)) is not None:
        setattr(owner, name, functools.wraps(plain)(lambda *args, **keywords: wrapper(plain, *args, **keywords)))


def _without_codes(plain: Function, /, *args: Any, **keywords: Any) -> Any:
    """These pick an adapter's keys from the whole state, which would be a second copy of the packed model."""
    before, state_scope.has_codes = state_scope.has_codes, False
    try:
        return plain(*args, **keywords)
    finally:
        state_scope.has_codes = before


def _former_parameters(model: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """The keys of the weights that are now packed, each with the module that stands for it."""
    for name, module in model.named_modules():
        if isinstance(module, QuantizedLinear):
            yield f"{name}.weight", module
        elif isinstance(fusion_of(module), FusedExperts):
            yield from ((f"{name}.{key}", child) for key, child in module.named_children() if is_quantized(child))


def _inject_adapter(plain: Function, /, tuner: Any, model: nn.Module, *args: Any, **keywords: Any) -> Any:
    """A pattern such as ".*q_proj.*" or "down_proj" must not match the modules that quantization has added."""
    names = {
        name
        for key, owner in _former_parameters(model)
        for name, _ in owner.named_modules(prefix=key.removesuffix(".weight"))
        if f"{name}.weight" != key
    }
    if not names:
        return plain(tuner, model, *args, **keywords)
    matches = tuner._check_target_module_exists
    tuner._check_target_module_exists = lambda config, key: key not in names and matches(config, key)
    try:
        return plain(tuner, model, *args, **keywords)
    finally:
        del tuner._check_target_module_exists


def _inject_parameters(
    plain: Function, /, tuner: Any, peft_config: Any, model: nn.Module, *args: Any, **keywords: Any
) -> Any:
    for name, owner in _former_parameters(model):
        if any(f".{name}".endswith(f".{target}") for target in peft_config.target_parameters):
            is_layer = isinstance(owner, QuantizedLinear)
            way = "name that layer in target_modules" if is_layer else "target no experts"
            raise ValueError(
                f"the adapter targets the parameter {name}, which is quantized: {way}; or start from the unquantized "
                f"model, and merge the adapter before quantize or pass skip=[{name.split('.')[-2]!r}]"
            )
    return plain(tuner, peft_config, model, *args, **keywords)


def _copy_to_save(plain: Function, /, wrapper: Any, adapter_name: str, *args: Any, **keywords: Any) -> Any:
    """An adapter holds whole weights for its `modules_to_save`, so their copies must be plain layers."""
    is_tied = any(module is not None for module in (*args, keywords.get("tied_module")))
    if is_quantized(wrapper.original_module) and not is_tied and adapter_name not in wrapper.modules_to_save:
        wrapper.modules_to_save[adapter_name] = _unquantized_copy(wrapper.original_module)
    return plain(wrapper, adapter_name, *args, **keywords)


def _unquantized_copy(module: nn.Module) -> nn.Module:
    for _, owner in _former_parameters(module):
        if type(owner) is not QuantizedLinear or owner._was_transposed:
            raise ValueError(
                f"modules_to_save holds a {type(module).__name__} with quantized experts, a quantized Conv1D or a "
                "sharded layer, which cannot take new weights: attach the adapter before quantize, or name that "
                "module in skip"
            )
    result = copy.deepcopy(module)
    for _, layer in list(_former_parameters(result)):
        assert isinstance(layer, QuantizedLinear)
        weight, bias = layer.weight.clone(), None if layer.bias is None else nn.Parameter(layer.bias.clone(), False)
        del layer.matmul
        change_class(layer, nn.Linear)
        layer._parameters.update(weight=nn.Parameter(weight, False), bias=bias)
    return result
