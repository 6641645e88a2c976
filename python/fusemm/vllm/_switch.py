"""What `--quantization fusemm` selects. Until it does, nothing else of the plug-in is imported."""

from typing import Any

import torch
from vllm.model_executor.layers.quantization.base_config import QuantizationConfig

from ._releases import check_fit


class FusemmConfig(QuantizationConfig):
    """An instance is for a 16-bit checkpoint. For a quantized one, `from_config` gives one of `_checkpoints`."""

    def __init__(self) -> None:
        super().__init__()
        check_fit(FusemmConfig)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """In a worker process. The check also imports the plug-in, which must see the model being built."""
        check_fit(FusemmConfig)
        self.__dict__ = state

    @classmethod
    def get_name(cls) -> str:
        return "fusemm"

    @classmethod
    def get_supported_act_dtypes(cls) -> list[torch.dtype]:
        return [torch.bfloat16, torch.float16]

    @classmethod
    def get_min_capability(cls) -> int:
        return 75  # That of vLLM's FP8, which takes what we do not.

    @staticmethod
    def get_config_filenames() -> list[str]:
        return []

    @classmethod
    def override_quantization_method(
        cls, hf_quant_cfg: dict[str, Any], user_quant: str | None, hf_config: Any = None
    ) -> str | None:
        if user_quant != "fusemm":
            return None
        check_fit(cls)
        from ._checkpoints import config_class

        config_class(hf_quant_cfg, hf_config)  # Only here can the model have a say, and it may rule us out.
        return "fusemm"

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> QuantizationConfig:
        check_fit(cls)
        from ._checkpoints import config_class

        return config_class(config).from_config(config)

    def maybe_update_config(self, model_name: str, hf_config: Any = None, revision: str | None = None) -> None:
        from ._checkpoints import side_file_settings

        if settings := side_file_settings(model_name, revision):
            # The checkpoint is quantized after all, and vLLM holds on to this object.
            found = self.from_config(settings)
            self.__class__, self.__dict__ = type(found), vars(found)
            self.maybe_update_config(model_name, hf_config, revision)

    def get_quant_method(self, layer: torch.nn.Module, prefix: str) -> Any:
        from ._claims import method_for_16_bits

        return method_for_16_bits(self, layer, prefix)
