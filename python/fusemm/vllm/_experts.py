"""Routed experts. vLLM chooses each token's experts, runs the shared ones, and sums over the ranks."""

import bisect
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial, wraps
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn.functional import pad
from vllm.model_executor.layers.fused_moe.fused_moe_method_base import FusedMoEMethodBase
from vllm.model_executor.utils import set_weight_attrs

from ..torch._ops.experts import ExpertLayer, expert_layer
from ..torch._ops.matmul import Glu
from ..torch._ops.operands import Output, flat_output
from ..torch._ops.operators import Arguments
from ..torch._runtime import token_buckets
from ..torch._tensors.slicing import LinearParams
from ._method import Method, first_reason, unpacked
from ._weights import Blank, Shard, Weight

_GATE_UP, _DOWN = "w13_", "w2_"
_DROPPED = -1


def _as_weight_scales(load: Callable[..., Any]) -> Callable[..., Any]:
    """vLLM would load the gate's and up's input scales into one place, and so count a reload as done too early."""

    @wraps(load)
    def weight_loader(param: nn.Parameter, loaded_weight: Tensor, weight_name: str, *shard: Any, **more: Any) -> Any:
        return load(param, loaded_weight, weight_name.replace("input_scale", "weight_scale"), *shard, **more)

    return weight_loader


def _with_one_input_scale(gate_up: LinearParams, down: LinearParams) -> tuple[LinearParams, LinearParams]:
    """`expert_layer` takes one static scale for both matmuls. The up projection can carry their ratio."""
    if gate_up.input_scale is None or down.input_scale is None:
        return gate_up, down
    ratio = gate_up.input_scale / down.input_scale
    gate, up = gate_up.weight.scale.chunk(2, dim=-2)
    first = replace(gate_up.weight, scale=torch.cat([gate, up * ratio], dim=-2))
    return gate_up._replace(weight=first), LinearParams(replace(down.weight, scale=down.weight.scale / ratio))


