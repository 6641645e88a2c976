"""From a checkpoint to a transformers model that runs on fusemm."""

import copy
import re
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import transformers
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightRenaming

from ...._formats.compressed_tensors import Scheme
from ...._formats.config import Section
from ...._formats.layer import FLOATS
from ...._formats.methods import format_of, settings_of
from ...._formats.saved import Saved
from ..._tensors.checks import is_finite
from ..._tensors.stored import LayerTensors, dtype_name
from .. import parallel
from ..convert import Source, convert
from ..layers import is_quantized
from ..schemes.choice import chosen_names, head_name
from ..schemes.head import untie
from ..schemes.quantizer import Quantizer
from . import architecture, cache_scales, leftovers
from .architecture import EXPERT_LAYERS
from .files import Checkpoint
from .source import SCALES, CheckpointSource


def _renaming(model: Any, *, is_ours: bool) -> Callable[[str], str]:
    """From the checkpoint's keys to those of transformers' present classes."""
    renamings = [rule for rule in get_model_conversion_mapping(model) if isinstance(rule, WeightRenaming)]
    own_keys = set(model.state_dict())
    roots, base_roots = ({key.partition(".")[0] for key in part.state_dict()} for part in (model, model.base_model))

    def fits(key: str) -> bool:
        """Quantized tensors stand beside a layer's weight, or under the name of the experts' parameter."""
        owner = key.rpartition(".")[0]
        return not own_keys.isdisjoint((key, owner, f"{owner}.weight"))

    def rename(stored_key: str) -> str:
        if is_ours and fits(stored_key):  # We save the classes' own names, which only a later transformers changes.
            return stored_key
        key = stored_key
        for renaming in renamings:
            key = renaming.rename_source_key(key)[0]
        # A pattern may match more than it is meant for.
        if (stored_key in own_keys and key not in own_keys) or (fits(stored_key) and not fits(key)):
            return stored_key
        if (root := key.partition(".")[0]) in roots:
            return key
        # The checkpoint is that of the base model, or of one that wraps this as its language model.
        prefix = f"{model.base_model_prefix}."
        return prefix + key if root in base_roots else key.removeprefix(prefix)

    return rename


def _read_unquantized(tensors: LayerTensors, key: str, like: torch.Tensor) -> torch.Tensor:
    experts, _, projection = key.rpartition(".")
    for gate, up, down in EXPERT_LAYERS:
        if key not in tensors and like.ndim == 3 and f"{experts}.0.{down}.weight" in tensors:
            layers = {"gate_up_proj": (gate, up), "down_proj": (down,)}.get(projection, (projection,))
            names = [f"{experts}.{expert}.{layer}.weight" for expert in range(len(like)) for layer in layers]
            shape = like.shape[1] // len(layers), like.shape[2]
            return torch.stack([tensors.read(name, FLOATS, shape) for name in names]).view(like.shape)
    return tensors.read(key, FLOATS if like.is_floating_point() else [dtype_name(like.dtype)], tuple(like.shape))


def _stored_keys(model: Any, checkpoint: Checkpoint) -> dict[str, str]:
    """Tied parameters are saved once, under any of their keys."""
    parameters = dict(model.named_parameters(remove_duplicate=False))
    saved = {parameter: key for key, parameter in parameters.items() if key in checkpoint}
    return {key: saved[like] for key, like in parameters.items() if key not in checkpoint and like in saved}


def _read_finite(tensors: LayerTensors, stored_keys: dict[str, str], key: str, like: torch.Tensor) -> torch.Tensor:
    key = stored_keys.get(key, key)
    tensor = _read_unquantized(tensors, key, like).to(like.dtype)
    if not is_finite(tensor):
        raise tensors.error(key, f"holds NaN, or is infinite as {like.dtype}")
    return tensor


def _check_none_is_quantized(model: Any, checkpoint: Checkpoint) -> None:
    """For what `convert` left. Its weight would be reported as missing, which sends the user the wrong way."""
    modules = {name: module for name, module in model.named_modules() if list(module.parameters(recurse=False))}
    for key in checkpoint.unread_keys():
        owner, _, name = key.rpartition(".")
        owner = re.sub(r"(?<=\.experts)\.\d+\.\w+$", "", owner)
        if name in SCALES and owner in modules and name not in modules[owner].state_dict():
            raise ValueError(
                f"{checkpoint.describe(key)} belongs to a quantized {type(modules[owner]).__name__}, but fusemm reads "
                "only linear layers and plain gated experts in that form"
            )


def _initial_value(model: Any, module: nn.Module, name: str) -> torch.Tensor:
    """For what a class computes and so does not save, such as sinusoidal positions."""
    if getattr(module, name).is_meta:
        module = copy.deepcopy(module).to_empty(device="cpu")
        model._init_weights(module)
    value: torch.Tensor = getattr(module, name)
    return value


