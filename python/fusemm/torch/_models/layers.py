"""The modules that stand in for linear layers."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn

from .._backup import HoldsPacked, before_write
from .._ops.matmul import linear
from .._ops.packing import pack
from .._ops.quantizers import quantize_tensor
from .._tensors.checks import FLOATS
from .._tensors.packed import PackedWeight
from .._tensors.quantized import Quantization, Quantized
from . import save_hook, saved, sharing, views
from .halves import linear_half
from .reading import change_class, is_same
from .tensors import LayerTensors
from .weights import Weights, can_concatenate, concatenate, unsigned_codes


class PackedMatmul(nn.Module, HoldsPacked):
    """The packed rows of one or more layers that have the same input. The layers save and load it."""

    bias: Tensor | None
    expert_order: Tensor | None
    input_scale: Tensor | None

    def __init__(self, parts: Sequence[Weights], dtype: torch.dtype, *, is_gated: bool = False) -> None:
        super().__init__()
        self.dtype = dtype
        self.is_gated = is_gated
        self.edges = tuple(accumulate((part.rows for part in parts), initial=0))
        self.has_bias = tuple(part.bias is not None for part in parts)
        self._pack(concatenate(parts))

    def forward(self, x: Tensor | Quantized, **epilogue: Any) -> Any:
        if epilogue.get("quantize") is None and epilogue.get("out_dtype") is None:
            epilogue["out_dtype"] = self.dtype
        x = self.rounded(x) if isinstance(x, Tensor) else x
        return linear(x, self.weight(), self.bias, **epilogue)

    def result_of(self, part: int, x: Tensor | Quantized) -> Tensor:
        """One part's columns. The kernel computes all, so merged layers are fast only where they share its result."""
        if self.is_gated:
            return self.halves(x, [0, 1] if len(self.has_bias) == 1 else [part])
        if len(self.has_bias) == 1:
            y: Tensor = self.forward(x)
            return y
        shared = [result for result in sharing.scope.results if is_same(result.matmul, self)]
        y = shared[0].get(part, x, self.forward) if shared and isinstance(x, Tensor) else self.forward(x)
        return y[..., self.edges[part] : self.edges[part + 1]].contiguous()

    def halves(self, x: Tensor | Quantized, which: list[int], counts: Tensor | None = None) -> Tensor:
        """The gate (0), the up projection (1), or both side by side."""
        x = self.rounded(x) if isinstance(x, Tensor) else x
        halves = [linear_half(x, self.weight(), self.bias, half, self.dtype, counts) for half in which]
        return halves[0] if len(halves) == 1 else torch.cat(halves, dim=-1)

    def weight(self) -> PackedWeight:
        return PackedWeight(self.packed, self._format)

    def input_quantization(self) -> Quantization | None:
        if self.input_scale is not None:
            return Quantization(scale=self.input_scale)
        return None if self.input_block is None else Quantization(block=(1, self.input_block))

    def rounded(self, x: Tensor) -> Tensor | Quantized:
        quantization = self.input_quantization()
        return x.to(self.dtype) if quantization is None else quantize_tensor(x, quantization)

    def parts(self) -> list[Weights]:
        whole = self._unpack()
        parts = [whole.take_rows(range(*edges)) for edges in zip(self.edges, self.edges[1:], strict=False)]
        return [part if has else replace(part, bias=None) for part, has in zip(parts, self.has_bias, strict=True)]

    def replace_part(self, index: int, weights: Weights) -> bool:
        """False, with nothing changed, if these weights cannot share a matmul with the other parts."""
        parts = [weights] if len(self.has_bias) == 1 else self.parts()
        parts[index] = weights
        if not can_concatenate(parts):
            return False
        before = dict(self.named_buffers())
        self._pack(concatenate(parts))
        self._move_back_into(before)
        return True

    def _move_back_into(self, buffers: dict[str, Tensor]) -> None:
        """CUDA graphs hold these addresses, and with PyTorch's own layers they see what `load_state_dict` loads."""
        for name, old in buffers.items():
            new = getattr(self, name)
            if new is not None and (new.shape, new.dtype) == (old.shape, old.dtype) and not old.is_inference():
                before_write(old)
                setattr(self, name, old.copy_(new))
        self._wait_for_weights()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        self._wait_for_weights()

    def _wait_for_weights(self) -> None:
        """A kernel reads its weights before the work ahead of it has ended, so a copy of them must end first."""
        if self.packed.is_cuda:
            torch.cuda.current_stream(self.packed.device).synchronize()

    def _pack(self, weights: Weights) -> None:
        # A grouped matmul takes no order, as each expert has its own. Its caller permutes the rows of x.
        is_grouped = weights.codes.ndim == 3
        keeps_input = weights.input_block is None and weights.input_scale is None
        packed = pack(
            (weights.in_group_order() if is_grouped else weights).quantized(),
            input_dtype=self.dtype if keeps_input else torch.float8_e4m3fn,
            gate="halves" if self.is_gated else None,
        )
        self._format, self.shape = packed.format, tuple(weights.codes.shape)
        self.block, self.input_block = weights.block, weights.input_block
        buffers = {
            "bias": None if weights.bias is None else weights.bias.to(self.dtype),
            "expert_order": weights.order if is_grouped else None,
            "input_scale": weights.input_scale,
        }
        self.register_buffer("packed", packed.data, persistent=False)
        for name, tensor in buffers.items():
            self.register_buffer(name, None if tensor is None else tensor.detach().clone(), persistent=False)

    def _unpack(self) -> Weights:
        stored = self.weight().unpack()
        assert isinstance(stored, Quantized)
        codes, order = unsigned_codes(stored), stored.order
        if self.expert_order is not None:
            order = self.expert_order
            codes = codes.gather(-1, order.argsort().unsqueeze(-2).expand_as(codes))
        return Weights(
            codes, stored.scale, self.block, stored.zero, order, self.bias, self.input_block, self.input_scale
        )

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "PackedMatmul":
        """The packed layout depends on the device and on the type of x, so `to`, `cuda` and `half` pack anew."""
        target = fn(torch.empty(0, dtype=self.dtype, device=self.packed.device))
        if target.dtype not in FLOATS:
            raise TypeError(f"a quantized layer cannot become {target.dtype}, but only bfloat16, float16 or float32")
        if (target.dtype, target.device) != (self.dtype, self.packed.device):
            weights = self._unpack().to(target.device)
            self.dtype = target.dtype
            self._pack(weights)
        return self


