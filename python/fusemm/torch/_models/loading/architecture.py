"""The transformers model that a checkpoint's config.json describes, before it has weights."""

import json
import re
import tempfile
import threading
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn

from ...._formats.config import Section
from ...._formats.methods import CONFIG_KEYS
from ..analysis import recognize

EXPERT_LAYERS = (("gate_proj", "up_proj", "down_proj"), ("w1", "w3", "w2"))
"""The names that checkpoints give the layers of one expert."""
_TOWER_CONFIG = re.compile("vision|visual|image|video|audio|speech|vq")
_WIDENING = ("DeepseekV4RMSNorm",)
"""With the float32 weight that their model asks for, they give float32 to layers that cannot take it."""


def _model_class(name: str) -> Any:
    kind = getattr(transformers, name, None)
    return kind if isinstance(kind, type) and issubclass(kind, transformers.PreTrainedModel) else None


def _parse(settings: Section, named: Any) -> Any:
    """transformers mends old configs only as it reads a file, and takes none with a byte order mark."""
    is_known = named is None or settings.values.get("model_type") in transformers.CONFIG_MAPPING
    factory = transformers.AutoConfig if is_known else named.config_class
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(settings.values))
        return factory.from_pretrained(folder, trust_remote_code=False)


def _in_type(model: Any, dtype: torch.dtype) -> Any:
    """XLNet makes parameters in float32 whatever it is asked for, and then takes that for the type of activations."""
    if model.dtype != dtype:
        for parameter in filter(torch.is_floating_point, model.parameters()):
            parameter.data = parameter.data.to(dtype)
    return model


def drop_quantization(config: Any) -> None:
    """Those settings describe a checkpoint's files, and would outlive them in a save."""
    for key in CONFIG_KEYS:
        vars(config).pop(key, None)
    for part in vars(config).values():
        if isinstance(part, transformers.PreTrainedConfig):
            drop_quantization(part)


def _build(settings: Section, dtype: torch.dtype | None) -> Any:
    name = str(next(iter(settings.get("architectures", list, [])), ""))
    config = _parse(settings, _model_class(name))
    drop_quantization(config)
    dtype = dtype or (torch.float16 if config.dtype == torch.float16 else torch.bfloat16)

    # Where the two disagree, the model type gives the family and `architectures` the head.
    relative = type(config).__name__.removesuffix("Config") + "".join(name.partition("For")[1:])
    for kind in filter(None, map(_model_class, (name, relative))):
        for part in config, config.get_text_config():
            if kind.config_class is type(part):
                return _in_type(kind._from_config(part, dtype=dtype), dtype)
    has_tower = any(key in settings for key in _tower_configs(config))
    factory: Any = transformers.AutoModelForMultimodalLM if has_tower else transformers.AutoModelForCausalLM
    return _in_type(factory.from_config(config, dtype=dtype, trust_remote_code=False), dtype)


def skeleton(settings: Section, dtype: torch.dtype | None) -> Any:
    """Parameters take no memory. Buffers such as the rotary frequencies, which no checkpoint holds, are real."""
    thread = threading.get_ident()

    def to_meta(module: nn.Module, name: str, parameter: nn.Parameter | None) -> nn.Parameter | None:
        if parameter is None or parameter.is_meta or threading.get_ident() != thread:
            return None
        return nn.Parameter(parameter.to("meta"), requires_grad=False)

    try:
        with nn.modules.module.register_module_parameter_registration_hook(to_meta):  # type: ignore[arg-type]
            return _build(settings, dtype)
    except Exception as error:  # Bad values surface as whatever they break in a model's constructor.
        cause = " ".join(str(error).split("\nModel type should be")[0].split())
        raise ValueError(f"{settings.file} gives no model in transformers: {cause}") from error


def float32_keys(model: Any) -> set[str]:
    """Of the tensors that the class wants more exact than its activations."""
    parts = [*(model._keep_in_fp32_modules_strict or ())]
    parts += model._keep_in_fp32_modules or () if model.dtype == torch.float16 else ()
    return {
        key
        for key in model.state_dict(keep_vars=True)
        if any(part in key for part in parts)
        and type(model.get_submodule(key.rpartition(".")[0])).__name__ not in _WIDENING
    }


def _tower_configs(config: Any) -> list[str]:
    return [key for key in config.sub_configs if _TOWER_CONFIG.search(key)]


def tower_layers(model: Any) -> list[str]:
    """The names of the layers that take images or sound to a language model, projectors included."""
    configs = {
        name: part.config for name, part in model.named_modules() if isinstance(part, transformers.PreTrainedModel)
    }
    text = type(model.config.get_text_config())
    if not any(map(_tower_configs, configs.values())) or text not in map(type, configs.values()):
        return []

    def owner(name: str) -> str:
        return name if name in configs else owner(name.rpartition(".")[0])

    return [
        name
        for name, module in model.named_modules()
        if (recognize.is_linear(module) or recognize.holds_experts(module)) and type(configs[owner(name)]) is not text
    ]
