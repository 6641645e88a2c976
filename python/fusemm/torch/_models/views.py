"""What a quantized layer hands out as its weight and its bias. A write to either counts or raises."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch._compile import _disable_dynamo  # Unlike the public one, it does not import Dynamo.
from torch.utils._pytree import tree_leaves, tree_map_only

READ_ONLY = (
    "a quantized layer's weight is read-only: change it, or merge adapters into it, before quantize; "
    "or clone it, for a copy to write to or to share"
)
BIAS_IN_PLACE = "a quantized layer's bias can change only in place, as with bias.copy_(values)"

# These write without counting it, or let others do so.
_ESCAPES = {"apply_", "map_", "map2_", "set data", "set_", "data_ptr", "storage", "untyped_storage"}
_ESCAPES |= {"__dlpack__", "get __cuda_array_interface__"}


def is_view_of(value: object, tensor: Tensor | None) -> bool:
    return value is None if tensor is None else isinstance(value, Tensor) and tensor.is_set_to(value)


def _address(tensor: Tensor) -> int | None:
    is_dense = type(tensor) is Tensor and tensor.layout == torch.strided
    return tensor.untyped_storage().data_ptr() if is_dense else None


def _call_on_values(function: Any, args: Any, keywords: dict[str, Any]) -> Any:
    """Gives it plain tensors in the place of weights, and makes weights of the views that it returns."""
    values = [leaf._plain for leaf in tree_leaves((args, keywords)) if isinstance(leaf, Weight)]
    versions, addresses = [each._version for each in values], set(map(_address, values))
    args, keywords = tree_map_only(Weight, lambda weight: weight._plain, (args, keywords))
    result = function(*args, **keywords)
    if versions != [each._version for each in values]:
        raise RuntimeError(READ_ONLY)

    def protected(tensor: Tensor) -> Tensor:
        return Weight.of(lambda: tensor) if _address(tensor) in addresses else tensor

    return result if isinstance(result, torch.Size) else tree_map_only(Tensor, protected, result)


class Weight(Tensor):
    """A dequantized copy, in which a write would be lost. Its views are read-only too, and other results are plain.

    Nothing could see a write through DLPack, a storage or an address, so it hands out none of these.
    """

    _plain: Tensor

    @staticmethod
    @_disable_dynamo
    def of(make: Callable[[], Tensor]) -> Tensor:
        with torch.inference_mode(False):  # An inference tensor does not count its writes.
            values = make()
            weight = Tensor._make_subclass(Weight, values, dispatch_sizes_strides_policy="sizes")  # type: ignore[call-arg]
        weight._plain = values
        return weight

    @classmethod
    @_disable_dynamo
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name in ("__get__", "__set__"):
            name = f"{name.strip('_')} {getattr(func.__self__, 'fget', func.__self__).__name__}"
        if name in _ESCAPES and not kwargs.get("copy"):
            raise RuntimeError(READ_ONLY)
        result = _call_on_values(func, args, kwargs)
        if name in ("numpy", "__array__"):
            result.flags.writeable = result.flags.owndata
        return result

    @classmethod
    @_disable_dynamo
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """For what passes over `__torch_function__`. C++ asks for `numel` whenever it takes a tensor's address."""
        if func._schema.is_mutable or func is torch.ops.aten.numel.default:
            raise RuntimeError(READ_ONLY)
        return _call_on_values(func, args, kwargs or {})

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "__class__":  # As in `swap_tensors`.
            raise RuntimeError(READ_ONLY)
        if name == "_is_param":
            self._become_parameter()
        else:
            super().__setattr__(name, value)

    def _become_parameter(self) -> None:
        """`nn.Parameter` keeps the class of its tensor, but the result belongs to another module."""
        parameter = nn.Parameter(self._plain.detach().clone(), self.requires_grad)
        del self._plain
        super().__setattr__("__class__", nn.Parameter)
        torch._C._swap_tensor_impl(self, parameter)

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
