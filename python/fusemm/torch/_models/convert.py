"""Gives a model's linear layers, block by block, weights from a quantizer or a checkpoint."""

import sys
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Protocol, TypeVar

from torch import nn
from tqdm.auto import tqdm

from .._tensors import slicing
from .._tensors.slicing import LinearParams
from .analysis import recognize, same_input
from .analysis.experts import ExpertsForm, experts_form
from .analysis.reading import is_plain
from .experts import patchwork
from .experts.fused import FusedExperts
from .fusion import MergedLayers
from .hub_kernels import drop_hub_kernels
from .layers import PackedMatmul, QuantizedLinear, take_over
from .lora.hook import patch_peft
from .lora.wrappers import correct_orientation, without_peft
from .mlp import FusedMlp
from .patch import Patch
from .saving.hook import patch_saving

Weights = TypeVar("Weights")

SAME_INPUT = (
    ("q_proj", "k_proj", "v_proj"),
    ("query", "key", "value"),
    ("wq", "wk", "wv"),
    ("gate_proj", "up_proj"),
    ("q_a_proj", "kv_a_proj_with_mqa"),
)


class Source(Protocol):
    """Gives a module's quantized weights, or None to leave it as it is."""

    def linear(self, name: str, module: nn.Module) -> LinearParams | None: ...

    def experts(self, name: str, module: nn.Module) -> Sequence[patchwork.Weights] | None: ...


def _first(offers: Iterable[Weights | None]) -> Weights | None:
    return next(filter(None, offers), None)


def known_experts(module: nn.Module) -> ExpertsForm | None:
    if (form := experts_form(module)) is None:
        message = f"{type(module).__name__} stays unquantized: its experts are not known to be plain MLPs"
        warnings.warn(message, stacklevel=1)
    return form


def _convert_experts(name: str, module: nn.Module, sources: Sequence[Source]) -> None:
    if (form := known_experts(module)) and (weights := _first(source.experts(name, module) for source in sources)):
        experts = FusedExperts(module, form)
        experts.set_weights(module, weights[0], weights[1], module.get_parameter("down_proj").dtype)
        experts.install(module)


def _convert_linears(name: str, module: nn.Module, sources: Sequence[Source]) -> None:
    linears, prefix = recognize.linears_in(module), f"{name}." if name else ""
    found = {
        key: weights
        for key, layer in linears.items()
        if (weights := _first(source.linear(prefix + key, layer) for source in sources))
    }
    dtypes = {key: recognize.weight_of(layer).dtype for key, layer in linears.items()}
    # With a hook or a patch the guards would fail at once, and layers are faster apart than fused and falling back.
    plain = {key: linears[key] for key in found if is_plain(linears[key]) and "forward" not in vars(module)}

    def can_merge(keys: Sequence[str]) -> bool:
        return (
            all(key in plain for key in keys)
            and len({linears[key] for key in keys}) == len(keys)
            and len({dtypes[key] for key in keys}) == 1
            and slicing.can_merge([found[key] for key in keys])
        )

    def replace(keys: Sequence[str]) -> None:
        take_over([linears[key] for key in keys], PackedMatmul([found.pop(key) for key in keys], dtypes[keys[0]]))

    form = recognize.mlp_form(module, plain) if len(plain) > 1 else None
    if form and can_merge(form.inner) and dtypes[form.down] == dtypes[form.inner[0]]:
        mlp, down = FusedMlp(module, form), QuantizedLinear(PackedMatmul([found.pop(form.down)], dtypes[form.down]))
        mlp.set_weights(module, [found.pop(key) for key in form.inner], down)
        mlp.install(module)
    elif proof := same_input.prove(module, [keys for keys in SAME_INPUT if can_merge(keys)], plain):
        for keys in proof.groups:
            replace(keys)
        MergedLayers(module, proof).install(module)
    for key in list(found):
        replace([key])


def convert(
    model: nn.Module, sources: Sequence[Source], *, progress: bool, after: Callable[[str], None] | None = None
) -> None:
    """A layer takes the first source that has weights for it. Only one block's weights exist unpacked at a time.

    `after` gets the name of each block that is done.
    """
    drop_hub_kernels(model.eval().requires_grad_(False))
    blocks = [
        (name, module)
        for name, module in model.named_modules()
        if recognize.holds_experts(module) or recognize.linears_in(module)
    ]
    for name, module in tqdm(blocks, desc="Converting", unit="block", leave=False, disable=None if progress else True):
        (_convert_experts if recognize.holds_experts(module) else _convert_linears)(name, module, sources)
        if after:
            after(name)
    fuse(model)


def fuse(model: nn.Module) -> None:
    """What spans several blocks."""
    correct_orientation(model)
    model = without_peft(model)
    if "transformers" in sys.modules and isinstance(model, sys.modules["transformers"].PreTrainedModel):
        from . import attention, generation

        attention.install(model)
        generation.install(model)
    if any(map(recognize.is_transformer_layer, model.modules())):
        from .decoder.install import install

        install(model)
    for module in model.modules():
        if isinstance(module, PackedMatmul):
            vars(module).update(_patches=(Patch(patch_saving), Patch(patch_peft)))
