"""The step of transformers' `from_pretrained` that fills a model, for one that is to run on fusemm."""

import contextlib
import re
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers.integrations.accelerate import get_device
from transformers.utils import logging
from transformers.utils.hub import cached_file
from transformers.utils.import_utils import is_peft_available

from ...._formats import modelopt
from ...._formats.layer import CheckpointFormat
from ...._formats.methods import SIDE_FILES, format_of, settings_of
from ..._tensors.stored import dtype_name
from .. import parallel
from ..convert import Source, convert
from ..experts.patchwork import Patchwork
from ..layers import Part, is_quantized
from ..schemes.choice import head_name
from ..schemes.head import untie
from ..schemes.quantizer import Quantizer
from . import architecture, cache_scales, leftovers
from .config import FusemmConfig
from .files import Checkpoint, index_of
from .reader import Reader
from .source import CheckpointSource


def open_checkpoint(files: list[str], job: Any) -> Checkpoint:
    """transformers has fetched the weights, but not the files in which some tools keep their settings."""
    name, first = job.pretrained_model_name_or_path, Path(files[0])
    for file in () if Path(name).exists() else ("config.json", *SIDE_FILES, modelopt.SIDE_FILE):
        cached_file(name, file, **job.download_kwargs, _raise_exceptions_for_missing_entries=False)
    if (adapter := first.with_name("adapter_config.json")).exists() and not is_peft_available():
        raise ValueError(f"{adapter} describes an adapter, which needs the package peft. Install it, or move that away")
    found = re.fullmatch(r"model\.(.+?)(-\d+-of-\d+)?\.safetensors", first.name)
    # Qwen3.5's shards only look like those of a variant.
    is_variant = found and (not found[2] or first.with_name(index_of(found[1])).exists())
    return Checkpoint(first.parent, found[1] if found and is_variant else None)


def format_in(checkpoint: Checkpoint, options: FusemmConfig) -> CheckpointFormat | None:
    if (settings := settings_of(checkpoint.config, checkpoint)) is None:
        return None
    form = format_of(settings)
    for name in "scheme", "skip", "towers":
        if value := getattr(options, name):
            raise settings.error("quant_method", f"{name}={value!r} is for checkpoints that are not quantized")
    return form


@dataclass(frozen=True)
class _Lazy:
    """transformers takes `tensor[...]` when it needs the values, as it does of a safetensors file."""

    read: Callable[[], Tensor]

    def __getitem__(self, _: object) -> Tensor:
        return self.read()


class _Stored:
    """The checkpoint's quantized layers, each on the device that the map gives it."""

    def __init__(self, source_for: Callable[[str], Source], reader: Reader) -> None:
        self._source_for, self._reader = source_for, reader

    def linear(self, name: str, module: Any) -> Any:
        key = f"{name}.weight"  # Codes cannot follow what transformers does to it, so the reader dequantizes them.
        return None if self._reader.is_rearranged(key) else self._source_for(key).linear(name, module)

    def experts(self, name: str, module: Any) -> Any:
        return self._source_for(f"{name}.down_proj").experts(name, module)


