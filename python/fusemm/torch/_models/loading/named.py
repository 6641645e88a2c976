"""Has transformers load a checkpoint as the class that it names, from files that it would not find or read alone."""

import os
import threading
from pathlib import Path
from typing import Any

import huggingface_hub
import torch
import transformers

from ...._formats.config import Section
from ..saving.staging import readable
from . import architecture
from .config import FusemmConfig
from .files import Checkpoint, refuse_gguf

_HUB_OPTIONS = "revision", "token", "cache_dir", "local_files_only", "force_download"
_AUTOGPTQ = "gptq_model*.safetensors"
_loading = threading.Lock()
"""transformers patches its classes while it builds a model. Two loads at once leave tied weights unset for good."""


def find_folder(name: str, subfolder: str, hub: dict[str, Any]) -> Path:
    """The folder with config.json. transformers fetches the weights, unless they have AutoGPTQ's name."""
    if name.lower().endswith(".gguf"):
        refuse_gguf(name)
    if not (folder := Path(name).expanduser()).is_dir():
        patterns = [os.path.join(subfolder, pattern) for pattern in ("*config.json", _AUTOGPTQ)]
        try:
            folder = Path(huggingface_hub.snapshot_download(name, allow_patterns=patterns, **hub))
        except (OSError, ValueError) as error:
            raise FileNotFoundError(
                f"{name} is not a folder, and the hub did not give such a model: {error}"
            ) from error
    folder = readable(folder / subfolder, "config.json")
    if not (folder / "config.json").exists():
        refuse_gguf(next(folder.glob("*.gguf"), None))
        if "gguf" in Path(name).name.lower():  # None of a hub's files of that kind were fetched.
            refuse_gguf(name)
    return folder


def generation_config(settings: Section) -> Any:
    """Older checkpoints keep these settings in config.json. transformers would pass over a file that it cannot read."""
    factory: Any = transformers.GenerationConfig
    file = settings.file.with_name("generation_config.json")
    settings = Section.of_file(file) if file.exists() else settings
    try:
        return (factory.from_dict if file.exists() else factory.from_model_config)(dict(settings.values))
    except (TypeError, ValueError) as error:
        raise ValueError(f"{settings.file} has a bad setting for generation: {error}") from error


def load_named(name: str, quantization: FusemmConfig, dtype: Any, options: dict[str, Any]) -> Any:
    if options.pop("trust_remote_code", False):
        raise ValueError("fusemm runs no repository's code. To allow it, give FusemmConfig to an Auto class instead")
    if "quantization_config" in options:
        raise TypeError("quantization_config is for transformers' classes. Here, give its options as keywords")
    refuse_gguf(options.get("gguf_file"))
    hub, subfolder = {key: options.pop(key) for key in _HUB_OPTIONS if key in options}, options.pop("subfolder", "")
    folder = find_folder(name, subfolder, hub)
    if not (folder / "config.json").exists() and (folder / "adapter_config.json").exists():
        raise FileNotFoundError(
            f"{folder} has an adapter but no config.json. Give FusemmConfig to an Auto class instead"
        )
    settings = Section.of_file(folder / "config.json")
    with _loading:
        architecture.skeleton(settings, torch.bfloat16, **options)  # It names the file if the class rejects a value.
    kind, config, options = architecture.resolve(settings, **options)
    if kind.can_generate():
        options.setdefault("generation_config", generation_config(settings))
    if Path(name).expanduser().is_dir() or any(folder.glob(_AUTOGPTQ)):
        place: dict[str, Any] = {"pretrained_model_name_or_path": str(folder)}
        config.transformers_weights = Checkpoint(folder, options.get("variant")).files()[0].name
    else:
        place = {"pretrained_model_name_or_path": name, "subfolder": subfolder, "use_safetensors": True, **hub}
    with _loading:
        loaded = kind.from_pretrained(**options | place, config=config, quantization_config=quantization, dtype=dtype)
    model = loaded[0] if isinstance(loaded, tuple) else loaded
    vars(model.config).pop("transformers_weights", None)
    model.name_or_path = model.config.name_or_path = name
    return loaded
