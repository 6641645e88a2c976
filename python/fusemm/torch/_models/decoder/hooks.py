"""Tells a user's hooks from ours, and from those with which transformers records outputs, which stay for good."""

from torch import nn
from transformers.utils import output_capturing

from ..attention.caches import Hook


def has_users_hook(module: nn.Module) -> bool:
    if not all(isinstance(hook, Hook) for hook in module._forward_pre_hooks.values()):
        return True
    hooks = module._forward_hooks.values()
    return any(getattr(hook, "__module__", None) != output_capturing.__name__ for hook in hooks)


def is_watched(module: nn.Module) -> bool:
    """Whether a hook would act on a call of it now."""
    return has_users_hook(module) or bool(module._forward_hooks and output_capturing._active_collector.get())
