"""The modules that stand in for linear layers."""

import threading
import weakref
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from ..._formats import saved
from .._backup import HoldsPacked, before_write
from .._ops.decoder import Projection
from .._ops.matmul import linear
from .._ops.packing import pack
from .._ops.quantizers import quantize_tensor
from .._runtime import capability_of, wait_for_weights
from .._tensors import slicing, stored
from .._tensors.checks import FLOATS
from .._tensors.packed import PackedWeight
from .._tensors.quantized import Quantization, Quantized
from .._tensors.slicing import LinearParams, can_merge, merge
from . import sharing, views
from .analysis.reading import change_class, is_same
from .analysis.recognize import is_conv1d
from .unpaired import unpaired_linear


class PackedMatmul(nn.Module, HoldsPacked):
    """The packed rows of one or more layers that have the same input. The layers save and load it."""

    bias: Tensor | None
    expert_order: Tensor | None
    input_scale: Tensor | None

    def __init__(self, parts: Sequence[LinearParams], dtype: torch.dtype, *, is_gated: bool = False) -> None:
        super().__init__()
        self.dtype = dtype
        self.is_gated = is_gated
        self.edges = tuple(accumulate((part.weight.shape[-2] for part in parts), initial=0))
        self.has_bias = tuple(part.bias is not None for part in parts)
        self._pack(merge(parts))

    def forward(self, x: Tensor | Quantized, **epilogue: Any) -> Any:
        if epilogue.get("quantize") is None and epilogue.get("out_dtype") is None:
            epilogue["out_dtype"] = self.dtype
        x = self.rounded(x) if isinstance(x, Tensor) else x
        return linear(x, self.weight(), self.bias, **epilogue)

    def result_of(self, part: int, x: Tensor | Quantized) -> Tensor:
        """One part's columns. The kernel computes all, so merged layers are fast only where they share its result."""
        if self.is_gated:
            return self.unpaired(x, [0, 1] if len(self.has_bias) == 1 else [part])
        if len(self.has_bias) == 1:
            y: Tensor = self.forward(x)
            return y
        shared = [result for result in sharing.scope.results if is_same(result.matmul, self)]
        y = shared[0].get(part, x, self.forward) if shared and isinstance(x, Tensor) else self.forward(x)
        return y[..., self.edges[part] : self.edges[part + 1]].contiguous()

    def unpaired(self, x: Tensor | Quantized, which: list[int], counts: Tensor | None = None) -> Tensor:
        """The gate (0), the up projection (1), or both side by side."""
        x = self.rounded(x) if isinstance(x, Tensor) else x
        results = [unpaired_linear(x, self.weight(), self.bias, part == 1, self.dtype, counts) for part in which]
        return results[0] if len(results) == 1 else torch.cat(results, dim=-1)

    def weight(self) -> PackedWeight:
        return PackedWeight(self.packed, self._format)

    def projection(self) -> Projection:
        return Projection(self.weight(), self.bias, self.input_quantization())

    def input_quantization(self) -> Quantization | None:
        if self.skips_rounding:
            return None
        return slicing.input_quantization(self.input_block, self.input_scale, self.input_codes)

    def rounded(self, x: Tensor) -> Tensor | Quantized:
        quantization = self.input_quantization()
        return x.to(self.dtype) if quantization is None else quantize_tensor(x, quantization)

    def parts(self) -> list[LinearParams]:
        whole = self._unpack()
        parts = [whole.rows(range(*edges)) for edges in pairwise(self.edges)]
        return [part if has else part._replace(bias=None) for part, has in zip(parts, self.has_bias, strict=True)]

    def weight_of(self, part: int) -> Tensor:
        """One part's dequantized weight, with no values yet."""
        if torch.compiler.is_dynamo_compiling():
            return self._traced.weights[part]
        return views.Weight.of(self._form_of(part), partial(_dequantized, self, part))

    def _form_of(self, part: int) -> views.Form:
        shape = *self.shape[:-2], self.edges[part + 1] - self.edges[part], self.shape[-1]
        return views.Form(torch.Size(shape), self.dtype, self.packed.device)

    def replace_part(self, index: int, params: LinearParams) -> bool:
        """False, with nothing changed, if these cannot share a matmul with the other parts."""
        parts = [params] if len(self.has_bias) == 1 else self.parts()
        parts[index] = params
        if not can_merge(parts):
            return False
        before = dict(self.named_buffers())
        self._pack(merge(parts))
        # CUDA graphs hold the old addresses, and with PyTorch's own layers they see what `load_state_dict` loads.
        for name, old in before.items():
            new = getattr(self, name)
            if new is not None and (new.shape, new.dtype) == (old.shape, old.dtype) and not old.is_inference():
                before_write(old)
                setattr(self, name, old.copy_(new))
        wait_for_weights(self.packed)
        return True

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in super().__getstate__().items() if name != "_traced"}  # type: ignore[no-untyped-call]

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        self._traced = _TracedWeights(self)
        wait_for_weights(self.packed)

    def _pack(self, params: LinearParams) -> None:
        weight, bias, self.input_block, input_scale, self.input_codes = params
        weight = slicing.by_row(weight)  # As a state dict has it, so that loading one keeps the size and the address.
        rounding = slicing.input_quantization(self.input_block, input_scale, self.input_codes)
        self.skips_rounding = slicing.skips_rounding(rounding, self.dtype, capability_of(weight.device))
        # A grouped matmul takes no order, as each expert has its own. Its caller permutes the rows of x.
        expert_order = weight.order if weight.codes.ndim == 3 else None
        packed = pack(
            weight if expert_order is None else slicing.in_group_order(weight),
            input_dtype=self.dtype if rounding is None or self.skips_rounding else rounding.dtype,
            gate="halves" if self.is_gated else None,
        )
        self._format, self.shape, self.block = packed.format, tuple(weight.shape), weight.block
        self.register_buffer("packed", packed.data, persistent=False)
        bias = None if bias is None else bias.to(self.dtype)
        for name, tensor in {"bias": bias, "expert_order": expert_order, "input_scale": input_scale}.items():
            self.register_buffer(name, None if tensor is None else tensor.detach().clone(), persistent=False)
        self._traced = _TracedWeights(self)

    def _unpack(self) -> LinearParams:
        weight, order = self.weight().unpack(), self.expert_order
        assert isinstance(weight, Quantized)
        if order is not None:
            weight = replace(weight, codes=slicing.permuted(weight.codes, order.argsort()), order=order)
        return LinearParams(weight, self.bias, self.input_block, self.input_scale, self.input_codes)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "PackedMatmul":
        """The packed layout depends on the device and on the type of x, so `to`, `cuda` and `half` pack anew."""
        target = fn(torch.empty(0, dtype=self.dtype, device=self.packed.device))
        if target.dtype not in FLOATS:
            raise TypeError(f"a quantized layer cannot become {target.dtype}, but only bfloat16, float16 or float32")
        if (target.dtype, target.device) != (self.dtype, self.packed.device):
            params = tree_map_only(Tensor, lambda tensor: tensor.to(target.device), self._unpack())
            self.dtype = target.dtype
            self._pack(params)
        return self