class Loading:
    """`job` is transformers' `LoadStateDictConfig`, and `chosen` names the modules that a scheme would round."""

    def __init__(self, model: Any, checkpoint: Checkpoint, job: Any, options: FusemmConfig, chosen: list[str]) -> None:
        self._model, self._checkpoint, self._job, self._options, self._chosen = model, checkpoint, job, options, chosen
        self._format = format_in(checkpoint, options)
        self._reader = Reader(model, checkpoint, self._format, job.weight_mapping)
        leftovers.check_block_count(model, checkpoint)
        leftovers.scale_activations(model, checkpoint)

    def quantize(self, after: Callable[[str], None]) -> None:
        """Reads one block at a time. `after` gets the name of each that is done."""
        model, checkpoint, form, options = self._model, self._checkpoint, self._format, self._options
        sources: list[Source]
        if form is None:
            sources = [Quantizer(model, options.rounding(), self._chosen, self._values)]
        else:
            sources = [_Stored(lambda key: CheckpointSource(checkpoint, form, self._device_of(key)), self._reader)]
            if form.cache is not None:
                cache_scales.attach(model, checkpoint, form.cache, self._device_of)
        if (head := options.head_rounding()) is not None:
            sources.append(Quantizer(model, head, [head_name(model)], self._values))
        splitter = None if options.mesh is None else parallel.Splitter(model, options.mesh)

        def finish_block(name: str) -> None:
            if splitter is not None:
                splitter.split(name)
            after(name)

        convert(model, sources, progress=options.progress, after=finish_block)
        if splitter is not None:
            splitter.finish()
        if not is_quantized(model):
            if form is None:
                raise ValueError(f"the model of {checkpoint.config.file} has no linear layer to quantize")
            problem = "names a quantized format, but none of the model's linear layers runs in it"
            warnings.warn(f"{checkpoint.config.file} {problem}", stacklevel=1)
        if head is not None:
            untie(model)
        self._drop_quantized_ties()

    def load_rest(self, load: Callable[..., Any]) -> Any:
        """`load` is transformers' own step, and gets all that `quantize` has left."""
        state = self._model.state_dict(keep_vars=True)
        lazy = {key: self._lazy(key, like) for key, like in state.items() if self._reader.has_own(key)}
        for key, like in state.items():  # transformers gives a tensor the type of the one that it replaces.
            if key in lazy and like.is_floating_point():
                like.data = like.data.to(self._type_of(key, like))
        with contextlib.nullcontext() if self._options.progress else _without_bars():
            result = load(self._model, lazy, None, replace(self._job, weight_mapping=[], dtype_plan={}))
        leftovers.check_unread(self._model, self._checkpoint, self._format)
        return result

    def _device_of(self, key: str) -> torch.device:
        return torch.device(get_device(self._job.device_map, key))

    def _values(self, key: str, like: Tensor) -> Tensor:
        return self._reader.finite_value(key, like, self._device_of(key))

    def _lazy(self, key: str, like: Tensor) -> _Lazy:
        """A tensor changes its type on the host, to spare the device's memory."""
        return _Lazy(lambda: self._reader.value(key, like).to(like.dtype).to(self._device_of(key), copy=True))

    def _type_of(self, key: str, like: Tensor) -> torch.dtype:
        is_as_saved = self._checkpoint.config.says("dtype", dtype_name(self._job.dtype))
        if is_as_saved and self._format is not None and self._format.keeps_dtypes:
            return self._reader.value(key, like).dtype
        return torch.float32 if architecture.needs_float32(self._model, key, self._job.dtype_plan) else like.dtype

    def _drop_quantized_ties(self) -> None:
        """A tensor that was tied to a layer which is now quantized gets values of its own."""
        keys = {key for key, _ in self._model.named_parameters(remove_duplicate=False)}
        ties = self._model.all_tied_weights_keys
        for target, source in list(ties.items()):
            if target not in keys or source not in keys:
                del ties[target]
        self._reader.keep_ties({*ties, *ties.values()})


@contextlib.contextmanager
def _without_bars() -> Iterator[None]:
    hook = logging.set_tqdm_hook(lambda bar, args, options: bar(*args, **options | {"disable": True}))
    try:
        yield
    finally:
        logging.set_tqdm_hook(hook)


@contextlib.contextmanager
def hidden_from_transformers(model: Any) -> Iterator[None]:
    """It would take our tensors for missing ones and initialize them, and each `state_dict` would unpack them all."""
    ours = [module for module in model.modules() if type(module).__module__.startswith("fusemm.")]
    added = {}
    for module in ours:
        added[module] = dict(module._buffers), {**module._buffers, "_is_hf_initialized": True}
        if isinstance(module, Part | Patchwork):
            added[module][1]["_save_to_state_dict"] = lambda *_: None
        vars(module).update(added[module][1])
        module._buffers.clear()
    for module in model.modules():  # Its class would look for the parameters that these layers had.
        if any(isinstance(child, Part | Patchwork) for child in module.children()) and not list(module.buffers()):
            module._is_hf_initialized = True
    try:
        yield
    finally:
        for module, (buffers, attributes) in added.items():
            module._buffers.update(buffers)
            for name in attributes:
                del vars(module)[name]
