"""Tells a user's hooks from those with which transformers records outputs, which stay for good after one such call."""

from torch import nn
from transformers.utils import output_capturing


def has_users_hook(module: nn.Module) -> bool:
    if module._forward_pre_hooks:
        return True
    hooks = module._forward_hooks.values()
    return any(getattr(hook, "__module__", None) != output_capturing.__name__ for hook in hooks)


def is_watched(module: nn.Module) -> bool:
    """Whether a hook would act on a call of it now."""
    return has_users_hook(module) or bool(module._forward_hooks and output_capturing._active_collector.get())
