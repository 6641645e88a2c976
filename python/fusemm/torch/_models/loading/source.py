"""Reads the layers and the experts that a checkpoint has quantized, with no rounding."""

from contextlib import suppress
from dataclasses import replace

import torch
from torch import Tensor, nn

from ...._formats.config import PER_TOKEN, say_coarser
from ...._formats.gpt_oss import GptOss
from ...._formats.layer import CheckpointFormat, Site
from ...._formats.saved import Saved
from ..._tensors import stored
from ..._tensors.slicing import LinearParams
from ..._tensors.stored import LayerTensors
from ..analysis import recognize
from ..analysis.experts import EXPERT_LAYERS, Layout, layout_of
from ..experts.patchwork import Layer, Unquantized, Weights, joined
from .files import Checkpoint
from .stacked import Stacked, halves

SCALES = ("weight_scale", "weight_scale_inv", "scales")


def _unquantized(tensors: LayerTensors, shape: tuple[int, int], has_bias: bool) -> Unquantized:
    return Unquantized(tensors.read_float("weight", shape), tensors.read_float("bias", shape[:1]) if has_bias else None)


class CheckpointSource:
    def __init__(self, checkpoint: Checkpoint, form: CheckpointFormat, device: torch.device) -> None:
        self._checkpoint, self._format, self._device = checkpoint, form, device

    def linear(self, name: str, module: nn.Module) -> LinearParams | None:
        if not self.is_quantized(name):
            return None
        has_bias = module._parameters.get("bias") is not None or self._adds_bias(name)
        return self._read(name, tuple(recognize.weight_of(module).shape), type(module), has_bias)

    def experts(self, name: str, module: nn.Module) -> list[Weights] | None:
        if (layout := layout_of(module)) is None:
            return None
        if isinstance(self._format, Saved):
            return self._saved_experts(name, layout)
        if isinstance(self._format, GptOss) and layout.has_bias and f"{name}.down_proj" not in self._checkpoint:
            return [self._read_blocks(f"{name}.{key}", layout, key) for key in layout.names]
        return self._stacked_experts(name, layout) or self._listed_experts(name, layout)

    def _saved_experts(self, name: str, layout: Layout) -> list[Weights] | None:
        def projection(key: str) -> Weights:
            (count, rows, columns), each, own = layout.shape(key), layout.layers_in(key), f"{name}.{key}"
            if not is_patchwork(own):
                has_bias = layout.has_bias or "bias" in self._layer(own)
                return self._read(own, (count, rows, columns), has_bias=has_bias)
            names = [f"{own}.{number}" for number in range(count * each)]
            return [
                self._expert_layer(each_name, (rows // each, columns), "bias" in self._layer(each_name))
                for each_name in names
            ]

        def is_patchwork(own: str) -> bool:
            return self.is_quantized(f"{own}.0") or "weight" in self._layer(f"{own}.0")

        down = f"{name}.down_proj"
        return [projection(key) for key in layout.names] if self.is_quantized(down) or is_patchwork(down) else None

    def _read_blocks(self, parameter: str, layout: Layout, key: str) -> LinearParams:
        """The names of its tensors, the bias included, extend the parameter's own."""
        tensors, shape = self._checkpoint.tensors(f"{parameter}_", self._device), layout.shape(key)
        whole = stored.read(tensors, replace(self._format.layer(Site(tensors, shape)), has_bias=True), shape)
        rows = [torch.arange(shape[1], device=self._device)[part] for part in layout.rows(key)]
        return whole.rows(torch.cat(rows)) if len(rows) > 1 else whole

    def _listed_experts(self, name: str, layout: Layout) -> list[Weights] | None:
        """Each expert has linear layers of its own."""
        for spelling in EXPERT_LAYERS:
            layers = layout.layer_names(name, spelling)
            if any(self.is_quantized(layer) for names in layers.values() for layer in names):
                return [self._listed_projection(names, layout, key) for key, names in layers.items()]
        return None

    def _listed_projection(self, names: list[str], layout: Layout, key: str) -> Weights:
        _, rows, columns = layout.shape(key)
        shape = rows // layout.layers_in(key), columns
        layers = [self._expert_layer(name, shape, layout.has_bias or self._adds_bias(name)) for name in names]
        return joined(layers, layout.count)

    def _expert_layer(self, name: str, shape: tuple[int, int], has_bias: bool) -> Layer:
        if self.is_quantized(name) or "weight" not in self._layer(name):
            return self._with_dynamic_input(self._read(name, shape, has_bias=has_bias))
        return _unquantized(self._layer(name), shape, has_bias)

    def _stacked_experts(self, name: str, layout: Layout) -> list[Weights] | None:
        """All experts share each tensor."""
        keys = {key: [f"{name}.{key}"] for key in layout.names}
        if (first := keys[layout.names[0]])[0] not in self._checkpoint:  # Step keeps gate and up apart.
            first[:] = [f"{name.removesuffix('mlp.experts')}moe.{layer}.weight" for layer in EXPERT_LAYERS[0][:2]]
        every = [*first, *keys["down_proj"]]
        if not all(key in self._checkpoint for key in every):
            return None
        stacks = {key: Stacked(self._checkpoint, key, layout.count, self._device) for key in every}
        if not any(each.is_quantized for each in stacks.values()):
            return None
        # Qwen3-VL's checkpoints are [experts, K, N], though its class is not. One of the two may be square.
        sizes = [(self._checkpoint[own[0]].shape[-2:], layout.shape(key)[1:]) for key, own in keys.items()]
        is_transposed = layout.is_transposed or any(found == size[::-1] != size for found, size in sizes)

        def projection(key: str) -> Weights:
            _, rows, columns = layout.shape(key)
            parts, layers = layout.rows(key) if len(keys[key]) == 1 else [slice(None)], list[Layer]()
            shape = rows // len(keys[key]), columns
            for expert in zip(*(stacks[own].experts(is_transposed) for own in keys[key]), strict=True):
                for own, tensors in zip(keys[key], expert, strict=True):
                    if stacks[own].is_quantized:
                        layers += self._stacked_layers(own, tensors, shape, parts, layout)
                    else:
                        weight, bias = _unquantized(tensors, shape, layout.has_bias)
                        layers += [Unquantized(weight[part], None if bias is None else bias[part]) for part in parts]
            return joined(layers, layout.count)

        return [projection(key) for key in layout.names]

    def _stacked_layers(
        self, key: str, tensors: LayerTensors, shape: tuple[int, int], parts: list[slice], layout: Layout
    ) -> list[LinearParams]:
        """One expert's share of the tensor `key`, cut into its layers."""
        names = self._checkpoint.stored_key(key).removesuffix(".weight"), key

        def read(tensors: LayerTensors, shape: tuple[int, int]) -> LinearParams:
            layer = self._format.layer(Site(tensors, shape, names, ("Linear",)))
            return self._with_dynamic_input(stored.read(tensors, replace(layer, has_bias=layout.has_bias), shape))

        try:
            whole = read(tensors, shape)
        except ValueError:
            # Only the scales' shape tells that each half has its own.
            if len(parts) == 2 and not layout.is_interleaved:
                with suppress(ValueError):
                    return [read(half, (layout.inner, shape[1])) for half in halves(tensors)]
            raise
        if layout.is_interleaved:
            return [whole.rows(torch.arange(shape[0], device=self._device)[part]) for part in parts]
        return [whole.chunk(index, len(parts)) for index in range(len(parts))]

    def _with_dynamic_input(self, layer: LinearParams) -> LinearParams:
        """The experts' fixed scales differ, but a token is rounded once for them all: it gets its own."""
        if layer.input_scale is None:
            return layer
        say_coarser(f"{self._checkpoint.folder}: the experts' input_scale", PER_TOKEN)
        return layer._replace(input_scale=None, input_block=0)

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

    def dequantized(self, name: str, shape: tuple[int, ...] | None, kind: type) -> Tensor:
        """For a quantized layer that fits no kernel, such as a router. Its writer took it for a linear one."""
        site = self._site(name, (), kind, nn.Linear)
        site = site._replace(shape=shape or self._format.shape_of(site))
        return stored.read(self._layer(name), self._format.layer(site), site.shape).weight.dequantize()

    def _read(self, name: str, shape: tuple[int, ...], kind: type = nn.Linear, has_bias: bool = False) -> LinearParams:
        layer = self._format.layer(self._site(name, shape, kind))
        return stored.read(self._layer(name), replace(layer, has_bias=has_bias), shape)

    def _site(self, name: str, shape: tuple[int, ...], *kinds: type) -> Site:
        tensors = self._layer(name)
        present = [key for key in (*self._format.codes, *SCALES) if key in tensors]
        stored_name = self._checkpoint.stored_key(f"{name}.{present[0]}").rpartition(".")[0] if present else name
        return Site(
            tensors, shape, (stored_name, name), tuple(base.__name__ for kind in kinds for base in kind.__mro__)
        )
