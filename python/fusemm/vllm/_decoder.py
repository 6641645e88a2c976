"""A decoder layer as `project_qkv`, attention and `feed_forward` or experts."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad
from vllm.config import CUDAGraphMode
from vllm.distributed import tensor_model_parallel_all_reduce
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.attention.attention import get_attention_context
from vllm.model_executor.layers.layernorm import GemmaRMSNorm

from ..torch._ops.decoder import Cache, Norm, Projection, Rope, feed_forward, project_qkv
from ..torch._runtime import define
from ._attention import cache_of
from ._decoding import batch_of
from ._linear import FusemmLinearMethod
from ._programs import Calls, landmarks
from ._router_logits import router_logits

_NO_SLOT = -1
_ALIGNMENT = 16  # In bytes. Slots at any other address would need programs of their own.
_VLLMS_ATTENTION, _OUR_ATTENTION = "vllm::unified_attention_with_output", "fusemm::vllm_attention"


class Parts(NamedTuple):
    """vLLM's modules in the order in which they run. Those that a family lacks are None."""

    input_norm: Any
    qkv: Any
    q_norm: Any
    k_norm: Any
    rope: Any
    attention: Any
    output: Any
    output_norm: Any
    norm: Any
    mlp: Any
    down_norm: Any


class FixedOutputs:
    """A piecewise CUDA graph reads its inputs where it found them when it was captured. All layers share these."""

    def __init__(self) -> None:
        self._largest: dict[tuple[str, int], Tensor] = {}
        self._views: dict[tuple[str, int, int], Tensor] = {}

    def get(self, name: str, like: Tensor, width: int) -> Tensor:
        rows = len(like)
        if (name, width, rows) not in self._views:
            if len(self._largest.get((name, width), ())) < rows:  # vLLM captures its largest graph first.
                self._largest[name, width] = like.new_zeros(rows, width)
            self._views[name, width, rows] = self._largest[name, width][:rows]
        return self._views[name, width, rows]


def _norm(module: Any) -> Norm | None:
    if module is None:
        return None
    return Norm(module.weight, module.variance_epsilon, 1.0 if isinstance(module, GemmaRMSNorm) else 0.0)


def _projection(layer: Any) -> Projection:
    projection: Projection = layer.quant_method.projection(layer)
    return projection


def _slots_for(rows: Tensor, slots: Tensor | None) -> Tensor:
    """vLLM need not give one for each row of a padded batch."""
    if slots is None:
        return torch.full((len(rows),), _NO_SLOT, device=rows.device)
    if len(slots) != len(rows):
        return pad(slots, (0, len(rows) - len(slots)), value=_NO_SLOT)
    return slots.clone() if slots.data_ptr() % _ALIGNMENT else slots


def _try_qkv(tokens: int, device: torch.device, *, adds: bool, rope: Rope, cache: Cache, **arguments: Any) -> None:
    gain = arguments["norm"].weight
    x, slots = gain.new_zeros(tokens, len(gain), device=device), torch.full((tokens,), _NO_SLOT, device=device)
    rope, cache = rope._replace(positions=torch.zeros_like(slots)), cache._replace(slots=slots)
    project_qkv(x, residual=x if adds else None, rope=rope, cache=cache, **arguments)


def _try_feed_forward(tokens: int, device: torch.device, **arguments: Any) -> None:
    gain, first = arguments["norm"].weight, arguments["output"] or arguments["gate_up"]
    x, residual = (gain.new_zeros(tokens, width, device=device) for width in (first.weight.shape[1], len(gain)))
    feed_forward(x, residual=residual, **arguments)


def _try_router(tokens: int, device: torch.device, **arguments: Any) -> None:
    gain, first = arguments["norm"].weight, arguments["output"] or arguments["router"]
    x, residual = (gain.new_zeros(tokens, width, device=device) for width in (first.weight.shape[1], len(gain)))
    router_logits(x, residual=residual, **arguments)


