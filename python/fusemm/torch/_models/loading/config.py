"""What a user asks of the loader."""

from collections.abc import Iterable
from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh
from transformers.utils.quantization_config import QuantizationConfigMixin

from ...._formats.compressed_tensors import Scheme
from ..._ops.schemes import SCHEMES, scheme_named
from ..._tensors.checks import expect_choice

METHOD = "fusemm"


class FusemmConfig(QuantizationConfigMixin):
    """A `quantization_config` with which transformers' `from_pretrained` gives a model that runs on fusemm.

    A quantized checkpoint keeps its codes and scales. Any other is rounded as by `quantize`.

    Args:
        scheme: For a checkpoint that is not quantized, by default "fp8". With one that is, it is an error.
        group_size: The columns that share a scale, for a scheme that takes any.
        skip: Patterns for the modules that `scheme` leaves as they are.
        head: A scheme for the output head, if the checkpoint has it unquantized.
        towers: Whether `scheme` also rounds the towers for images or sound, and their projectors.
        device: Where the model goes if there is no `device_map`. By default it is the GPU, if there is one.
        mesh: Splits each block as `parallelize` does, before the next is read.
        warm_up: On a GPU, the kernels for calls of up to so many tokens are compiled while the weights load.
        progress: Show bars on standard error.
    """

    def __init__(
        self,
        scheme: str | None = None,
        *,
        group_size: int | None = None,
        skip: Iterable[str] = (),
        head: str | None = None,
        towers: bool = False,
        device: torch.device | str | int | None = None,
        mesh: DeviceMesh | None = None,
        warm_up: int = 1 << 16,
        progress: bool = True,
    ) -> None:
        expect_choice("scheme", scheme, (None, *SCHEMES))
        expect_choice("head", head, (None, *SCHEMES))
        if scheme is None and group_size is not None:
            raise ValueError("group_size needs a scheme")
        if type(warm_up) is not int or warm_up < 0:
            raise ValueError(f"warm_up is {warm_up!r}, but must be a number of tokens, or 0 for none")
        self.quant_method: Any = METHOD
        self.scheme, self.group_size, self.head, self.towers = scheme, group_size, head, towers
        self.skip = [skip] if isinstance(skip, str) else list(skip)
        self.device, self.mesh = None if device is None else str(torch.device(device)), mesh
        self.warm_up, self.progress = warm_up, progress
        self.rounding()

    def rounding(self) -> Scheme:
        return scheme_named(self.scheme or "fp8", self.group_size)

    def head_rounding(self) -> Scheme | None:
        return None if self.head is None else scheme_named(self.head)

    @classmethod
    def from_dict(cls, config_dict: dict[str, Any], return_unused_kwargs: bool = False, **kwargs: Any) -> Any:
        """Also for the settings in a folder that fusemm saved, which the loader reads for itself."""
        own = {key: value for key, value in config_dict.items() if key not in ("quant_method", "version", "format")}
        return super().from_dict(own, return_unused_kwargs, **kwargs)  # type: ignore[no-untyped-call]

    def to_dict(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key != "mesh"}

    def __deepcopy__(self, memo: dict[int, Any]) -> "FusemmConfig":
        """transformers copies its options, and a mesh has no copy."""
        return FusemmConfig.from_dict({**vars(self)})  # type: ignore[no-any-return]
