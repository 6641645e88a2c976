"""One layer in the format of compressed-tensors."""

import math
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from .files import Section
from .weights import MIDDLE_CODE, Weights, ceil_div, join_nibbles

_SMALLEST_GROUP = 16
"""With smaller groups the scales would outweigh the codes."""
_ROUNDED_IN = "fusemm_group_size"
"""In `observer_kwargs`, which no reader acts on: the size of the groups before they were cut to divide K."""
_OURS = "fusemm_keeps_dtypes"
"""There too, the format's only place for a writer's own keys: each tensor has the type it ran in."""


class Inexpressible(Exception):
    """compressed-tensors cannot hold the model, or transformers would silently misread it."""


@dataclass(frozen=True)
class Scheme:
    """What the layers of one entry of `config_groups` have in common."""

    is_int4: bool
    has_zero: bool
    block: tuple[int, int]
    """As it is written. Readers take only groups that divide K, so a group may be cut into parts with one scale."""
    width: int
    """Of the blocks that the weights were rounded in."""
    input_block: int | None
    has_one_input_block: bool
    has_input_scale: bool

    @staticmethod
    def of(name: str, weights: Weights) -> "Scheme":
        if weights.order is not None:
            raise Inexpressible(f"{name} has an activation order")
        (height, width), columns, input_block = weights.block, weights.columns, weights.input_block
        if input_block and columns > input_block and columns % input_block:
            raise Inexpressible(f"{name} rounds its input in groups of {input_block}, which do not divide {columns}")
        if weights.is_int4 or width == 0:
            height = 1
        elif height == 1 and _repeats(weights.scale, width, dim=-2):  # Merging gave each row a copy of the scales.
            height = width
        group = math.gcd(width, columns) if height == 1 and width else width
        if group < min(width, _SMALLEST_GROUP):
            raise Inexpressible(f"{name} has groups of {width}, which do not divide {columns}")
        return Scheme(
            is_int4=weights.is_int4,
            has_zero=weights.zero is not None,
            block=(height, group),
            width=width,
            input_block=input_block,
            has_one_input_block=columns < (input_block or 0),
            has_input_scale=weights.input_scale is not None,
        )

    @property
    def format(self) -> str:
        return "pack-quantized" if self.is_int4 else "float-quantized"

    def config(self) -> dict[str, Any]:
        height, group = self.block
        weights = _arguments("int" if self.is_int4 else "float", "channel") | {"symmetric": not self.has_zero}
        if height > 1:
            weights |= {"strategy": "block", "block_structure": [height, group]}
        elif group:
            weights |= {"strategy": "group", "group_size": group}
        weights["observer_kwargs"] = {_OURS: True} | ({_ROUNDED_IN: self.width} if group != self.width else {})
        return {"format": self.format, "weights": weights, "input_activations": self._inputs()}

    def _inputs(self) -> dict[str, Any] | None:
        if self.has_input_scale:
            return _arguments("float", "tensor")
        if self.input_block is None:
            return None
        inputs = _arguments("float", "token") | {"dynamic": True}
        if self.has_one_input_block:
            return inputs | {"observer_kwargs": {_ROUNDED_IN: self.input_block}}
        return inputs | ({"strategy": "group", "group_size": self.input_block} if self.input_block else {})

    def tensors(self, weights: Weights) -> dict[str, Tensor]:
        """They are on the host, so that saving needs little of the GPU's memory."""
        scale = self._spread(weights.scale, weights)
        tensors = {"weight_scale": scale, "bias": weights.bias}
        if self.is_int4:
            tensors |= {"weight_packed": _words(weights.codes), "weight_shape": torch.tensor(weights.codes.shape)}
        else:
            tensors["weight"] = weights.codes
        if self.has_zero:
            zero = (
                torch.full_like(weights.scale, MIDDLE_CODE, dtype=torch.uint8) if weights.zero is None else weights.zero
            )
            tensors["weight_zero_point"] = _words(self._spread(zero, weights).T).T
        if weights.input_scale is not None:
            tensors["input_scale"] = weights.input_scale.reshape(1)
        return {
            name: tensor.to("cpu", memory_format=torch.contiguous_format, copy=True)
            for name, tensor in tensors.items()
            if tensor is not None
        }

    def _spread(self, values: Tensor, weights: Weights) -> Tensor:
        """From one value for each block of `weights` to one for each of the scheme's."""
        for dim, (size, old, new) in enumerate(zip(weights.codes.shape, weights.block, self.block, strict=True)):
            values = values.index_select(dim, torch.arange(0, size, new or size, device=values.device) // (old or size))
        return values


def _arguments(kind: str, strategy: str) -> dict[str, Any]:
    return {
        "type": kind,
        "num_bits": 4 if kind == "int" else 8,
        "strategy": strategy,
        "symmetric": True,
        "dynamic": False,
    }


def _words(fields: Tensor) -> Tensor:
    """Eight of the last dimension to an int32, lowest first."""
    pairs = join_nibbles(torch.nn.functional.pad(fields, (0, -fields.shape[-1] % 8)))
    return pairs.flatten().view(torch.int32).view(len(fields), ceil_div(fields.shape[-1], 8))


def _repeats(values: Tensor, count: int, dim: int) -> bool:
    """Whether each run of `count` along `dim` holds one value."""
    firsts = torch.arange(values.shape[dim], device=values.device) // count * count
    return torch.equal(values, values.index_select(dim, firsts))


def _remark(group: Section, key: str, name: str, default: Any) -> Any:
    if key not in group or "observer_kwargs" not in group.section(key):
        return default
    return group.section(key).section("observer_kwargs").get(name, type(default), default)


def is_saved_by_us(config: Section) -> bool:
    if "config_groups" not in config:
        return False
    groups = config.section("config_groups")
    return any(_remark(groups.section(name), "weights", _OURS, False) for name in groups.values)


def rejoin_groups(weights: Weights, group: Section) -> Weights:
    """Gives a layer that was read by this entry of `config_groups` the groups that it had before it was saved."""
    input_block = _remark(group, "input_activations", _ROUNDED_IN, 0)
    if weights.input_block == 0 and input_block > weights.columns:
        weights = replace(weights, input_block=input_block)
    (height, part), width = weights.block, _remark(group, "weights", _ROUNDED_IN, 0)
    if not 0 < part < width or width % part:
        return weights
    count = width // part
    if not all(values is None or _repeats(values, count, dim=-1) for values in (weights.scale, weights.zero)):
        return weights
    zero = None if weights.zero is None else weights.zero[:, ::count]
    return replace(weights, block=(height, width), scale=weights.scale[:, ::count], zero=zero)
