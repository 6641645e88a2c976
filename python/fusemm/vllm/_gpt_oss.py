"""The experts of gpt-oss, whose model cuts each rank's share itself and hands it over for all experts at once."""

from collections.abc import Callable
from typing import Any, ClassVar

from torch import Tensor, nn
from torch.nn.functional import pad

from .._formats.layer import ceil_div
from ..torch._ops.matmul import Glu
from ._experts import FusemmExpertsMethod
from ._weights import Blank, Weight

_BLOCK = 32


class FusemmGptOssMethod(FusemmExpertsMethod):
    activations: ClassVar = {"swigluoai": "silu"}
    gate = "interleaved"

    @staticmethod
    def glu_of(layer: Any) -> Glu:
        """vLLM and transformers take none of them from the config."""
        return Glu(limit=7.0, alpha=1.702, beta=1.0)

    @staticmethod
    def inner_size(moe: Any) -> int:
        """Ranks get whole blocks. Zeros fill the last one's, so that all have one shape and make one choice."""
        return ceil_div(moe.intermediate_size // _BLOCK, moe.tp_size) * _BLOCK

    def parameter_of(self, prefix: str, blank: Blank, attributes: dict[str, Any]) -> nn.Parameter:
        parameter = nn.Parameter(blank.data, requires_grad=False)
        # The inner features are the rows of gate and up, and the columns of down, whose bias has none.
        axis = blank.stored.axes.find("n" if len(self.weights[prefix].shard.parts) > 1 else "k")
        vars(parameter)["weight_loader"] = self._loader(prefix + blank.stored.name, axis + 1)
        return parameter

    def stored_columns(self, weight: Weight, blank: Blank) -> None:
        """Our loader checks the whole shape."""

    def _loader(self, name: str, dim: int) -> Callable[..., bool]:
        """`dim` is that of the inner features, or else 0."""
        inner = self.inner_size(self.moe)
        filled = min(max(self.moe.intermediate_size - self.moe.tp_rank * inner, 0), inner) if dim else inner

        def weight_loader(param: nn.Parameter, loaded_weight: Tensor, *shard: Any, **more: Any) -> bool:
            shape = [size * filled // inner if at == dim else size for at, size in enumerate(param.shape)]
            if list(loaded_weight.shape) != shape:
                raise ValueError(f"{self.name}.{name} has the shape {list(loaded_weight.shape)} here, not {shape}")
            filling = [0, 0] * (param.dim() - 1 - dim) + [0, param.shape[dim] - shape[dim]]
            param.data.copy_(pad(loaded_weight, filling) if filled < inner else loaded_weight)
            return True

        return weight_loader
