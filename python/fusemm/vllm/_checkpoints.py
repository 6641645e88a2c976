"""The quantized checkpoints that the plug-in claims.

Each config extends vLLM's own. That one still says which layers are quantized, reads the KV cache's scales and provides
the kernels for what we leave, and the models that look at a config's class find what they expect.
"""

from collections.abc import Collection
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, NoReturn

import torch
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.quantization import QUANTIZATION_METHODS, get_quantization_config
from vllm.model_executor.layers.quantization.auto_awq import AutoAWQConfig
from vllm.model_executor.layers.quantization.auto_gptq import AutoGPTQConfig
from vllm.model_executor.layers.quantization.base_config import QuantizationConfig
from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors import CompressedTensorsConfig
from vllm.model_executor.layers.quantization.fp8 import Fp8Config
from vllm.model_executor.layers.quantization.modelopt import ModelOptFp8Config, ModelOptNvFp4Config
from vllm.model_executor.layers.quantization.mxfp4 import GptOssMxfp4Config
from vllm.transformers_utils.repo_utils import get_hf_file_to_dict

from .._formats import modelopt
from .._formats.config import Section
from .._formats.layer import CheckpointFormat, LayerFormat, Site
from .._formats.methods import SIDE_FILES, format_of
from . import _releases
from ._claims import method_for_checkpoint
from ._gpt_oss import FusemmGptOssMethod
from ._gpu import OLDEST_CAPABILITY, vllms_capability

_VLLMS_KEYS = {*modelopt.CACHE_KEYS, "total_num_heads", "total_num_kv_heads", "is_checkpoint_fp8_serialized"}
_WAY_OUT = "serve it without --quantization fusemm"
_PLAINEST = {"sym": True, "desc_act": False, "actorder": None}


def _ours(settings: dict[str, Any]) -> dict[str, Any]:
    """Without those that vLLM follows or has added, and with the method as the checkpoint names it."""
    ours = {key: value for key, value in settings.items() if key not in _VLLMS_KEYS}
    if isinstance(nested := ours.get(modelopt.NESTED), dict):
        ours[modelopt.NESTED] = _ours(nested)
    return ours | ({"quant_method": "mxfp4"} if ours.get("quant_method") == "gpt_oss_mxfp4" else {})


def _format_of(settings: dict[str, Any]) -> CheckpointFormat:
    place = (modelopt.SIDE_FILE, "") if modelopt.NESTED in settings else ("config.json", "quantization_config.")
    try:
        return format_of(Section(_ours(settings), Path(place[0]), place[1]))
    except ValueError as error:
        raise ValueError(f"{error}; {_WAY_OUT}") from None


def _plainest(settings: Any) -> Any:
    """Without zero points and activation orders, for some of which vLLM has no kernel."""
    if not isinstance(settings, dict):
        return settings
    return {key: _PLAINEST.get(key, _plainest(value)) for key, value in settings.items()}


class _Unread:
    """A layer's tensors before the files are opened. Where the settings leave a name open, vLLM's loader has one."""

    def __init__(self, names: Collection[str]) -> None:
        self._names = names

    def __contains__(self, name: str) -> bool:
        return name in self._names

    def dtype_of(self, name: str) -> None:
        return None

    def error(self, name: str, problem: str) -> ValueError:
        return ValueError(f"its {name} {problem}")

    def _unknown(self, name: str, *_: object) -> NoReturn:
        raise self.error(name, "would have to be read before vLLM's loader starts")

    shape_of = holds_only = read = _unknown


class Claiming(QuantizationConfig):
    settings: dict[str, Any]
    format: CheckpointFormat
    vllm_refusal = ""
    """Why vLLM's own kernels cannot run this checkpoint, if so."""
    own_methods: ClassVar[dict[type, type]] = {}
    """For the kinds of layer that the usual one does not fit."""
    get_checkpoint_weight_mapper = _releases.get_checkpoint_weight_mapper

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "Claiming":
        refusal = ""
        try:
            self: Claiming = super().from_config(config)
        except (ValueError, AssertionError) as error:
            refusal = repr(error)
        # After vLLM, which takes out the groups that it applies to attention.
        format = _format_of(config)
        if refusal:
            try:
                self = super().from_config(_PLAINEST | _plainest(config))
            except (ValueError, AssertionError) as error:
                raise ValueError(f"vLLM's loader rejects config.json's quantization_config: {refusal}") from error
        self.settings, self.format, self.vllm_refusal = config, format, refusal
        return self

    def get_quant_method(self, layer: torch.nn.Module, prefix: str) -> Any:
        return method_for_checkpoint(self, layer, prefix, partial(super().get_quant_method, layer, prefix))

    def layer_format(self, names: list[str], shape: tuple[int, ...]) -> LayerFormat:
        """That of the layers of the checkpoint which vLLM merges into one."""
        tensors = _Unread([] if getattr(self, "weight_block_size", None) else ["weight_scale"])
        first, *others = (self.format.layer(Site(tensors, shape, (name,), ("Linear",))) for name in names)
        if any(other != first for other in others):
            raise ValueError("its parts differ in their formats")
        if first.skips_input_rounding:
            raise ValueError("fusemm cannot round its input as the checkpoint asks")
        if first.bits == 4 and not first.codes.packed:
            raise ValueError("its 4-bit codes take a byte each")
        return first