def _dequantized(matmul: PackedMatmul, part: int) -> Tensor:
    return matmul.parts()[part].dequantize(matmul.dtype)


class _TracedWeights:
    """Dynamo cannot make a weight, but it can read one that exists. These keep neither values nor the matmul alive."""

    def __init__(self, matmul: PackedMatmul) -> None:
        weak: Any = weakref.proxy(matmul)
        self.weights = [
            views.Weight.of(matmul._form_of(part), partial(_dequantized, weak, part), keeps_values=False)
            for part in range(len(matmul.has_bias))
        ]


class _StateScope(threading.local):
    has_codes = True
    """Whether `state_dict` unpacks the weights. Otherwise it has only the biases of quantized layers."""


state_scope = _StateScope()


class Part(nn.Module):
    """One layer's rows of a matmul. It stands under that layer's name, so that merging leaves no trace in keys."""

    def __init__(self, matmul: PackedMatmul, index: int = 0) -> None:
        nn.Module.__init__(self)
        self.matmul, self.index = matmul, index
        self.in_features = matmul.shape[-1]
        self.out_features = matmul.edges[index + 1] - matmul.edges[index]

    @property
    def _shape(self) -> tuple[int, ...]:
        return *self.matmul.shape[:-2], self.out_features, self.matmul.shape[-1]

    @property
    def weight(self) -> Tensor:
        """The dequantized [out_features, in_features]. It is a read-only copy, computed when its values are used."""
        return self.matmul.weight_of(self.index)

    @property
    def bias(self) -> Tensor | None:
        if self.matmul.bias is None or not self.matmul.has_bias[self.index]:
            return None
        return views.Bias.of(self.matmul.bias.narrow(-1, self.matmul.edges[self.index], self.out_features))

    def __setattr__(self, name: str, value: Any) -> None:
        """PEFT assigns a layer its own weight and bias when it takes a wrapper off. Experts have a weight's `data`."""
        if name == "bias":
            if not views.is_view_of(value, self.bias):
                raise RuntimeError(views.BIAS_IN_PLACE)
        elif name in ("weight", "data"):
            if not (isinstance(value, views.Weight) and self._is_own(value)):
                raise RuntimeError(views.READ_ONLY)
        else:
            super().__setattr__(name, value)

    def _is_own(self, weight: views.Weight) -> bool:
        is_unread = weight._plain is None and getattr(weight._make, "args", None) == (self.matmul, self.index)
        return is_unread or torch.equal(weight, self.weight)

    def extra_repr(self) -> str:
        return f"in_features={self.in_features}, out_features={self.out_features}, block={self.matmul.block}"

    def _params(self) -> LinearParams:
        return self.matmul.parts()[self.index]

    def _params_in(self, state: dict[str, Tensor], prefix: str) -> LinearParams:
        return stored.read_state(state, prefix, self._shape, self.matmul.packed.device)

    def _save_to_state_dict(self, destination: dict[str, Tensor], prefix: str, keep_vars: bool) -> None:
        if state_scope.has_codes:
            destination.update({prefix + name: tensor for name, tensor in stored.write_state(self._params()).items()})
        elif (bias := self.bias) is not None:
            destination[f"{prefix}bias"] = bias.clone()

    def _load_from_state_dict(self, state: dict[str, Tensor], prefix: str, *options: Any) -> None:
        *_, missing_keys, unexpected_keys, errors = options
        tensors, bias = stored.LayerTensors(state, prefix, self.matmul.packed.device), self.bias
        known = [prefix + name for name in saved.NAMES if name != "bias" or bias is not None]
        unexpected_keys += [key for key in state if key.startswith(prefix) and key not in known]
        if "weight" in tensors and "codes" not in tensors:
            errors.append(f"{prefix}weight cannot be loaded, since {views.READ_ONLY}")
        required = ["format", "codes", "scale"] + ([] if bias is None else ["bias"])
        missing_keys += (missing := [prefix + name for name in required if name not in tensors])
        try:
            if missing:  # With strict=False, a bias may come alone.
                if bias is not None and "bias" in tensors:
                    bias.copy_(tensors.read_float("bias", self._shape[:-1]).detach())
                return
            params = self._params_in(state, prefix)
        except ValueError as error:
            errors.append(str(error))
            return
        if not self.matmul.replace_part(self.index, params._replace(bias=None) if bias is None else params):
            errors.append(
                f"{prefix}codes has another scheme than the layers that it is merged with here. "
                "Use save_pretrained and fusemm.torch.from_pretrained, which build the model to suit its weights"
            )


