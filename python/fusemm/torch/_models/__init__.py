"""Whole models. transformers and safetensors are imported only by the calls that need them."""

import os
from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh

from .._ops.schemes import SCHEMES, scheme_named
from .._tensors.checks import FLOATS, expect_choice, expect_dtype


def from_pretrained(
    name: str | os.PathLike[str],
    *,
    scheme: str | None = None,
    group_size: int | None = None,
    head: str | None = None,
    device: torch.device | str | None = None,
    dtype: torch.dtype | None = None,
    mesh: DeviceMesh | None = None,
    revision: str | None = None,
    progress: bool = True,
) -> Any:
    """Loads a folder or a model on the hub, as the transformers class that it names, with layers that run on fusemm.

    A quantized checkpoint keeps its codes and scales. Any other is rounded to `scheme`, by default "fp8", and
    `group_size`, as by `quantize`. `head` is a scheme for the output head, if the checkpoint has it unquantized.
    `device` is the GPU if there is one, and `dtype`, that of activations, is the checkpoint's if it has 16 bits and
    else bfloat16. With `mesh`, each block is split as by `parallelize` before the next is read.
    """
    expect_choice("scheme", scheme, (None, *SCHEMES))
    expect_choice("head", head, (None, *SCHEMES))
    if scheme is None and group_size is not None:
        raise ValueError("group_size needs a scheme")
    rounding = scheme_named(scheme or "fp8", group_size)
    head_rounding = None if head is None else scheme_named(head, None)
    expect_dtype("dtype", dtype, FLOATS)
    target = torch.empty(0, device=device or ("cuda" if torch.cuda.is_available() else "cpu")).device
    try:
        from .loading.files import Checkpoint
        from .loading.load import load
    except ImportError as error:
        raise ImportError(f'from_pretrained needs transformers 5, as in "fusemm[models]": {error}') from error
    return load(Checkpoint(name, revision), scheme, rounding, head_rounding, target, dtype, mesh, progress)
