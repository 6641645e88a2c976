"""Rounds a model's own weights to the nearest codes."""

import copy
from collections.abc import Callable, Iterable
from typing import TypeVar

from torch import Tensor, nn

from ..._ops.schemes import SCHEMES, rounded
from ..._tensors.checks import FLOATS, expect_choice, expect_dtype, is_finite
from ..._tensors.slicing import LinearParams, merge
from ..._tensors.stored import aligned
from ..analysis import recognize
from ..convert import convert
from .choice import chosen_names

Model = TypeVar("Model", bound=nn.Module)


class Quantizer:
    def __init__(
        self, model: nn.Module, scheme: str, skip: Iterable[str], values: Callable[[str, Tensor], Tensor]
    ) -> None:
        """`values` gives a parameter's values, from its key and the parameter itself."""
        expect_choice("scheme", scheme, SCHEMES)
        self.names = chosen_names(model, skip)
        self._scheme, self._values = SCHEMES[scheme], values

    def linear(self, name: str, module: nn.Module) -> LinearParams | None:
        if name not in self.names:
            return None
        bias = None if module._parameters.get("bias") is None else self._parameter(name, module, "bias")
        return rounded(recognize.weight_of(module, self._parameter(name, module, "weight")), self._scheme, bias)

    def experts(self, name: str, module: nn.Module) -> tuple[LinearParams, LinearParams] | None:
        if name not in self.names:
            return None
        halves = self._parameter(name, module, "gate_up_proj").chunk(2, 1)
        gate_up = merge([rounded(half, self._scheme) for half in halves])
        return gate_up, rounded(self._parameter(name, module, "down_proj"), self._scheme)

    def _parameter(self, name: str, module: nn.Module, key: str) -> Tensor:
        return self._values(f"{name}.{key}", aligned(module.get_parameter(key).detach()))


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
