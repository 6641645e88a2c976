"""Tensors of a checkpoint for which the config's model has no place. Without them it may load, and give nonsense."""

import re
import warnings
from typing import Any

import torch
from torch import Tensor, nn

from . import recognize
from .files import Checkpoint
from .layers import Part
from .tensors import LayerTensors

# Buffers that transformers once saved and now computes, and the scales of what we do not round that way.
_HARMLESS = r"\.(inv_freq|position_ids|masked_bias|(attn|attention)\.bias|(q|k|v|kv|input)_scale|input_zero_point)$"


class ScaledActivation(nn.Module):
    def __init__(self, activation: nn.Module, scales: Tensor) -> None:
        super().__init__()
        self.activation, self.scales = activation, nn.Parameter(scales, requires_grad=False)

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = self.activation(x) / self.scales
        return y


def scale_activations(model: Any, checkpoint: Checkpoint) -> None:
    """In an MLP with no gate, AWQ multiplies the second layer's columns by scales, and divides the activation."""
    tensors = LayerTensors(checkpoint, "", torch.device("cpu"))
    for name, module in list(model.named_modules()):
        if f"{name}.scales" in tensors and not module.state_dict():
            layers = recognize.linears_in(model.get_submodule(name.rpartition(".")[0])).values()
            width = max((len(recognize.weight_of(layer)) for layer in layers), default=0)
            scales = tensors.read_scale(f"{name}.scales", (width,))
            model.set_submodule(name, ScaledActivation(module, scales.to(model.dtype)))


def _drafts_tokens(checkpoint: Checkpoint) -> bool:
    """DeepSeek appends layers that only draft tokens."""
    return bool(checkpoint.config.values.get("num_nextn_predict_layers"))


def check_depth(model: Any, checkpoint: Checkpoint) -> None:
    depth = getattr(model.config.get_text_config(), "num_hidden_layers", None)
    if depth is None or _drafts_tokens(checkpoint):
        return
    for name, module in model.get_decoder().named_children():
        if isinstance(module, nn.ModuleList) and len(module) == depth:
            path = next(path for path, other in model.named_modules() if other is module)
            if key := checkpoint.first_key(f"{path}.{depth}."):
                raise ValueError(
                    f"{checkpoint.describe(key)} is beyond the config's {depth} {name} (num_hidden_layers)"
                )


def check_unread(model: Any, checkpoint: Checkpoint) -> None:
    """The rest may be another part of the model, such as a vision tower, and so gets only a warning."""
    ignored = [_HARMLESS, *(model._keys_to_ignore_on_load_unexpected or ())]
    unread = [key for key in checkpoint.unread_keys() if not any(re.search(pattern, key) for pattern in ignored)]
    modules = dict(model.named_modules())
    for key in unread:
        layer = modules.get(key.removesuffix(".bias"))
        if layer is not None and (isinstance(layer, Part) or recognize.is_linear(layer)) and checkpoint[key].any():
            raise ValueError(f"{checkpoint.describe(key)} is not zero, but the config gives that layer no bias")
    if unread and not _drafts_tokens(checkpoint):
        others = f", like {len(unread) - 1} more" if len(unread) > 1 else ""
        warnings.warn(f"{checkpoint.describe(unread[0])} has no place in the config's model{others}", stacklevel=4)