class FusedLayer:
    """One of vLLM's own. Between those, two tensors pass whose sum is the residual stream."""

    passes_sum = False

    def __init__(self, parts: Parts, fuses_output: bool, fuses_mlp: bool, outputs: FixedOutputs) -> None:
        self.parts, self.fuses_output, self.fuses_mlp, self._outputs = parts, fuses_output, fuses_mlp, outputs
        self._name: str = parts.attention.layer_name
        self._width: int = parts.attention.num_heads * parts.attention.head_size
        self._is_sharded: bool = parts.output.tp_size > 1

    def install(self, layer: Any, config: Any) -> None:
        layer.forward = self.forward
        impl = self.parts.attention.impl
        impl.fused_layer, impl.programs.other_calls = self, self._qkv_calls
        splitting_ops = config.compilation_config.splitting_ops
        if _VLLMS_ATTENTION in splitting_ops and _OUR_ATTENTION not in splitting_ops:
            splitting_ops.append(_OUR_ATTENTION)

    def linear_layers(self) -> list[Any]:
        """Those that no longer run by themselves."""
        mlp = [self.parts.mlp.gate_up_proj, self.parts.mlp.down_proj] if self.fuses_mlp else []
        return [self.parts.qkv, *[self.parts.output] * self.fuses_output, *mlp]

    def forward(self, positions: Tensor, hidden_states: Tensor, residual: Tensor | None, **unused: object) -> Any:
        if residual is None:  # So the first layer has the programs of the others.
            residual = torch.zeros_like(hidden_states)
        return self._after_attention(*_attend(hidden_states, residual, positions, self._name, self._width))

    def _after_attention(self, x: Tensor, residual: Tensor | None) -> tuple[Tensor, Tensor | None]:
        parts = self.parts
        x = self._unfused_output(x)
        if self.fuses_mlp:
            x, residual = feed_forward(x, residual=residual, **self._feed_forward_arguments())
            if not self._is_sharded:
                return x, residual
            x = tensor_model_parallel_all_reduce(x)
        else:
            x, residual = parts.norm(x if parts.output_norm is None else parts.output_norm(x), residual)
            x = parts.mlp(x)
        return x if parts.down_norm is None else parts.down_norm(x), residual

    def _unfused_output(self, x: Tensor) -> Tensor:
        if not self.fuses_output:
            x = self.parts.output(x)[0] if self.parts.output.return_bias else self.parts.output(x)
        return x

    def attend(self, x: Tensor, residual: Tensor | None, positions: Tensor) -> list[Tensor]:
        """Returns attention's result, and any sum with `residual`.

        This is all that depends on vLLM's forward context. It runs between piecewise CUDA graphs, and in whole ones.
        """
        metadata, layer, _, slots = get_attention_context(self._name)
        impl, heads = layer.impl, (len(x), layer.num_heads, layer.head_size)
        if impl.is_unprepared(layer, metadata):
            impl.prepare(layer, x.new_empty(2, *heads[1:]), metadata)
        if metadata is None:  # vLLM measures memory, or captures the graphs around this call.
            query, stream, result = x.new_empty(heads), None if residual is None else x + residual, None
        else:
            cache = cache_of(layer)
            arguments = self._qkv_arguments(positions, Cache(slots=_slots_for(x, slots), **cache))
            query, _, _, stream = project_qkv(x, residual=residual, **arguments)
            result = impl.decode(layer, query, cache, metadata).flatten(1) if batch_of(metadata) else None
        streams = [] if stream is None else [stream]
        if get_forward_context().cudagraph_runtime_mode == CUDAGraphMode.PIECEWISE:
            output = self._outputs.get("attention", x, self._width)
            streams = [self._outputs.get("stream", x, x.shape[1]).copy_(each) for each in streams]
        elif result is not None and len(result) == len(x):
            return [result, *streams]
        else:
            output = x.new_empty(len(x), self._width)
        if result is None:
            impl.flash(layer, query, metadata, output.view(heads))
        else:
            output[: len(result)] = result
        return [output, *streams]

    def feed_forward_calls(self) -> list[Calls]:
        if not self.fuses_mlp:
            return []
        return [self._calls(_try_feed_forward, self._feed_forward_arguments())]

    def _qkv_calls(self) -> list[Calls]:
        unknown = torch.empty(0)
        arguments = self._qkv_arguments(unknown, Cache(slots=unknown, **cache_of(self.parts.attention)))
        return [self._calls(_try_qkv, arguments | {"adds": not self.passes_sum})]

    def _calls(self, run: Any, arguments: dict[str, Any]) -> Calls:
        counts = self.parts.qkv.quant_method.token_counts()
        return Calls(run, self.parts.norm.weight.device, arguments, counts, landmarks(counts))

    def _qkv_arguments(self, positions: Tensor, cache: Cache) -> dict[str, Any]:
        parts = self.parts
        cos, sin = parts.rope.cos_sin_cache.chunk(2, -1)
        return {
            "projection": _projection(parts.qkv),
            "heads": parts.attention.num_heads,
            "kv_heads": parts.attention.num_kv_heads,
            "head_size": parts.attention.head_size,
            "norm": _norm(parts.input_norm),
            "q_norm": _norm(parts.q_norm),
            "k_norm": _norm(parts.k_norm),
            "rope": Rope(cos, sin, positions, not parts.rope.is_neox_style),
            "cache": cache,
        }

    def _feed_forward_arguments(self) -> dict[str, Any]:
        parts = self.parts
        return {
            "gate_up": _projection(parts.mlp.gate_up_proj),
            "down": _projection(parts.mlp.down_proj),
            "activation": parts.mlp.gate_up_proj.quant_method.activation,
            "norm": _norm(parts.norm),
            "output": _projection(parts.output) if self.fuses_output else None,
            "output_norm": _norm(parts.output_norm),
            "down_norm": None if self._is_sharded else _norm(parts.down_norm),
            "adds_residual": self.passes_sum and not self._is_sharded,
        }