class Gptq(Claiming, AutoGPTQConfig):
    pass


class Awq(Claiming, AutoAWQConfig):
    pass


class CompressedTensors(Claiming, CompressedTensorsConfig):
    def apply_vllm_mapper(self, hf_to_vllm_mapper: Any) -> None:
        """The model has names of its own for the layers, and our targets must follow vLLM's to them."""
        before = dict(self.target_scheme_map)
        super().apply_vllm_mapper(hf_to_vllm_mapper)
        renamed = {
            old: new for new, scheme in self.target_scheme_map.items() for old in before if before[old] is scheme
        }
        groups = {
            name: group | {"targets": [renamed[target] for target in group["targets"] if target in renamed]}
            for name, group in self.settings["config_groups"].items()
        }
        self.settings = self.settings | {"config_groups": groups, "ignore": self.ignore}
        self.format = _format_of(self.settings)


class Fp8(Claiming, Fp8Config):
    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Claiming:
        if config.get("expert_dtype", "fp8") != "fp8":  # Only the tensors, which are unread here, would show which.
            setting = f"config.json: quantization_config.expert_dtype is {config['expert_dtype']!r}"
            raise ValueError(f"{setting}, but the plug-in reads only FP8 under that quant_method; {_WAY_OUT}")
        return super().from_config(config)


class ModelOptFp8(Claiming, ModelOptFp8Config):
    """vLLM 0.26.0 runs it only on FP8 tensor cores."""

    @classmethod
    def get_min_capability(cls) -> int:
        return OLDEST_CAPABILITY

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Claiming:
        self = super().from_config(config)
        if 0 < vllms_capability() < (least := ModelOptFp8Config.get_min_capability()):
            self.vllm_refusal = f"they need sm_{least} for ModelOpt's FP8"
        return self


class ModelOptNvFp4(Claiming, ModelOptNvFp4Config):
    pass


class GptOss(Claiming, GptOssMxfp4Config):
    own_methods: ClassVar = {RoutedExperts: FusemmGptOssMethod}

    def layer_format(self, names: list[str], shape: tuple[int, ...]) -> LayerFormat:
        """The model renames the tensors, and joins a row's blocks."""
        stored = super().layer_format(names, shape)
        codes, scale = replace(stored.codes, name="weight", run=0), replace(stored.scale, name="weight_scale")
        return replace(stored, codes=codes, scale=scale, has_bias=True)


CONFIGS = Gptq, Awq, CompressedTensors, Fp8, ModelOptFp8, ModelOptNvFp4, GptOss


def config_class(settings: dict[str, Any], hf_config: Any = None) -> type[Claiming]:
    """Ours that extends the one which vLLM would choose without the switch."""
    method = settings.get("quant_method")
    if "fusemm" in (method, settings.get("format")):
        raise ValueError("the checkpoint is in fusemm's own format, which only fusemm.torch.from_pretrained reads")
    configs = (get_quantization_config(name) for name in QUANTIZATION_METHODS)
    overrides = (config.override_quantization_method(settings, None, hf_config=hf_config) for config in configs)
    method = next(filter(None, overrides), method)
    vllms = get_quantization_config(method) if method in QUANTIZATION_METHODS else None
    for ours in CONFIGS:
        if vllms in ours.__bases__:
            return ours
    raise ValueError(
        f"the checkpoint's quant_method is {method!r}, but the plug-in reads only gptq, awq, compressed-tensors, "
        f"fp8, modelopt's FP8 and NVFP4, and gpt-oss's mxfp4; {_WAY_OUT}"
    )


def side_file_settings(model: str, revision: str | None) -> dict[str, Any] | None:
    """Older tools wrote a file of their own, and nothing in config.json."""
    for name, method in SIDE_FILES.items():
        if (settings := get_hf_file_to_dict(name, model, revision)) is not None:
            return {"quant_method": method, **settings}
    return None
