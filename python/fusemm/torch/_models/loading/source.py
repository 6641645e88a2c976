"""Reads the layers and the experts that a checkpoint has quantized, with no rounding."""

from dataclasses import replace

import torch
from torch import nn

from ...._formats.config import PER_TOKEN, say_coarser
from ...._formats.gpt_oss import GptOss
from ...._formats.layer import CheckpointFormat, Site
from ...._formats.saved import Saved
from ..._tensors import stored
from ..._tensors.slicing import LinearParams, can_merge, merge, stack
from ..._tensors.stored import LayerTensors
from ..analysis import recognize
from .architecture import EXPERT_LAYERS
from .files import Checkpoint

SCALES = ("weight_scale", "weight_scale_inv", "scales")


class CheckpointSource:
    def __init__(self, checkpoint: Checkpoint, form: CheckpointFormat, device: torch.device) -> None:
        self._checkpoint, self._format, self._device = checkpoint, form, device

    def linear(self, name: str, module: nn.Module) -> LinearParams | None:
        if not self.is_quantized(name):
            return None
        has_bias = module._parameters.get("bias") is not None or self._adds_bias(name)
        return self._read(name, tuple(recognize.weight_of(module).shape), type(module), has_bias)

    def experts(self, name: str, module: nn.Module) -> tuple[LinearParams, LinearParams] | None:
        (count, hidden, inner), has_bias = recognize.expert_sizes(module), recognize.is_like_gpt_oss(module)
        shapes = {f"{name}.gate_up_proj": (count, 2 * inner, hidden), f"{name}.down_proj": (count, hidden, inner)}
        if isinstance(self._format, Saved) and self.is_quantized(f"{name}.down_proj"):
            first, second = (self._read(key, shape, has_bias=has_bias) for key, shape in shapes.items())
            return first, second
        if isinstance(self._format, GptOss) and has_bias and f"{name}.down_proj" not in self._checkpoint:
            first, second = (self._read_blocks(key, shape) for key, shape in shapes.items())
            return first.rows(torch.arange(2 * inner).view(inner, 2).T.flatten()), second  # All gates, then all ups.
        for gate, up, down in () if has_bias else EXPERT_LAYERS:
            if self.is_quantized(f"{name}.0.{down}"):
                gate_up = self._stack(name, count, [gate, up], (inner, hidden))
                return gate_up, self._stack(name, count, [down], (hidden, inner))
        return None

    def _read_blocks(self, parameter: str, shape: tuple[int, ...]) -> LinearParams:
        """The names of its tensors, the bias included, extend the parameter's own."""
        tensors = self._checkpoint.tensors(f"{parameter}_", self._device)
        return stored.read(tensors, replace(self._format.layer(Site(tensors, shape)), has_bias=True), shape)

    def _stack(self, name: str, count: int, layers: list[str], shape: tuple[int, int]) -> LinearParams:
        experts: list[LinearParams] = []
        for expert in range(count):
            names = [f"{name}.{expert}.{layer}" for layer in layers]
            if biased := next(filter(self._adds_bias, names), None):
                raise self._layer(biased).error("bias", "is not zero, but the config gives that layer no bias")
            parts = [self._read(layer, shape) for layer in names]
            if parts[0].input_scale is not None:
                # The experts' fixed scales differ, but a token is rounded once for them all: it gets its own.
                say_coarser(f"{self._checkpoint.folder}: the experts' input_scale", PER_TOKEN)
                parts = [part._replace(input_scale=None, input_block=0) for part in parts]
            experts += [merge(parts)] if can_merge(parts) else []
            if len(experts) <= expert or len({(e.scheme(), e.weight.block) for e in (experts[0], experts[-1])}) > 1:
                problem = "has another scheme or order than the rest of its grouped matmul"
                raise self._layer(names[-1]).error(self._format.codes[0], problem)
        return experts[0]._replace(weight=stack([expert.weight for expert in experts]))

    def _layer(self, name: str) -> LayerTensors:
        return self._checkpoint.tensors(f"{name}.", self._device)

    def _adds_bias(self, name: str) -> bool:
        """AutoGPTQ writes a bias even where the model has none. It is part of what that tool computes."""
        return "bias" in (layer := self._layer(name)) and bool(layer.read_float("bias", None).any())

    def is_quantized(self, name: str) -> bool:
        """Any trace counts, so that a layer that lacks a tensor is reported, and not taken for an unquantized one."""
        layer = self._layer(name)
        if "weight" in layer and self._checkpoint.has_one_byte(f"{name}.weight"):
            return True
        return any(key in layer for key in (*SCALES, *self._format.codes) if key != "weight")

    def _read(self, name: str, shape: tuple[int, ...], kind: type = nn.Linear, has_bias: bool = False) -> LinearParams:
        tensors = self._layer(name)
        present = [key for key in (*self._format.codes, *SCALES) if key in tensors]
        stored_name = self._checkpoint.stored_key(f"{name}.{present[0]}").rpartition(".")[0] if present else name
        site = Site(tensors, shape, (stored_name, name), tuple(base.__name__ for base in kind.__mro__))
        return stored.read(tensors, replace(self._format.layer(site), has_bias=has_bias), shape)