class FusemmExpertsMethod(Method, FusedMoEMethodBase):
    activations: ClassVar[dict[str, str]] = {name: name for name in ("silu", "gelu", "gelu_tanh")}
    """Ours, by vLLM's names."""
    glu = Glu()

    def __init__(self, layer: Any, name: str, weight_of: Callable[[list[str], Shard], Weight]) -> None:
        moe = layer.moe_config
        FusedMoEMethodBase.__init__(self, moe)
        hidden, inner, is_cut = moe.hidden_dim, self.inner_size(moe), moe.tp_size > 1
        shard = partial(Shard, dtype=layer.params_dtype, experts=(moe.num_local_experts,))
        parts = layer.ckpt_gate_proj_name, layer.ckpt_up_proj_name, layer.ckpt_down_proj_name
        names = [f"{name}.0.{part}" for part in parts if part]
        gate_up = weight_of(names, shard((inner, inner), hidden, cuts_n=is_cut))
        Method.__init__(
            self, name, {_GATE_UP: gate_up, _DOWN: weight_of(names, shard((hidden,), inner, k_ranks=moe.tp_size))}
        )
        self.activation = self.activations.get(moe.activation.value)
        # The sort depends on every token, so a program cannot take fewer. CUDA graphs need not pay for the padding.
        captured = self.config.compilation_config.cudagraph_capture_sizes or ()
        self._counts = sorted({*token_buckets(self.config.scheduler_config.max_num_batched_tokens), *captured})

    @staticmethod
    def inner_size(moe: Any) -> int:
        """This rank's features between the two matmuls."""
        size: int = moe.intermediate_size_per_partition
        return size

    def obstacle(self, layer: Any) -> str:
        moe = self.moe
        reasons = {
            f"the experts' activation is {moe.activation.value}": self.activation is None,
            "the experts clamp their gate": any((layer.swiglu_limit, layer.swiglu_alpha, layer.swiglu_beta)),
            "the experts have biases": moe.has_bias and not self.weights[_DOWN].format.has_bias,
            "the router scales the experts' inputs": layer.apply_router_weight_on_input,
            "LoRA adapts experts inside vLLM's kernel": self.config.lora_config is not None,
            "vLLM's kernel also moves the tokens": moe.dp_size > 1 or moe.moe_parallel_config.use_all2all_kernels,
            "load balancing (EPLB) moves the experts": moe.moe_parallel_config.enable_eplb,
        }
        return first_reason(reasons) or super().obstacle(layer)

    def create_weights(
        self,
        layer: Any,
        num_experts: int,
        hidden_size: int,
        intermediate_size_per_partition: int,
        params_dtype: torch.dtype,
        **extra_weight_attrs: Any,
    ) -> None:
        self.add_parameters(layer, partial(self.parameter_of, attributes=extra_weight_attrs))

    def parameter_of(self, prefix: str, blank: Blank, attributes: dict[str, Any]) -> nn.Parameter:
        """vLLM's loader cuts a tensor by its name and these two attributes."""
        rows, columns = blank.block
        strategy = "tensor" if rows == 0 else "channel" if columns == 0 else "group" if rows == 1 else "block"
        parameter = nn.Parameter(blank.data, requires_grad=False)
        if "input_scale" in blank.stored.name:
            attributes = attributes | {"weight_loader": _as_weight_scales(attributes["weight_loader"])}
        set_weight_attrs(parameter, attributes | {"quant_method": strategy, "is_transposed": blank.stored.axes == "kn"})
        return parameter

    def pack_weights(self, layer: nn.Module) -> None:
        gate_up, down = _with_one_input_scale(self.take(layer, _GATE_UP), self.take(layer, _DOWN))
        self.put(layer, _GATE_UP, gate_up, gate=True)
        self.put(layer, _DOWN, down, gate=False)

    def get_fused_moe_quant_config(self, layer: Any) -> None:
        """Only vLLM's own kernels read one."""

    def apply(
        self,
        layer: Any,
        x: Tensor,
        topk_weights: Tensor,
        topk_ids: Tensor,
        shared_experts: Any = None,
        shared_experts_input: Tensor | None = None,
    ) -> Tensor:
        if layer.expert_map is not None:  # It has -1 for the experts of other ranks.
            topk_ids = layer.expert_map[topk_ids].where(topk_ids >= 0, _DROPPED)
        tokens = len(x)
        padded = self._counts[bisect.bisect_left(self._counts, tokens)] if tokens <= self._counts[-1] else tokens
        inputs = [x, topk_ids.int(), topk_weights.float()]
        if padded > tokens:
            inputs = [pad(each, (0, 0, 0, padded - tokens), value=_DROPPED) for each in inputs]
        x, indices, weights = (each.contiguous() for each in inputs)
        quantize = self.weights[_GATE_UP].input_quantization(layer.w13_input_scale)
        gate_up, down = self.packed(layer, _GATE_UP), self.packed(layer, _DOWN)
        options: dict[str, Any] = {"activation": self.activation, "quantize": quantize, **vars(self.glu)}
        if self.moe.has_bias:
            options |= {"gate_up_bias": layer.w13_bias, "down_bias": layer.w2_bias}
        y = expert_layer(x, indices, weights, gate_up, down, **options)
        return y[:tokens] if padded > tokens else y

    def kind(self) -> str:
        return repr((super().kind(), self.moe.experts_per_token))

    def call(self, tokens: int) -> Arguments:
        scale = torch.empty((), dtype=torch.float32, device="meta")
        inputs = Output(*flat_output(None, self.weights[_GATE_UP].input_quantization(scale)))  # type: ignore[arg-type]
        x, weights, indices = self._routed(tokens, scale.device)
        gate_up, down = map(unpacked, self.packings())
        first, second = (x.new_empty(each.shape[:-1]) if self.moe.has_bias else None for each in (gate_up, down))
        return ExpertLayer(
            x, indices, weights, gate_up, down, first, second, self.activation, None, "precise", inputs, self.glu
        )

    def token_counts(self) -> Sequence[int]:
        return self._counts

    def trial(self, layer: Any) -> Callable[[int], object]:
        inputs = self._routed(self._counts[-1], layer.w2_weight_packed.device)
        return lambda tokens: self.apply(layer, *(each[:tokens] for each in inputs))

    def _routed(self, tokens: int, device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
        shard, choices = self.weights[_GATE_UP].shard, (tokens, self.moe.experts_per_token)
        x = torch.zeros(tokens, shard.k, dtype=shard.dtype, device=device)
        return x, x.new_zeros(choices, dtype=torch.float32), x.new_full(choices, _DROPPED, dtype=torch.int32)
