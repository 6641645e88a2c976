"""What a quantized layer hands out as its weight and its bias. A write to either counts or raises."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch._compile import _disable_dynamo  # Unlike the public one, it does not import Dynamo.
from torch.utils._pytree import tree_leaves, tree_map_only

READ_ONLY = (
    "a quantized layer's weight is read-only: change it, or merge adapters into it, before quantize; "
    "or clone it, for a copy to write to"
)
BIAS_IN_PLACE = "a quantized layer's bias can change only in place, as with bias.copy_(values)"


def _address(tensor: Tensor) -> int | None:
    is_dense = type(tensor) in (Tensor, Weight) and tensor.layout == torch.strided
    return tensor.untyped_storage().data_ptr() if is_dense else None


def is_view_of(value: object, tensor: Tensor | None) -> bool:
    return value is None if tensor is None else isinstance(value, Tensor) and tensor.is_set_to(value)


def _is_read_only(value: object) -> bool:
    """`nn.Parameter` keeps the class of its tensor, but the result belongs to another module."""
    return isinstance(value, Weight) and not isinstance(value, nn.Parameter)


class Weight(Tensor):
    """A dequantized copy, in which a write would be lost. Its views are read-only too, and other results are plain."""

    @staticmethod
    @_disable_dynamo
    def of(make: Callable[[], Tensor]) -> Tensor:
        with torch.inference_mode(False):  # An inference tensor does not count its writes.
            return Tensor._make_subclass(Weight, make())

    @classmethod
    @_disable_dynamo
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func == Tensor.data.__set__ and _is_read_only(args[0]):  # type: ignore[attr-defined]
            raise RuntimeError(READ_ONLY)
        with torch._C.DisableTorchFunctionSubclass():
            weights = [value for value in tree_leaves((args, kwargs)) if _is_read_only(value)]
            versions = [weight._version for weight in weights]
            result = func(*args, **(kwargs or {}))
            if versions != [weight._version for weight in weights]:
                raise RuntimeError(READ_ONLY)
            if func in (Tensor.numpy, Tensor.__array__):
                result.flags.writeable = result.flags.owndata
            if func == Tensor._base.__get__ or isinstance(result, torch.Size):  # type: ignore[union-attr]
                return result
            addresses = {_address(weight) for weight in weights}

            def protected(tensor: Tensor) -> Tensor:
                return (
                    tensor.as_subclass(Weight) if type(tensor) is Tensor and _address(tensor) in addresses else tensor
                )

            return tree_map_only(Tensor, protected, result)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.clone().__reduce_ex__(protocol)


class Bias(Tensor):
    """A view of the bias that the kernels read. Pointing it at other memory would leave them with the old."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def of(view: Tensor) -> Tensor:
        return view if torch.compiler.is_compiling() else view.as_subclass(Bias)

    @property
    def data(self) -> Tensor:
        return super().detach()

    @data.setter
    def data(self, values: Tensor) -> None:
        if isinstance(self, nn.Parameter):
            Tensor.data.__set__(self, values)  # type: ignore[attr-defined]
        elif not is_view_of(values, self):  # `bias.data += 1` assigns what it has changed in place.
            raise RuntimeError(BIAS_IN_PLACE)

    def detach(self) -> Tensor:
        return Tensor._make_subclass(Bias, self)

    def set_(self, *args: Any, **keywords: Any) -> Tensor:
        raise RuntimeError(BIAS_IN_PLACE)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.clone().__reduce_ex__(protocol)
