"""Tensors of a checkpoint for which the config's model has no place. Without them it may load, and give nonsense."""

import re
import warnings
from typing import Any

from torch import Tensor, nn

from ...._formats.layer import CheckpointFormat
from ..analysis import recognize
from ..layers import Part
from .files import Checkpoint

_COMPUTED = r"(^|\.)(inv_freq|position_ids|masked_bias|(attn|attention)\.(bias|causal_mask)|_float_tensor)$"
"""Buffers that transformers once saved."""
_CACHE_SCALES = r"\.(q|k|v|kv|prob)_(scale|zero_point)$|\.[kv]_proj\.[kv]_bias$"
_DRAFT_LAYERS = r"(^|\.)mtp(_\w+)?\."
_ROUNDING_SCALES = r"\.((input|input_global|output|activation)_scale|output_zero_point)$"
_OTHER_PARTS = (
    r"\w*(vision|visual|audio|speech|image|projector|pooler)\w*"
    r"|(\w+_)?heads?|cls|seq_relationship|score|classifier"
)
"""The names of towers and heads, without which a class computes its own outputs all the same."""


class ScaledActivation(nn.Module):
    def __init__(self, activation: nn.Module, scales: Tensor) -> None:
        super().__init__()
        self.activation, self.scales = activation, nn.Parameter(scales, requires_grad=False)

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = self.activation(x) / self.scales
        return y


def scale_activations(model: Any, checkpoint: Checkpoint) -> None:
    """In an MLP with no gate, AWQ multiplies the second layer's columns by scales, and divides the activation."""
    tensors = checkpoint.tensors()
    for name, module in list(model.named_modules()):
        if (key := f"{name}.scales") in tensors and not module.state_dict():
            layers = recognize.linears_in(model.get_submodule(name.rpartition(".")[0])).values()
            width = max((len(recognize.weight_of(layer)) for layer in layers), default=0)
            scales = tensors.as_scale(key, tensors.read_float(key, (width,)))
            model.set_submodule(name, ScaledActivation(module, scales.to(model.dtype)))


def _beyond_last_block(model: Any, checkpoint: Checkpoint) -> dict[str, int]:
    """The unread tensors of blocks after the config's last, each with the number of such blocks before its own."""
    count, beyond = getattr(model.config.get_text_config(), "num_hidden_layers", None), {}
    lists = [module for module in model.get_decoder().children() if isinstance(module, nn.ModuleList)]
    for path, module in model.named_modules():
        if module in lists and len(module) == count:
            for key in checkpoint.unread_keys():
                if (block := re.match(rf"{re.escape(path)}\.(\d+)\.", key)) and int(block[1]) >= len(module):
                    beyond[key] = int(block[1]) - len(module)
    return beyond


def _draft_keys(model: Any, checkpoint: Checkpoint) -> set[str]:
    """DeepSeek appends blocks that only draft tokens."""
    config = checkpoint.config
    config |= config.section("text_config") if "text_config" in config else config
    count = config.get("num_nextn_predict_layers", int, 0)
    return {key for key, place in _beyond_last_block(model, checkpoint).items() if place < count}


def check_block_count(model: Any, checkpoint: Checkpoint) -> None:
    """Before anything is read, as it takes no time."""
    if keys := _beyond_last_block(model, checkpoint).keys() - _draft_keys(model, checkpoint):
        raise ValueError(f"{checkpoint.describe(min(keys))} is beyond the config's blocks (num_hidden_layers)")


def check_unread(model: Any, checkpoint: Checkpoint, form: CheckpointFormat | None) -> None:
    """A tower or a head that the class lacks only gets a warning."""
    harmless = [_COMPUTED, _CACHE_SCALES, _DRAFT_LAYERS]
    if form is not None:
        harmless += [*form.unneeded, *[_ROUNDING_SCALES] * form.has_rounding_scales]
    modules, buffers = dict(model.named_modules(remove_duplicate=False)), dict(model.named_buffers())
    drafts, left_out = _draft_keys(model, checkpoint), []
    read_layers = {key[: key.rfind(".") + 1] for key in checkpoint.keys() - checkpoint.unread_keys()}
    for key in checkpoint.unread_keys():
        if key in drafts or key in buffers or any(re.search(pattern, key) for pattern in harmless):
            continue
        owner = key
        while owner not in modules:
            owner = owner.rpartition(".")[0]
        name = key.removeprefix(f"{owner}.")
        is_layer = isinstance(modules[owner], Part) or recognize.is_linear(modules[owner])
        if (key.endswith(".bias") and key.removesuffix("bias") in read_layers) or key.endswith(".input_zero_point"):
            if not checkpoint.tensors().holds_only(key, 0):
                kind = key.rpartition(".")[2]
                raise ValueError(f"{checkpoint.describe(key)} is not zero, but the config gives that layer no {kind}")
        elif not is_layer and not re.search(r"\.\d+(\.|$)", owner) and re.match(rf"({_OTHER_PARTS})\b", name):
            left_out.append(key)
        elif is_layer or not any(re.search(pattern, key) for pattern in model._keys_to_ignore_on_load_unexpected):
            place = "the layer's format" if isinstance(modules[owner], Part) else "the config's model"
            raise ValueError(f"{checkpoint.describe(key)} has no place in {place}, and may bear on the result")
    if left_out:
        others = f", like {len(left_out) - 1} more" if len(left_out) > 1 else ""
        problem = f"is left out{others}: {type(model).__name__} has no such part"
        warnings.warn(f"{checkpoint.describe(left_out[0])} {problem}", stacklevel=4)
