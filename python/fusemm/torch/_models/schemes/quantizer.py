"""Rounds a model's own weights to a scheme."""

import copy
from collections.abc import Callable, Iterable
from functools import partial
from typing import TypeVar

import torch
from torch import Tensor, nn

from ...._formats.compressed_tensors import Scheme
from ..._ops.schemes import SCHEMES, has_global_scale, rounded, scheme_named
from ..._ops.search import largest_of
from ..._tensors.checks import FLOATS, expect_choice, expect_dtype, is_finite
from ..._tensors.slicing import LinearParams, merge
from ..._tensors.stored import aligned
from ..analysis import recognize
from ..analysis.experts import layout_of
from ..convert import SAME_INPUT, convert
from ..layers import is_quantized
from .choice import chosen_names, head_name
from .head import untie

Model = TypeVar("Model", bound=nn.Module)


class Quantizer:
    def __init__(
        self, model: nn.Module, scheme: Scheme, names: list[str], values: Callable[[str, Tensor], Tensor]
    ) -> None:
        """It rounds the modules with these names. `values` gives a parameter's values, from its key and itself."""
        self.names = names
        self._model, self._scheme, self._values = model, scheme, values
        self._largest: dict[tuple[str, ...], Tensor] = {}

    def linear(self, name: str, module: nn.Module) -> LinearParams | None:
        if name not in self.names:
            return None
        bias = None if module._parameters.get("bias") is None else self._parameter(name, module, "bias")
        largest = self._shared_largest(name) if has_global_scale(self._scheme) else None
        weight = recognize.weight_of(module, self._parameter(name, module, "weight"))
        return rounded(weight, self._scheme, bias, largest)

    def experts(self, name: str, module: nn.Module) -> list[LinearParams] | None:
        if name not in self.names or (layout := layout_of(module)) is None:
            return None
        return [self._merged(layout.layers(key, partial(self._parameter, name, module))) for key in layout.names]

    def _merged(self, layers: list[tuple[Tensor, Tensor | None]]) -> LinearParams:
        """An expert's gate and up share a global scale."""
        largest = None
        if has_global_scale(self._scheme):
            largest = torch.stack([largest_of(weight) for weight, _ in layers]).amax(0)
        return merge([rounded(weight, self._scheme, bias, largest) for weight, bias in layers])

    def _shared_largest(self, name: str) -> Tensor | None:
        """Other programs merge the layers that share an input, and then keep only one of their global scales."""
        own = name.rpartition(".")[2]
        keys = next((keys for keys in SAME_INPUT if own in keys), ())
        names = tuple(other for key in keys if (other := name.removesuffix(own) + key) in self.names)
        if names and names not in self._largest:
            weights = (self._parameter(other, self._model.get_submodule(other), "weight") for other in names)
            self._largest[names] = torch.stack([largest_of(weight).cpu() for weight in weights]).max()
        return self._largest.get(names)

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


def quantize(
    model: Model,
    scheme: str,
    *,
    group_size: int | None = None,
    skip: Iterable[str] = (),
    head: str | None = None,
    towers: bool = False,
    progress: bool = True,
) -> Model:
    """Rounds a model's linear layers and experts in place, and returns the model.

    The schemes "int4", "mxfp4", "nvfp4", "int8" and "fp8-weights" round only weights, and "fp8" and "fp8-block" also
    activations. `group_size` is the number of columns that share a scale, where 0 means all: by default 128 for
    "int4", and 0 for "int8" and "fp8-weights". The other schemes have their own.

    Routers, adapters, and modules with a name that matches a pattern in `skip` stay as they are. So does a lone linear
    layer, which gives a new `QuantizedLinear`, and so does the output head, unless `head` names a scheme for it.
    A language model's towers for images or sound, and their projectors, are rounded only with `towers`.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    expect_choice("head", head, (None, *SCHEMES))
    if recognize.is_linear(model) and head is None:
        holder = nn.Sequential(_stand_in(model))
        return quantize(holder, scheme, group_size=group_size, skip=skip, progress=False)[0]  # type: ignore[return-value]
    rounder = partial(Quantizer, model, values=lambda _, parameter: parameter)
    quantizers = [] if head is None else [rounder(scheme_named(head, None), [head_name(model)])]
    quantizers.append(rounder(scheme_named(scheme, group_size), chosen_names(model, skip, towers=towers)))
    if not quantizers[-1].names:
        problem = "is quantized already" if is_quantized(model) else "has no linear layer to quantize"
        raise ValueError(f"model {problem}")
    # Before anything is replaced, so that a refusal leaves the model whole.
    for name in (name for quantizer in quantizers for name in quantizer.names):
        for key, parameter in model.get_submodule(name).named_parameters(name):
            _check_parameter(key, parameter)
    convert(model, quantizers, progress=progress)
    if head is not None:
        untie(model)
    return model
