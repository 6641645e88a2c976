"""Finds a transformers model's decoder layers and blocks of experts, and fuses them."""

from contextlib import suppress

from torch import nn

from ..analysis.reading import Unproven
from ..analysis.recognize import is_transformer_layer
from ..experts.fused import FusedExperts
from ..fusion import fusion_of
from . import known
from .layer import FusedLayer
from .rotary import MarkedAngles
from .routed import fuse_block
from .stack import FusedStack


def install(model: nn.Module) -> None:
    for block in model.modules():
        experts = block._modules.get("experts")
        if experts is not None and isinstance(fusion_of(experts), FusedExperts) and fusion_of(block) is None:
            with suppress(Unproven):
                fuse_block(block)
    for layer in filter(is_transformer_layer, model.modules()):
        with suppress(Unproven):
            FusedLayer(layer, known.layer_form(layer)).install(layer)
    for stack in model.modules():
        layers, rotary = stack._modules.get("layers"), stack._modules.get("rotary_emb")
        if not isinstance(layers, nn.ModuleList) or not any(isinstance(fusion_of(each), FusedLayer) for each in layers):
            continue
        if rotary is not None and known.is_rotary_embedding(rotary):
            MarkedAngles(rotary).install(rotary)
        # A base model that stands alone keeps its class, which its callers may compare.
        if hasattr(model, "generate") and (guards := known.stack_guards(stack)) is not None:
            FusedStack(stack, guards).install(stack)
