"""Whole models. transformers and safetensors are imported only by the calls that need them."""

import inspect
import os
from typing import Any

import torch


def config_class() -> Any:
    try:
        from .loading import config, quantizer
    except ImportError as error:
        raise ImportError(f'loading a model needs transformers 5, as in "fusemm[models]": {error}') from error
    quantizer.register()
    return config.FusemmConfig


def from_pretrained(name: str | os.PathLike[str], *, dtype: torch.dtype | str | None = None, **options: Any) -> Any:
    """Loads a folder or a model on the hub, as the transformers class that it names, with layers that run on fusemm.

    It takes the options of `FusemmConfig`, such as `scheme` and `device`, and those of transformers' `from_pretrained`,
    such as `token` and `device_map`. `dtype`, that of activations, is the checkpoint's if it has 16 bits and else
    bfloat16.
    """
    kind = config_class()
    quantization = kind(**{key: options.pop(key) for key in inspect.signature(kind).parameters if key in options})
    from .loading.named import load_named

    return load_named(os.fspath(name), quantization, dtype, options)
