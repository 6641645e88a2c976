"""Rounds a model's own weights to the nearest codes."""

import copy
from collections.abc import Callable, Iterable
from typing import TypeVar

import torch
from torch import Tensor, nn

from ..._ops.quantizers import quantize_int4, quantize_tensor
from ..._tensors.checks import FLOATS, expect_choice, expect_dtype
from ..._tensors.quantized import Quantization
from ..._tensors.slicing import LinearParams, merge
from ..._tensors.stored import aligned
from ..analysis import recognize
from ..convert import convert
from .choice import chosen_names

SCHEMES = ("int4", "fp8", "fp8-block")
_GROUP = 128

Model = TypeVar("Model", bound=nn.Module)


def is_finite(tensor: Tensor) -> bool:
    """With no temporary of the tensor's size."""
    return bool(torch.stack(tensor.aminmax()).isfinite().all())


class Quantizer:
    def __init__(
        self, model: nn.Module, scheme: str, skip: Iterable[str], values: Callable[[str, Tensor], Tensor]
    ) -> None:
        """`values` gives a parameter's values, from its key and the parameter itself."""
        expect_choice("scheme", scheme, SCHEMES)
        self.names = chosen_names(model, skip)
        self._scheme, self._values = scheme, values

    def linear(self, name: str, module: nn.Module) -> LinearParams | None:
        if name not in self.names:
            return None
        bias = None if module._parameters.get("bias") is None else self._parameter(name, module, "bias")
        return self._round(recognize.weight_of(module, self._parameter(name, module, "weight")), bias)

    def experts(self, name: str, module: nn.Module) -> tuple[LinearParams, LinearParams] | None:
        if name not in self.names:
            return None
        gate_up = merge([self._round(half) for half in self._parameter(name, module, "gate_up_proj").chunk(2, 1)])
        return gate_up, self._round(self._parameter(name, module, "down_proj"))

    def _parameter(self, name: str, module: nn.Module, key: str) -> Tensor:
        return self._values(f"{name}.{key}", aligned(module.get_parameter(key).detach()))

    def _round(self, weight: Tensor, bias: Tensor | None = None) -> LinearParams:
        if self._scheme == "int4":
            return LinearParams(quantize_int4(weight, group_size=_GROUP, symmetric=False), bias)
        block = (_GROUP, _GROUP) if self._scheme == "fp8-block" else (1, 0)
        return LinearParams(quantize_tensor(weight, Quantization(block=block)), bias, input_block=block[1])


def _check_parameter(key: str, tensor: Tensor) -> None:
    if tensor.is_meta:
        raise ValueError(f"model's {key} is on the meta device, and has no values to quantize")
    expect_dtype(f"model's {key}", tensor, FLOATS)
    if tensor.numel() == 0 or not is_finite(tensor.detach()):
        raise ValueError(f"model's {key} is empty, or holds NaN or infinity")


def _stand_in(layer: nn.Module) -> nn.Module:
    """It shares the tensors and the hooks."""
    if "forward" in vars(layer):
        raise ValueError("the layer's patched forward would call the old weights: quantize a module that holds it")
    stand_in = copy.copy(layer)
    for table in "_parameters", "_buffers", "_modules", "_non_persistent_buffers_set":
        vars(stand_in)[table] = copy.copy(getattr(layer, table))
    return stand_in


def quantize(model: Model, scheme: str, *, skip: Iterable[str] = (), progress: bool = True) -> Model:
    """Rounds a model's linear layers and experts to "int4", "fp8" or "fp8-block", in place, and returns the model.

    The output head, routers, adapters, and modules with a name that matches a pattern in `skip` stay as they are. So
    does a lone linear layer, which gives a new `QuantizedLinear`.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    if recognize.is_linear(model):
        return quantize(nn.Sequential(_stand_in(model)), scheme, skip=skip, progress=False)[0]  # type: ignore[return-value]
    quantizer = Quantizer(model, scheme, skip, lambda _, parameter: parameter)
    # Before anything is replaced, so that a refusal leaves the model whole.
    for name in quantizer.names:
        for key, parameter in model.get_submodule(name).named_parameters(name):
            _check_parameter(key, parameter)
    convert(model, quantizer, progress=progress)
    return model
