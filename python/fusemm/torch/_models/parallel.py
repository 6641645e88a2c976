"""Tensor parallelism: each rank of a mesh keeps a part of the quantized weights, and torch.distributed adds up."""

import functools
from fnmatch import fnmatchcase
from itertools import chain
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from ..._formats.layer import ceil_div
from .._tensors.quantized import Quantized
from .._tensors.slicing import LinearParams, block_of, from_group_start, merge, take_columns
from .experts.fused import FusedExperts
from .experts.patchwork import stacked
from .fusion import fusion_of
from .layers import PackedMatmul, QuantizedLinear, is_quantized, take_over
from .mlp import FusedMlp

Model = TypeVar("Model", bound=nn.Module)

_ALIGNMENT = 64
"""Columns, where no groups call for more: the tuned kernels need aligned rows."""
_ATTENTION_PLAN = {"q_proj": "colwise", "k_proj": "colwise", "v_proj": "colwise", "o_proj": "rowwise"}


class _Ranks:
    def __init__(self, mesh: DeviceMesh) -> None:
        if not isinstance(mesh, DeviceMesh):
            raise TypeError(f"mesh must be a DeviceMesh, not {type(mesh).__name__}")
        if mesh.ndim != 1:
            raise ValueError(f'mesh has {mesh.ndim} dimensions, but must have one: pick it, as in mesh["tp"]')
        self.group, self.count, self.rank = mesh.get_group(), mesh.size(), mesh.get_local_rank()

    def chunk(self, size: int) -> range:
        """As `torch.chunk` and DTensor's `Shard` cut."""
        step = ceil_div(size, self.count)
        if step * (self.count - 1) >= size:
            raise ValueError(f"layer has {size} features, which leave the last of mesh's {self.count} ranks none")
        return range(step * self.rank, min(step * (self.rank + 1), size))

    def whole_groups(self, weight: Quantized) -> range:
        """Shares of its columns that may differ by a group, so that no rank computes a part of one twice."""
        size, group = weight.shape[-1], block_of(weight)[1] or _ALIGNMENT
        groups = ceil_div(size, group)
        if groups < self.count:
            return self.chunk(size)
        first, last = (groups * rank // self.count for rank in (self.rank, self.rank + 1))
        return range(first * group, min(last * group, size))

    def sum(self, partial: Tensor, dtype: torch.dtype) -> Tensor:
        total = partial.float()
        dist.all_reduce(total, group=self.group)
        return total.to(dtype)

    def gather(self, chunk: Tensor, size: int) -> Tensor:
        """Joins the ranks' chunks of the last dimension."""
        padded = nn.functional.pad(chunk, (0, ceil_div(size, self.count) - chunk.shape[-1])).unsqueeze(0).contiguous()
        chunks = padded.new_empty(self.count, *padded.shape[1:])
        dist.all_gather_into_tensor(chunks, padded, group=self.group)
        return chunks.movedim(0, -2).flatten(-2)[..., :size]

    def share_generator(self, device: torch.device) -> None:
        """All ranks go on from the state of the first one's."""
        generator = torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator
        state = generator.get_state().to(device)
        dist.broadcast(state, dist.get_global_rank(self.group, 0), group=self.group)
        generator.set_state(state.cpu())

    def summand(self, params: LinearParams, columns: range) -> LinearParams:
        """These columns. Only the first rank keeps the bias, so the sum has it once."""
        return params._replace(weight=take_columns(params.weight, columns), bias=None if self.rank else params.bias)


def _params_of(layer: QuantizedLinear) -> LinearParams:
    if (kind := type(layer)) is not QuantizedLinear:
        raise TypeError(f"layer must be a QuantizedLinear, as quantize(layer, scheme) gives, not {kind.__name__}")
    return layer._params()


class ColumnParallelLinear(QuantizedLinear):
    """Each rank computes its `torch.chunk` of the layer's outputs. With `gather_output`, each gets them all."""

    def __init__(self, layer: QuantizedLinear, mesh: DeviceMesh, *, gather_output: bool = False) -> None:
        params, ranks = _params_of(layer), _Ranks(mesh)
        super().__init__(PackedMatmul([params.rows(ranks.chunk(layer.out_features))], layer.matmul.dtype))
        self._ranks, self._gathered_size = ranks, layer.out_features if gather_output else None

    def forward(self, input: Tensor) -> Tensor:
        y = super().forward(input)
        return y if self._gathered_size is None else self._ranks.gather(y, self._gathered_size)


class Summand(QuantizedLinear):
    """A share of a layer's columns, whose results the ranks add up."""

    def __init__(self, params: LinearParams, share: range, dtype: torch.dtype, ranks: _Ranks) -> None:
        super().__init__(PackedMatmul([ranks.summand(params, share)], dtype))
        self._ranks = ranks

    def _multiply(self, x: Tensor | Quantized) -> Tensor:
        return self._total(self.matmul.forward(x, out_dtype=torch.float32))

    def _total(self, partial: Tensor) -> Tensor:
        return self._ranks.sum(partial, self.matmul.dtype)


class RowParallelLinear(Summand):
    """Each rank takes its `torch.chunk` of the inputs, or with `split_input` them all, and gets the whole sum."""

    _columns: Tensor | None

    def __init__(self, layer: QuantizedLinear, mesh: DeviceMesh, *, split_input: bool = False) -> None:
        params, ranks = _params_of(layer), _Ranks(mesh)
        share, order = ranks.chunk(layer.in_features), params.weight.order
        super().__init__(params, share, layer.matmul.dtype, ranks)
        self.in_features, self._filling = len(share), self.in_features - len(share)
        self._share, self._size, self._split_input = share, layer.in_features, split_input
        # Under activation order a group's columns lie anywhere, so a rank that keeps whole groups needs all of x.
        columns = None if order is None else order[share.start : share.stop].clone()
        self.register_buffer("_columns", columns, persistent=False)

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        return super().weight[:, self._filling :]

    def forward(self, input: Tensor) -> Tensor:
        x, expected = input, self._size if self._split_input else self.in_features
        if x.shape[-1] != expected:
            raise ValueError(
                f"input has {x.shape[-1]} features, but must have {expected} with split_input={self._split_input}"
            )
        if self._columns is not None:
            x = (x if self._split_input else self._ranks.gather(x, self._size)).index_select(-1, self._columns)
        elif self._split_input:
            x = x.narrow(-1, self._share.start, self.in_features)
        if self._filling:
            x = nn.functional.pad(x, (self._filling, 0))
        return self._multiply(x)


def _hidden_rows(inner: LinearParams, down: Quantized, share: range) -> LinearParams:
    """The rows of gate, up or both that give this share of down's columns, in down's activation order."""
    share, parts = from_group_start(down, share), []
    for start in range(0, inner.weight.shape[-2], down.shape[-1]):
        rows = range(start + share.start, start + share.stop)
        parts.append(inner.rows(rows if down.order is None else down.order[share.start : share.stop] + start))
    return merge(parts)


def _split_mlp(module: nn.Module, mlp: FusedMlp, ranks: _Ranks) -> None:
    """The activation sees whole results: only the down projection's are partial."""
    inner, layer = mlp.inner_matmul(module), module.get_submodule(mlp.form.down)
    if inner is not None and type(layer) is QuantizedLinear:  # A wrapper, such as LoRA's, needs all hidden features.
        down = layer._params()
        share = ranks.whole_groups(down.weight)
        hidden = [_hidden_rows(part, down.weight, share) for part in inner.parts()]
        mlp.set_weights(module, hidden, Summand(down, share, layer.matmul.dtype, ranks))


class _ParallelExperts(FusedExperts):
    """Each rank has a share of every expert, so the routing leaves no rank idle."""

    def __init__(self, module: Any, experts: FusedExperts, ranks: _Ranks) -> None:
        super().__init__(module, experts.form)
        first, down = (projection._params() for projection in self.projections(module))
        share, pairs = ranks.whole_groups(down.weight), zip(first.experts(), down.experts(), strict=True)
        hidden = stacked([_hidden_rows(up, own.weight, share) for up, own in pairs])
        self.set_weights(module, hidden, ranks.summand(down, share), module.down_proj.matmul.dtype)
        self._ranks = ranks

    def routed(self, module: Any, x: Tensor, choices: Tensor, weights: Tensor) -> Tensor:
        partial = super().routed(module, x, choices, weights)
        return self._ranks.sum(partial, partial.dtype)


def _sample_alike(model: Any, ranks: _Ranks) -> None:
    """Ranks that sampled different tokens would add up the parts of different sequences."""
    plain = model.generate

    @functools.wraps(plain)
    def generate(*args: Any, **keywords: Any) -> Any:
        ranks.share_generator(next(chain(model.parameters(), model.buffers())).device)
        return plain(*args, **keywords)

    model.generate = generate


class Splitter:
    def __init__(self, model: nn.Module, mesh: DeviceMesh) -> None:
        self._model, self._mesh, self._ranks = model, mesh, _Ranks(mesh)

    def finish(self) -> None:
        for module in self._model.modules():
            if callable(getattr(type(module), "generate", None)) and is_split(module):
                _sample_alike(module, self._ranks)

    def split(self, name: str) -> None:
        module = self._model.get_submodule(name)
        fusion = fusion_of(module)
        if type(fusion) is FusedMlp:
            _split_mlp(module, fusion, self._ranks)
        elif type(fusion) is FusedExperts and fusion.can_split(module):
            _ParallelExperts(module, fusion, self._ranks).install(module)
        elif self._splits_by_heads(name, module):
            self._split_attention(module)

    def _splits_by_heads(self, name: str, module: Any) -> bool:
        """Whether the model's own plan says so: its code may count on all heads, as in a norm over them."""
        plan = getattr(getattr(module, "config", None), "base_model_tp_plan", None) or {}
        for key, style in _ATTENTION_PLAN.items():
            styles = [style for pattern, style in plan.items() if fnmatchcase(f".{name}.{key}", f"*.{pattern}")]
            if styles != [style] or type(getattr(module, key, None)) is not QuantizedLinear:
                return False
        if not hasattr(module, "head_dim") or not hasattr(module, "num_key_value_groups"):
            return False
        # Layers that borrow another's keys expect all its heads, and so do parameters such as sinks.
        if getattr(module.config, "num_kv_shared_layers", 0) or list(module.parameters(recurse=False)):
            return False
        heads, kv_heads = module.o_proj.in_features // module.head_dim, module.k_proj.out_features // module.head_dim
        return (
            all(tensor.shape == (module.head_dim,) for tensor in module.parameters())
            and sum(isinstance(child, QuantizedLinear) for child in module.children()) == len(_ATTENTION_PLAN)
            and heads % self._ranks.count == 0
            and (kv_heads % self._ranks.count == 0 or self._ranks.count % kv_heads == 0)
        )

    def _split_attention(self, module: Any) -> None:
        """With more ranks than KV heads, neighbours hold the same one."""
        ranks = self._ranks
        kv_shares = min(ranks.count, module.k_proj.out_features // module.head_dim)
        layers, dtype = (module.q_proj, module.k_proj, module.v_proj), module.q_proj.matmul.dtype
        counts = zip(layers, (ranks.count, kv_shares, kv_shares), strict=True)
        parts = {layer: layer._params().chunk(ranks.rank * count // ranks.count, count) for layer, count in counts}
        is_merged = len({layer.matmul for layer in layers}) == 1
        for group in [layers] if is_merged else zip(layers):
            take_over(group, PackedMatmul([parts[layer] for layer in group], dtype))
        RowParallelLinear(module.o_proj, self._mesh)._take_over(module.o_proj)
        if hasattr(module, "cache_scales"):
            module.cache_scales.keep_heads(ranks.rank * kv_shares // ranks.count, kv_shares)
        module.num_key_value_groups = module.num_key_value_groups * kv_shares // ranks.count


def _adds_over_ranks(module: nn.Module) -> bool:
    return isinstance(module, Summand) or isinstance(fusion_of(module), _ParallelExperts)


def is_split(model: nn.Module) -> bool:
    return any(isinstance(module, ColumnParallelLinear) or _adds_over_ranks(module) for module in model.modules())


def parallelize(model: Model, mesh: DeviceMesh) -> Model:
    """Splits a quantized model's MLPs, experts and attention heads over a mesh of one dimension, in place.

    Every rank calls it with the same model, then runs the same inputs and gets the same outputs. What cannot be split
    stays whole on each rank.
    """
    splitter = Splitter(model, mesh)
    if not is_quantized(model):
        raise ValueError("model has no quantized layer to split: call quantize first")
    for name in [name for name, _ in model.named_modules()]:
        splitter.split(name)
    if not any(map(_adds_over_ranks, model.modules())):
        raise ValueError("model has no fused MLP, experts or attention that can be split; split its layers one by one")
    splitter.finish()
    return model
