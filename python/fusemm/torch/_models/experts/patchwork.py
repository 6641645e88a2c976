"""A projection of experts whose layers do not fit one grouped matmul. Those that are alike share one."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ...._formats import saved
from ..._backup import before_write
from ..._ops.matmul import grouped_linear
from ..._tensors import stored
from ..._tensors.slicing import LinearParams, can_merge, merge, stack
from ..layers import PackedMatmul, state_scope
from .sorting import Sorting


class Unquantized(NamedTuple):
    weight: Tensor
    bias: Tensor | None


Layer = LinearParams | Unquantized
Weights = LinearParams | list[Layer]
"""Of one projection: for one grouped matmul, or else expert by expert, with each one's gate before its up."""


def _kind(layer: Layer) -> object:
    """What layers must have in common to be stacked."""
    return (layer.scheme(), layer.weight.block) if isinstance(layer, LinearParams) else None


def _biases(layers: Sequence[Layer]) -> Tensor | None:
    if (found := next((layer.bias for layer in layers if layer.bias is not None), None)) is None:
        return None
    return torch.stack([torch.zeros_like(found) if layer.bias is None else layer.bias for layer in layers])


def stacked(layers: Sequence[Any]) -> LinearParams:
    """They are quantized, and of one kind."""
    first: LinearParams = layers[0]
    return first._replace(weight=stack([layer.weight for layer in layers]), bias=_biases(layers))


def joined(layers: list[Layer], count: int) -> Weights:
    """The layers of `count` experts, for one grouped matmul if they fit it."""
    quantized, each = [layer for layer in layers if isinstance(layer, LinearParams)], len(layers) // count
    experts = [quantized[start : start + each] for start in range(0, len(quantized), each)]
    if len(quantized) < len(layers) or not all(map(can_merge, experts)):
        return layers
    merged = [merge(expert) for expert in experts]
    return stacked(merged) if len(set(map(_kind, merged))) == 1 else layers


class _FloatMatmul(nn.Module):
    weight: Tensor
    bias: Tensor | None

    def __init__(self, layers: Sequence[Any], dtype: torch.dtype) -> None:
        super().__init__()
        weight, bias = torch.stack([layer.weight.to(dtype) for layer in layers]), _biases(layers)
        self.register_buffer("weight", weight, persistent=False)
        self.register_buffer("bias", None if bias is None else bias.to(dtype), persistent=False)

    def layers(self) -> list[Unquantized]:
        return [
            Unquantized(weight, None if self.bias is None else self.bias[at]) for at, weight in enumerate(self.weight)
        ]


class Patchwork(nn.Module):
    """In a state dict each layer stands under its number, as a linear layer would."""

    places: Tensor
    """[matmuls, layers]: each layer's place in that matmul, or -1."""

    def __init__(self, layers: Sequence[Layer], count: int, dtype: torch.dtype) -> None:
        super().__init__()
        members: dict[object, list[int]] = {}
        for number, layer in enumerate(layers):
            members.setdefault(_kind(layer), []).append(number)
        self._members, self._each, self._shape = list(members.values()), len(layers) // count, layers[0].weight.shape
        self.matmuls = nn.ModuleList()
        places = torch.full((len(members), len(layers)), -1, device="cpu")
        for index, (kind, numbers) in enumerate(members.items()):
            alike = [layers[number] for number in numbers]
            self.matmuls.append(_FloatMatmul(alike, dtype) if kind is None else PackedMatmul([stacked(alike)], dtype))
            places[index, numbers] = torch.arange(len(numbers), device="cpu")
        self.register_buffer("places", places.to(layers[0].weight.device), persistent=False)

    @property
    def dtype(self) -> torch.dtype:
        matmul: Any = self.matmuls[0]
        dtype: torch.dtype = (matmul if isinstance(matmul, PackedMatmul) else matmul.weight).dtype
        return dtype

    def forward(self, rows: Tensor, experts: Tensor) -> Tensor:
        """For each row, the results of its expert's layers side by side."""
        numbers = (experts[:, None] * self._each + torch.arange(self._each, device=experts.device)).flatten()
        y = rows.new_zeros(len(numbers), self._shape[0])
        for index, matmul in enumerate(self.matmuls):
            sorting = Sorting(self.places[index][numbers], len(self._members[index]))
            x = rows[sorting.places // self._each]
            if isinstance(matmul, PackedMatmul):
                part = sorting.multiply(x, matmul)
            else:
                assert isinstance(matmul, _FloatMatmul)
                part = grouped_linear(x, matmul.weight, sorting.counts, matmul.bias)
            y = sorting.undone(part).where(sorting.is_kept[:, None], y)
        return y.view(len(rows), self._each * self._shape[0])

    def _tensors(self, matmul: Any) -> list[dict[str, Tensor]]:
        if isinstance(matmul, PackedMatmul):
            return [stored.write_state(layer) for layer in matmul.parts()[0].experts()]
        return [
            {key: part.clone() for key, part in layer._asdict().items() if part is not None}
            for layer in matmul.layers()
        ]

    def _save_to_state_dict(self, destination: dict[str, Tensor], prefix: str, keep_vars: bool) -> None:
        if not state_scope.has_codes:
            return
        for matmul, numbers in zip(self.matmuls, self._members, strict=True):
            for number, tensors in zip(numbers, self._tensors(matmul), strict=True):
                destination.update({f"{prefix}{number}.{key}": tensor for key, tensor in tensors.items()})

    def _load_from_state_dict(self, state: dict[str, Tensor], prefix: str, *options: Any) -> None:
        *_, missing_keys, unexpected_keys, errors = options
        known: set[str] = set()
        for matmul, numbers in zip(self.matmuls, self._members, strict=True):
            prefixes, bias = [f"{prefix}{number}." for number in numbers], ["bias"] * (matmul.bias is not None)
            is_packed = isinstance(matmul, PackedMatmul)
            required = [*(["format", "codes", "scale"] if is_packed else ["weight"]), *bias]
            optional = set(saved.OPTIONAL) - {"bias"} if is_packed else ()
            known.update(own + key for own in prefixes for key in (*required, *optional))
            missing_keys += (missing := [own + key for own in prefixes for key in required if own + key not in state])
            try:
                if not missing:
                    self._load(matmul, state, prefixes)
            except ValueError as error:
                errors.append(str(error))
        unexpected_keys += [key for key in state if key.startswith(prefix) and key not in known]

    def _load(self, matmul: Any, state: dict[str, Tensor], prefixes: list[str]) -> None:
        """In place, so that CUDA graphs see it."""
        device, shape = self.places.device, tuple(self._shape)
        if isinstance(matmul, PackedMatmul):
            layers = [stored.read_state(state, prefix, shape, device) for prefix in prefixes]
            for prefix, layer in zip(prefixes, layers, strict=True):
                if _kind(layer) != _kind(layers[0]):
                    raise ValueError(
                        f"{prefix}codes has another scheme than {prefixes[0]}codes, but they share a matmul here"
                    )
            matmul.replace_part(0, stacked(layers))
            return
        for key, buffer in matmul.named_buffers():
            values = [
                stored.LayerTensors(state, prefix, device).read_float(key, buffer.shape[1:]) for prefix in prefixes
            ]
            before_write(buffer)
            buffer.copy_(torch.stack(values).detach())
