"""fusemm as a quantizer of transformers."""

import contextlib
import functools
import os
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import modeling_utils
from transformers.quantizers.auto import register_quantization_config, register_quantizer
from transformers.quantizers.base import HfQuantizer

from ...._formats.layer import bits_of
from ..._tensors.checks import FLOATS, expect_dtype
from ..analysis.recognize import is_transformer_layer
from ..schemes.choice import chosen_names
from . import architecture
from .config import METHOD, FusemmConfig
from .files import refuse_gguf
from .load import Loading, hidden_from_transformers, open_checkpoint
from .warm_up import WarmUp

_SCALES_SHARE = 1.125
"""Scales and zero points add at most this much to the codes, in groups of the usual sizes."""


class FusemmQuantizer(HfQuantizer):
    quantization_config: FusemmConfig

    def __init__(self, quantization_config: FusemmConfig, **options: Any) -> None:
        super().__init__(quantization_config, **options)
        self.pre_quantized = False  # transformers sees only floating-point tensors, and reads one at a time.
        self.attention: str | None = None
        self._has_loaded = False
        self._until_loaded = contextlib.ExitStack()

    def is_serializable(self) -> bool:
        return True

    @property
    def is_trainable(self) -> bool:
        return False

    def update_dtype(self, dtype: torch.dtype) -> torch.dtype:
        expect_dtype("dtype", dtype, FLOATS)
        return dtype

    def update_device_map(self, device_map: Any) -> Any:
        device = self.quantization_config.device
        if device_map is not None and device is not None:
            raise ValueError("device and device_map are both given, but each says where the model goes")
        default = device or ("cuda" if torch.cuda.is_available() else "cpu")
        return {"": torch.empty(0, device=default).device} if device_map is None else device_map

    def _process_model_before_weight_loading(self, model: Any, checkpoint_files: Any = None, **_: Any) -> None:
        if not checkpoint_files:
            raise ValueError("FusemmConfig needs a checkpoint's files. Give a model in memory to fusemm.torch.quantize")
        _refuse_pickles(checkpoint_files)
        options = self.quantization_config
        architecture.tie(architecture.in_type(model, model.config.dtype))
        self._chosen = chosen_names(model, options.skip, towers=options.towers)

        # For a device map that transformers is to work out. Files under 16 bits a weight hold them quantized.
        self._rounded = {key for name in self._chosen for key, _ in model.get_submodule(name).named_parameters(name)}
        parameters = dict(model.named_parameters())
        others = sum(tensor.nbytes for key, tensor in parameters.items() if key not in self._rounded)
        count = sum(tensor.numel() for key, tensor in parameters.items() if key in self._rounded)
        stored = (sum(os.path.getsize(file) for file in checkpoint_files if os.path.exists(file)) - others) / max(
            count, 1
        )
        self._bytes = max(stored, 0.5) if stored < 1.9 else bits_of(options.rounding().codes) / 8 * _SCALES_SHARE

    def param_element_size(self, model: Any, param_name: str, param: Tensor) -> float:
        return self._bytes if param_name in self._rounded and not self._has_loaded else param.element_size()

    def load(self, plain: Callable[..., Any], model: Any, state: Any, files: list[str], job: Any, **more: Any) -> Any:
        """In the place of `plain`, which is transformers' step that fills a model, and then each adapter."""
        if self._has_loaded:
            _refuse_pickles(files)
            with hidden_from_transformers(model):
                return plain(model, state, files, job, **more)
        self._has_loaded = True
        _check_placement(job, self._rounded)
        loading = Loading(model, open_checkpoint(files, job), job, self.quantization_config, self._chosen)
        options = self.quantization_config
        self._warm_up = WarmUp(model, options.warm_up, options.progress)
        loading.quantize(after=self._warm_up.after_block)
        self._until_loaded.enter_context(hidden_from_transformers(model))
        # By default it would fetch code from the hub, and patch the norms and activations that are now fused.
        vars(model)["set_use_kernels"] = lambda *_, **__: None
        self._until_loaded.callback(vars(model).pop, "set_use_kernels")
        return loading.load_rest(plain)

    def postprocess_model(self, model: Any, **_: Any) -> Any:
        """It becomes a model like any that `quantize` gives, which may change its type and be saved."""
        self._until_loaded.close()
        self.remove_quantization_config(model)  # type: ignore[no-untyped-call]
        _unhook_parts_of_layers(model)
        if self.attention is not None:
            model.set_attn_implementation(self.attention)
        model.requires_grad_(False)
        self._warm_up.finish()
        return model


