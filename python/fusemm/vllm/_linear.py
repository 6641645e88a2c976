"""Linear layers, and the first half of a gated MLP."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from vllm.model_executor import parameter
from vllm.model_executor.layers.linear import LinearMethodBase, register_weight_loader_v2_supported_method

from .. import _core
from .._core import Value
from ..torch._ops.layer_parts import Projection, project
from ..torch._ops.matmul import Linear, gate_of
from ..torch._ops.operands import Output, Result, flat_operand, flat_output
from ..torch._ops.operators import Arguments, operator
from ..torch._runtime import Trace, token_buckets
from ._method import Method, unpacked
from ._weights import Blank, Shard, Weight

_TOWER_TOKENS = 8192  # The scheduler does not limit an image's patches. Greater counts have the kernels of this one.


@dataclass
class LinearLayer(Arguments):
    """`linear` that also quantizes its input, so that a layer is one call."""

    x: Tensor
    projection: Projection
    activation: str | None

    by_token = ("x",)

    def results(self) -> list[Result]:
        (weight, bias, _), output = self.projection, Output(None, None, None, None)
        return Linear(self.x, weight, None, bias, None, self.activation, None, "precise", output).results()

    def build(self, trace: Trace) -> list[Value]:
        if trace.device.type == "cuda":  # A library's call would need a program for each token count.
            trace.settings = replace(trace.settings, backend="native")
        x = trace.input(self.x, "x")
        y = project(trace, "projection", self.projection, x, x.dtype, "precise")
        if gate_of("weight", self.projection.weight, None):
            y = _core.glu(y, self.activation or "none")
        return [_core.convert(y, x.dtype)]


_linear_layer = operator("vllm_linear", LinearLayer)


def _parameter_of(blank: Blank, weight_loader: Callable[..., None]) -> nn.Parameter:
    """vLLM's loader cuts a tensor by the class of its parameter."""
    part, common = blank.stored, {"data": blank.data, "weight_loader": weight_loader}
    kind: Any
    if blank.block == (0, 0):
        kind = parameter.PerTensorScaleParameter
    else:
        rows, columns = blank.block
        axes = {"output_dim": part.axes.index("n")} | ({"input_dim": part.axes.index("k")} if columns else {})
        if part.packed:
            kind = parameter.PackedvLLMParameter if columns else parameter.PackedColumnParameter
            axes |= {"packed_dim": part.axes.index(part.packed), "packed_factor": blank.per_word}
        elif rows > 1:
            kind = parameter.BlockQuantScaleParameter
        else:
            kind = parameter.ModelWeightParameter if columns else parameter.ChannelQuantScaleParameter
        kind = partial(kind, **axes)
    made: nn.Parameter = kind(**common)
    return made


@register_weight_loader_v2_supported_method
class FusemmLinearMethod(Method, LinearMethodBase):
    def __init__(self, layer: Any, name: str, weight_of: Callable[[list[str], Shard], Weight]) -> None:
        """The layer is half built: it knows its sizes, but has no tensors yet."""
        parts, k = layer.output_partition_sizes, getattr(layer, "input_size_per_partition", layer.input_size)
        shard = Shard(tuple(parts), k, layer.params_dtype, sum(parts) != layer.output_size, layer.input_size // k)
        parent, dot, own = name.rpartition(".")
        names = [parent + dot + part for part in layer.quant_config.packed_modules_mapping.get(own, [own])]
        self.weight = weight_of(names, shard)
        super().__init__(name, {"": self.weight})
        self.has_bias: bool = layer.has_bias and not layer.skip_bias_add

    def obstacle(self, layer: nn.Module) -> str:
        return "attention reads its weight" if self.name.endswith("kv_b_proj") else super().obstacle(layer)

    def create_weights(
        self,
        layer: Any,
        input_size_per_partition: int,
        output_partition_sizes: list[int],
        input_size: int,
        output_size: int,
        params_dtype: torch.dtype,
        **extra_weight_attrs: Any,
    ) -> None:
        # Some models read these, which all of vLLM's own methods set.
        layer.logical_widths = output_partition_sizes
        layer.input_size_per_partition = input_size_per_partition
        layer.output_size_per_partition = sum(output_partition_sizes)
        # RowParallelLinear adds its bias on the first rank only.
        self.has_bias &= not (self.weight.shard.cuts_k and layer.tp_rank > 0)
        self.add_parameters(layer, lambda _, blank: _parameter_of(blank, extra_weight_attrs["weight_loader"]))

    def pack_weights(self, layer: nn.Module) -> None:
        self.put(layer, "", self.take(layer, ""), gate=self.activation is not None)

    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        _, *inputs = flat_output(None, self.weight.input_quantization(layer.input_scale))
        rows = x.reshape(-1, x.shape[-1]).contiguous()
        y = _linear_layer(rows, *flat_operand(self.packed(layer, "")), bias, *inputs, self.activation)[0]
        return y.view(*x.shape[:-1], y.shape[-1])

    def projection(self, layer: Any) -> Projection:
        """Until the weight is packed, one on the meta device stands for it."""
        if not self.formats:
            return self._stand_in()
        bias = layer.bias if self.has_bias else None
        return Projection(self.packed(layer, ""), bias, self.weight.input_quantization(layer.input_scale))

    def _stand_in(self) -> Projection:
        shard = self.weight.shard
        bias = torch.empty(sum(shard.parts), dtype=shard.dtype, device="meta") if self.has_bias else None
        inputs = self.weight.input_quantization(torch.empty((), dtype=torch.float32, device="meta"))
        return Projection(unpacked(*self.packings()), bias, inputs)

    def kind(self) -> str:
        return repr((super().kind(), self.has_bias))

    def call(self, tokens: int) -> Arguments:
        shard = self.weight.shard
        x = torch.empty(tokens, shard.k, dtype=shard.dtype, device="meta")
        return LinearLayer(x, self._stand_in(), self.activation)

    def token_counts(self) -> Sequence[int]:
        least = _TOWER_TOKENS if self.config.model_config.is_multimodal_model else 1
        return token_buckets(max(self.config.scheduler_config.max_num_batched_tokens, least))

    def trial(self, layer: Any) -> Callable[[int], object]:
        x = layer.weight_packed.new_zeros(self.token_counts()[-1], self.weight.shard.k, dtype=self.weight.shard.dtype)
        return lambda tokens: self.apply(layer, x[:tokens], layer.bias if self.has_bias else None)
