"""What a quantized layer hands out as its weight and its bias. A write to either counts or raises."""

from collections.abc import Callable
from typing import Any, NamedTuple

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
# These need no values: questions, functions that take only a type and a shape from an operand, and views.
_QUESTIONS = """
    dim element_size get_device is_complex is_cpu is_cuda is_floating_point is_meta is_nested is_quantized is_sparse
    itemsize layout nbytes ndim ndimension nelement numel size
""".split()  # noqa: SIM905
_ONLY_FORM = {*_QUESTIONS, "__len__", "get grad", "get grad_fn", "get is_leaf", "get requires_grad", "result_type"}
_ONLY_FORM |= {name for kind in ("empty", "full", "ones", "zeros") for name in (f"new_{kind}", f"{kind}_like")}
_FORM_OF_SECOND = {"to", "type_as"}
_VIEWS = {"__getitem__", "detach", "get data", "get mT", "get T", "t", "transpose"}


class Form(NamedTuple):
    shape: torch.Size
    dtype: torch.dtype
    device: torch.device

    def blank(self) -> Tensor:
        """It has the memory of one element."""
        return torch.empty((), dtype=self.dtype, device=self.device).expand(self.shape)


def is_view_of(value: object, tensor: Tensor | None) -> bool:
    return value is None if tensor is None else isinstance(value, Tensor) and tensor.is_set_to(value)


def _address(tensor: Tensor) -> int | None:
    is_dense = type(tensor) is Tensor and tensor.layout == torch.strided
    return tensor.untyped_storage().data_ptr() if is_dense else None


def _call_on_values(function: Any, args: Any, keywords: dict[str, Any]) -> Any:
    """Gives it plain tensors in the place of weights, and makes weights of the views that it returns."""
    values = {id(leaf): leaf._values() for leaf in tree_leaves((args, keywords)) if isinstance(leaf, Weight)}
    versions, addresses = [each._version for each in values.values()], set(map(_address, values.values()))
    args, keywords = tree_map_only(Weight, lambda weight: values[id(weight)], (args, keywords))
    result = function(*args, **keywords)
    if versions != [each._version for each in values.values()]:
        raise RuntimeError(READ_ONLY)

    def protected(tensor: Tensor) -> Tensor:
        if _address(tensor) not in addresses:
            return tensor
        view = Weight.of(Form(tensor.shape, tensor.dtype, tensor.device), lambda: tensor)
        view._plain = tensor
        return view

    return result if isinstance(result, torch.Size) else tree_map_only(Tensor, protected, result)


def _call_without_values(name: str, function: Any, args: Any, keywords: dict[str, Any]) -> Any:
    """`NotImplemented` if the call needs values, or they are at hand."""
    weights = [leaf for leaf in tree_leaves((args, keywords)) if isinstance(leaf, Weight)]
    if len(weights) != 1 or (weight := weights[0])._plain is not None or "out" in keywords or not args:
        return NotImplemented
    first, *others = args
    if name in _ONLY_FORM or (name in _FORM_OF_SECOND and first is not weight):
        args, keywords = tree_map_only(Weight, lambda weight: weight._form.blank(), (args, keywords))
        return function(*args, **keywords)
    if (
        name == "to"
        and function(element := weight._form._replace(shape=torch.Size()).blank(), *others, **keywords) is element
    ):
        return weight
    if name in _VIEWS and all(type(leaf) in (int, slice) for leaf in tree_leaves((others, keywords))):
        form = weight._form._replace(shape=function(weight._form.blank(), *others, **keywords).shape)
        return Weight.of(form, lambda: function(weight._values(), *others, **keywords))
    return NotImplemented


class Weight(Tensor):
    """A dequantized copy, in which a write would be lost. Its views are read-only too, and other results are plain.

    Its values are computed when a call first needs them. Nothing could see a write through DLPack, a storage or an
    address, so it hands out none of these.
    """

    _is_hf_initialized = True  # transformers then leaves it out when it initializes a model.
    _form: Form
    _make: Callable[[], Tensor]
    _keeps_values: bool
    _plain: Tensor | None = None

    @staticmethod
    @_disable_dynamo
    def of(form: Form, make: Callable[[], Tensor], *, keeps_values: bool = True) -> "Weight":
        with torch.inference_mode(False):
            weight: Weight = Tensor._make_wrapper_subclass(
                Weight, form.shape, dtype=form.dtype, device=form.device, dispatch_sizes_strides_policy="sizes"
            )
        vars(weight).update(_form=form, _make=make, _keeps_values=keeps_values)
        return weight

    def _values(self) -> Tensor:
        if self._plain is not None:
            return self._plain
        with torch.inference_mode(False):  # An inference tensor does not count its writes.
            values = self._make().to(self._form.device, self._form.dtype)  # The layer may have moved since.
        if self._keeps_values:
            self._plain = values
        return values

    # Dynamo takes it for an object like any other, so it follows only what is written in Python.
    shape = property(lambda self: self._form.shape)
    dtype = property(lambda self: self._form.dtype)
    device = property(lambda self: self._form.device)
    # Without these it would compare identities.
    __eq__ = _disable_dynamo(lambda self, other: Tensor.__eq__(self, other))  # type: ignore[assignment]
    __ne__ = _disable_dynamo(lambda self, other: Tensor.__ne__(self, other))  # type: ignore[assignment]
    __hash__ = Tensor.__hash__

    @property
    def requires_grad(self) -> bool:
        return self._plain is not None and self._plain.requires_grad

    @requires_grad.setter
    def requires_grad(self, value: bool) -> None:
        self.requires_grad_(value)

    def requires_grad_(self, requires_grad: bool = True) -> Tensor:
        if requires_grad != self.requires_grad:
            self._values().requires_grad_(requires_grad)
        return self

    @classmethod
    @_disable_dynamo
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name in ("__get__", "__set__"):
            name = f"{name.strip('_')} {getattr(func.__self__, 'fget', func.__self__).__name__}"
        if name in _ESCAPES and not kwargs.get("copy"):
            raise RuntimeError(READ_ONLY)
        if (result := _call_without_values(name, func, args, kwargs)) is NotImplemented:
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
        parameter = nn.Parameter(self._values().detach().clone(), self.requires_grad)
        vars(self).clear()
        super().__setattr__("__class__", nn.Parameter)
        torch._C._swap_tensor_impl(self, parameter)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.clone().__reduce_ex__(protocol)


def _answer(name: str) -> property:
    return property(lambda weight: getattr(weight._form.blank(), name))


for _name in _QUESTIONS:
    setattr(Weight, _name, _answer(_name))


def _before_sharing_memory(target: Tensor, source: Tensor) -> Any:
    """`other.data = weight` takes the storage and tells no subclass. This check is the only operator that it calls."""
    with torch._C.DisableTorchFunction():
        if isinstance(source, Weight):
            with torch.inference_mode(False):
                Tensor.data.__set__(source, source._values().detach().clone())  # type: ignore[attr-defined]
        return torch.ops.aten._has_compatible_shallow_copy_type.default.decompose(target, source)


# Only tensors with a `__torch_dispatch__` have this key, and it comes before autograd's, where the check would end.
_LIBRARY = torch.library.Library("aten", "IMPL")
_LIBRARY.impl("_has_compatible_shallow_copy_type", _before_sharing_memory, "PythonTLSSnapshot")


class Bias(Tensor):
    """A view of the bias that the kernels read. Pointing it at other memory would leave them with the old."""

    _is_hf_initialized = True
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