class FusedExpertsLayer(FusedLayer):
    """One whose MLP is a router and experts. vLLM's runner gets the logits, and calls the experts as before."""

    def install(self, layer: Any, config: Any) -> None:
        super().install(layer, config)
        block = self.parts.mlp
        block.experts.gate = None  # Or the runner would compute the logits again.
        block.forward = lambda x: block.experts(x, block.gate(x)[0])

    def linear_layers(self) -> list[Any]:
        return [*super().linear_layers(), self.parts.mlp.gate]

    def _after_attention(self, x: Tensor, residual: Any) -> tuple[Tensor, Tensor | None]:
        logits, normed, stream = router_logits(self._unfused_output(x), residual=residual, **self._router_arguments())
        return self.parts.mlp.experts(normed, logits), stream

    def feed_forward_calls(self) -> list[Calls]:
        return [self._calls(_try_router, self._router_arguments())]

    def _router_arguments(self) -> dict[str, Any]:
        parts, gate = self.parts, self.parts.mlp.gate
        is_packed = isinstance(gate.quant_method, FusemmLinearMethod)
        return {
            "norm": _norm(parts.norm),
            "router": _projection(gate) if is_packed else Projection(gate.weight),
            "output": _projection(parts.output) if self.fuses_output else None,
        }


class FusedTransformersLayer(FusedLayer):
    """One of a model that vLLM runs from the code of transformers. Its tensors start with a batch of one."""

    passes_sum = True

    def forward(self, hidden_states: Tensor, *, position_ids: Tensor, **unused: object) -> Any:  # type: ignore[override]
        stream = hidden_states[0]
        (x,) = _attend(stream, None, position_ids[0], self._name, self._width)
        y, residual = self._after_attention(x, stream)
        return (y if residual is None else y + residual)[None]


def _attend_by_name(x: Tensor, residual: Tensor | None, positions: Tensor, name: str, width: int) -> list[Tensor]:
    layer: FusedLayer = get_forward_context().no_compile_layers[name].impl.fused_layer
    return layer.attend(x, residual, positions)


def _fake_attend(x: Tensor, residual: Tensor | None, positions: Tensor, name: str, width: int) -> list[Tensor]:
    return [x.new_empty(x.shape[0], width), *([] if residual is None else [x.new_empty(x.shape)])]


_attend = define(
    "vllm_attention(Tensor x, Tensor? residual, Tensor positions, str name, int width) -> Tensor[]",
    _attend_by_name,
    _fake_attend,
    torch.Tag.needs_fixed_stride_order,
)
