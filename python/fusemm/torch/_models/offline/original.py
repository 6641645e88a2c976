"""An unquantized checkpoint as the model that `from_pretrained` would make of it, a tensor at a time."""

import torch
from torch import Tensor, nn
from transformers.conversion_mapping import get_model_conversion_mapping

from ..._tensors.slicing import LinearParams
from ..analysis import recognize
from ..analysis.experts import layout_of
from ..convert import known_experts
from ..loading import architecture, leftovers
from ..loading.config import FusemmConfig
from ..loading.files import Checkpoint
from ..loading.reader import Reader
from ..schemes.choice import chosen_names, head_name
from ..schemes.head import untie
from ..schemes.quantizer import Quantizer


class Original:
    def __init__(
        self, checkpoint: Checkpoint, options: FusemmConfig, dtype: torch.dtype | None, device: torch.device
    ) -> None:
        stored_dtype = architecture.resolve(checkpoint.config)[1].dtype
        self._dtype = dtype or (torch.float16 if stored_dtype == torch.float16 else torch.bfloat16)
        self.model = model = architecture.skeleton(checkpoint.config, self._dtype)
        architecture.tie(model)
        self._checkpoint, self._reader = (
            checkpoint,
            Reader(model, checkpoint, None, get_model_conversion_mapping(model)),
        )
        leftovers.check_block_count(model, checkpoint)

        schemes = [(options.rounding(), chosen_names(model, options.skip, towers=options.towers))]
        if (head := options.head_rounding()) is not None:
            schemes.append((head, [head_name(model)]))
            untie(model)
        self._quantizers: dict[str, Quantizer] = {}
        for scheme, names in schemes:
            quantizer = Quantizer(model, scheme, names, lambda key, like: self._reader.finite_value(key, like, device))
            self._quantizers |= dict.fromkeys(filter(self._can_round, names), quantizer)
        if not self._quantizers:
            raise ValueError(f"the model of {checkpoint.config.file} has no linear layer to quantize")

        rounded = {key for name in self._quantizers for key, _ in model.get_submodule(name).named_parameters(name)}
        self.others = self._stored_once({key: like for key, like in model.state_dict().items() if key not in rounded})
        """The tensors that stay unquantized, on the meta device."""
        for key, like in self.others.items():  # One that is missing should not wait for hours of rounding.
            self._reader.value(key, like)

    def modules(self) -> dict[str, nn.Module]:
        """Those that are rounded."""
        return {name: self.model.get_submodule(name) for name in self._quantizers}

    def rounded(self, name: str) -> dict[str, LinearParams]:
        """That linear layer, or each projection of those experts."""
        module, quantizer = self.model.get_submodule(name), self._quantizers[name]
        if (layout := layout_of(module)) is None:
            layers = {name: quantizer.linear(name, module)}
        else:
            projections = zip(layout.names, quantizer.experts(name, module) or (), strict=True)
            layers = {f"{name}.{key}": params for key, params in projections}
        return {layer: params for layer, params in layers.items() if params is not None}

    def other(self, key: str) -> Tensor:
        like = self.others[key]
        is_exact = architecture.needs_float32(self.model, key, self.model._get_dtype_plan(self._dtype))
        return self._reader.value(key, like).to(torch.float32 if is_exact and like.is_floating_point() else like.dtype)

    def check_all_read(self) -> None:
        leftovers.check_unread(self.model, self._checkpoint, None)

    def _can_round(self, name: str) -> bool:
        module, parent = self.model.get_submodule(name), self.model.get_submodule(name.rpartition(".")[0])
        return (
            known_experts(module) is not None
            if recognize.holds_experts(module)
            else not recognize.holds_experts(parent)
        )

    def _stored_once(self, state: dict[str, Tensor]) -> dict[str, Tensor]:
        """Without what a loader computes, or ties. transformers cuts a tie if the checkpoint has two values for it."""
        reader, ties = self._reader, self.model.all_tied_weights_keys
        copies = {target: source for target, source in ties.items() if target in state and source in state}
        reader.keep_ties(copies)
        for target, source in copies.items():
            like = state[target]
            if not reader.has_own(target) or torch.equal(reader.value(target, like), reader.value(source, like)):
                del state[target]
        return {key: like for key, like in state.items() if reader.has_own(key)}