def _load_unquantized(
    model: Any, checkpoint: Checkpoint, stored_keys: dict[str, str], exact: set[str] | None, device: torch.device
) -> None:
    """Fills in all that `convert` left. Each tensor changes its type on the host, to spare the device's memory.

    Those in `exact` become float32. With None, all keep their stored type.
    """
    tensors = checkpoint.tensors()
    computed = [*model._keys_to_ignore_on_load_missing, *model._keys_to_ignore_on_save]
    places: dict[torch.Tensor, list[tuple[nn.Module, str, str]]] = {}
    for prefix, module in model.named_modules(remove_duplicate=False):
        for name, tensor in (module._parameters | module._buffers).items():
            if tensor is not None and name not in module._non_persistent_buffers_set:
                places.setdefault(tensor, []).append((module, name, f"{prefix}.{name}".lstrip(".")))

    def read(key: str, like: torch.Tensor) -> torch.Tensor:
        value = _read_unquantized(tensors, key, like)
        if exact is not None:
            value = value.to(torch.float32 if like.is_floating_point() and key in exact else like.dtype)
        value = value.to(device, copy=True)
        return nn.Parameter(value, requires_grad=False) if isinstance(like, nn.Parameter) else value

    for like, tied in places.items():
        first = stored_keys.get(tied[0][2], tied[0][2])
        is_computed = first not in checkpoint and any(re.search(pattern, first) for pattern in computed)
        value = _initial_value(model, *tied[0][:2]) if is_computed else read(first, like)
        for module, name, key in tied:
            # As in transformers, tensors that differ are not tied, whatever the config says.
            differs = key != first and key in checkpoint and not torch.equal(checkpoint[key], checkpoint[first])
            setattr(module, name, read(key, like) if differs else value)


def _generation_config(checkpoint: Checkpoint) -> Any:
    """Older checkpoints keep these settings in config.json, and the model's config drops them."""
    factory: Any = transformers.GenerationConfig
    file = checkpoint.folder / "generation_config.json"
    settings = Section.of_file(file) if file.exists() else checkpoint.config
    try:
        return (factory.from_dict if file.exists() else factory.from_model_config)(dict(settings.values))
    except (TypeError, ValueError) as error:
        raise ValueError(f"{settings.file} has a bad setting for generation: {error}") from error


def load(
    checkpoint: Checkpoint,
    scheme: str | None,
    rounding: Scheme,
    head: Scheme | None,
    target: torch.device,
    dtype: torch.dtype | None,
    mesh: DeviceMesh | None,
    progress: bool,
) -> Any:
    quantization = settings_of(checkpoint.config, checkpoint)
    form = None if quantization is None else format_of(quantization)
    if quantization is not None and scheme is not None:
        raise quantization.error("quant_method", f"scheme={scheme!r} is for checkpoints that are not quantized")

    model = architecture.skeleton(checkpoint.config, dtype)
    model.name_or_path = model.config.name_or_path = checkpoint.name
    if model.can_generate():
        model.generation_config = _generation_config(checkpoint)
    checkpoint.rename(_renaming(model, is_ours=isinstance(form, Saved)))
    leftovers.check_block_count(model, checkpoint)
    leftovers.scale_activations(model, checkpoint)
    stored_keys = _stored_keys(model, checkpoint)
    is_as_saved = form is not None and form.keeps_dtypes and checkpoint.config.says("dtype", dtype_name(model.dtype))
    exact = None if is_as_saved else architecture.float32_keys(model)
    if form is not None and form.cache is not None:
        cache_scales.attach(model, checkpoint, form.cache, target)
    splitter = None if mesh is None else parallel.Splitter(model, mesh)

    values = partial(_read_finite, checkpoint.tensors(device=target), stored_keys)
    sources: list[Source]
    if form is None:
        sources = [Quantizer(model, rounding, chosen_names(model, architecture.tower_layers(model)), values)]
    else:
        sources = [CheckpointSource(checkpoint, form, target)]
    if head is not None:
        sources.append(Quantizer(model, head, [head_name(model)], values))
    convert(model, sources, progress=progress, after=None if splitter is None else splitter.split)
    if splitter is not None:
        splitter.finish()
    if quantization is not None:
        if not is_quantized(model):
            raise quantization.error("quant_method", "no layer's tensors are in that format")
        _check_none_is_quantized(model, checkpoint)
    _load_unquantized(model, checkpoint, stored_keys, exact, target)
    leftovers.check_unread(model, checkpoint, form is not None and form.has_rounding_scales)
    if head is not None:
        untie(model)
    return model.to(target)
