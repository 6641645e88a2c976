"""`save_pretrained` of a transformers model that holds quantized layers."""

import copy
import json
import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor
from transformers.modeling_utils import remove_tied_weights_from_state_dict

from ...._formats import cache, saved
from ...._formats.config import Section
from .. import parallel
from ..analysis import recognize
from ..attention import scales
from ..experts.fused import FusedExperts
from ..experts.patchwork import Patchwork
from ..fusion import fusion_of, own_class
from ..layers import Part
from ..loading import architecture
from ..loading.leftovers import ScaledActivation
from . import Written
from .compressed import Inexpressible, compress
from .folder import ADAPTER_CONFIG, CONFIG, outdated_files
from .staging import staged


def _refusal(model: Any, cause: str) -> ValueError:
    return ValueError(f"this {type(model).__name__} was not saved, since it could not be loaded again: {cause}")


def _skeleton(model: Any, folder: Path) -> Any:
    """What a loader will build from the config, and then fill."""
    config = copy.deepcopy(model.config)
    config.architectures = [type(model).__name__]
    architecture.drop_quantization(config)
    try:
        skeleton = architecture.skeleton(Section(json.loads(config.to_json_string()), folder / CONFIG), model.dtype)
    except ValueError as error:
        raise _refusal(model, str(error)) from error
    if type(skeleton) is not own_class(model):
        raise _refusal(model, f"the class is not one of transformers', and would become {type(skeleton).__name__}")
    skeleton.config, skeleton.model_tags = config, model.model_tags
    skeleton._keys_to_ignore_on_save = None
    if model.can_generate():
        skeleton.generation_config = model.generation_config
    return skeleton


def _check_fit(model: Any, skeleton: Any, parts: dict[str, Part], others: dict[str, Tensor]) -> None:
    """Adapters, new heads and removed layers are in the model, and not in its config."""
    expected = {key: tuple(tensor.shape) for key, tensor in skeleton.state_dict().items()}
    found = {key: tuple(tensor.shape) for key, tensor in others.items()}
    modules = dict(skeleton.named_modules(remove_duplicate=False))
    for name, module in model.named_modules(remove_duplicate=False):
        if isinstance(fusion := fusion_of(module), FusedExperts):
            found |= {f"{name}.{key}": shape for key, shape in fusion.form.layout.parameters().items()}
    for name, part in parts.items():
        if name not in modules or not recognize.is_linear(modules[name]):
            found.setdefault(name, part._shape)
            continue
        found[f"{name}.weight"] = part._shape
        expected[f"{name}.weight"] = tuple(recognize.weight_of(modules[name]).shape)
        if part.bias is not None:
            expected.pop(f"{name}.bias", None)
    for name, module in model.named_modules():
        if isinstance(module, ScaledActivation):
            expected[f"{name}.scales"] = tuple(module.scales.shape)

    for key in sorted(found.keys() | expected.keys(), key=lambda key: (key in expected, key)):
        if key not in expected:
            raise _refusal(model, f"its config gives no place to {key}")
        if key not in found:
            raise _refusal(model, f"its config calls for {key}, which is missing")
        if found[key] != expected[key]:
            raise _refusal(model, f"{key} has the shape {list(found[key])}, but its config gives {list(expected[key])}")
        if key in others and others[key].is_meta:
            raise _refusal(model, f"{key} is on the meta device")


def _cache_scales(model: Any, state: dict[str, Tensor]) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """Takes them out of `state`. Gives them as compressed-tensors names and shapes them, with their setting."""
    found = {}
    for name, module in model.named_modules(remove_duplicate=False):
        if (layer := scales.scales_of(module)) is not None:
            for part, own in layer.named_buffers():
                scale = state.pop(f"{name}.{scales.ATTRIBUTE}.{part}", own)
                found[f"{name}.{part}"] = scale.view(-1, 1, 1) if scale.ndim else scale.view(1)
    return found, cache.config_of(is_by_head=any(scale.ndim > 1 for scale in found.values())) if found else {}


def _contents(
    model: Any, skeleton: Any, state: dict[str, Tensor], is_original: bool
) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """The tensors to write, and their `quantization_config`."""
    parts = {name: part for name, part in model.named_modules(remove_duplicate=False) if isinstance(part, Part)}
    quantized = {f"{name}.{key}" for name in parts for key in saved.NAMES} & state.keys()
    mixed = [name for name, module in model.named_modules(remove_duplicate=False) if isinstance(module, Patchwork)]
    quantized |= {key for name in mixed for key in state if key.startswith(f"{name}.")}
    others = {key: tensor for key, tensor in state.items() if key not in quantized}
    factors, setting = _cache_scales(model, others)
    _check_fit(model, skeleton, parts, others)
    others = remove_tied_weights_from_state_dict(others, skeleton)
    layers = {name: partial(part._params_in, state, f"{name}.") for name, part in parts.items()}
    try:
        if mixed:
            raise Inexpressible(f"the layers of {mixed[0]} do not fit one grouped matmul")
        contents = compress(skeleton, layers, others, factors, is_original=is_original)
    except Inexpressible as cause:
        for read in layers.values():  # A caller's state dict may lack tensors.
            read()
        cause.warn()
        return others | factors | {key: state[key] for key in sorted(quantized)}, saved.CONFIG | setting
    tensors = {contents.keys[key]: tensor for key, tensor in (others | factors).items()}
    for make in contents.layers.values():
        tensors |= make()
    return tensors, contents.quantization_config | setting


def save(
    plain: Callable[..., None],
    model: Any,
    /,
    save_directory: str | os.PathLike[str],
    is_main_process: bool = True,
    state_dict: dict[str, Tensor] | None = None,
    push_to_hub: bool = False,
    max_shard_size: int | str = "50GB",
    variant: str | None = None,
    *,
    save_original_format: bool = True,
    **options: Any,
) -> None:
    """`plain` is transformers' own method, which still writes the files, but in a folder of its own."""
    folder = Path(save_directory)
    options |= {"push_to_hub": push_to_hub, "max_shard_size": max_shard_size, "save_original_format": False}
    if push_to_hub:
        options.setdefault("repo_id", folder.absolute().name)
    if model._hf_peft_config_loaded:  # transformers then saves the adapter alone.
        with staged(folder, (), ADAPTER_CONFIG) as stage:
            return plain(model, stage, is_main_process, state_dict, variant=variant, **options)

    if variant is not None:
        raise ValueError(f"variant is {variant!r}, but all variants share a {CONFIG}: give this model its own folder")
    if options.get("distributed_checkpoint") or parallel.is_split(model):
        raise _refusal(model, "each rank holds only a part of it. Save it before it is split")
    if (folder / ADAPTER_CONFIG).exists():
        raise _refusal(model, f"{folder / ADAPTER_CONFIG} would add an adapter to it. Choose another folder")
    skeleton = _skeleton(model, folder)
    if not model.should_save_on_this_rank(is_main_process):
        return
    state = model.state_dict() if state_dict is None else state_dict
    tensors, quantization = _contents(model, skeleton, state, save_original_format)
    skeleton.config.quantization_config = Written(quantization)
    with staged(folder, outdated_files(folder), CONFIG) as stage:
        plain(skeleton, stage, state_dict=tensors, **options)
    # So that `model.config.save_pretrained(folder)` does not undo the save.
    for key in "architectures", "dtype", "quantization_config":
        setattr(model.config, key, getattr(skeleton.config, key))