class QuantizedLinear(Part, nn.Linear):  # type: ignore[misc, override]
    """What `quantize` and `from_pretrained` turn a linear layer into.

    It has the attributes of `nn.Linear`. Its constructor and its other attributes are private.
    """

    _was_transposed = False
    """Whether the layer that it took over kept its weight as [K, N]."""

    def forward(self, input: Tensor) -> Tensor:
        return self._multiply(input)

    def _multiply(self, x: Tensor | Quantized) -> Tensor:
        return self.matmul.result_of(self.index, x)

    def _take_over(self, layer: nn.Module) -> None:
        """Turns that very object into this layer, so that its hooks, patches and all references to it go on working."""
        if is_conv1d(layer):
            vars(layer)["_was_transposed"] = True
        for name in "weight", "bias":
            layer._parameters.pop(name, None)
        change_class(layer, type(self))
        layer._modules.update(self._modules)
        layer._buffers.update(self._buffers)
        layer._non_persistent_buffers_set |= self._non_persistent_buffers_set
        inherited = vars(nn.Module())
        vars(layer).update({name: value for name, value in vars(self).items() if name not in inherited})


def take_over(layers: Sequence[nn.Module], matmul: PackedMatmul) -> None:
    """Makes each layer a part of the matmul."""
    for index, layer in enumerate(layers):
        QuantizedLinear(matmul, index)._take_over(layer)


def matmul_of(layers: Sequence[Any], *, is_gated: bool = False) -> PackedMatmul | None:
    """The one whose parts are just these layers, in this order."""
    for index, layer in enumerate(layers):
        if not (isinstance(layer, QuantizedLinear) and layer.index == index):
            return None
    matmul: PackedMatmul = layers[0].matmul
    fits = matmul.is_gated == is_gated and len(matmul.has_bias) == len(layers)
    return matmul if fits and all(is_same(matmul, layer.matmul) for layer in layers[1:]) else None


def is_quantized(model: nn.Module) -> bool:
    return any(isinstance(module, PackedMatmul) for module in model.modules())
