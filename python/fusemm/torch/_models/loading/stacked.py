"""A tensor that holds a layer of each expert, with scales under names that extend its own."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn
from transformers.core_model_loading import Concatenate, ConversionOps, MergeModulelist, Transpose, WeightConverter

from ..._tensors.stored import LayerTensors
from ..analysis.experts import EXPERT_LAYERS, layout_of
from .files import Checkpoint

_NAMES = {
    "": "weight",
    "_bias": "bias",
    "_scale": "weight_scale",
    "_scale_inv": "weight_scale_inv",
    "_activation_scale": "activation_scale",
    "_input_scale": "input_scale",
    "_weight_scale": "weight_scale",
    "_weight_scale_2": "weight_scale_2",
}
"""From the end of a key to the name that a linear layer has for that tensor."""


class Stacked:
    def __init__(self, checkpoint: Checkpoint, key: str, count: int, device: torch.device) -> None:
        self._checkpoint, self._key, self._count, self._device = checkpoint, key, count, device
        self._keys = {name: key + end for end, name in _NAMES.items() if key + end in checkpoint}
        self.is_quantized = bool(self._keys.keys() - {"weight", "bias"}) or checkpoint.has_one_byte(key)

    def experts(self, is_transposed: bool) -> Iterator[LayerTensors]:
        """Each one's tensors, as a linear layer would have them."""
        tensors = {name: self._checkpoint[key] for name, key in self._keys.items()}
        for name, tensor in tensors.items():
            if (tensor.numel() > 1 or name == "weight") and tensor.shape[:1] != (self._count,):
                problem = f"has the shape {list(tensor.shape)}, but the config calls for {self._count} experts"
                raise ValueError(f"{self._checkpoint.describe(self._keys[name])} {problem}")

        def share(tensor: Tensor, expert: int) -> Tensor:
            own = tensor[expert] if tensor.numel() > 1 else tensor
            return own.mT if is_transposed and own.ndim == 2 else own

        for expert in range(self._count):
            own = {name: share(tensor, expert) for name, tensor in tensors.items()}
            yield LayerTensors(own, "", self._device, self._describe)

    def _describe(self, name: str) -> str:
        usual = next((self._key + end for end, own in _NAMES.items() if own == name), f"{self._key}_{name}")
        return f"{self._checkpoint.describe(self._keys.get(name, usual))}, for one expert,"


def halves(tensors: LayerTensors) -> list[LayerTensors]:
    """Of a gate and an up projection that were joined with their own scales. A lone scale serves both."""

    def half(tensor: Tensor, index: int) -> Tensor:
        return tensor.chunk(2)[index] if tensor.ndim and len(tensor) % 2 == 0 else tensor

    stores = ({name: half(tensor, index) for name, tensor in tensors.store.items()} for index in range(2))
    return [LayerTensors(store, "", tensors.device, tensors.describe) for store in stores]


def stacking_rules(model: nn.Module) -> list[WeightConverter]:
    """Tools take the experts of any class apart, even those that they spare. transformers joins only some classes'."""
    layout = next(filter(None, map(layout_of, model.modules())), None)
    if layout is None or not layout.is_gated or layout.is_interleaved:
        return []

    def rule(name: str, layers: tuple[str, ...]) -> WeightConverter:
        steps: list[ConversionOps] = [MergeModulelist(dim=0), *[Concatenate(dim=1)] * (len(layers) > 1)]
        steps += [Transpose(1, 2)] * layout.is_transposed
        return WeightConverter([f"experts.*.{layer}.weight" for layer in layers], f"experts.{name}", operations=steps)

    return [rule("gate_up_proj", EXPERT_LAYERS[0][:2]), rule("down_proj", EXPERT_LAYERS[0][2:])]
