"""Finds the parts of a transformers model that take images or sound to its language model."""

import re
import sys
from typing import Any

from torch import nn

_TOWER_CONFIG = re.compile("vision|visual|image|video|audio|speech|vq")


def tower_configs(config: Any) -> list[str]:
    return [key for key in config.sub_configs if _TOWER_CONFIG.search(key)]


def tower_modules(model: nn.Module) -> set[nn.Module]:
    """Projectors included. A model with no language model, such as a tower alone, has none."""
    modeling = sys.modules.get("transformers.modeling_utils")
    modules = dict(model.named_modules())
    configs = {
        name: part.config for name, part in modules.items() if modeling and isinstance(part, modeling.PreTrainedModel)
    }
    text = {type(config.get_text_config()) for config in configs.values() if tower_configs(config)}
    text -= {type(config) for config in configs.values() if tower_configs(config)}
    if text.isdisjoint(map(type, configs.values())):
        return set()

    def is_in_tower(name: str) -> bool:
        if name in configs:
            return type(configs[name]) not in text
        return bool(name) and is_in_tower(name.rpartition(".")[0])

    return {module for name, module in modules.items() if is_in_tower(name)}
