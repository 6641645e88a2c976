"""Routed experts, and their routing where it is known. vLLM runs the shared experts, and sums over the ranks."""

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
from ..torch._ops.operands import Output, flat_operand, flat_output
from ..torch._ops.operators import Arguments
from ..torch._runtime import token_buckets
from ..torch._tensors.quantized import Quantization
from ..torch._tensors.slicing import LinearParams
from ._method import Method, first_reason, unpacked
from ._programs import compile_all, landmarks, load_all, outline
from ._releases import padding_finder
from ._routing import DROPPED, PaddedExpertLayer, is_expressible, padded_expert_layer, router_of
from ._weights import Blank, Shard, Weight

_GATE_UP, _DOWN = "w13_", "w2_"
_GATED = {name: name for name in ("silu", "gelu", "gelu_tanh")}
_UNGATED = {f"{name}_no_mul": name for name in (*_GATED, "relu2")}
_ready_kinds: set[str] = set()  # Those that start-up did not foresee.


def _as_weight_scales(load: Callable[..., Any]) -> Callable[..., Any]:
    """vLLM would load the gate's and up's input scales into one place, and so count a reload as done too early."""

    @wraps(load)
    def weight_loader(param: nn.Parameter, loaded_weight: Tensor, weight_name: str, *shard: Any, **more: Any) -> Any:
        return load(param, loaded_weight, weight_name.replace("input_scale", "weight_scale"), *shard, **more)

    return weight_loader


def _with_one_input_scale(
    gate_up: LinearParams, down: LinearParams, is_gated: bool
) -> tuple[LinearParams, LinearParams]:
    """`expert_layer` takes one static scale for both matmuls. The up projection can carry their ratio."""
    if gate_up.input_scale is None or down.input_scale is None:
        return gate_up, down
    ratio = gate_up.input_scale / down.input_scale
    if is_gated:
        gate, up = gate_up.weight.scale.chunk(2, dim=-2)
        scale = torch.cat([gate, up * ratio], dim=-2)
    else:  # The activation is a squared ReLU.
        scale = gate_up.weight.scale * ratio.sqrt()
    first, second = replace(gate_up.weight, scale=scale), replace(down.weight, scale=down.weight.scale / ratio)
    return gate_up._replace(weight=first), LinearParams(second)


def _padded(tensor: Tensor, rows: int, value: int = 0) -> Tensor:
    if rows > len(tensor):
        tensor = pad(tensor, (*[0, 0] * (tensor.dim() - 1), 0, rows - len(tensor)), value=value)
    return tensor.contiguous()


