"""Finds a transformers model's decoder layers, and fuses them."""

from contextlib import suppress

from torch import nn

from ..analysis.reading import Unproven
from ..fusion import fusion_of
from . import known
from .layer import FusedLayer
from .rotary import MarkedAngles
from .stack import FusedStack


def install(model: nn.Module) -> None:
    for stack in list(model.modules()):
        layers, rotary = stack._modules.get("layers"), stack._modules.get("rotary_emb")
        if not isinstance(layers, nn.ModuleList) or rotary is None or not known.is_rotary_embedding(rotary):
            continue
        for layer in layers:
            with suppress(Unproven):
                FusedLayer(layer, known.layer_form(layer)).install(layer)
        if any(isinstance(fusion_of(layer), FusedLayer) for layer in layers):
            MarkedAngles(rotary).install(rotary)
            # The caller's own object keeps its class. With no head, it generates nothing.
            if stack is not model and (guards := known.stack_guards(stack)) is not None:
                FusedStack(stack, guards).install(stack)