def _refuse_pickles(files: list[str]) -> None:
    if pickle := next((file for file in files if not str(file).endswith(".safetensors")), None):
        raise ValueError(f"{pickle} is a pickle, which may run code. fusemm reads only safetensors")


def _check_placement(job: Any, quantized: set[str]) -> None:
    if job.device_mesh is not None:
        raise ValueError("fusemm does not follow transformers' parallel plans: give FusemmConfig the mesh")
    places = {name: str(place) for name, place in job.device_map.items()}
    for name, place in places.items():
        is_offloaded = place == "cpu" and set(places.values()) != {"cpu"}
        if place == "disk" or (is_offloaded and any(f"{key}.".startswith(f"{name}.".lstrip(".")) for key in quantized)):
            raise ValueError(
                f"device_map has {name or 'the model'} on {place!r}, but fusemm offloads no quantized layer, and "
                "nothing to disk. If the model does not fit, choose a smaller scheme or checkpoint"
            )


def _unhook_parts_of_layers(model: Any) -> None:
    """Across devices, accelerate moves the inputs of every module. A layer's own hook does, and the rest unfuse it."""
    if len(set(getattr(model, "hf_device_map", {}).values())) < 2:
        return
    from accelerate.hooks import remove_hook_from_module  # type: ignore[import-untyped]

    for name, layer in model.named_modules():
        is_whole = not any(key.startswith(f"{name}.") for key in model.hf_device_map)
        if is_transformer_layer(layer) and is_whole and hasattr(layer, "_hf_hook"):
            for part in list(layer.modules())[1:]:
                if hasattr(part, "_hf_hook") and not getattr(part._hf_hook, "offload", False):
                    vars(remove_hook_from_module(part)).pop("forward", None)


def _is_ours(settings: Any) -> bool:
    return isinstance(settings, FusemmConfig) or (isinstance(settings, dict) and settings.get("quant_method") == METHOD)


@functools.cache
def register() -> None:
    """A quantizer has no say in the two steps that are wrapped here. For any other they stay as they are."""
    modeling: Any = modeling_utils
    choose, load = modeling.get_hf_quantizer, modeling.PreTrainedModel._load_pretrained_model

    @functools.wraps(choose)
    def choose_quantizer(config: Any, given: Any, *args: Any, **options: Any) -> Any:
        """transformers would give a quantized checkpoint to the quantizer of the tool that wrote it."""
        settings = getattr(config, "quantization_config", None) if given is None else given
        if not _is_ours(settings):
            return choose(config, given, *args, **options)
        refuse_gguf(options.get("gguf_file"))
        architecture.drop_quantization(config)
        config.dtype = torch.float16 if config.dtype == torch.float16 else torch.bfloat16  # What "auto" gives.
        attention = config._attn_implementation
        quantizer, config, device_map = choose(config, settings, *args, **options)
        architecture.drop_quantization(config)
        quantizer.attention = attention
        return quantizer, config, device_map

    @functools.wraps(load)
    def load_weights(model: Any, state_dict: Any, checkpoint_files: Any, load_config: Any, **options: Any) -> Any:
        if isinstance(quantizer := load_config.hf_quantizer, FusemmQuantizer):
            return quantizer.load(load, model, state_dict, checkpoint_files, load_config, **options)
        return load(model, state_dict, checkpoint_files, load_config, **options)

    register_quantization_config(METHOD)(FusemmConfig)
    register_quantizer(METHOD)(FusemmQuantizer)
    architecture.register_model_types()
    modeling.get_hf_quantizer = choose_quantizer
    modeling.PreTrainedModel._load_pretrained_model = staticmethod(load_weights)
