"""transformers' `from_pretrained` may give modules kernels from its hub, as patches of their `forward`."""

from torch import nn

_FUSED_FUNCTIONS = ("rotary_pos_emb",)


def drop_hub_kernels(model: nn.Module) -> None:
    """A patch would keep a norm or an activation unfused, or read a weight that is gone. Scans and the like stay."""
    for module in model.modules():
        functions = vars(module).get("_kernel_funcs", {}).values()
        for part in module, *(each for each in functions if each.kernel_layer_name in _FUSED_FUNCTIONS):
            if vars(part).pop("_kernel_repo", None) is None:
                continue
            if "_old_forward" in vars(part):  # Under a hook of accelerate's.
                vars(part)["_old_forward"] = type(part).forward.__get__(part)
            else:
                vars(part).pop("forward", None)