class FusemmExpertsMethod(Method, FusedMoEMethodBase):
    activations: ClassVar[dict[str, str]] = _GATED | _UNGATED | {"swigluoai_uninterleave": "silu"}
    """Ours, by vLLM's names."""

    def __init__(self, layer: Any, name: str, weight_of: Callable[[list[str], Shard], Weight]) -> None:
        moe = layer.moe_config
        FusedMoEMethodBase.__init__(self, moe)
        hidden, inner, is_cut = moe.hidden_dim, self.inner_size(moe), moe.tp_size > 1
        shard = partial(Shard, dtype=layer.params_dtype, experts=(moe.num_local_experts,))
        parts = layer.ckpt_gate_proj_name, layer.ckpt_up_proj_name, layer.ckpt_down_proj_name
        names = [f"{name}.0.{part}" for part in parts if part]
        self.is_gated = moe.activation.is_gated
        gate_up = weight_of(names, shard((inner, inner) if self.is_gated else (inner,), hidden, cuts_n=is_cut))
        Method.__init__(
            self, name, {_GATE_UP: gate_up, _DOWN: weight_of(names, shard((hidden,), inner, k_ranks=moe.tp_size))}
        )
        self.activation, self.glu = self.activations.get(moe.activation.value), self.glu_of(layer)
        self._weights_inputs = bool(layer.apply_router_weight_on_input)
        self._router: Any = None  # vLLM's, once we choose in its place.
        self._logits_dtype: torch.dtype = moe.router_logits_dtype
        self._find_padding = padding_finder()
        # The sort depends on every token, so a program cannot take fewer. CUDA graphs need not pay for the padding.
        captured = self.config.compilation_config.cudagraph_capture_sizes or ()
        self._counts = sorted({*token_buckets(self.config.scheduler_config.max_num_batched_tokens), *captured})

    @staticmethod
    def inner_size(moe: Any) -> int:
        """This rank's features between the two matmuls."""
        size: int = moe.intermediate_size_per_partition
        return size

    @staticmethod
    def glu_of(layer: Any) -> Glu:
        return Glu(layer.swiglu_limit or None, layer.swiglu_alpha or 1.0, layer.swiglu_beta or 0.0)

    def obstacle(self, layer: Any) -> str:
        moe, format, name = self.moe, self.weights[_GATE_UP].format, self.moe.activation.value
        # Those of its constants that vLLM applies with this activation.
        applied = self.glu if name.startswith("swigluoai") else Glu(self.glu.limit if name == "silu" else None)
        hides_scale = self.glu != Glu() if self.is_gated else self.activation != "relu2"
        # A static scale is for weighted inputs. Llama 4's loader also stacks such scales in a way of its own.
        has_tensor_scales = format.input_scale or format.global_scale
        reasons = {
            f"the experts' activation is {name}": self.activation is None,
            f"the experts clamp or shift their {name}": self.glu != applied,
            "the experts' activation lies between two static scales": format.input_scale and hides_scale,
            "the experts have biases": moe.has_bias and not self.weights[_DOWN].format.has_bias,
            "the router weights inputs that have a static or global scale": self._weights_inputs and has_tensor_scales,
            "LoRA adapts experts inside vLLM's kernel": self.config.lora_config is not None,
            "vLLM's kernel also moves the tokens": moe.dp_size > 1 or moe.moe_parallel_config.use_all2all_kernels,
            "load balancing (EPLB) moves the experts": moe.moe_parallel_config.enable_eplb,
        }
        return first_reason(reasons) or super().obstacle(layer)

    def take_routing(self, runner: Any) -> None:
        """From then on vLLM passes the logits, if we can choose as it would. Only the whole model shows the router."""
        if not is_expressible(runner, self.config):
            return
        self._router = runner.router
        self._logits_dtype = getattr(runner.gate, "out_dtype", None) or self._logits_dtype
        if self.slowness() and not self.is_slow:
            self._router = None

    @property
    def is_monolithic(self) -> bool:
        return self._router is not None

    def notes(self) -> dict[str, object]:
        return super().notes() | {"with its routing": self.is_monolithic}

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
        is_by_part = prefix == _GATE_UP and blank.data.dim() == 1  # Even if there is only one.
        parameter = nn.Parameter(blank.data[:, None] if is_by_part else blank.data, requires_grad=False)
        if "input_scale" in blank.stored.name:
            attributes = attributes | {"weight_loader": _as_weight_scales(attributes["weight_loader"])}
        set_weight_attrs(parameter, attributes | {"quant_method": strategy, "is_transposed": blank.stored.axes == "kn"})
        return parameter

    def pack_weights(self, layer: nn.Module) -> None:
        gate_up, down = _with_one_input_scale(self.take(layer, _GATE_UP), self.take(layer, _DOWN), self.is_gated)
        self.put(layer, _GATE_UP, gate_up, gate=self.is_gated)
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
        rows = self._rows_for(len(x))
        choices = _padded(topk_ids.int(), rows, DROPPED), _padded(topk_weights.float(), rows)
        gate_up, down = self.packed(layer, _GATE_UP), self.packed(layer, _DOWN)
        options: dict[str, Any] = {
            "activation": self.activation,
            "quantize": self._quantization(layer),
            **vars(self.glu),
        }
        options |= {"is_gated": self.is_gated, "weights_inputs": self._weights_inputs, "expert_map": layer.expert_map}
        options |= dict(zip(("gate_up_bias", "down_bias"), self._biases(layer), strict=True))
        y = expert_layer(_padded(x, rows), *choices, gate_up, down, **options)
        return y[: len(x)] if rows > len(x) else y

    def apply_monolithic(self, layer: Any, x: Tensor, router_logits: Tensor, input_ids: Tensor | None = None) -> Tensor:
        if router_logits.dtype != self._logits_dtype:
            self._prepare_for(layer, router_logits.dtype)
        return self._apply_routed(layer, x, router_logits, self._find_padding(len(x)) if self._find_padding else None)

    def _apply_routed(self, layer: Any, x: Tensor, logits: Tensor, is_padding: Tensor | None = None) -> Tensor:
        """The rows that we add are zeros. They all choose the same few experts, and raise no shared scale."""
        rows = self._rows_for(len(x))
        if is_padding is not None:
            is_padding = _padded(is_padding, rows, True)
        elif self._find_padding:  # So that one program serves.
            is_padding = x.new_zeros(rows, dtype=torch.bool)
        experts = *flat_operand(self.packed(layer, _GATE_UP)), *flat_operand(self.packed(layer, _DOWN))
        options = self.activation, None, "precise", *flat_output(None, self._quantization(layer))
        form = *vars(self.glu).values(), self.is_gated, self._weights_inputs, layer.expert_map, None
        routing = _padded(logits, rows), *router_of(self._router), is_padding
        (y,) = padded_expert_layer(_padded(x, rows), *experts, *self._biases(layer), *options, *form, *routing)
        return y[: len(x)] if rows > len(x) else y

    def _prepare_for(self, layer: Any, logits_dtype: torch.dtype) -> None:
        """A model need not declare the type of its logits. Then vLLM's first run, before any request, shows it."""
        self._logits_dtype = logits_dtype
        if self.kind() not in _ready_kinds:
            _ready_kinds.add(self.kind())
            compile_all([self.planned(tokens) for tokens in landmarks(self._counts)])
            load_all([(self.trial(layer), self._counts)], threads=1)  # vLLM is measuring its peak of memory.

    def _rows_for(self, tokens: int) -> int:
        return self._counts[bisect.bisect_left(self._counts, tokens)] if tokens <= self._counts[-1] else tokens

    def _quantization(self, layer: Any) -> Quantization | None:
        return self.weights[_GATE_UP].input_quantization(layer.w13_input_scale)

    def _biases(self, layer: Any) -> tuple[Tensor | None, Tensor | None]:
        return (layer.w13_bias, layer.w2_bias) if self.moe.has_bias else (None, None)

    def kind(self) -> str:
        form = self.moe.experts_per_token, self.moe.num_experts, self.is_gated, self.glu, self._weights_inputs
        routing = self.is_monolithic and (outline(router_of(self._router)), self._logits_dtype)
        return repr((super().kind(), form, routing))

    def call(self, tokens: int) -> Arguments:
        scale = torch.empty((), dtype=torch.float32, device="meta")
        inputs = Output(*flat_output(None, self.weights[_GATE_UP].input_quantization(scale)))  # type: ignore[arg-type]
        x, *routing = self._inputs(tokens, scale.device)
        gate_up, down = map(unpacked, self.packings())
        first, second = (x.new_empty(each.shape[:-1]) if self.moe.has_bias else None for each in (gate_up, down))
        expert_map = x.new_empty(self.moe.num_experts, dtype=torch.int32) if self.moe.ep_size > 1 else None
        experts = x, gate_up, down, first, second, self.activation, None, "precise", inputs, self.glu
        form = self.is_gated, self._weights_inputs, expert_map, None
        if not self.is_monolithic:
            return ExpertLayer(*experts, *form, indices=routing[1], weights=routing[0])
        is_padding = x.new_empty(tokens, dtype=torch.bool) if self._find_padding else None
        return PaddedExpertLayer(*experts, *form, routing[0], router_of(self._router), is_padding)

    def token_counts(self) -> Sequence[int]:
        return self._counts

    def trial(self, layer: Any) -> Callable[[int], object]:
        inputs = self._inputs(self._counts[-1], layer.w2_weight_packed.device)
        run: Callable[..., Tensor] = self._apply_routed if self.is_monolithic else self.apply
        return lambda tokens: run(layer, *(each[:tokens] for each in inputs))

    def _inputs(self, tokens: int, device: torch.device) -> list[Tensor]:
        """Tokens, and either their logits or their weights and indices."""
        shard, choices = self.weights[_GATE_UP].shard, (tokens, self.moe.experts_per_token)
        x = torch.zeros(tokens, shard.k, dtype=shard.dtype, device=device)
        if self.is_monolithic:
            return [x, x.new_zeros(tokens, self.moe.num_experts, dtype=self._logits_dtype)]
        return [x, x.new_zeros(choices, dtype=torch.float32), x.new_full(choices, DROPPED, dtype=torch.int32)]