class _StateDict:
    def __init__(self, tensors: dict[str, Tensor]) -> None:
        self._tensors = tensors

    def __contains__(self, key: str) -> bool:
        return key in self._tensors

    def __getitem__(self, key: str) -> Tensor:
        return self._tensors[key]

    def describe(self, key: str) -> str:
        return key


class Part(nn.Module):
    """One layer's rows of a matmul. It stands under that layer's name, so that merging leaves no trace in keys."""

    def __init__(self, matmul: PackedMatmul, index: int = 0) -> None:
        nn.Module.__init__(self)
        self.matmul, self.index = matmul, index
        self.in_features = matmul.shape[-1]
        self.out_features = matmul.edges[index + 1] - matmul.edges[index]

    @property
    def weight(self) -> Tensor:
        """The dequantized [out_features, in_features]. It is a read-only copy, computed on each access."""
        return views.Weight.of(lambda: self._weights().dequantize(self.matmul.dtype))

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
            if not (isinstance(value, views.Weight) and torch.equal(value, self.weight)):
                raise RuntimeError(views.READ_ONLY)
        else:
            super().__setattr__(name, value)

    def extra_repr(self) -> str:
        return f"in_features={self.in_features}, out_features={self.out_features}, block={self.matmul.block}"

    def _weights(self) -> Weights:
        return self.matmul.parts()[self.index]

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        save_hook.install()  # A process that unpickles a model may never have quantized one.

    def _save_to_state_dict(self, destination: dict[str, Tensor], prefix: str, keep_vars: bool) -> None:
        destination.update({prefix + name: tensor for name, tensor in saved.write(self._weights()).items()})

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Tensor],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        layer = LayerTensors(_StateDict(state_dict), prefix, self.matmul.packed.device)
        known = [prefix + name for name in saved.NAMES if name != "bias" or self.bias is not None]
        unexpected_keys += [key for key in state_dict if key.startswith(prefix) and key not in known]
        required = ["format", "codes", "scale"] + ([] if self.bias is None else ["bias"])
        if "weight" in layer and "codes" not in layer:
            error_msgs.append(f"{prefix}weight cannot be loaded, since {views.READ_ONLY}")
        missing = [prefix + name for name in required if name not in layer]
        missing_keys += missing
        try:
            if missing:  # With strict=False, a bias may come alone.
                if self.bias is not None and "bias" in layer:
                    self.bias.copy_(layer.read("bias", FLOATS, (self.out_features,)).detach())
                return
            weights = saved.read(layer, (*self.matmul.shape[:-2], self.out_features, self.matmul.shape[-1]))
        except ValueError as error:
            error_msgs.append(str(error))
            return
        if not self.matmul.replace_part(self.index, replace(weights, bias=None) if self.bias is None else weights):
            error_msgs.append(
                f"{prefix}codes has another scheme than the layers that it is merged with here. "
                "Use save_pretrained and fusemm.torch.from_pretrained, which build the model to suit its weights"
            )


class QuantizedLinear(Part, nn.Linear):  # type: ignore[misc, override]
    """What `quantize` and `from_pretrained` turn a linear layer into.

    It has the attributes of `nn.Linear`. Its constructor and its other attributes are private.
    """

    def forward(self, input: Tensor) -> Tensor:
        return self._multiply(input)

    def _multiply(self, x: Tensor | Quantized) -> Tensor:
        return self.matmul.result_of(self.index, x)

    def _take_over(self, layer: nn.Module) -> None:
        """Turns that very object into this layer, so that its hooks, patches and all references to it go on working."""
        for name in "weight", "bias":
            layer._parameters.pop(name, None)
        change_class(layer, type(self))
        layer._modules.update(self._modules)
        layer._buffers.update(self._buffers)
        layer._non_persistent_buffers_set |= self._non_persistent_buffers_set
        inherited = vars(nn.Module())
        vars(layer).update({name: value for name, value in vars(self).items() if name not in inherited})


def linear_layers(parts: Sequence[Weights], dtype: torch.dtype) -> list[QuantizedLinear]:
    """Layers with one input. They share a matmul if their formats allow it."""
    if not can_concatenate(parts):
        return [QuantizedLinear(PackedMatmul([part], dtype)) for part in parts]
    matmul = PackedMatmul(parts, dtype)
    return [QuantizedLinear(matmul, index) for index in range(len(parts))]
