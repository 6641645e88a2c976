"""Finds a checkpoint's quantization settings, and the format that they name."""

from collections.abc import Callable, Collection
from dataclasses import replace
from itertools import product

from . import modelopt
from .auto_round import AutoRound
from .bitsandbytes import WIDTHS, bitsandbytes
from .compressed_tensors import CompressedTensors
from .config import Section
from .fp8 import Fbgemm, Fp8
from .gpt_oss import GptOss
from .gptq import COPIES_AGREE, awq, gptq, inverse_fp8
from .layer import CheckpointFormat
from .saved import Saved

CONFIG_KEYS = ("quantization_config", "compression_config")
SIDE_FILES = {"quantize_config.json": "gptq", "quant_config.json": "awq"}
"""AutoGPTQ's and AutoAWQ's own, with the method that they may leave unsaid. GPTQModel writes the first."""


def _fp8(config: Section) -> CheckpointFormat:
    is_gptqmodels = any(key in config for key in ("method", "weight_scale_method", "weight_scale_semantics"))
    return inverse_fp8(config) if is_gptqmodels else Fp8(config)


_METHODS: dict[str, Callable[[Section], CheckpointFormat]] = {
    "gptq": gptq,
    "awq": awq,
    "compressed-tensors": CompressedTensors,
    "fp8": _fp8,
    "fbgemm_fp8": Fbgemm,
    "mxfp4": GptOss,
    "modelopt": modelopt.ModelOpt,
    "modelopt_fp4": modelopt.ModelOpt,
    "auto-round": AutoRound,
    "intel/auto-round": AutoRound,
    "bitsandbytes": bitsandbytes,
    "fusemm": Saved,
}
NO_GGUF = (
    "fusemm does not read GGUF. Use the model's safetensors checkpoint instead: an unquantized one, which fusemm "
    "quantizes, or one in GPTQ, AWQ, compressed-tensors or bitsandbytes"
)


def _unsaid_method(settings: Section) -> str | None:
    if settings.says("format", "fusemm"):
        return "fusemm"
    if any(settings.values.get(key) for key in WIDTHS):
        return "bitsandbytes"
    return "modelopt" if modelopt.is_producer(settings) else None


def format_of(settings: Section) -> CheckpointFormat:
    if settings.says(key := settings.spelling("quant_method", "method"), "gguf"):
        raise settings.error(key, NO_GGUF)
    return _METHODS[settings.choice(key, _METHODS, _unsaid_method(settings))](settings)


def settings_of(top: Section, keys: Collection[str]) -> Section | None:
    """Those in config.json, and those that only a tool's own file beside it has. `keys` name the tensors."""
    configs = [top, top.section("text_config")] if "text_config" in top else [top]
    found = next((config.section(key) for config, key in product(configs, CONFIG_KEYS) if key in config), None)
    if (file := top.file.with_name(modelopt.SIDE_FILE)).exists() and (found is None or _is_modelopts(found)):
        side = Section.of_file(file)
        return replace(side, values={"quant_method": "modelopt"}) | side | (found or replace(side, values={}))
    if found is not None and not any(found.says("quant_method", method) for method in ("gptq", "awq", "fp8")):
        return found  # Its writer has no file of its own, so any that lies here is left from another model.
    for name, method in SIDE_FILES.items():
        if (file := top.file.with_name(name)).exists():
            side = Section.of_file(file)
            unsaid = replace(side, values={"quant_method": side.values.get("method", method)})
            found = unsaid | side if found is None else _joined(found, side)
    # A model of which only a part was quantized has our layers, and a config that does not say so.
    if found is None and any(key.endswith(".codes") and key.removesuffix("codes") + "format" in keys for key in keys):
        return Section({"quant_method": "fusemm", "version": 1}, top.file)
    return found


def _is_modelopts(settings: Section) -> bool:
    if "quant_method" not in settings:
        return modelopt.is_producer(settings)
    return str(settings.values["quant_method"]).startswith("modelopt")


def _joined(config: Section, side: Section) -> Section:
    for key in sorted(COPIES_AGREE):
        if key in config and key in side:
            side.check_agrees(key, config, key)
    # The order of `dynamic` counts, and transformers sorts its copy.
    taken = [key for key in side.values if key in side and (key not in config or key == "dynamic")]
    return config | replace(side, values={key: side.values[key] for key in taken})
