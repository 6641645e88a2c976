"""What is fused in a quantized model, module by module."""

from torch import nn

from .._tensors.slicing import SKIPPED_ROUNDING
from .analysis import recognize
from .analysis.reading import Unproven, forward_aliases
from .fusion import fusion_of, reaches_fusion
from .layers import PackedMatmul, QuantizedLinear, is_quantized


def _runs_fusion(module: nn.Module) -> bool:
    """accelerate's patch only moves the inputs, and calls what it wraps."""
    return reaches_fusion(module) or (hasattr(module, "_hf_hook") and bool(forward_aliases(module)))


def _describe_fusion(module: nn.Module) -> str | None:
    fusion = fusion_of(module)
    assert fusion is not None
    if not _runs_fusion(module):
        return "runs its own code, since its forward is patched"
    obstacle = fusion.obstacle(module)
    return fusion.describe(module) if obstacle is None else f"runs its own code, since {obstacle}"


def _why_not_fused(layer: nn.Module) -> str:
    from .decoder.known import layer_form

    try:
        layer_form(layer)
    except Unproven as cause:
        return f"not fused as a layer, since {cause}"
    return "not fused as a layer, since it was not quantized as a whole in its present form"


def _describe(module: nn.Module) -> str | None:
    if fusion_of(module) is not None:
        return _describe_fusion(module)
    if recognize.is_transformer_layer(module):
        return _why_not_fused(module)
    if isinstance(module, QuantizedLinear):
        return "a matmul of its own" if len(module.matmul.has_bias) == 1 and not module.matmul.is_gated else None
    if isinstance(module, nn.Linear) or recognize.is_conv1d(module) or recognize.holds_experts(module):
        return "not quantized"
    return None


def describe_modules(model: object) -> dict[str, str]:
    """Empty for all but a quantized model. What a fused module covers has no entry of its own."""
    if not isinstance(model, nn.Module) or not is_quantized(model):
        return {}
    texts: dict[str, str] = {}
    covered: set[nn.Module] = set()
    for name, module in model.named_modules():
        if module not in covered and (text := _describe(module)):
            texts[name] = text
            if (fusion := fusion_of(module)) and _runs_fusion(module) and fusion.obstacle(module) is None:
                covered.update(inner for part in fusion.parts(module) for inner in part.modules())
    if any(isinstance(module, PackedMatmul) and module.skips_rounding for module in model.modules()):
        note = f"layers that ask for FP8 inputs run {SKIPPED_ROUNDING}"
        texts[""] = f"{texts['']}; {note}" if "" in texts else note
    return texts
