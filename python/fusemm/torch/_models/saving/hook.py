"""Sends transformers' `save_pretrained` to ours for a model that holds quantized layers."""

import functools
import sys
from collections.abc import Callable
from typing import Any

from ..layers import is_quantized
from . import Written


def patch_saving() -> None:
    """On the base class: a layer cannot know which models hold it, and transformers writes before it asks a layer."""
    if modeling := sys.modules.get("transformers.modeling_utils"):
        _wrap(modeling.PreTrainedModel)


@functools.cache
def _wrap(base: Any) -> None:
    plain: Callable[..., None] = base.save_pretrained

    @functools.wraps(plain)
    def save_pretrained(self: Any, *args: Any, **kwargs: Any) -> None:
        if is_quantized(self):
            from .save import save

            return save(plain, self, *args, **kwargs)
        if isinstance(getattr(self.config, "quantization_config", None), Written):
            del self.config.quantization_config
        return plain(self, *args, **kwargs)

    base.save_pretrained = save_pretrained
