"""The transformers model that a checkpoint's config.json describes, before it has weights."""

import contextlib
import copy
import json
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
import transformers.initialization
from transformers.initialization import meta_device_safe_creation_ops

from ...._formats.config import Section
from ...._formats.methods import CONFIG_KEYS
from ..schemes.towers import tower_configs

_SAME_ARCHITECTURE = {"kimi_k2": "deepseek_v3"}
"""Model types that bring code of their own, which is that of a class in transformers."""
_WIDENING = ("DeepseekV4RMSNorm",)
"""With the float32 weight that their model asks for, they give float32 to layers that cannot take it."""


def register_model_types() -> None:
    known = transformers.CONFIG_MAPPING
    for name, same in _SAME_ARCHITECTURE.items():
        if name not in known:
            known.register(name, known[same])


def _model_class(name: str) -> Any:
    kind = getattr(transformers, name, None)
    return kind if isinstance(kind, type) and issubclass(kind, transformers.PreTrainedModel) else None


def _parse(settings: Section, named: Any, options: dict[str, Any]) -> Any:
    """transformers mends old configs only as it reads a file, and takes none with a byte order mark."""
    is_known = settings.values.get("model_type") in transformers.CONFIG_MAPPING
    if not is_known and (named is None or "auto_map" in settings):  # Its own code may differ from the named class's.
        release = f"transformers {transformers.__version__}"
        raise settings.error("model_type", f"{release} has no such model, and fusemm runs no repository's code")
    factory = transformers.AutoConfig if is_known else named.config_class
    with tempfile.TemporaryDirectory() as folder, _blamed_on(settings):
        Path(folder, "config.json").write_text(json.dumps(settings.values))
        return factory.from_pretrained(folder, trust_remote_code=False, return_unused_kwargs=True, **options)


@contextlib.contextmanager
def _blamed_on(settings: Section) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Bad values surface as whatever they break in a constructor.
        raise ValueError(f"{settings.file} gives no model in transformers: {' '.join(str(error).split())}") from error


def drop_quantization(config: Any) -> None:
    """Those settings describe a checkpoint's files, and would outlive them in a save."""
    for key in CONFIG_KEYS:
        vars(config).pop(key, None)
    for part in vars(config).values():
        if isinstance(part, transformers.PreTrainedConfig):
            drop_quantization(part)


def resolve(settings: Section, **options: Any) -> tuple[Any, Any, dict[str, Any]]:
    """The model's class, its config, and those of `from_pretrained`'s options that are not the config's."""
    name = str(next(iter(settings.get("architectures", list, [])), ""))
    if (config := copy.deepcopy(options.pop("config", None))) is None:
        config, options = _parse(settings, _model_class(name), options)
    elif not isinstance(config, transformers.PreTrainedConfig):
        raise TypeError(f"config is {config!r}, but must be an object such as AutoConfig.from_pretrained gives")
    drop_quantization(config)

    # Where the two disagree, the model type gives the family and `architectures` the head.
    relative = type(config).__name__.removesuffix("Config") + "".join(name.partition("For")[1:])
    has_tower = any(key in settings for key in tower_configs(config))
    usual: Any = transformers.MODEL_FOR_MULTIMODAL_LM_MAPPING if has_tower else transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    for kind in filter(None, (_model_class(name), _model_class(relative), usual.get(type(config), None))):
        for part in config, config.get_text_config():
            if kind.config_class is type(part):
                return kind, part, options
    raise settings.error("architectures", f"it must name a class of transformers for {config.model_type}")


def skeleton(settings: Section, dtype: torch.dtype, **options: Any) -> Any:
    """On the meta device."""
    kind, config, _ = resolve(settings, **options)
    with _blamed_on(settings), torch.device("meta"), meta_device_safe_creation_ops():
        return in_type(kind._from_config(copy.deepcopy(config), dtype=dtype), dtype)


def in_type(model: Any, dtype: torch.dtype) -> Any:
    """XLNet makes parameters in float32 whatever it is asked for, and then takes that for the type of activations."""
    if model.dtype != dtype:
        for parameter in filter(torch.is_floating_point, model.parameters()):
            parameter.data = parameter.data.to(dtype)
    return model


def tie(model: Any) -> None:
    """transformers does so only once it has loaded the weights, and turns `tie_weights` off until then."""
    for target, source in model.all_tied_weights_keys.items():
        owner, _, name = target.rpartition(".")
        setattr(model.get_submodule(owner), name, model.get_parameter_or_buffer(source))


def needs_float32(model: Any, key: str, parts: Iterable[str]) -> bool:
    """`parts` are of the keys of the tensors that the class wants more exact than its activations."""
    if not any(part in key for part in parts):
        return False
    return type(model.get_submodule(key.rpartition(".")[0])).__name__ not in _WIDENING
